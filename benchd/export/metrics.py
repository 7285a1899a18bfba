"""benchd's metrics, kept up to date from the record stream."""

import copy
import platform
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

from benchd import __version__
from benchd.config.target import TargetConfig
from benchd.core.events import (
    Entry,
    Event,
    NewModel,
    NewVersion,
    Paused,
    Removed,
    Restart,
    Resumed,
    ServerEvent,
    Skipped,
)
from benchd.core.record import Outcome, Record, SkipReason
from benchd.core.samples import Sample
from benchd.core.signals import SIGNALS
from benchd.export.families import Buckets, Family, Point
from benchd.export.scrape_metrics import ScrapeMetrics
from benchd.scrape.cost import EnergyCosts

GAP_BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 1.0, 5.0)
OVERHEAD_BOUNDS = (0.001, 0.0025, 0.01, 0.05, 0.25, 1.0)


class ProbeMetrics:
    def __init__(self) -> None:
        self.labels: dict[str, str] = {}
        self.requests = dict.fromkeys(Outcome, 0)
        self.skipped = dict.fromkeys(SkipReason, 0)
        self.good = self.late = self.input_tokens = self.output_tokens = 0
        self.last_success: float | None = None
        self.paused = 0
        self.paused_until: float | None = None
        self.signals = {name: Buckets(signal.buckets) for name, signal in SIGNALS.items()}
        self.chunk_gap = Buckets(GAP_BOUNDS)
        self.connect, self.lag = Buckets(OVERHEAD_BOUNDS), Buckets(OVERHEAD_BOUNDS)
        self.count_in_flight: Callable[[], int] = int

    def snapshot(self) -> dict[str, Any]:
        values = {name: copy.copy(value) for name, value in vars(self).items()}
        values |= {name: copy.copy(buckets) for name, buckets in self.signals.items()}
        return values | {"in_flight": self.count_in_flight()}

    def add(self, record: Record) -> None:
        self.requests[record.outcome] += 1
        self.good += bool(record.good)
        self.late += bool(record.late)
        self.input_tokens += record.input_tokens or 0
        self.output_tokens += record.output_tokens or 0
        self.lag.add(record.lag_seconds)
        self.connect.add(record.connect_seconds)
        detail = record.detail
        if not (detail and record.outcome.timed):
            return
        ended = record.time + detail.ended_after
        trace_id, span_id = record.trace_id, detail.span_id
        exemplar = (ended, trace_id, span_id) if trace_id and span_id else None
        for name, signal in SIGNALS.items():
            self.signals[name].add(signal.read(record), exemplar)
        self.chunk_gap.add_all(detail.chunk_gaps)
        if record.outcome is Outcome.OK:
            self.last_success = ended


# The name after `benchd_`, the attribute of ProbeMetrics, any further label, and the help text.
_SPLIT_COUNTERS = (
    ("requests_total", "requests", "outcome", "Requests by how they ended."),
    ("skipped_requests_total", "skipped", "reason", "Planned requests that were not sent."),
)
_COUNTERS = (
    ("good_requests_total", "good", "Requests that were ok and within every SLO bound."),
    ("late_requests_total", "late", "Requests for which benchd itself was late."),
    ("input_tokens_total", "input_tokens", "Prompt tokens, where the server counts them."),
    ("output_tokens_total", "output_tokens", "Generated tokens received."),
)
_GAUGES = (
    ("in_flight_requests", "in_flight", "Requests open now."),
    ("last_success_timestamp_seconds", "last_success", "When a request last ended ok."),
    ("paused", "paused", "Whether the probe is paused, by an order or outside its active hours."),
    ("pause_expiry_timestamp_seconds", "paused_until", "When a pause that was ordered ends."),
)
_HISTOGRAMS = (
    *((s.metric.removeprefix("benchd_"), s.name, s.help) for s in SIGNALS.values()),
    ("chunk_gap_seconds", "chunk_gap", "Time between chunks of output."),
    ("connect_seconds", "connect", "Time to resolve, connect and set up TLS."),
    ("schedule_lag_seconds", "lag", "How long after its planned time benchd began a request."),
)
_BY_KIND: Mapping[Literal["counter", "gauge", "histogram"], tuple[tuple[str, str, str], ...]] = {
    "counter": _COUNTERS,
    "gauge": _GAUGES,
    "histogram": _HISTOGRAMS,
}


_CHANGES = ("restart", "new_version", "new_model")


class Metrics:
    def __init__(self) -> None:
        self.dropped: dict[str, Callable[[], int]] = {}
        self.more: Callable[[], list[Family]] = list
        self.detected: dict[str, ServerEvent] = {}
        self.costs = EnergyCosts()
        self._probes: dict[tuple[str, str | None], ProbeMetrics] = {}
        self._labels: dict[str, dict[str, str]] = {}
        self._changes: dict[str, Counter[str]] = {}
        self._telemetry = ScrapeMetrics(self.costs)

    def add_probe(self, target: TargetConfig, probe: str, in_flight: Callable[[], int]) -> None:
        """One that is already known by that name keeps its counts."""
        labels = self._labels[target.name] = target.series_labels
        self._changes.setdefault(target.name, Counter())
        own = self._probes.setdefault((target.name, probe), ProbeMetrics())
        own.labels, own.count_in_flight = {**labels, "probe": probe}, in_flight

    def forget_readings(self, target: str) -> None:
        """A server that is not read any more must not seem to stand still."""
        self._telemetry.forget(target)

    def add(self, entry: Entry) -> None:
        self.costs.add(entry)
        if isinstance(entry, Record):
            self._probes[entry.target, entry.probe].add(entry)
        elif isinstance(entry, Sample):
            self._telemetry.add(entry)
        else:
            self._add_event(entry)

    def _add_event(self, event: Event) -> None:
        match event:
            case Skipped():
                self._probes[event.target, event.probe].skipped[event.reason] += event.count
            case Paused():
                own = self._probes[event.target, event.probe]
                own.paused, own.paused_until = 1, event.until
            case Resumed():
                own = self._probes[event.target, event.probe]
                own.paused, own.paused_until = 0, None
            case Removed(probe=None):
                del self._labels[event.target], self._changes[event.target]
                self.detected.pop(event.target, None)
                self.forget_readings(event.target)
            case Removed():
                del self._probes[event.target, event.probe]
            case Restart() | NewVersion() | NewModel():
                self._changes[event.target][event.name] += 1
        if isinstance(event, ServerEvent):
            self.detected[event.target] = event

    def families(self) -> Iterator[Family]:
        # Readers take their time, and a probe's series must all tell of the same requests.
        probes = [probe.snapshot() for probe in self._probes.values()]
        for name, attribute, label, about in _SPLIT_COUNTERS:
            yield Family(f"benchd_{name}", "counter", about, _split(probes, attribute, label))
        for kind, rows in _BY_KIND.items():
            for name, attribute, about in rows:
                points = [(p["labels"], p[attribute]) for p in probes if p[attribute] is not None]
                yield Family(f"benchd_{name}", kind, about, points)
        yield Family(
            "benchd_target_info", "gauge", "What the server says it is.", list(self._info())
        )
        changes = [
            ({**labels, "event": event}, self._changes[target][event])
            for target, labels in self._labels.items()
            for event in _CHANGES
        ]
        yield Family("benchd_target_events_total", "counter", "Changes of the server.", changes)
        yield from self._telemetry.families(self._labels)
        yield from self.more()
        dropped = [({"output": output}, count()) for output, count in self.dropped.items()]
        about = "Traces, metric exports and records that could not be delivered."
        yield Family("benchd_export_dropped_total", "counter", about, dropped)
        build = {"version": __version__, "python": platform.python_version()}
        yield Family("benchd_build_info", "gauge", "benchd's own version.", [(build, 1)])

    def _info(self) -> Iterator[Point]:
        for target, seen in self.detected.items():
            facts = {"backend": seen.backend, "model": seen.model, "version": seen.version}
            yield {**self._labels[target], **{k: v for k, v in facts.items() if v}}, 1


def _split(probes: list[dict[str, Any]], attribute: str, label: str) -> Iterator[Point]:
    for probe in probes:
        for key, count in probe[attribute].items():
            yield {**probe["labels"], label: str(key)}, count
