"""`benchd replay`: runs the regression alarm over records files."""

from collections.abc import Iterator
from pathlib import Path

import click

from benchd.alarm.description import ENDINGS, describe
from benchd.alarm.detector import RegressionDetector
from benchd.alarm.replay import PastAlarm
from benchd.alarm.replay import replay as find_alarms
from benchd.cli import exit_status, output
from benchd.cli.garbage import collect_garbage_rarely
from benchd.cli.options import FILE, output_flag
from benchd.core import files
from benchd.core.events import AlarmSettings, Entry, Started
from benchd.core.record import Record
from benchd.core.text import format_time, plural, printable
from benchd.results.records_file import RecordsReader
from benchd.results.result_files import write_json


@click.command(short_help="Run the latency regression alarm over recorded requests.")
@click.argument("records", type=FILE, nargs=-1, required=True)
@output_flag("--json", "the alarms as JSON")
def replay(records: tuple[Path, ...], json: Path | None) -> int:
    """Run the latency regression alarm over recorded requests, and list the alarms that it raises.

    RECORDS are one or more files written with --records, plain or compressed with gzip. Files may
    be given in any order; if one of them is a pipe, give them oldest first.

    The alarm learns a baseline for each probe's time to first token (TTFT) and time per output
    token (TPOT) from the start of the records, or for its duration if it has no TTFT. The first and
    the later turns of conversations are judged apart. It uses the alarm settings that the daemon
    recorded, or the defaults if there are none. It finds the same alarms as the daemon did,
    provided that the records go back to when the daemon began to learn its baselines.

    The exit status is 0 if there was no alarm, 1 if there was one, and 3 if the records were too
    short for any probe to learn a baseline.
    """
    files.check_writable([json], read=records)
    if len(records) > 1 and all(path.is_file() for path in records):  # a pipe reads only once
        records = tuple(sorted(records, key=_first_request_time))
    collect_garbage_rarely()
    readers = [RecordsReader(path) for path in records]
    # The detector drops a target's settings when the target is removed, so they are noted here.
    settings_by_target: dict[str, AlarmSettings] = {}

    def entries() -> Iterator[Entry]:
        for reader in readers:
            for entry in reader:
                if isinstance(entry, Started):
                    settings_by_target[entry.target] = entry.settings or AlarmSettings()
                yield entry

    detector = RegressionDetector()
    alarms = find_alarms(entries(), detector)
    for reader in readers:
        if reader.warning:
            click.echo(f"Warning: {printable(reader.warning)}", err=True)
    write_json(json, {"v": 1, "alarms": alarms})
    echo = output.echo_beside([json])
    for alarm in alarms:
        _print_alarm(alarm, echo)
    requests = plural(sum(reader.requests for reader in readers), "request")
    if alarms:
        echo(f"{plural(len(alarms), 'alarm')} in {requests}")
        return exit_status.SERVER_FAILED
    if detector.has_any_baseline():
        echo(f"No alarms in {requests}")
        return exit_status.OK
    settings = list(settings_by_target.values()) or [AlarmSettings()]
    periods = dict.fromkeys(_learning_period(each) for each in settings)
    echo(
        f"Too little data to judge: no probe learned a baseline from {requests}. "
        f"Learning takes {' or '.join(periods)} of successful requests, "
        "and longer if they are sparse."
    )
    return exit_status.TOO_LITTLE_DATA


def _first_request_time(path: Path) -> float:
    return next((entry.time for entry in RecordsReader(path) if isinstance(entry, Record)), 0.0)


def _print_alarm(alarm: PastAlarm, echo: output.Echo) -> None:
    summary = describe(
        alarm.signal,
        alarm.ratio,
        alarm.cause,
        alarm.since,
        alarm.evidence,
        alarm.evidence_period,
        past=True,
    )
    end = "still up at the end of the records"
    if alarm.cleared_at and alarm.ending:
        end = f"cleared {format_time(alarm.cleared_at)} ({ENDINGS[alarm.ending]})"
    echo(printable(f"{alarm.target}/{alarm.probe}: {summary}"))
    began, raised = format_time(alarm.onset), format_time(alarm.raised_at)
    echo(f"  {alarm.severity}: began {began}, raised {raised}, {end}")


def _learning_period(settings: AlarmSettings) -> str:
    seconds = settings.learning_blocks * settings.block
    if seconds % 60 == 0:
        return plural(seconds / 60, "minute")
    return plural(seconds, "second")
