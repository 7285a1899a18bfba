"""Turns what happens to an alarm into the events of the record stream."""

from typing import Any, NamedTuple

from benchd.alarm.active_alarm import Alarm
from benchd.core.events import AlarmChanged, AlarmCleared, AlarmEvent, AlarmRaised, Ending
from benchd.core.signals import AlarmSignalName


class Place(NamedTuple):
    """Whose alarm it is."""

    target: str
    probe: str
    signal: AlarmSignalName


class Snapshot(NamedTuple):
    """An alarm, and those of its facts whose change is an event."""

    alarm: Alarm
    facts: tuple[object, ...]


def snapshot(alarm: Alarm | None) -> Snapshot | None:
    if alarm is None:
        return None
    return Snapshot(alarm, (alarm.severity, alarm.cause, alarm.since, alarm.inherited))


def change(
    place: Place, before: Snapshot | None, alarm: Alarm | None, now: float
) -> list[AlarmEvent]:
    """The event, if there is one, that leads from `before` to `alarm`."""
    after = snapshot(alarm)
    if after is None:
        return [cleared(place, before.alarm, "recovered", now)] if before else []
    if before and before.facts == after.facts:
        return []
    kind = AlarmChanged if before else AlarmRaised
    return [kind(ratio=round(after.alarm.ratio, 3), **_fields(place, after.alarm, now))]


def cleared(place: Place, alarm: Alarm, ending: Ending, now: float) -> AlarmCleared:
    ratio = round(alarm.peak_ratio, 3)
    return AlarmCleared(ratio=ratio, ending=ending, **_fields(place, alarm, now))


def _fields(place: Place, alarm: Alarm, now: float) -> dict[str, Any]:
    return place._asdict() | {
        "time": now,
        "onset": alarm.onset,
        "severity": alarm.severity,
        "cause": alarm.cause,
        "since": alarm.since,
        "evidence": tuple(alarm.evidence),
        "evidence_period": alarm.evidence_period,
    }
