"""`benchd bench`."""

import asyncio
from pathlib import Path
from typing import Any

import click

from benchd.cli import exit_status as status
from benchd.cli import measuring, process
from benchd.cli.options import (
    FILE,
    FRACTION,
    Parsed,
    given,
    moment,
    shard_flag,
    target_flags,
    target_of,
)
from benchd.cli.progress import ProgressLine
from benchd.config.run_length import Part, RunLength
from benchd.config.shard import WHOLE, Shard
from benchd.config.target import TargetConfig
from benchd.core import files
from benchd.core.errors import UserError
from benchd.experiment.sweep import series
from benchd.results import result_files, thresholds
from benchd.results.report.single import describe
from benchd.results.schema import Results, Run
from benchd.results.thresholds import Threshold
from benchd.workload.source import with_trace_timing


@click.command()
@click.argument("url")
@measuring.run_flags
@click.option("--all-at-once", is_flag=True, help="Send all of --requests together.")
@click.option(
    "--threshold",
    type=Parsed(thresholds.parse_threshold, "bound"),
    multiple=True,
    help="Fail unless it holds, such as 'ttft.p95<500ms'. Repeatable.",
)
@click.option("--reference", type=FILE, help="Take thresholds from a TensorRT-LLM reference file.")
@click.option("--reference-key", help="Which of its entries.")
@click.option("--rtol", type=FRACTION, default=0.05, help="Its relative tolerance. Default: 0.05.")
@click.option(
    "--atol", type=click.FloatRange(0, 1e12), default=50, help="Its absolute one. Default: 50."
)
@shard_flag("Send only this share of the load, such as 0/3. `report` merges the results.")
@click.option("--start-at", type=Parsed(moment, "time"), help="Wait for this Unix or ISO time.")
@measuring.ci_flags
@target_flags
def bench(
    url: str,
    json_file: Path | None,
    records: Path | None,
    all_at_once: bool,
    threshold: tuple[Threshold, ...],
    reference: Path | None,
    reference_key: str | None,
    rtol: float,
    atol: float,
    shard: Shard,
    start_at: float | None,
    markdown: Path | None,
    junit: Path | None,
    **flags: Any,
) -> int:
    """Measure one run. With no load given, one user sends back to back."""
    extent = measuring.take_extent(flags)
    loads = given(flags).keys() & {"rate", "stages", "speed", "concurrency", "interval"}
    if all_at_once and (loads or not extent.requests):
        raise UserError("--all-at-once needs --requests, and takes the place of any other load")
    if not loads:
        flags |= {"concurrency": extent.requests} if all_at_once else {"interval": 0.0}
    target, bounds = target_of(url, flags), list(threshold)
    if reference:
        bounds += result_files.read_reference(reference, reference_key, rtol, atol)
    if not bounds and (markdown or junit or reference_key):
        raise UserError("--markdown, --junit and --reference-key need --threshold or --reference")
    if shard != WHOLE:
        _check_splits(target, extent, shard, judged=bool(bounds))
    files.check_writable(
        [json_file, records, markdown, junit], read=[reference, target.probes[0].dataset]
    )

    async def measure(stop: asyncio.Event) -> Run:
        with ProgressLine() as progress:
            async with series(records, stop, progress) as levels:
                return await levels.measure(target, target.probes[0], extent, Part(shard, start_at))

    run = process.run(measure)
    try:
        measuring.write_results(json_file, Results(runs=[run]))
    finally:
        _show(run)
    exit_status = measuring.status_of([run])
    if bounds and not run.interrupted:
        click.echo()
        if not measuring.announce(
            "benchd bench", list(thresholds.judge(run, bounds)), [], markdown, junit
        ):
            return exit_status or status.SERVER_FAILED
    return exit_status


def _check_splits(target: TargetConfig, extent: RunLength, shard: Shard, judged: bool) -> None:
    if judged or target.energy or extent.stable is not None:
        raise UserError(
            "--shard cannot be set together with --energy, --stable or thresholds: "
            "no shard sees the whole run"
        )
    probe = with_trace_timing(target.probes[0])
    if not probe.open_loop and probe.users < shard.of:
        raise UserError(f"{shard.of} shards need a rate, or a --concurrency of {shard.of} or more")
    if extent.requests and extent.requests < (least := max(shard.of, probe.users)):
        raise UserError(f"{shard.of} shards need --requests of {least} or more")


def _show(run: Run) -> None:
    if error := measuring.lone_error(run):
        click.echo(error, err=True)
    elif any(run.requests.values()) or any(run.skipped.values()):
        click.echo(describe(run))
    elif not run.interrupted:
        click.echo("Error: no request began during the run; make it longer", err=True)
