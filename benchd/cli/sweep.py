"""`benchd sweep`."""

import asyncio
from pathlib import Path
from typing import Any

import click

from benchd import aio
from benchd.cli import exit_status, output, process
from benchd.cli.options import key_flags, server_argument, url_or_file
from benchd.cli.path_flags import output_flag, state_dir_flag
from benchd.cli.progress import ProgressLine
from benchd.config.options import RUN_SECTIONS, options_of
from benchd.config.plan import Plan
from benchd.config.run_options import check_none_beside_plan
from benchd.config.url import names_a_file
from benchd.config.yaml_reader import load
from benchd.core.errors import UserError
from benchd.core.files import STANDARD_OUTPUT, user_path
from benchd.experiment.plans.state import PlanState
from benchd.results.report.formats import as_text
from benchd.results.report.levels import levels_table
from benchd.results.schema import Results


@click.command(short_help="Measure a server at several loads, or with several settings.")
@server_argument("URL|PLAN")
@output_flag("--json", "the result as JSON")
@output_flag("--records", "one JSON line per request")
@key_flags(
    *RUN_SECTIONS,
    rate="Open loop: the requests per second of each level, such as 1,2,5.",
    concurrency="Closed loop: the number of users of each level, such as 1,2,4,8.",
)
@click.option(
    "--search", is_flag=True, help="Find the highest rate that meets --slo, starting from --rate."
)
@click.option(
    "--good",
    metavar="SHARE",
    help="For --search: the share of the requests that must meet --slo. Default: 95%.",
)
@click.option("--dry-run", is_flag=True, help="For a plan: check it, and print what would run.")
@click.option("--fresh", is_flag=True, help="For a plan: discard saved progress and run every row.")
@state_dir_flag
def sweep(argument: str | None, target: str | None, dry_run: bool, **flags: Any) -> int:
    """Measure one run for each load level against the server at URL, or for each row of PLAN.

    A plan is a YAML file that starts a server in Docker and varies its settings and the GPUs'
    power limits. --duration and --requests apply to each level.
    """
    subject = url_or_file(argument, target, or_file="a plan file")
    is_plan, echo = names_a_file(subject), output.echo_beside(flags.values())
    if dry_run:
        if not is_plan:
            raise UserError("--dry-run works only with a plan")
        click.echo(_dry_run(user_path(subject), flags))
        return exit_status.OK

    def show(results: Results) -> None:
        if len(results.runs) == 1 and (error := output.only_error(results.runs[0])):
            click.echo(error, err=True)
        elif results.runs or results.failed_rows:
            echo(as_text(levels_table(results)))

    async def measure(stop: asyncio.Event) -> tuple[Results, bool]:
        return await aio.sweep(subject, observer=progress, stop=stop, **flags), stop.is_set()

    with output.showing_on_error(show), ProgressLine() as progress:
        results, stopped = process.run(measure, on_hangup=is_plan)
    show(results)
    if is_plan and (stopped or results.failed_rows):
        click.echo("Run the same command again to go on with the unfinished rows.", err=True)
    if stopped:
        return exit_status.INTERRUPTED
    # A search is meant to try rates that are too high.
    has_errors = any(run.exceeded_error_rate is not None for run in results.runs)
    if results.failed_rows or (has_errors and not results.search):
        return exit_status.SERVER_FAILED
    found_none = results.search is not None and results.search.rate is None
    return output.status_of(results.runs) or (
        exit_status.SERVER_FAILED if found_none else exit_status.OK
    )


def _dry_run(plan: Path, flags: dict[str, Any]) -> str:
    from benchd.experiment.plans.preview import preview  # the Docker SDK is slow to import

    keywords = [each for each in options_of(*RUN_SECTIONS) if flags[each] not in (None, ())]
    check_none_beside_plan(keywords, flags["search"], flags["good"])
    if STANDARD_OUTPUT in flags.values():
        raise UserError("--dry-run prints text, so no other output can go to standard output")
    finished = {} if flags["fresh"] else PlanState(user_path(flags["state_dir"])).finished(plan)
    return "\n".join(preview(load(plan, Plan), finished))
