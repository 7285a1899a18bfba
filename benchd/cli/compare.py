"""`benchd compare`."""

from typing import Any

import click

from benchd import aio
from benchd.cli import exit_status, output, process
from benchd.cli.options import key_flag, verdict_flags
from benchd.cli.path_flags import F, output_flag
from benchd.cli.progress import ProgressLine
from benchd.config.options import flag_of
from benchd.config.server_pair import NEW, pair_options
from benchd.results.comparison import Comparison
from benchd.results.report.formats import as_text, verdict_table

_STATUS = {
    "pass": exit_status.OK,
    "FAIL": exit_status.SERVER_FAILED,
    "inconclusive": exit_status.TOO_LITTLE_DATA,
}


_OWN_HELP = {
    "duration": "The longest that a comparison of two servers may take. Default: 5m.",
    "requests": "The most requests to judge on each server.",
}


def _server_flags(command: F) -> F:
    for keyword, option in reversed(pair_options().items()):
        about = _OWN_HELP.get(keyword)
        if keyword.startswith(NEW):
            about = f"{flag_of(keyword.removeprefix(NEW))} for the new server alone."
        command = key_flag(option, about)(command)
    return command


@click.command(short_help="Compare two servers or results, and fail if the new one is worse.")
@click.argument("base", metavar="OLD")
@click.argument("new")
@click.option(
    "--tolerance",
    metavar="SHARE",
    default="10%",
    help="How much worse a figure may be and still pass. Default: 10%.",
)
@click.option("--same-answers", is_flag=True, help="Also fail if the two servers' answers differ.")
@output_flag("--json", "the verdict as JSON")
@verdict_flags
@_server_flags
def compare(base: str, new: str, **flags: Any) -> int:
    """Fail if NEW is worse than OLD by more than the tolerance, with 95% confidence.

    Give two servers' URLs: both get the same requests in turn, until the answer is known. Or give
    two files that `bench --json` or `sweep --json` wrote. The exit status is 0 if NEW is no worse,
    1 if it is, and 3 if that is not known.
    """
    echo = output.echo_beside([flags["json"], flags["markdown"], flags["junit"]])

    def show(comparison: Comparison) -> None:
        echo(as_text(verdict_table(comparison.verdicts, comparison.notes)))

    with output.showing_on_error(show), ProgressLine() as progress:
        comparison = process.run(
            lambda stop: aio.compare(base, new, observer=progress, stop=stop, **flags)
        )
    show(comparison)
    return exit_status.INTERRUPTED if comparison.interrupted else _STATUS[comparison.result]
