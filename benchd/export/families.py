"""The data model of metrics, from which both the Prometheus page and OTLP exports are rendered."""

import itertools
import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping
from typing import Generic, Literal, NamedTuple, TypeVar

from msgspec import Struct

from benchd.core.time_slices import draining

T = TypeVar("T")


class Exemplar(NamedTuple):
    """One observation of a histogram, with the trace that it came from."""

    value: float
    time: float
    trace_id: str
    span_id: str


_NO_EXEMPLARS: Mapping[int, Exemplar] = {}


class BucketCounts(Struct, frozen=True, gc=False):
    """A histogram at one moment. A scrape holds six for each probe, so it is compact."""

    bounds: tuple[float, ...]
    sparse: tuple[int, ...]  # the index of each bucket that has any values, and then their counts
    sum: float
    exemplars: Mapping[int, Exemplar]

    def filled(self) -> Iterator[tuple[int, int]]:
        """The index and the count of each bucket that has any values, in no particular order."""
        half = len(self.sparse) // 2
        return zip(self.sparse[:half], self.sparse[half:], strict=True)

    @property
    def counts(self) -> list[int]:
        counts = [0] * (len(self.bounds) + 1)
        for bucket, count in self.filled():
            counts[bucket] = count
        return counts


class Buckets:
    """A histogram with fixed upper bounds. The last bucket is for values above them all."""

    __slots__ = ("_bounds", "_exemplars", "_filled", "_sum")

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self._bounds = bounds
        self._filled: dict[int, int] = {}  # the count of each bucket that has any, which few do
        self._sum = 0.0
        self._exemplars = _NO_EXEMPLARS  # replaced and never changed, since snapshots share it

    def snapshot(self) -> BucketCounts:
        sparse = *self._filled, *self._filled.values()
        return BucketCounts(self._bounds, sparse, self._sum, self._exemplars)

    def add(self, value: float | None, exemplar: tuple[float, str, str] | None = None) -> None:
        if value is not None:
            bucket, filled = bisect_left(self._bounds, value), self._filled
            filled[bucket] = filled.get(bucket, 0) + 1
            self._sum += value
            if exemplar:
                self._exemplars = {**self._exemplars, bucket: Exemplar(value, *exemplar)}

    def add_all(self, values: list[float], weight: int = 1) -> None:
        """For per-token values: one sort in C is cheaper than a search for each value in Python.

        Each value counts `weight` times, for a stream that stands for others in a sample.
        """
        ordered, start, bounds, filled = sorted(values), 0, self._bounds, self._filled
        while start < len(ordered):
            bucket = bisect_left(bounds, ordered[start])
            bound = bounds[bucket] if bucket < len(bounds) else math.inf
            end = bisect_right(ordered, bound)
            filled[bucket] = filled.get(bucket, 0) + weight * (end - start)
            start = end
        self._sum += weight * sum(values)


Labels = Mapping[str, str | int]


class Point(Struct, frozen=True, gc=False):
    """The current value of one series. A scrape makes thousands, and structs are quick to make."""

    labels: Labels
    value: float | BucketCounts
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


class Lazy(Generic[T]):
    """A list whose items are computed when they are first read.

    Several families are made from one item for each probe. Whoever reads their points can pause
    between two, so thousands of items are never computed in one go.
    """

    def __init__(self, items: Iterable[T]) -> None:
        self._known: list[T] = []
        self._rest = iter(items)

    def __iter__(self) -> Iterator[T]:
        for index in itertools.count():
            if index == len(self._known):
                self._known += itertools.islice(self._rest, 1)
                if index == len(self._known):
                    return
            yield self._known[index]

    def draining(self) -> Iterator[T]:
        """For the last reader. Each item is then freed in its turn, and not all at the end."""
        yield from draining(self._known)
        yield from self._rest
