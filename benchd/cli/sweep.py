"""`benchd sweep`."""

import asyncio
import contextlib
from pathlib import Path
from typing import Any

import click

from benchd.cli import exit_status, measuring, process
from benchd.cli.options import FRACTION, given, level_flags, state_dir_flag, target_of
from benchd.cli.progress import ProgressLine
from benchd.config.plan import Plan
from benchd.config.probe import Slo
from benchd.config.yaml_reader import load
from benchd.core import files
from benchd.core.errors import UserError
from benchd.experiment.plans.state import PlanState
from benchd.experiment.sweep import search_rate, series
from benchd.experiment.sweep import sweep as sweep_levels
from benchd.results.report.formats import as_text
from benchd.results.report.levels import levels_table
from benchd.results.schema import Results


@click.command()
@click.argument("subject", metavar="URL|PLAN")
@measuring.run_flags
@click.option(
    "--search", is_flag=True, help="Find the highest rate that meets --slo, from --rate on."
)
@click.option("--good", type=FRACTION, help="The share that must meet it. Default: 95%.")
@click.option("--dry-run", is_flag=True, help="For a plan: print what would run.")
@click.option("--fresh", is_flag=True, help="For a plan: do not resume.")
@state_dir_flag
@level_flags
def sweep(
    subject: str,
    json_file: Path | None,
    records: Path | None,
    dry_run: bool,
    fresh: bool,
    state_dir: Path,
    **flags: Any,
) -> int:
    """Measure many runs: over load levels, or over a plan's server settings and power limits."""
    workshop, path = PlanState(state_dir), Path(subject)
    is_plan = "://" not in subject and (
        path.suffix.lower() in (".yaml", ".yml", ".json") or path.is_file()
    )
    files.check_writable([json_file, records], read=[path if is_plan else None])
    if is_plan:
        if stray := [key for key, value in given(flags).items() if value is not False]:
            raise UserError(
                f"--{stray[0].replace('_', '-')} works only with a URL; set it in the plan instead"
            )
        return _plan(path, workshop, json_file, records, dry_run, fresh)
    if dry_run or fresh:
        raise UserError("--dry-run and --fresh are for a plan")
    if workshop.power_note.exists():
        with workshop.claimed():  # which restores the limits, before they spoil this sweep
            pass
    return _levels(subject, json_file, records, flags)


def _levels(url: str, json_file: Path | None, records: Path | None, flags: dict[str, Any]) -> int:
    extent, search, good = measuring.take_extent(flags), flags.pop("search"), flags.pop("good")
    key = "rate" if flags["rate"] or search else "concurrency"
    levels = flags[key] or ((1,) if search else ())
    if not levels:
        raise UserError("give the levels, such as --concurrency 1,2,4,8 or --rate 1,2,5")
    if key == "rate" and flags["concurrency"]:
        raise UserError("--concurrency cannot be set together with --rate or --search")
    target, *others = (target_of(url, flags | {key: level}) for level in sorted(set(levels)))
    probes = [
        each.probes[0].at(each.probes[0].rate, each.probes[0].concurrency)
        for each in (target, *others)
    ]
    if search and (others or probes[0].slo == Slo()):
        raise UserError(
            "--search needs --slo, such as --slo ttft=500ms, and at most one --rate to start from"
        )
    if good is not None and not (search and good > 0):
        raise UserError("--good needs --search, and must be more than 0")

    async def measure(stop: asyncio.Event) -> Results:
        with ProgressLine() as progress:
            async with series(records, stop, progress) as runs:
                if search:
                    return await search_rate(runs, target, extent, good or 0.95)
                return await sweep_levels(runs, target, probes, extent)

    results = process.run(measure)
    _report(results, json_file)
    unmet = results.search and results.search.rate is None
    return measuring.status_of(results.runs) or (
        exit_status.SERVER_FAILED if unmet else exit_status.FINE
    )


def _plan(
    path: Path,
    workshop: PlanState,
    json_file: Path | None,
    records: Path | None,
    dry_run: bool,
    fresh: bool,
) -> int:
    from benchd.experiment.plans import runner

    if dry_run:
        click.echo(
            "\n".join(runner.dry_run(load(path, Plan), {} if fresh else workshop.finished(path)))
        )
        return exit_status.FINE
    with workshop.claimed(), contextlib.ExitStack() as finally_:
        plan = load(path, Plan)
        if fresh:
            workshop.forget(path)
        run = runner.PlanRun(plan, path, workshop)
        finally_.callback(lambda: _report(run.results(), json_file))

        async def measure(stop: asyncio.Event) -> bool:
            with ProgressLine() as progress:
                async with series(records, stop, progress, append=run.resumes) as levels:
                    await run.run(levels)
            return stop.is_set()

        interrupted = process.run(measure, on_hangup=True)
    if interrupted or run.results().failed_rows:
        click.echo(
            "Run the same command again to go on with the rows that did not finish.", err=True
        )
        return exit_status.INTERRUPTED if interrupted else exit_status.SERVER_FAILED
    workshop.forget(path)
    return exit_status.FINE


def _report(results: Results, json_file: Path | None) -> None:
    try:
        measuring.write_results(json_file, results)
    finally:
        if len(results.runs) == 1 and (error := measuring.lone_error(results.runs[0])):
            click.echo(error, err=True)
        elif results.runs or results.failed_rows:
            click.echo(as_text(levels_table(results)))
