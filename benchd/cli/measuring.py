"""What `bench`, `sweep` and `compare` share: flags, files and the exit status."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click
import msgspec

from benchd.cli import exit_status
from benchd.cli.options import DURATION, FILE, FRACTION, from_flags
from benchd.config.run_length import RunLength
from benchd.core import files
from benchd.core.record import Outcome
from benchd.results.report import formats
from benchd.results.schema import Results, Run
from benchd.results.verdict import Verdict

F = TypeVar("F", bound=Callable[..., Any])


def _flags(*options: Callable[[F], F]) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


run_flags: Callable[[Any], Any] = _flags(
    click.option(
        "--duration",
        type=DURATION,
        help="How long to send. Default: 10s, or all of a trace or of --stages.",
    ),
    click.option("--requests", type=int, help="How many to send."),
    click.option("--warmup", type=DURATION, help="Unrecorded load first, for this long."),
    click.option(
        "--stable", type=FRACTION, help="Until three windows agree within this, such as 5%."
    ),
    click.option("--window", type=DURATION, help="With --stable. Default: 10s."),
    click.option("--json", "json_file", type=FILE, help="Write the result."),
    click.option("--records", type=FILE, help="Write a JSON line for each request."),
)
ci_flags: Callable[[Any], Any] = _flags(
    click.option("--markdown", type=FILE, help="Write the verdict as Markdown."),
    click.option("--junit", type=FILE, help="Write the verdict as JUnit XML."),
)


def take_extent(flags: dict[str, Any]) -> RunLength:
    return from_flags(RunLength, {key: flags.pop(key) for key in RunLength.__struct_fields__})


def write_results(path: Path | None, results: Results) -> None:
    if path:
        files.write_output(path, msgspec.json.encode(results) + b"\n")


def announce(
    suite: str,
    verdicts: Sequence[Verdict],
    notes: Sequence[str],
    markdown: Path | None,
    junit: Path | None,
) -> bool:
    """Returns whether none failed."""
    table = formats.verdict_table(verdicts, notes)
    click.echo(formats.as_text(table))
    if markdown:
        files.write_output(markdown, formats.as_markdown(table).encode())
    if junit:
        files.write_output(junit, formats.as_junit(suite, verdicts))
    return all(verdict.result != "FAIL" for verdict in verdicts)


def lone_error(run: Run) -> str | None:
    """Where every request failed in one way, one sentence says more than a table."""
    if run.requests[Outcome.OK] or run.requests[Outcome.TIMEOUT] or len(run.errors) != 1:
        return None
    return f"Error: {run.url}: {next(iter(run.errors))}"


def status_of(runs: Sequence[Run]) -> int:
    if any(run.interrupted for run in runs):
        return exit_status.INTERRUPTED
    if any(run.requests[Outcome.OK] for run in runs):
        return exit_status.FINE
    failed = any(
        count and outcome.failed for run in runs for outcome, count in run.requests.items()
    )
    return exit_status.SERVER_FAILED if failed else exit_status.TOO_LITTLE_DATA
