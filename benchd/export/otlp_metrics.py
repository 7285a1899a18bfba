"""The same numbers as /metrics, as OTLP data.

The SDK's own instruments cost more for each value than benchd spends on a whole token.
"""

import asyncio
import time
from collections.abc import Iterable
from typing import Any

from opentelemetry.sdk.metrics import Exemplar
from opentelemetry.sdk.metrics import export as otel
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from benchd.export.families import Buckets, Family, Point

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
    families: Iterable[Family], resource: Resource, scope: InstrumentationScope, since_ns: int
) -> otel.MetricsData:
    now = max(time.time_ns(), since_ns)
    found: dict[str, tuple[Family, list[Any]]] = {}
    for family in families:
        for point in family.points:
            found.setdefault(family.name, (family, []))[1].append(_point(point, since_ns, now))
        await asyncio.sleep(0)  # replies may be waiting
    metrics = [_metric(family, points) for family, points in found.values()]
    scoped = otel.ScopeMetrics(scope, metrics, scope.schema_url or "")
    return otel.MetricsData([otel.ResourceMetrics(resource, [scoped], "")])


def _metric(family: Family, points: list[Any]) -> otel.Metric:
    data: otel.Sum | otel.Gauge | otel.Histogram = otel.Gauge(points)
    if family.kind == "counter":
        data = otel.Sum(points, _CUMULATIVE, is_monotonic=True)
    elif family.kind == "histogram":
        data = otel.Histogram(points, _CUMULATIVE)
    unit = family.unit or _UNITS.get(family.name.removesuffix("_total").rpartition("_")[2], "")
    return otel.Metric(family.name, family.help, unit, data)


def _point(point: Point, since: int, now: int) -> otel.NumberDataPoint | otel.HistogramDataPoint:
    labels, value = point
    if not isinstance(value, Buckets):
        return otel.NumberDataPoint(labels, since, now, value)
    exemplars = [
        Exemplar(
            {}, seen.value, round(seen.time * 1e9), int(seen.span_id, 16), int(seen.trace_id, 16)
        )
        for seen in value.exemplars.values()
    ]
    counts = list(value.counts)
    return otel.HistogramDataPoint(
        labels, since, now, sum(counts), value.sum, counts, value.bounds, None, None, exemplars
    )
