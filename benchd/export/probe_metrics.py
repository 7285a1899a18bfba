"""The metrics that come from a probe's requests."""

import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Literal, NamedTuple

from benchd.core.record import Outcome, Record, SkipReason
from benchd.core.signals import SIGNALS
from benchd.export.families import BucketCounts, Buckets, Family, Lazy, Point
from benchd.export.workload_metrics import WorkloadMetrics, WorkloadSnapshot, workload_families

GAP_BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 1.0, 5.0)
OVERHEAD_BOUNDS = (0.001, 0.0025, 0.01, 0.05, 0.25, 1.0)


class _Metric(NamedTuple):
    kind: Literal["counter", "gauge", "histogram"]
    help: str
    label: str = ""  # for a counter that has a series for each value of one more label
    label_values: tuple[str, ...] = ()


_METRICS = {
    "benchd_requests_total": _Metric(
        "counter", "Completed requests, by outcome.", "outcome", tuple(map(str, Outcome))
    ),
    "benchd_skipped_requests_total": _Metric(
        "counter",
        "Requests that were scheduled but not sent, by reason.",
        "reason",
        tuple(map(str, SkipReason)),
    ),
    "benchd_good_requests_total": _Metric(
        "counter", "Requests that succeeded and met the probe's service level objective (SLO)."
    ),
    "benchd_late_requests_total": _Metric(
        "counter", "Requests that benchd itself sent or read late."
    ),
    "benchd_buffered_requests_total": _Metric(
        "counter", "Streamed responses whose output was held back and came in bursts, with no TPOT."
    ),
    "benchd_input_tokens_total": _Metric(
        "counter", "Prompt tokens sent, as counted by the server or by the probe's tokenizer."
    ),
    "benchd_output_tokens_total": _Metric("counter", "Generated tokens received."),
    "benchd_in_flight_requests": _Metric("gauge", "Requests that have started and not yet ended."),
    "benchd_last_success_timestamp_seconds": _Metric(
        "gauge", "Unix time at which the last successful request ended."
    ),
    "benchd_paused": _Metric(
        "gauge", "1 while the probe is paused or outside its active hours, otherwise 0."
    ),
    "benchd_pause_expiry_timestamp_seconds": _Metric(
        "gauge", "Unix time at which a pause set with `benchd pause` or the API ends."
    ),
    **{signal.metric: _Metric("histogram", signal.help) for signal in SIGNALS.values()},
    "benchd_chunk_gap_seconds": _Metric(
        "histogram", "Seconds between consecutive chunks of output in a streamed reply."
    ),
    "benchd_connect_seconds": _Metric(
        "histogram", "Seconds spent on DNS resolution, connecting and the TLS handshake."
    ),
    "benchd_schedule_lag_seconds": _Metric(
        "histogram", "Seconds from a request's scheduled time until benchd started it."
    ),
}

_IN_ORDER = operator.itemgetter(*_METRICS)

# A tuple has the count for each of the metric's `label_values`.
_Value = float | BucketCounts | tuple[int, ...] | None


class ProbeSnapshot(NamedTuple):
    """A copy of one probe's values at one moment."""

    labels: dict[str, str]
    start_time: float
    values: tuple[_Value, ...]  # in the order of _METRICS
    workload: WorkloadSnapshot | None


class ProbeMetrics:
    """The counters, gauges and histograms of one probe, counted from `start_time`."""

    def __init__(
        self, labels: dict[str, str], in_flight: Callable[[], int], start_time: float
    ) -> None:
        self._labels, self._in_flight, self._start_time = labels, in_flight, start_time
        self.workload = WorkloadMetrics()
        self._requests = dict.fromkeys(Outcome, 0)
        self._skipped = dict.fromkeys(SkipReason, 0)
        self._good = self._late = self._buffered = self._input_tokens = self._output_tokens = 0
        self._last_success: float | None = None
        self._paused = False
        self._paused_until: float | None = None
        self._signals = [Buckets(signal.buckets) for signal in SIGNALS.values()]
        self._chunk_gap = Buckets(GAP_BOUNDS)
        self._connect, self._lag = Buckets(OVERHEAD_BOUNDS), Buckets(OVERHEAD_BOUNDS)

    def continue_as(self, labels: dict[str, str], in_flight: Callable[[], int]) -> None:
        """Carries the counts over to a probe that has replaced this one under the same name."""
        self._labels, self._in_flight = labels, in_flight

    def add(self, record: Record) -> None:
        self._requests[record.outcome] += 1
        self._good += bool(record.good)
        self._late += bool(record.late)
        self._buffered += record.buffered
        self._input_tokens += record.input_tokens or 0
        self._output_tokens += record.output_tokens or 0
        self._lag.add(record.lag_seconds)
        self._connect.add(record.connect_seconds)
        detail = record.detail
        if not (detail and record.outcome.timed):
            self.workload.add(record, None)
            return
        ended = record.time + detail.ended_after
        trace_id, span_id = record.trace_id, detail.span_id
        exemplar = (ended, trace_id, span_id) if trace_id and span_id else None
        self.workload.add(record, exemplar)
        for signal, buckets in zip(SIGNALS.values(), self._signals, strict=True):
            buckets.add(signal.read(record), exemplar)
        self._chunk_gap.add_all(detail.chunk_gaps, detail.gap_weight)
        if record.outcome is Outcome.OK:
            self._last_success = ended

    def add_skipped(self, reason: SkipReason, count: int) -> None:
        self._skipped[reason] += count

    def pause(self, until: float | None) -> None:
        self._paused, self._paused_until = True, until

    def resume(self) -> None:
        self._paused, self._paused_until = False, None

    def snapshot(self) -> ProbeSnapshot:
        values: dict[str, _Value] = {
            "benchd_requests_total": tuple(self._requests.values()),
            "benchd_skipped_requests_total": tuple(self._skipped.values()),
            "benchd_good_requests_total": self._good,
            "benchd_late_requests_total": self._late,
            "benchd_buffered_requests_total": self._buffered,
            "benchd_input_tokens_total": self._input_tokens,
            "benchd_output_tokens_total": self._output_tokens,
            "benchd_in_flight_requests": self._in_flight(),
            "benchd_last_success_timestamp_seconds": self._last_success,
            "benchd_paused": int(self._paused),
            "benchd_pause_expiry_timestamp_seconds": self._paused_until,
            "benchd_chunk_gap_seconds": self._chunk_gap.snapshot(),
            "benchd_connect_seconds": self._connect.snapshot(),
            "benchd_schedule_lag_seconds": self._lag.snapshot(),
        }
        for signal, buckets in zip(SIGNALS.values(), self._signals, strict=True):
            values[signal.metric] = buckets.snapshot()
        return ProbeSnapshot(
            self._labels, self._start_time, _IN_ORDER(values), self.workload.snapshot(self._labels)
        )


def probe_families(snapshots: Iterable[ProbeSnapshot]) -> Iterator[Family]:
    """Read their points in this order."""
    workloads: list[WorkloadSnapshot] = []

    def noting_workloads() -> Iterator[ProbeSnapshot]:
        for snapshot in snapshots:
            if snapshot.workload:
                workloads.append(snapshot.workload)
            yield snapshot

    probes = Lazy(noting_workloads())
    for index, (name, metric) in enumerate(_METRICS.items()):
        read = probes.draining() if index == len(_METRICS) - 1 else probes
        yield Family(name, metric.kind, metric.help, _points(read, index, metric))
    yield from workload_families(workloads)


def _points(probes: Iterable[ProbeSnapshot], index: int, metric: _Metric) -> Iterator[Point]:
    for labels, start_time, values, _ in probes:
        value = values[index]
        if isinstance(value, tuple):
            for label_value, count in zip(metric.label_values, value, strict=True):
                yield Point({**labels, metric.label: label_value}, count, start_time)
        elif value is not None:
            yield Point(labels, value, start_time)
