"""`benchd compare`."""

import asyncio
from typing import Any

import click

from benchd import aio
from benchd.cli import exit_status, output
from benchd.cli.options import output_flag, verdict_flags
from benchd.results.comparison import Comparison
from benchd.results.report.formats import as_text, verdict_table

_STATUS = {
    "pass": exit_status.OK,
    "FAIL": exit_status.SERVER_FAILED,
    "inconclusive": exit_status.TOO_LITTLE_DATA,
}


@click.command(short_help="Compare two results, and fail if the new one is worse.")
@click.argument("base")
@click.argument("new")
@click.option(
    "--tolerance",
    metavar="SHARE",
    default="10%",
    help="How much worse a figure may be and still pass. Default: 10%.",
)
@output_flag("--json", "the verdict as JSON")
@verdict_flags
def compare(base: str, new: str, **flags: Any) -> int:
    """Fail if NEW is worse than BASE by more than the tolerance, with 95% confidence.

    Both are files that `bench --json` or `sweep --json` wrote. The exit status is 0 if NEW is no
    worse, 1 if it is, and 3 if too few requests were sent to tell.
    """
    echo = output.echo_beside(flags.values())

    def show(comparison: Comparison) -> None:
        echo(as_text(verdict_table(comparison.verdicts, comparison.notes)))

    with output.showing_on_error(show):
        comparison = asyncio.run(aio.compare(base, new, **flags))
    show(comparison)
    return _STATUS[comparison.result]
