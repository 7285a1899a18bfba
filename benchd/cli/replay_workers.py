"""Replays records files in one process or several. Each reads all of them, and judges its part."""

import contextlib
import itertools
import signal
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from benchd.alarm.detector import RegressionDetector
from benchd.alarm.replay import ChangedGroup, PastAlarm, part_of, replay_numbered
from benchd.core.errors import UserError
from benchd.core.events import AlarmSettings, Entry, Started
from benchd.results.records_file import RecordsReader

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

ONE_PROCESS = "a target changed its group in these records, so one process replayed them all"


class Replayed(NamedTuple):
    alarms: list[tuple[int, PastAlarm]]  # each with the number of the entry that raised it
    has_baseline: bool
    # These are of the whole files, whatever the part.
    requests: int
    settings: list[AlarmSettings]  # the last of each target
    warnings: list[str]


def replay_files(paths: Sequence[Path], workers: int) -> Replayed:
    if workers == 1:
        return _replay_part(paths, 0, 1)
    try:
        own, *others = _replay_parts(paths, workers)
    except ChangedGroup:
        whole = _replay_part(paths, 0, 1)
        return whole._replace(warnings=[*whole.warnings, ONE_PROCESS])
    alarms = itertools.chain(own.alarms, *(each.alarms for each in others))
    return own._replace(
        alarms=sorted(alarms, key=lambda numbered: numbered[0]),
        has_baseline=any(each.has_baseline for each in (own, *others)),
    )


def _replay_part(paths: Sequence[Path], part: int, parts: int) -> Replayed:
    readers, detector = [RecordsReader(path) for path in paths], RegressionDetector()
    # The detector drops a target's settings when the target is removed, so they are noted here.
    settings: dict[str, AlarmSettings] = {}

    def entries() -> Iterator[Entry]:
        for reader in readers:
            for entry in reader:
                if type(entry) is Started:
                    settings[entry.target] = entry.settings or AlarmSettings()
                yield entry

    numbered = part_of(entries(), part, parts) if parts > 1 else enumerate(entries())
    return Replayed(
        replay_numbered(numbered, detector),
        detector.has_any_baseline(),
        sum(reader.requests for reader in readers),
        list(settings.values()),
        [reader.warning for reader in readers if reader.warning],
    )


def _replay_parts(paths: Sequence[Path], parts: int) -> list[Replayed]:
    """This process takes the first part, and so meets any error in the files itself."""
    import multiprocessing

    context, results = multiprocessing.get_context("fork"), []
    with contextlib.ExitStack() as stack:
        for part in range(1, parts):
            result, sender = context.Pipe(duplex=False)
            worker = context.Process(target=_work, args=(paths, part, parts, result, sender))
            with sender:
                worker.start()
            stack.callback(worker.join)
            stack.callback(worker.kill)
            results.append(stack.enter_context(result))
        own = _replay_part(paths, 0, parts)
        try:
            return [own, *(result.recv() for result in results)]
        except (EOFError, OSError):
            raise UserError("a worker ended without its alarms; try fewer --workers") from None


def _work(
    paths: Sequence[Path], part: int, parts: int, result: "Connection", sender: "Connection"
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the first process ends this one
    result.close()  # or sending would wait for ever if that process has been killed
    with contextlib.suppress(UserError, ChangedGroup, BrokenPipeError):
        sender.send(_replay_part(paths, part, parts))
