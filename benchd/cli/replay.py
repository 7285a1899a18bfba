"""`benchd replay`."""

from pathlib import Path

import click
import msgspec

from benchd.alarm.description import describe
from benchd.alarm.detector import RegressionDetector
from benchd.alarm.replay import replay as run_replay
from benchd.cli import exit_status
from benchd.cli.options import FILE
from benchd.core import files
from benchd.core.record import Record
from benchd.core.text import format_time, printable
from benchd.results.records_file import RecordsReader


@click.command()
@click.argument("records", type=FILE, nargs=-1, required=True)
@click.option("--json", "json_file", type=FILE, help="Write the alarms.")
def replay(records: tuple[Path, ...], json_file: Path | None) -> int:
    """Run the regression alarm over recorded history. The files may be given in any order."""
    files.check_writable([json_file], read=records)
    if len(records) > 1 and all(path.is_file() for path in records):  # a pipe reads only once
        records = tuple(sorted(records, key=_first_request))
    histories, watch = [RecordsReader(path) for path in records], RegressionDetector()
    alarms = run_replay((entry for history in histories for entry in history), watch)
    for warning in filter(None, (history.warning for history in histories)):
        click.echo(f"Warning: {printable(warning)}", err=True)
    if json_file:
        files.write_output(json_file, msgspec.json.encode({"v": 1, "alarms": alarms}) + b"\n")
    for alarm in alarms:
        what = describe(
            alarm.signal, alarm.ratio, alarm.cause, alarm.since, alarm.evidence, past=True
        )
        end = (
            f"cleared {format_time(alarm.cleared_at)}"
            if alarm.cleared_at
            else "still up at the end"
        )
        click.echo(printable(f"{alarm.target}/{alarm.probe}: {what}"))
        click.echo(
            f"  began {format_time(alarm.onset)}, raised {format_time(alarm.raised_at)}, {end}"
        )
    requests = sum(history.requests for history in histories)
    if not (alarms or watch.has_any_baseline()):
        click.echo(f"{requests:,} requests are too little to judge: a baseline takes ten minutes")
        return exit_status.TOO_LITTLE_DATA
    click.echo(
        f"{len(alarms) or 'No'} alarm{'' if len(alarms) == 1 else 's'} in {requests:,} requests"
    )
    return exit_status.SERVER_FAILED if alarms else exit_status.OK


def _first_request(path: Path) -> float:
    return next((entry.time for entry in RecordsReader(path) if isinstance(entry, Record)), 0.0)
