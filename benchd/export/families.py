"""Metrics in a form that Prometheus and OTLP are both rendered from."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple


class Exemplar(NamedTuple):
    value: float
    time: float
    trace_id: str
    span_id: str


class Buckets:
    """A histogram with fixed upper bounds. The last count is for values above them all."""

    __slots__ = ("bounds", "counts", "exemplars", "sum")

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0
        self.exemplars: dict[int, Exemplar] = {}

    def add(self, value: float | None, exemplar: tuple[float, str, str] | None = None) -> None:
        if value is not None:
            bucket = bisect_left(self.bounds, value)
            self.counts[bucket] += 1
            self.sum += value
            if exemplar:
                self.exemplars[bucket] = Exemplar(value, *exemplar)

    def __copy__(self) -> "Buckets":
        twin = Buckets(self.bounds)
        twin.counts, twin.sum, twin.exemplars = self.counts.copy(), self.sum, self.exemplars.copy()
        return twin

    def add_all(self, values: list[float]) -> None:
        """For a value a token: sorting in C is cheaper than a look-up for each in Python."""
        ordered, start = sorted(values), 0
        while start < len(ordered):
            bucket = bisect_left(self.bounds, ordered[start])
            bound = self.bounds[bucket] if bucket < len(self.bounds) else math.inf
            end = bisect_right(ordered, bound)
            self.counts[bucket] += end - start
            start = end
        self.sum += sum(values)


Labels = Mapping[str, str | int]
Point = tuple[Labels, float | Buckets]


class Family(NamedTuple):
    name: str
    kind: Literal["counter", "gauge", "histogram"]
    help: str
    points: Iterable[Point]
    unit: str = ""  # for OTLP, where the name does not say it
