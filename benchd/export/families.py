"""The data model of metrics, from which both the Prometheus page and OTLP exports are rendered."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

from msgspec import Struct


class Exemplar(NamedTuple):
    """One observation of a histogram, with the trace that it came from."""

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

    def copy(self) -> "Buckets":
        copied = Buckets(self.bounds)
        copied.counts = self.counts.copy()
        copied.sum = self.sum
        copied.exemplars = self.exemplars.copy()
        return copied

    def add_all(self, values: list[float]) -> None:
        """For per-token values: one sort in C is cheaper than a search for each value in Python."""
        ordered, start = sorted(values), 0
        while start < len(ordered):
            bucket = bisect_left(self.bounds, ordered[start])
            bound = self.bounds[bucket] if bucket < len(self.bounds) else math.inf
            end = bisect_right(ordered, bound)
            self.counts[bucket] += end - start
            start = end
        self.sum += sum(values)


Labels = Mapping[str, str | int]


class Point(Struct, frozen=True, gc=False):
    """The current value of one series. A scrape makes thousands, and structs are quick to make."""

    labels: Labels
    value: float | Buckets
    # For a counter or histogram that can restart while benchd runs: the Unix time at which its
    # present count began. OTLP backends tell a restart from a falling count by this.
    start_time: float | None = None


class Family(NamedTuple):
    """A metric and all of its series."""

    name: str
    kind: Literal["counter", "gauge", "histogram"]
    help: str
    points: Iterable[Point]
    unit: str = ""  # for OTLP, where the name does not say it
