"""`benchd report`."""

from pathlib import Path

import click
from msgspec.structs import replace

from benchd.cli import exit_status, measuring
from benchd.cli.options import FILE
from benchd.core import files
from benchd.core.text import printable
from benchd.results import result_files
from benchd.results.merge import merged
from benchd.results.records_file import RecordsReader
from benchd.results.report import formats
from benchd.results.report.levels import cheapest, csv_row, levels_table
from benchd.results.report.page import page
from benchd.results.schema import Results


@click.command()
@click.argument("paths", metavar="FILE...", type=FILE, nargs=-1, required=True)
@click.option("--csv", type=FILE, help="Write every figure as CSV.")
@click.option("--markdown", type=FILE, help="Write the table as Markdown.")
@click.option("--html", type=FILE, help="Write a page with the table and plots.")
@click.option("--json", "json_file", type=FILE, help="Write the runs as one result, shards merged.")
def report(
    paths: tuple[Path, ...],
    csv: Path | None,
    markdown: Path | None,
    html: Path | None,
    json_file: Path | None,
) -> int:
    """Tables and plots from results or records. The shards of a run are merged."""
    files.check_writable([csv, markdown, html, json_file], read=paths)
    stems_differ = len({path.stem for path in paths}) == len(paths)
    each = {path.stem if stems_differ else str(path): _read(path) for path in paths}
    results = next(iter(each.values()))
    if len(each) > 1:
        runs = [replace(run, source=name) for name, own in each.items() for run in own.runs]
        results = Results(
            runs=runs, failed_rows=[row for own in each.values() for row in own.failed_rows]
        )
    results = replace(results, runs=merged(results.runs))
    measuring.write_results(json_file, results)
    if not (results.runs or results.failed_rows):
        click.echo("There is no request in that to report on.", err=True)
        return exit_status.TOO_LITTLE_DATA
    table = levels_table(results)
    click.echo(formats.as_text(table))
    if csv:
        best = cheapest(results.runs)
        files.write_output(csv, formats.as_csv([csv_row(run, best) for run in results.runs]))
    if markdown:
        files.write_output(markdown, formats.as_markdown(table).encode())
    if html:
        files.write_output(html, page(results).encode())
    return exit_status.FINE


def _read(path: Path) -> Results:
    if result_files.holds_results(path):
        return result_files.read_results(path)
    results = result_files.runs_of_records(history := RecordsReader(path))
    if history.warning:
        click.echo(f"Warning: {printable(history.warning)}", err=True)
    return results
