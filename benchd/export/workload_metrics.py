"""The metrics that only some probes have: of conversations, the cache, grammars and batches.

The probe's settings decide which of them exist, so that each starts at zero.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, get_args

from benchd.config.probe import ProbeConfig
from benchd.core.constraints import is_constrained
from benchd.core.events import ConversationEnding
from benchd.core.record import Outcome, Record
from benchd.core.signals import SIGNALS, TURN_KINDS, Signal, turn_kind
from benchd.export.families import BucketCounts, Buckets, Family, Point

CONVERSATIONS = "benchd_conversations_total"
TURN_INPUT, TURN_CACHED = "benchd_turn_input_tokens_total", "benchd_turn_cached_tokens_total"
CACHED, INPUTS = "benchd_cached_tokens_total", "benchd_inputs_total"
INCOMPLETE = "benchd_incomplete_requests_total"

_COUNTERS = {
    CONVERSATIONS: "Conversations that have ended, by how they ended.",
    TURN_INPUT: "Prompt tokens of the first and of the later turns of conversations.",
    TURN_CACHED: "Prompt tokens of first and of later turns that the server reported as cached.",
    CACHED: "Prompt tokens that the server reported as cached.",
    INPUTS: "Texts that successful requests embedded or scored.",
    INCOMPLETE: "Answers that the length limit ended before their schema or tool call did.",
}
_LABELS = {CONVERSATIONS: "ending"}  # any other metric that has a label has `turn`

_Series = tuple[str, str | None]  # the metric's name, and its label's value if it has one


def turn_metric(signal: Signal) -> str:
    return f"benchd_turn_{signal.field}"


class WorkloadSnapshot(NamedTuple):
    """A copy of one probe's series at one moment, with the time at which each began."""

    labels: dict[str, str]
    series: dict[str, list[tuple[str | None, int | BucketCounts, float]]]  # by the metric's name


class WorkloadMetrics:
    """The optional series of one probe."""

    def __init__(self) -> None:
        self._counts: dict[_Series, int] = {}
        self._histograms: dict[_Series, Buckets] = {}
        self._start_times: dict[_Series, float] = {}

    def configure(self, probe: ProbeConfig, now: float) -> None:
        """A series that the probe had before an edit goes on counting."""
        self._counts = {key: self._counts.get(key, 0) for key in _counters_of(probe)}
        self._histograms = {
            key: self._histograms.get(key) or Buckets(signal.buckets)
            for signal in SIGNALS.values()
            if probe.converses and (probe.stream or not signal.needs_stream)
            for key in ((turn_metric(signal), turns) for turns in TURN_KINDS)
        }
        keys = *self._counts, *self._histograms
        self._start_times = {key: self._start_times.get(key, now) for key in keys}

    def add(self, record: Record, exemplar: tuple[float, str, str] | None) -> None:
        if not self._counts:
            return
        self._count(CACHED, None, record.cached_tokens)
        self._count(INCOMPLETE, None, record.incomplete)
        if record.outcome is Outcome.OK:
            self._count(INPUTS, None, record.inputs)
        if turns := turn_kind(record):
            self._count(TURN_INPUT, turns, record.input_tokens)
            self._count(TURN_CACHED, turns, record.cached_tokens)
            for signal in SIGNALS.values():
                if buckets := self._histograms.get((turn_metric(signal), turns)):
                    buckets.add(signal.read(record), exemplar)

    def end_conversation(self, ending: ConversationEnding) -> None:
        self._count(CONVERSATIONS, ending, 1)

    def snapshot(self, labels: dict[str, str]) -> WorkloadSnapshot | None:
        if not self._start_times:
            return None
        values: dict[_Series, int | BucketCounts] = {**self._counts}
        values |= {key: buckets.snapshot() for key, buckets in self._histograms.items()}
        snapshot = WorkloadSnapshot(labels, {})
        for (name, label), value in values.items():
            snapshot.series.setdefault(name, []).append(
                (label, value, self._start_times[name, label])
            )
        return snapshot

    def _count(self, name: str, label: str | None, amount: int | None) -> None:
        if amount and (name, label) in self._counts:
            self._counts[name, label] += amount


def _counters_of(probe: ProbeConfig) -> Iterator[_Series]:
    if not probe.generates:
        yield INPUTS, None
        return
    if probe.converses:
        yield from ((CONVERSATIONS, ending) for ending in get_args(ConversationEnding))
        yield from ((name, turns) for name in (TURN_INPUT, TURN_CACHED) for turns in TURN_KINDS)
    if probe.converses or probe.prefix_tokens or probe.system or probe.warm_system or probe.repeat:
        yield CACHED, None
    if probe.dataset or is_constrained(probe.extra):  # any row may have a schema
        yield INCOMPLETE, None


def workload_families(probes: Iterable[WorkloadSnapshot]) -> Iterator[Family]:
    """It reads `probes` once for each family."""
    for name, help_text in _COUNTERS.items():
        yield Family(name, "counter", help_text, _points(probes, name))
    for signal in SIGNALS.values():
        help_text = f"{signal.help} The first and the later turns of conversations are apart."
        yield Family(
            turn_metric(signal), "histogram", help_text, _points(probes, turn_metric(signal))
        )


def _points(probes: Iterable[WorkloadSnapshot], name: str) -> Iterator[Point]:
    for labels, series in probes:
        for label, value, start_time in series.get(name, ()):
            own = {_LABELS.get(name, "turn"): label} if label else {}
            yield Point({**labels, **own}, value, start_time)
