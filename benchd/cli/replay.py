"""`benchd replay`: runs the regression alarm over records files."""

from pathlib import Path

import click

from benchd.alarm.description import ENDINGS, describe
from benchd.alarm.replay import PastAlarm
from benchd.cli import exit_status, output
from benchd.cli.garbage import collect_garbage_rarely
from benchd.cli.path_flags import FILE, output_flag
from benchd.cli.replay_workers import replay_files
from benchd.core import files
from benchd.core.errors import UserError
from benchd.core.events import AlarmSettings
from benchd.core.process_setup import MAX_WORKERS
from benchd.core.record import Record
from benchd.core.text import format_time, plural, printable
from benchd.results.records_file import RecordsReader
from benchd.results.result_files import write_json


@click.command(short_help="Run the latency regression alarm over recorded requests.")
@click.argument("records", type=FILE, nargs=-1, required=True)
@output_flag("--json", "the alarms as JSON")
@click.option(
    "--workers",
    type=click.IntRange(1, MAX_WORKERS),
    default=1,
    metavar="N",
    help="Divide the targets among this many processes, to use several cores. Default: 1.",
)
def replay(records: tuple[Path, ...], json: Path | None, workers: int) -> int:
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
    pipe = next((path for path in records if path.exists() and not path.is_file()), None)
    if pipe and workers > 1:
        raise UserError(f"each of the --workers reads {pipe}, so save it as a file first")
    if len(records) > 1 and all(path.is_file() for path in records):  # a pipe reads only once
        records = tuple(sorted(records, key=_first_request_time))
    collect_garbage_rarely()
    found = replay_files(records, workers)
    alarms = [alarm for _, alarm in found.alarms]
    for warning in found.warnings:
        click.echo(f"Warning: {printable(warning)}", err=True)
    write_json(json, {"v": 1, "alarms": alarms})
    echo = output.echo_beside([json])
    for alarm in alarms:
        _print_alarm(alarm, echo)
    requests = plural(found.requests, "request")
    if alarms:
        echo(f"{plural(len(alarms), 'alarm')} in {requests}")
        return exit_status.SERVER_FAILED
    if found.has_baseline:
        echo(f"No alarms in {requests}")
        return exit_status.OK
    settings = found.settings or [AlarmSettings()]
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
