"""The /metrics page, in pieces so small that rendering one never delays a measurement."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from prometheus_client import PROCESS_COLLECTOR, Metric
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector
from prometheus_client.samples import Exemplar, Sample
from prometheus_client.utils import floatToGoString

from benchd.export.series import Buckets, Family, Point

SAMPLES_A_PIECE = 50
_END = b"# EOF\n"


class _Collected(NamedTuple):
    metrics: list[Metric]

    def collect(self) -> list[Metric]:
        return self.metrics


def render(families: Iterable[Family], accept: str) -> tuple[str, Iterator[bytes]]:
    """The content type that suits the Accept header, and the page."""
    encode, content_type = choose_encoder(accept)
    return content_type, _pieces(families, encode)


def _pieces(families: Iterable[Family], encode: Callable[[Collector], bytes]) -> Iterator[bytes]:
    for family in families:
        name = family.name.removesuffix("_total") if family.kind == "counter" else family.name
        metric = Metric(name, family.help, family.kind)
        head = encode(_Collected([metric])).removesuffix(_END)
        samples = (sample for point in family.points for sample in _samples(family.name, point))
        first = True
        while piece := list(itertools.islice(samples, SAMPLES_A_PIECE)):
            metric.samples = piece
            text = encode(_Collected([metric])).removesuffix(_END)
            yield text if first else text.removeprefix(head)
            first = False
    yield encode(PROCESS_COLLECTOR)


def _samples(name: str, point: Point) -> list[Sample]:
    labels, value = {key: str(text) for key, text in point[0].items()}, point[1]
    if not isinstance(value, Buckets):
        return [Sample(name, labels, value)]
    exemplars = {
        bucket: Exemplar(
            {"trace_id": seen.trace_id, "span_id": seen.span_id}, seen.value, seen.time
        )
        for bucket, seen in value.exemplars.items()
    }
    totals = list(itertools.accumulate(value.counts))
    bounds = [*map(floatToGoString, value.bounds), "+Inf"]
    return [
        *(
            Sample(f"{name}_bucket", {**labels, "le": bound}, totals[i], None, exemplars.get(i))
            for i, bound in enumerate(bounds)
        ),
        Sample(f"{name}_count", labels, totals[-1]),
        Sample(f"{name}_sum", labels, value.sum),
    ]
