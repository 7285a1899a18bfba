"""`benchd bench`."""

import asyncio
import contextlib
from pathlib import Path
from typing import Any

import click
import msgspec

from benchd import process
from benchd.analysis.result import Results, Run
from benchd.cli import status
from benchd.cli.options import DURATION, FILE, target_flags, target_of
from benchd.cli.progress import ProgressLine
from benchd.config.schema import TargetConfig
from benchd.experiment import files
from benchd.experiment.bench import Bench, Extent
from benchd.export.outputs import Outputs
from benchd.load.target import Target
from benchd.record import Outcome, UserError

DEFAULT_DURATION = 10.0


@click.command()
@click.argument("url")
@click.option("--duration", type=DURATION, help="How long to send. Default: 10s.")
@click.option("--requests", type=click.IntRange(min=1), help="How many to send.")
@click.option("--warmup", type=DURATION, default=0.0, help="Unrecorded load first, for this long.")
@click.option("--json", "json_file", type=FILE, help="Write the result.")
@click.option("--records", type=FILE, help="Write a JSON line for each request.")
@target_flags
def bench(
    url: str,
    duration: float | None,
    requests: int | None,
    warmup: float,
    json_file: Path | None,
    records: Path | None,
    **flags: Any,
) -> int:
    """Measure one run. With no load given, one user sends back to back."""
    if duration == 0:
        raise UserError("--duration must be more than 0")
    if flags["rate"] is None and flags["concurrency"] is None:
        flags["concurrency"] = 1
    target = target_of(url, flags)
    extent = Extent(duration or (None if requests else DEFAULT_DURATION), requests, warmup)
    if json_file:
        files.check_writable(json_file, apart_from=[records])
    run = process.run(lambda stop: _measure(target, extent, records, stop))
    try:
        if json_file:
            files.write(json_file, msgspec.json.encode(Results(runs=[run])) + b"\n")
    finally:
        exit_status = _report(run)
    return exit_status


async def _measure(
    config: TargetConfig, extent: Extent, records: Path | None, stop: asyncio.Event
) -> Run:
    progress = ProgressLine(extent)
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback((target := Target(config)).close)
        outputs = Outputs(records, append=False)
        # A wrong URL is reported at once, without waiting for a collector.
        stack.push_async_callback(lambda: outputs.close(flush_otlp=target.server is not None))
        stack.callback(progress.clear)
        return await Bench(target, config.probes[0], extent, outputs).run(stop, progress.show)


def _report(run: Run) -> int:
    from benchd.experiment.table import print_run

    failed = [outcome for outcome, count in run.requests.items() if count and outcome.failed]
    succeeded = run.requests[Outcome.OK]
    if not succeeded and len(run.errors) == 1 and Outcome.TIMEOUT not in failed:
        click.echo(f"Error: {run.url}: {next(iter(run.errors))}", err=True)
    elif any(run.requests.values()) or any(run.skipped.values()):
        print_run(run)
    elif not run.interrupted:
        click.echo("Error: no request began during the run; make it longer", err=True)
    if run.interrupted:
        return status.INTERRUPTED
    if succeeded:
        return status.FINE
    return status.SERVER_FAILED if failed else status.TOO_LITTLE_DATA
