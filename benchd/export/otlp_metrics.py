"""The same numbers as /metrics, as OTLP data.

The SDK's own instruments cost more for each value than benchd spends on a whole token.

Counters and histograms are cumulative: each point gives the count since its start time. Whatever
owns a count notes the time when it creates that count, and passes it on as `Point.start_time`.
Comparing one export with the last would not do, since a count can restart and overtake its old
value between two exports. It also means that nothing is remembered here about removed series.
"""

import asyncio
from collections.abc import Iterable
from typing import Any

from opentelemetry.sdk.metrics import Exemplar
from opentelemetry.sdk.metrics import export as otel
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from benchd.core.time_slices import in_slices
from benchd.export.families import BucketCounts, Family, Point

_CUMULATIVE = otel.AggregationTemporality.CUMULATIVE
_UNITS = {
    "seconds": "s",
    "joules": "J",
    "watts": "W",
    "bytes": "By",
    "hertz": "Hz",
    "celsius": "Cel",
}


async def snapshot(
    families: Iterable[Family],
    resource: Resource,
    scope: InstrumentationScope,
    default_start_time: float,
    now: float,
) -> otel.MetricsData:
    """`default_start_time` is for the series that have no start time of their own."""
    by_name: dict[str, tuple[Family, list[Any]]] = {}
    for family in families:
        async for point in in_slices(family.points):
            _, points = by_name.setdefault(family.name, (family, []))
            points.append(_data_point(point, default_start_time, now))
        await asyncio.sleep(0)  # replies may be waiting
    metrics = [_metric(family, points) for family, points in by_name.values()]
    scoped = otel.ScopeMetrics(scope, metrics, scope.schema_url or "")
    return otel.MetricsData([otel.ResourceMetrics(resource, [scoped], "")])


def _metric(family: Family, points: list[Any]) -> otel.Metric:
    data: otel.Sum | otel.Gauge | otel.Histogram = otel.Gauge(points)
    if family.kind == "counter":
        data = otel.Sum(points, _CUMULATIVE, is_monotonic=True)
    elif family.kind == "histogram":
        data = otel.Histogram(points, _CUMULATIVE)
    last_word = family.name.removesuffix("_total").rpartition("_")[2]
    unit = family.unit or _UNITS.get(last_word, "")
    return otel.Metric(family.name, family.help, unit, data)


def _data_point(
    point: Point, default_start_time: float, now: float
) -> otel.NumberDataPoint | otel.HistogramDataPoint:
    labels, value, start_time = point.labels, point.value, point.start_time
    start_ns = _nanoseconds(default_start_time if start_time is None else start_time)
    # The series may have begun during this snapshot, or the clock may have been set back.
    now_ns = max(_nanoseconds(now), start_ns)
    if not isinstance(value, BucketCounts):
        return otel.NumberDataPoint(labels, start_ns, now_ns, value)
    exemplars = [
        Exemplar(
            {}, each.value, _nanoseconds(each.time), int(each.span_id, 16), int(each.trace_id, 16)
        )
        for each in value.exemplars.values()
    ]
    counts = value.counts
    return otel.HistogramDataPoint(
        labels,
        start_ns,
        now_ns,
        sum(counts),
        value.sum,
        counts,
        value.bounds,
        None,
        None,
        exemplars,
    )


def _nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)
