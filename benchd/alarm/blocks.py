"""Requests are judged in blocks of time, because neighbouring ones are far from independent."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence

from msgspec import Struct

MAX_REQUESTS, LEAST_REQUESTS = 2048, 3
TRIM = 0.2
SLOW_TAIL = math.log(2)
LEAST_FOR_OVERLAP = 10

# The logarithm of a latency, and the class of how many of benchd's requests it overlapped.
Observation = tuple[float, int]


class Block(Struct, frozen=True, array_like=True):
    start: float
    typical: float  # the trimmed mean of the logarithms
    mean: float
    tail: float  # the share that took over twice the block's median


class OpenBlock(Struct):
    start: float = 0.0
    seen: list[Observation] = []

    def add(self, at: float, observation: Observation, seconds: float) -> "OpenBlock | None":
        """Returns the block before this observation, if it is complete."""
        closed = None
        # A very slow server gives few requests, and must not take the longer to be noticed.
        least = 1 if at - self.start > 2 * seconds else LEAST_REQUESTS
        if at // seconds > self.start // seconds and len(self.seen) >= least:
            closed, self.seen = OpenBlock(self.start, self.seen), []
        if not self.seen or at < self.start - seconds:  # or the clock was set back
            self.start = at
        if len(self.seen) < MAX_REQUESTS:
            self.seen.append(observation)
        return closed

    def summary(self, overlap: dict[int, float]) -> Block:
        """With the usual cost of overlapping benchd's other requests taken off."""
        costs = {
            kind: overlap[min(overlap, key=lambda known: abs(known - kind))] if overlap else 0.0
            for kind in {kind for _, kind in self.seen}
        }
        values = sorted([value - costs[kind] for value, kind in self.seen])
        limit = values[(len(values) - 1) // 2] + SLOW_TAIL
        tail = sum([value > limit for value in values]) / len(values)
        return Block(self.start, trimmed_mean(values), sum(values) / len(values), tail)


def overlap_class(in_flight: int) -> int:
    return in_flight if in_flight < 4 else 1 + in_flight.bit_length()


def learn_overlap(blocks: Sequence[OpenBlock]) -> dict[int, float]:
    """Learned once: a slow server also makes requests overlap, and must not teach this anew."""
    by_class = defaultdict(list)
    for block in blocks:
        for value, kind in block.seen:
            by_class[kind].append(value)
    usual = statistics.median(value for values in by_class.values() for value in values)
    return {
        kind: (statistics.median(values) - usual) * len(values) / (len(values) + LEAST_FOR_OVERLAP)
        for kind, values in by_class.items()
        if len(values) >= LEAST_FOR_OVERLAP
    }


def trimmed_mean(values: Sequence[float]) -> float:
    cut = round(len(values) * TRIM)
    kept = sorted(values)[cut : len(values) - cut]
    return sum(kept) / len(kept)
