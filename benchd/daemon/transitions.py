"""Decides what in the record stream is worth a log line. Pure."""

from collections import defaultdict
from collections.abc import Iterator
from logging import INFO, WARNING

from benchd.alarm.description import describe
from benchd.core.events import (
    AlarmCleared,
    AlarmRaised,
    BaselineAccepted,
    Detected,
    Entry,
    Event,
    Paused,
    Removed,
    Restart,
    Resumed,
    ServerEvent,
)
from benchd.core.record import Outcome, Record
from benchd.core.samples import Sample
from benchd.daemon.pauses import pause_words

IN_A_ROW = 3
# What fails again, or in another way, may be flapping: say so once a minute at most.
QUIET_SECONDS = 60.0


class Health:
    def __init__(self) -> None:
        self.state: str | None = None  # `ok`, or how it fails
        self._against = 0
        self._last_was_ok = False
        self._failed_at: float | None = None

    def changes_to(self, state: str, now: float) -> bool:
        ok = state == "ok"
        run = self._against if ok == self._last_was_ok else 0
        self._against, self._last_was_ok = 0 if state == self.state else run + 1, ok
        if self.state is not None and self._against < IN_A_ROW:
            return False
        if not ok:
            if self._failed_at is not None and now - self._failed_at < QUIET_SECONDS:
                return False
            self._failed_at = now
        self.state, self._against = state, 0
        return True


class TransitionLogger:
    def __init__(self) -> None:
        self._probes: dict[tuple[str, str], Health] = defaultdict(Health)
        self._sources: dict[tuple[str, str], Health] = defaultdict(Health)

    def lines(self, entry: Entry, now: float) -> Iterator[tuple[int, str]]:
        """Each with its logging level."""
        if isinstance(entry, Record):
            yield from self._of_request(entry, now)
        elif isinstance(entry, Sample):
            yield from self._of_sample(entry, now)
        else:
            if isinstance(entry, Removed):
                self._probes.pop((entry.target, entry.probe or ""), None)
                for source in () if entry.probe else ("server", "energy"):
                    self._sources.pop((entry.target, source), None)
            yield from _of_event(entry)

    def _of_request(self, record: Record, now: float) -> Iterator[tuple[int, str]]:
        health, name = self._probes[record.target, record.probe], f"{record.target}/{record.probe}"
        if record.outcome is not Outcome.CANCELLED and health.changes_to(record.outcome, now):
            if record.outcome.failed:
                yield WARNING, f"{name} is failing ({record.outcome}): {record.error}"
            else:
                yield INFO, f"{name} is up"

    def _of_sample(self, sample: Sample, now: float) -> Iterator[tuple[int, str]]:
        what = "its energy" if sample.source == "energy" else "its own metrics"
        for target in sample.targets:
            health = self._sources[target, sample.source]
            first = health.state is None
            if health.changes_to("failing" if sample.error else "ok", now):
                if sample.error:
                    yield WARNING, f"{target}: cannot read {what} from {sample.error}"
                elif not first:
                    yield INFO, f"{target}: can read {what} again"


def _of_event(event: Event) -> Iterator[tuple[int, str]]:
    if isinstance(event, ServerEvent):
        server = f"{event.backend} {event.version}".strip()
        verb = "is" if isinstance(event, Detected) else "is now"
        yield INFO, f"{event.target} {verb} {server}, serving {event.model}"
    elif isinstance(event, Restart):
        yield INFO, f"{event.target} has restarted"
    elif isinstance(event, Removed) and not event.probe:
        yield INFO, f"{event.target} is no longer a target"
    elif isinstance(event, Paused):
        yield INFO, f"{event.target}/{event.probe} is paused {pause_words(event.until)}"
    elif isinstance(event, Resumed):
        yield INFO, f"{event.target}/{event.probe} is resumed"
    elif isinstance(event, BaselineAccepted):
        yield INFO, f"{event.target}/{event.probe}: its latency now is accepted as its baseline"
    elif isinstance(event, AlarmCleared):
        yield (
            INFO,
            f"{event.target}/{event.probe}: the {str(event.signal).upper()} alarm has cleared",
        )
    elif isinstance(event, AlarmRaised):
        what = describe(event.signal, event.ratio, event.cause, event.since, event.evidence)
        yield WARNING, f"{event.target}/{event.probe}: {what}"
