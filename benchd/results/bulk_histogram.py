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
    counts, previous = [1] * len(ordered), _NO_BUCKET
    for value in ordered:
        bucket = ceil(log2(value if value > SMALLEST else SMALLEST) * scale)  # bucket_of, inlined
        if bucket == previous:
            counts[len(buckets) - 1] += 1
        else:
            buckets.append(previous := bucket)
    del counts[len(buckets) :]
    return StoredHistogram(ratio, sum(values), ordered[0], ordered[-1], buckets, counts)


def joined(many: StoredHistogram, few: StoredHistogram, total: float) -> StoredHistogram:
    """Of the values of both, in a time that follows the buckets of `few`.

    `total` is their sum, whose last digit depends on the order in which they came.
    """
    if isinstance(many.buckets, _BucketOfEachValue) and isinstance(few.buckets, _BucketOfEachValue):
        return _view(many.buckets.ordered + few.buckets.ordered, many.ratio, total)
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

    __slots__ = ("_scale", "ordered")
    __iter__ = None  # so that merging or storing it fails, as they take each bucket to come once

    def __init__(self, ordered: list[float], ratio: float) -> None:
        self.ordered, self._scale = ordered, 1 / log2(ratio)

    def __len__(self) -> int:
        return len(self.ordered)

    def __getitem__(self, place: int) -> int:
        return bucket_of(self.ordered[place], self._scale)

    def count_below(self, bucket: int, start: int) -> int:
        # Only a value within rounding of the bucket's edge could be on either side of it.
        edge, ordered = 2 ** ((bucket - 1) / self._scale), self.ordered
        low = bisect_left(ordered, edge * (1 - 1e-9), start)
        return bisect_left(self, bucket, low, bisect_left(ordered, edge * (1 + 1e-9), low))


def count_below(histogram: StoredHistogram, bucket: int, start: int = 0) -> int:
    """How many of its `buckets` are below that one, of which there are at least `start`."""
    if isinstance(own := histogram.buckets, _BucketOfEachValue):
        return own.count_below(bucket, start)
    return bisect_left(own, bucket, start)


def histogram_view(values: Sequence[float], ratio: float) -> StoredHistogram:
    """For percentiles and plots, which read few buckets. It lists a bucket once for each value."""
    return _view(values, ratio, sum(values))


def _view(values: Sequence[float], ratio: float, total: float) -> StoredHistogram:
    ordered = sorted(values)
    buckets = cast("list[int]", _BucketOfEachValue(ordered, ratio))
    return StoredHistogram(ratio, total, ordered[0], ordered[-1], buckets, [1] * len(ordered))
