"""Runs the alarm over a history."""

from collections.abc import Iterable

from msgspec import Struct

from benchd.alarm.detector import RegressionDetector
from benchd.core.events import (
    AlarmRaised,
    Entry,
)
from benchd.core.signals import SignalName


class PastAlarm(Struct, kw_only=True):
    target: str
    probe: str
    signal: SignalName
    raised_at: float
    onset: float
    cleared_at: float | None = None
    ratio: float
    cause: str
    since: str | None
    evidence: list[str]


def replay(entries: Iterable[Entry], watch: RegressionDetector | None = None) -> list[PastAlarm]:
    """Each alarm as it last stood."""
    watch, raised, cleared = watch or RegressionDetector(), [], {}
    for entry in entries:
        for event in watch.add(entry):
            key = event.target, event.probe, event.signal
            if isinstance(event, AlarmRaised):
                alarm = watch.view(*key)[0].alarm
                assert alarm is not None
                raised.append((key, alarm))
            else:
                cleared[key, event.onset] = event.time
    return [
        PastAlarm(
            target=key[0],
            probe=key[1],
            signal=key[2],
            raised_at=alarm.raised_at,
            onset=alarm.onset,
            cleared_at=cleared.get((key, alarm.onset)),
            ratio=round(alarm.ratio, 3),
            cause=alarm.cause,
            since=alarm.since,
            evidence=alarm.evidence,
        )
        for key, alarm in raised
    ]
