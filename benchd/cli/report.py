"""`benchd report`."""

from pathlib import Path

import click
from msgspec.structs import replace

from benchd.cli import exit_status, output
from benchd.cli.garbage import collect_garbage_rarely
from benchd.cli.path_flags import FILE, output_flag, state_dir_flag
from benchd.core.errors import UserError
from benchd.core.files import check_writable, write_output
from benchd.core.text import printable
from benchd.results.builder import merge_shards, runs_from_records
from benchd.results.records_file import RecordsReader
from benchd.results.report import formats
from benchd.results.report.levels import cheapest, csv_row, levels_table
from benchd.results.report.recorded_events import RecordedEvents
from benchd.results.result_files import holds_results, read_results, write_json
from benchd.results.schema import Results
from benchd.results.summary import Purpose


@click.command(short_help="Make tables and plots from results, records or the history.")
@click.argument("paths", metavar="[FILE]...", type=FILE, nargs=-1)
@click.option(
    "--since",
    metavar="TIME",
    help="Report on the daemon's history from this time, such as 24h or 2026-03-01T09:00Z.",
)
@click.option("--until", metavar="TIME", help="The end of that period. Default: now.")
@state_dir_flag
@output_flag("--csv", "every figure as CSV")
@output_flag("--markdown", "the table as Markdown")
@output_flag("--html", "an HTML page with the table and plots")
@output_flag("--json", "all runs as one JSON result")
def report(
    paths: tuple[Path, ...],
    since: str | None,
    until: str | None,
    state_dir: Path,
    csv: Path | None,
    markdown: Path | None,
    html: Path | None,
    json: Path | None,
) -> int:
    """Show the runs in each FILE, which is a result (--json) or a records file (--records).

    The shards of a run are merged into one run.

    With --since and no FILE, show what the daemon has measured, whether or not it is running.
    """
    if since is not None and not paths:
        from benchd.cli.history_report import report_history

        return report_history(state_dir, since, until, csv, markdown, html, json)
    if not paths:
        raise UserError("give a FILE, or --since for the daemon's history, such as --since 24h")
    if since is not None or until is not None:
        raise UserError("--since and --until read the daemon's history, and so take no FILE")
    outputs = [csv, markdown, html, json]
    check_writable(outputs, read=paths)
    collect_garbage_rarely()
    events = RecordedEvents(finds_gaps=bool(html))
    results = _read_all(paths, events, "file" if json else "plots" if html else "table")
    write_json(json, results)
    if not (results.runs or results.failed_rows):
        click.echo("The files hold no request to report on.", err=True)
        return exit_status.TOO_LITTLE_DATA
    table, echo = levels_table(results), output.echo_beside(outputs)
    table = table._replace(notes=[*events.alarm_notes(), *table.notes])
    echo(formats.as_text(table))
    if csv:
        best = cheapest(results.runs)
        write_output(csv, formats.as_csv([csv_row(run, best) for run in results.runs]))
    if markdown:
        write_output(markdown, formats.as_markdown(table).encode())
    if html:
        from benchd.results.report.page import page

        write_output(html, page(results, events).encode())
    return exit_status.OK


def _read_all(paths: tuple[Path, ...], events: RecordedEvents, purpose: Purpose) -> Results:
    stems_differ = len({path.stem for path in paths}) == len(paths)
    result_paths = set(filter(holds_results, paths))
    files = {
        path.stem if stems_differ else str(path): (
            read_results(path) if path in result_paths else _read_records(path, events, purpose)
        )
        for path in paths
    }
    results = next(iter(files.values()))
    if len(files) > 1:
        results = Results(
            runs=[replace(run, source=name) for name, each in files.items() for run in each.runs],
            failed_rows=[row for each in files.values() for row in each.failed_rows],
        )
    # One shard's records may be looked at alone. Its note says that it is only a part.
    return replace(results, runs=merge_shards(results.runs, allow_partial=not result_paths))


def _read_records(path: Path, events: RecordedEvents, purpose: Purpose) -> Results:
    reader = RecordsReader(path, needs_samples=False)
    runs = runs_from_records(reader, purpose, events)
    if reader.warning:
        click.echo(f"Warning: {printable(reader.warning)}", err=True)
    return Results(runs=runs)
