"""`benchd bench`."""

from typing import Any

import click

from benchd import aio
from benchd.cli import exit_status, output, process
from benchd.cli.options import key_flags, server_argument, url_or_file, verdict_flags
from benchd.cli.path_flags import FILE, output_flag
from benchd.cli.progress import ProgressLine
from benchd.config.options import RUN_SECTIONS
from benchd.core.errors import UserError
from benchd.results import shortfall
from benchd.results.report.formats import as_text, verdict_table
from benchd.results.report.single import describe
from benchd.results.schema import Run


@click.command(short_help="Measure a server's latency and throughput in one run.")
@server_argument("URL")
@output_flag("--json", "the result as JSON")
@output_flag("--records", "one JSON line per request")
@key_flags(*RUN_SECTIONS)
@click.option("--all-at-once", is_flag=True, help="Send all of --requests at the same moment.")
@click.option(
    "--threshold",
    metavar="BOUND",
    multiple=True,
    help="Exit with status 1 unless this bound holds, such as 'ttft.p95<500ms'. Repeatable.",
)
@click.option("--reference", type=FILE, help="Take thresholds from a TensorRT-LLM reference file.")
@click.option("--reference-key", help="The entry of --reference to use, if it has several.")
@click.option(
    "--rtol",
    metavar="SHARE",
    default="0.05",
    help="Relative tolerance for --reference. Default: 0.05.",
)
@click.option(
    "--atol",
    metavar="NUMBER",
    default="50",
    help="Absolute tolerance for --reference, in each figure's unit there. Default: 50.",
)
@verdict_flags
@click.option(
    "--shard",
    metavar="INDEX/COUNT",
    help="Send only this share of the load, such as 0/3. `benchd report` merges the results.",
)
@click.option(
    "--start-at",
    metavar="TIME",
    help="Start the load at this time: Unix seconds, or ISO 8601 such as 2027-03-01T09:30:00Z.",
)
def bench(argument: str | None, target: str | None, **flags: Any) -> int:
    """Run one benchmark against the server at URL.

    It reports the time to first token (TTFT), the time per output token (TPOT) and throughput.
    With no --rate or --concurrency, one user sends requests back to back.
    """
    if argument == "serve":
        raise UserError("`serve` is a word of vLLM's command; give the server's URL in its place")
    url, echo = url_or_file(argument, target), output.echo_beside(flags.values())

    def show(run: Run) -> None:
        if error := output.only_error(run):
            click.echo(error, err=True)
        elif any(run.requests.values()) or any(run.skipped.values()):
            echo(describe(run))
        elif not run.interrupted:
            click.echo("Error: no request began during the run; make it longer", err=True)
        if run.verdicts:
            echo("\n" + as_text(verdict_table(run.verdicts, [shortfall.NOTE] * run.inconclusive)))

    with output.showing_on_error(show), ProgressLine() as progress:
        run = process.run(lambda stop: aio.bench(url, observer=progress, stop=stop, **flags))
    show(run)
    if run.inconclusive and run.ok_requests:
        return exit_status.TOO_LITTLE_DATA
    return output.status_of([run]) or (exit_status.OK if run.passed else exit_status.SERVER_FAILED)
