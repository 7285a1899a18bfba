"""What the history holds besides summaries, and the batch in which all of it is written."""

from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct

from benchd.core.events import Ending, Severity
from benchd.core.signals import AlarmSignalName
from benchd.history.summary import Summary

ProbeKey = tuple[str, str]  # the names of a target and of its probe
Time = Annotated[float, Meta(ge=0, lt=1e11)]

EventKind = Literal[
    "daemon_started",
    "daemon_stopped",
    "detected",
    "new_version",
    "new_model",
    "restart",
    "removed",
    "baseline_accepted",
    "state",
]


class AlarmRow(Struct, frozen=True, kw_only=True):
    """An alarm as it was last seen. Its target, probe, signal and onset identify it."""

    target: str
    probe: str
    signal: AlarmSignalName
    onset: Time
    seen_at: Time  # when it cleared, if it has an `ending`
    ending: Ending | None = None
    ratio: float  # its sustained peak
    severity: Severity
    cause: str
    since: str | None = None
    evidence: tuple[str, ...] = ()
    evidence_period: tuple[float, float] | None = None


class EventRow(Struct, frozen=True, kw_only=True):
    """Something that happened to a probe, to a whole target, or else to the daemon."""

    time: Time
    target: str = ""
    probe: str = ""
    kind: EventKind
    state: str | None = None  # the probe's new state, for the kind `state`
    text: str


class FailureRow(Struct, kw_only=True):
    """Requests of one probe that failed in the same way."""

    target: str
    probe: str
    outcome: str
    error: str
    first: Time
    last: Time
    count: int


class Interval(NamedTuple):
    """A probe's summary of the interval that begins at `start`."""

    key: ProbeKey
    start: int
    summary: Summary


class Batch(Struct):
    """What is waiting to be written, the oldest first."""

    intervals: list[Interval] = []
    alarms: list[AlarmRow] = []
    events: list[EventRow] = []
    failures: list[FailureRow] = []

    def __bool__(self) -> bool:
        return bool(self.intervals or self.alarms or self.events or self.failures)

    def followed_by(self, later: "Batch", limit: int) -> "Batch":
        """Both batches, with at most the newest `limit` rows of each kind."""
        return Batch(
            (self.intervals + later.intervals)[-limit:],
            (self.alarms + later.alarms)[-limit:],
            (self.events + later.events)[-limit:],
            (self.failures + later.failures)[-limit:],
        )
