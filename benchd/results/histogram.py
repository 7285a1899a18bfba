"""A mergeable histogram whose percentiles are right to a fixed relative error."""

import math
from bisect import bisect_left
from collections.abc import Iterable
from itertools import accumulate
from math import ceil, log2

from benchd.core.stored_histogram import SMALLEST, StoredHistogram
from benchd.results.schema import Latency

# Buckets 0.03% wide: the middle of one is within 0.015% of every value in it.
FINE = 1.0003


class Histogram:
    """Counts values in buckets whose bounds grow by `ratio`, and keeps the exact extremes."""

    def __init__(self, ratio: float = FINE) -> None:
        self.count = 0
        self.sum = 0.0
        self.min, self.max = math.inf, -math.inf
        self._ratio, self._buckets_per_doubling = ratio, 1 / log2(ratio)
        self._counts: dict[int, int] = {}

    @classmethod
    def restored(cls, stored: StoredHistogram) -> "Histogram":
        histogram = cls(stored.ratio)
        histogram._counts = dict(zip(stored.buckets, stored.counts, strict=False))
        histogram.count, histogram.sum = sum(histogram._counts.values()), stored.sum
        histogram.min, histogram.max = stored.min, stored.max
        return histogram

    def add(self, value: float) -> None:
        self.add_all((value,))

    def add_all(self, values: Iterable[float | None], weight: int = 1) -> None:
        """Counts each value `weight` times, and leaves out None.

        Every request passes through this loop several times, so it uses only local names and
        calls no Python function. The sum does not depend on how values are divided among calls.
        """
        counts, scale = self._counts, self._buckets_per_doubling
        count, total, least, most = self.count, self.sum, self.min, self.max
        for value in values:
            if value is None:
                continue
            bucket = ceil(log2(value if value > SMALLEST else SMALLEST) * scale)
            counts[bucket] = counts.get(bucket, 0) + weight
            count += weight
            total += value * weight
            if value < least:
                least = value
            if value > most:
                most = value
        self.count, self.sum, self.min, self.max = count, total, least, most

    def merge(self, other: "Histogram") -> None:
        counts, same_buckets = self._counts, other._ratio == self._ratio
        for bucket, count in other._counts.items():
            # A file from elsewhere may have other buckets.
            own = bucket if same_buckets else self._bucket(other._ratio ** (bucket - 0.5))
            counts[own] = counts.get(own, 0) + count
        self.count += other.count
        self.sum += other.sum
        self.min, self.max = min(self.min, other.min), max(self.max, other.max)

    def percentile(self, percent: float) -> float:
        """By nearest rank. The histogram must not be empty."""
        return percentiles(self.stored(), (percent,))[0]

    def count_up_to(self, value: float) -> int:
        last = self._bucket(value)
        return sum(count for bucket, count in self._counts.items() if bucket <= last)

    def _bucket(self, value: float) -> int:
        return ceil(log2(max(value, SMALLEST)) * self._buckets_per_doubling)

    def stored(self) -> StoredHistogram:
        buckets = sorted(self._counts)
        counts = list(map(self._counts.__getitem__, buckets))
        return StoredHistogram(self._ratio, self.sum, self.min, self.max, buckets, counts)


def percentiles(stored: StoredHistogram, percents: Iterable[float]) -> list[float]:
    """By nearest rank. The histogram must not be empty."""
    ranks = list(accumulate(stored.counts))  # of the last value in each bucket
    count, least, most = ranks[-1], stored.min, stored.max
    found = []
    for percent in percents:
        rank = -(-percent * count // 100)
        if rank <= 1 or rank >= count:
            found.append(least if rank <= 1 else most)
        else:
            middle: float = stored.ratio ** (stored.buckets[bisect_left(ranks, rank)] - 0.5)
            found.append(least if middle < least else most if middle > most else middle)
    return found


def latency(stored: StoredHistogram) -> Latency:
    """To the nanosecond. The histogram must not be empty."""
    p50, p90, p95, p99 = percentiles(stored, (50, 90, 95, 99))
    figures = stored.sum / sum(stored.counts), p50, p90, p95, p99, stored.max
    return Latency(*[round(seconds, 9) for seconds in figures])
