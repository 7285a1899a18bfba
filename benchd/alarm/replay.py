"""Runs the alarm over a recorded stream."""

from collections.abc import Iterable

from msgspec import Struct

from benchd.alarm.active_alarm import Alarm
from benchd.alarm.alarm_events import Place
from benchd.alarm.detector import RegressionDetector
from benchd.core.events import AlarmCleared, AlarmRaised, Ending, Entry, Severity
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


def replay(entries: Iterable[Entry], detector: RegressionDetector | None = None) -> list[PastAlarm]:
    """The alarms in the order in which they were raised, each with its peak and final cause."""
    detector = detector or RegressionDetector()
    raised: list[tuple[Place, Alarm]] = []
    active: dict[Place, int] = {}  # indices into `raised`
    cleared: dict[int, AlarmCleared] = {}
    for entry in entries:
        for event in detector.add(entry):
            place = Place(event.target, event.probe, event.signal)
            if isinstance(event, AlarmRaised):
                # The detector goes on updating this object until the alarm clears.
                alarm = detector.signals_of(event.target, event.probe)[event.signal][0].alarm
                assert alarm is not None
                active[place] = len(raised)
                raised.append((place, alarm))
            elif isinstance(event, AlarmCleared) and place in active:
                cleared[active.pop(place)] = event
    return [_past(place, alarm, cleared.get(index)) for index, (place, alarm) in enumerate(raised)]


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
