"""A mergeable histogram whose percentiles are right to a fixed relative error."""

import math
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import accumulate
from math import ceil, floor, log2

from benchd.core.stored_histogram import SMALLEST, StoredHistogram
from benchd.results.schema import Latency

# Buckets 0.03% wide: the middle of one is within 0.015% of every value in it.
FINE = 1.0003
# That is 0.04 ms at 0.25 s. These buckets are as exact at 3 s, and 13 of them make one of FINE.
FINER, FINER_FROM_SECONDS = FINE ** (1 / 13), 0.25
MOST_KEPT_VALUES = 50_000


def bucket_of(value: float, buckets_per_doubling: float) -> int:
    return ceil(log2(value if value > SMALLEST else SMALLEST) * buckets_per_doubling)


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

    def add_all(self, values: Sequence[float], weight: int = 1) -> None:
        """Counts each value `weight` times.

        Every request passes through this loop several times, so it uses only local names and
        calls no Python function. The sum does not depend on how values are divided among calls.
        """
        counts, scale = self._counts, self._buckets_per_doubling
        total, least, most = self.sum, self.min, self.max
        times = float(weight)  # floats multiply faster by a float
        for value in values:
            bucket = ceil(log2(value if value > SMALLEST else SMALLEST) * scale)
            counts[bucket] = counts.get(bucket, 0) + weight
            total += value * times
            if value < least:
                least = value
            if value > most:
                most = value
        self.count += weight * len(values)
        self.sum, self.min, self.max = total, least, most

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
        return bucket_of(value, self._buckets_per_doubling)

    def stored(self) -> StoredHistogram:
        buckets = sorted(self._counts)
        counts = list(map(self._counts.__getitem__, buckets))
        return StoredHistogram(self._ratio, self.sum, self.min, self.max, buckets, counts)


class RefinedHistogram(Histogram):
    """Is stored in FINER buckets if it has at most MOST_KEPT_VALUES values, and any is long.

    Counting a large run in those buckets would take many megabytes, and growing their table would
    hold the event loop. So it keeps the first values themselves, and counts them when it is stored.
    """

    def __init__(self) -> None:
        super().__init__()
        self._values = array("d")

    def add_all(self, values: Sequence[float], weight: int = 1) -> None:
        super().add_all(values, weight)
        if self.count <= MOST_KEPT_VALUES:
            self._values.extend(values)

    def stored(self) -> StoredHistogram:
        if len(self._values) != self.count or self.max < FINER_FROM_SECONDS:
            return super().stored()
        finer = Histogram(FINER)
        finer.add_all(self._values)
        return finer.stored()


def merged(parts: Sequence[StoredHistogram]) -> Histogram:
    """In the buckets that one RefinedHistogram of all their values would have, if they allow it."""
    is_few = sum(sum(part.counts) for part in parts) <= MOST_KEPT_VALUES
    whole = Histogram(FINER if is_few and all(part.ratio == FINER for part in parts) else FINE)
    for part in parts:
        whole.merge(Histogram.restored(part))
    return whole


def ranks(stored: StoredHistogram) -> Sequence[int]:
    """The rank of the last value in each bucket."""
    if (count := sum(stored.counts)) == len(stored.counts):  # as in a `histogram_view`
        return range(1, count + 1)
    return list(accumulate(stored.counts))


def percentiles(stored: StoredHistogram, percents: Iterable[float]) -> list[float]:
    """By nearest rank. The histogram must not be empty."""
    last_ranks, least, most = ranks(stored), stored.min, stored.max
    count = last_ranks[-1]
    found = []
    for percent in percents:
        rank = -(-percent * count // 100)
        if rank <= 1 or rank >= count:
            found.append(least if rank <= 1 else most)
        else:
            middle: float = stored.ratio ** (stored.buckets[bisect_left(last_ranks, rank)] - 0.5)
            found.append(least if middle < least else most if middle > most else middle)
    return found


def latency(stored: StoredHistogram) -> Latency:
    """To the nanosecond. The histogram must not be empty."""
    figures = stored.sum / sum(stored.counts), *percentiles(stored, (50, 90, 95, 99)), stored.max
    rounded = []
    for seconds in figures:
        # round(seconds, 9) goes through decimal digits, which is slow, and matters only near a tie.
        whole = float(floor((nanoseconds := seconds * 1e9) + 0.5))
        rounded.append(whole / 1e9 if -0.4 < nanoseconds - whole < 0.4 else round(seconds, 9))
    return Latency(*rounded)
