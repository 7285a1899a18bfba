"""Runs the alarm over a recorded stream."""

from collections.abc import Iterable

from msgspec import Struct

from benchd.alarm.detector import RegressionDetector
from benchd.core.events import AlarmRaised, Entry
from benchd.core.signals import SignalName


class PastAlarm(Struct, kw_only=True):
    """An alarm that a replay found. Its fields are the keys of `benchd replay --json`."""

    target: str
    probe: str
    signal: SignalName
    raised_at: float
    onset: float
    cleared_at: float | None = None  # None if it was still active when the records ended
    ratio: float
    cause: str
    since: str | None
    evidence: list[str]


def replay(entries: Iterable[Entry], detector: RegressionDetector | None = None) -> list[PastAlarm]:
    """The alarms in the order in which they were raised, each with its final ratio and cause."""
    detector = detector or RegressionDetector()
    raised, cleared_at = [], {}
    for entry in entries:
        for event in detector.add(entry):
            key = event.target, event.probe, event.signal
            if isinstance(event, AlarmRaised):
                # The detector goes on updating this object until the alarm clears.
                signal_detector, _ = detector.lookup(*key)
                assert signal_detector.alarm is not None
                raised.append((key, signal_detector.alarm))
            else:
                cleared_at[key, event.onset] = event.time
    return [
        PastAlarm(
            target=target,
            probe=probe,
            signal=signal,
            raised_at=alarm.raised_at,
            onset=alarm.onset,
            cleared_at=cleared_at.get(((target, probe, signal), alarm.onset)),
            ratio=round(alarm.ratio, 3),
            cause=alarm.cause,
            since=alarm.since,
            evidence=alarm.evidence,
        )
        for (target, probe, signal), alarm in raised
    ]
