"""Histograms of values that are all at hand, which need only be sorted. No I/O.

Each has the figures that a `Histogram` of the same values has, at a fraction of its cost.
"""

from bisect import bisect_left
from collections.abc import Sequence
from math import ceil, log2
from typing import cast

from benchd.core.stored_histogram import SMALLEST, StoredHistogram
from benchd.results.histogram import bucket_of

_NO_BUCKET = -(2**29)  # far below that of SMALLEST


def histogram_of(values: Sequence[float], ratio: float) -> StoredHistogram:
    """There must be a value."""
    ordered, scale = sorted(values), 1 / log2(ratio)
    buckets: list[int] = []
    counts: list[int] = []
    previous = _NO_BUCKET
    for value in ordered:
        bucket = ceil(log2(value if value > SMALLEST else SMALLEST) * scale)  # bucket_of, inlined
        if bucket == previous:
            counts[-1] += 1
        else:
            buckets.append(previous := bucket)
            counts.append(1)
    return StoredHistogram(ratio, sum(values), ordered[0], ordered[-1], buckets, counts)


def joined(many: StoredHistogram, few: StoredHistogram, total: float) -> StoredHistogram:
    """Of the values of both, in a time that follows the buckets of `few`.

    `total` is their sum, whose last digit depends on the order in which they came.
    """
    buckets, counts, place = many.buckets.copy(), many.counts.copy(), 0
    for bucket, count in zip(few.buckets, few.counts, strict=True):
        place = bisect_left(buckets, bucket, place)
        if place < len(buckets) and buckets[place] == bucket:
            counts[place] += count
        else:
            buckets.insert(place, bucket)
            counts.insert(place, count)
    least = many.min if many.min < few.min else few.min
    most = many.max if many.max > few.max else few.max
    return StoredHistogram(many.ratio, total, least, most, buckets, counts)


class _BucketOfEachValue:
    """Works out a bucket only when it is read."""

    __slots__ = ("_ordered", "_scale")
    __iter__ = None  # so that merging or storing it fails, as they take each bucket to come once

    def __init__(self, ordered: list[float], ratio: float) -> None:
        self._ordered, self._scale = ordered, 1 / log2(ratio)

    def __len__(self) -> int:
        return len(self._ordered)

    def __getitem__(self, place: int) -> int:
        return bucket_of(self._ordered[place], self._scale)


def histogram_view(values: Sequence[float], ratio: float) -> StoredHistogram:
    """For percentiles and plots, which read few buckets. It lists a bucket once for each value."""
    ordered = sorted(values)
    buckets = cast("list[int]", _BucketOfEachValue(ordered, ratio))
    return StoredHistogram(ratio, sum(values), ordered[0], ordered[-1], buckets, [1] * len(values))
