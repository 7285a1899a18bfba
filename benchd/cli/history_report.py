"""`benchd report --since`, which reads the daemon's history."""

from pathlib import Path

import click
import msgspec

from benchd.cli import exit_status, output
from benchd.core.clock import SYSTEM_CLOCK
from benchd.core.errors import UserError
from benchd.core.files import check_writable, write_output
from benchd.history import review_tables as tables
from benchd.history.errors import HistoryError, InaccessibleHistory
from benchd.history.period import parse_period
from benchd.history.reader import open_history
from benchd.history.review import Review, review
from benchd.history.review_page import MOST_ROWS, review_page
from benchd.history.schema import HISTORY_FILE
from benchd.results.report import formats

MOST_TERMINAL_ROWS = 20  # of alarms, failures or events


def report_history(
    state_dir: Path,
    since: str,
    until: str | None,
    csv: Path | None,
    markdown: Path | None,
    html: Path | None,
    json: Path | None,
) -> int:
    period = parse_period(since, until, SYSTEM_CLOCK.wall(), prefix="--")
    path, outputs = state_dir / HISTORY_FILE, [csv, markdown, html, json]
    check_writable(outputs, read=[path])
    try:
        with open_history(path) as reader:
            found = review(reader, period)
            page = review_page(reader, found) if html and found.probes else ""
    except HistoryError as error:
        is_elsewhere = isinstance(error, InaccessibleHistory)
        hint = "; run this as the daemon's user, with its --state-dir" if is_elsewhere else ""
        raise UserError(f"cannot read the history in {state_dir} ({error}){hint}") from None
    if json:
        write_output(json, msgspec.json.encode(tables.as_json(found)) + b"\n")
    heading = tables.describe_period(found)
    if not found.probes:
        click.echo(f"{heading}, the history holds nothing. It is written once a minute.", err=True)
        return exit_status.TOO_LITTLE_DATA
    text = map(formats.as_text, _tables(found, MOST_TERMINAL_ROWS))
    output.echo_beside(outputs)("\n\n".join([heading, *text]))
    if csv:
        write_output(csv, formats.as_csv(tables.csv_rows(found)))
    if markdown:
        parts = map(formats.as_markdown, _tables(found, MOST_ROWS))
        write_output(markdown, "\n".join([f"{heading}\n", *parts]).encode())
    if html:
        write_output(html, page.encode())
    return exit_status.OK


def _tables(found: Review, limit: int) -> list[formats.Table]:
    lists = tables.alarms_table, tables.failures_table, tables.events_table
    every = [tables.probes_table(found), *(make(found, limit) for make in lists)]
    return [table for table in every if table.rows]
