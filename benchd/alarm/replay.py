"""Runs the alarm over a recorded stream, or over the share of its targets that one process takes.

Targets affect each other only through their group's baselines. So the stream can be divided by
group, or by target where there is none, and the parts together find just the alarms of the whole.
"""

from collections.abc import Iterable, Iterator

from msgspec import Struct

from benchd.alarm.active_alarm import Alarm
from benchd.alarm.alarm_events import Place
from benchd.alarm.detector import RegressionDetector
from benchd.core.events import AlarmCleared, AlarmRaised, Ending, Entry, Severity
from benchd.core.record import Record
from benchd.core.samples import Sample
from benchd.core.signals import AlarmSignalName


class PastAlarm(Struct, kw_only=True):
    """An alarm that a replay found. Its fields are the keys of `benchd replay --json`."""

    target: str
    probe: str
    signal: AlarmSignalName
    raised_at: float
    onset: float
    # Both are None if it was still active when the records ended.
    cleared_at: float | None = None
    ending: Ending | None = None
    ratio: float  # its sustained peak
    severity: Severity  # the highest that it reached
    cause: str
    since: str | None
    evidence: list[str]
    evidence_period: tuple[float, float] | None


class ChangedGroup(Exception):
    """A target moved to the group of another part, so the stream cannot be divided."""


def replay(entries: Iterable[Entry], detector: RegressionDetector | None = None) -> list[PastAlarm]:
    """The alarms in the order in which they were raised, each with its peak and final cause."""
    numbered = replay_numbered(enumerate(entries), detector or RegressionDetector())
    return [alarm for _, alarm in numbered]


def replay_numbered(
    entries: Iterable[tuple[int, Entry]], detector: RegressionDetector
) -> list[tuple[int, PastAlarm]]:
    """Each alarm comes with the number of the entry that raised it."""
    raised: list[tuple[int, Place, Alarm]] = []
    active: dict[Place, int] = {}  # indices into `raised`
    cleared: dict[int, AlarmCleared] = {}
    for number, entry in entries:
        for event in detector.add(entry):
            place = Place(event.target, event.probe, event.signal)
            if isinstance(event, AlarmRaised):
                # The detector goes on updating this object until the alarm clears.
                alarm = detector.signals_of(event.target, event.probe)[event.signal][0].alarm
                assert alarm is not None
                active[place] = len(raised)
                raised.append((number, place, alarm))
            elif isinstance(event, AlarmCleared) and place in active:
                cleared[active.pop(place)] = event
    return [
        (number, _past(place, alarm, cleared.get(index)))
        for index, (number, place, alarm) in enumerate(raised)
    ]


def part_of(entries: Iterable[Entry], part: int, parts: int) -> Iterator[tuple[int, Entry]]:
    """The entries that one part needs, with their numbers in the whole. Raises ChangedGroup.

    A target's group shows only in its requests, so until its first, every part gets its entries.
    """
    by_owner: dict[tuple[str | None, str | None], int] = {}  # a group or a target, dealt in turn
    by_target: dict[str, int] = {}
    for number, entry in enumerate(entries):
        if isinstance(entry, Record):
            owner = (entry.group, None) if entry.group else (None, entry.target)
            if (its_part := by_owner.get(owner)) is None:
                its_part = by_owner[owner] = by_target.get(entry.target, len(by_owner) % parts)
            if by_target.setdefault(entry.target, its_part) != its_part:
                raise ChangedGroup
        elif not isinstance(entry, Sample):
            its_part = by_target.get(entry.target, part)
        elif len(entry.targets) == 1 and not entry.gpus:
            its_part = by_target.get(entry.targets[0], part)
        else:
            its_part = part  # a part ignores the readings of a target whose probes it lacks
        if its_part == part:
            yield number, entry


def _past(place: Place, alarm: Alarm, cleared: AlarmCleared | None) -> PastAlarm:
    return PastAlarm(
        **place._asdict(),
        raised_at=alarm.raised_at,
        onset=alarm.onset,
        cleared_at=cleared.time if cleared else None,
        ending=cleared.ending if cleared else None,
        ratio=round(alarm.peak_ratio, 3),
        severity=alarm.severity,
        cause=alarm.cause,
        since=alarm.since,
        evidence=alarm.evidence,
        evidence_period=alarm.evidence_period,
    )
