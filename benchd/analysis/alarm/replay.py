"""Runs the alarm over a history."""

from collections.abc import Iterable

from msgspec import Struct

from benchd.analysis.alarm.watch import Watch
from benchd.record import Entry, Signal


class PastAlarm(Struct, kw_only=True):
    target: str
    probe: str
    signal: Signal
    raised_at: float
    onset: float
    cleared_at: float | None = None
    ratio: float
    cause: str
    since: str | None
    evidence: list[str]


def replay(entries: Iterable[Entry], watch: Watch | None = None) -> list[PastAlarm]:
    """Each alarm as it last stood."""
    watch, raised, cleared = watch or Watch(), [], {}
    for entry in entries:
        for event in watch.add(entry):
            assert event.probe is not None and event.signal
            key = event.target, event.probe, event.signal
            if event.event == "alarm_raised":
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
