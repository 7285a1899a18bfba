"""Groups requests into blocks of time, and summarises each block.

Consecutive requests have correlated latencies, so the alarm judges blocks and not requests. It
works with log latencies (the natural logarithm of seconds), because a slowdown multiplies latency
and so adds a constant to its logarithm.

A block closes at the first request after a multiple of the block length, if it has MIN_REQUESTS.
Once it is MAX_STRETCH block lengths old, one request is enough. It keeps at most MAX_REQUESTS.
Its summary has two statistics that are judged:

- The typical latency: the mean log latency without the fastest and slowest TRIM_SHARE of requests.
- The tail share: the share of requests more than TAIL_LOG_RATIO above the block's median.

benchd's own requests slow each other down when they overlap on a server. Each request is put in an
overlap class by how many others were in flight. The cost of each class with MIN_OVERLAP_REQUESTS
is learned with the baseline, and subtracted before a block is summarised.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence

from msgspec import Struct

MIN_REQUESTS, MAX_REQUESTS = 3, 2048
MAX_STRETCH = 2
TRIM_SHARE = 0.2
TAIL_LOG_RATIO = math.log(2)
EXACT_OVERLAP_CLASSES = 4
MIN_OVERLAP_REQUESTS = 10

Observation = tuple[float, int]  # a request's log latency and its overlap class
OverlapCosts = dict[int, float]  # the log latency that each overlap class adds


class Block(Struct, frozen=True):
    """The summary of one block of requests."""

    start: float
    log_latency: float  # the typical latency: a trimmed mean
    mean_log_latency: float  # not trimmed, so it includes the tail
    tail_share: float


class RawBlock(Struct):
    """The requests of one block, before they are summarised."""

    start: float = 0.0
    observations: list[Observation] = []

    def add(self, now: float, observation: Observation, block_seconds: float) -> "RawBlock | None":
        """If the observation starts a new block, returns the block that has just closed."""
        closed = None
        if self._is_complete(now, block_seconds):
            closed = RawBlock(self.start, self.observations)
            self.observations = []
        clock_was_set_back = now < self.start - block_seconds
        if not self.observations or clock_was_set_back:
            self.start = now
        if len(self.observations) < MAX_REQUESTS:
            self.observations.append(observation)
        return closed

    def _is_complete(self, now: float, block_seconds: float) -> bool:
        if now // block_seconds <= self.start // block_seconds:
            return False
        # A very slow server completes few requests, which must not delay its alarm.
        is_overdue = now - self.start > MAX_STRETCH * block_seconds
        return len(self.observations) >= (1 if is_overdue else MIN_REQUESTS)

    def thinned(self, max_requests: int) -> "RawBlock":
        """A copy with at most `max_requests` evenly spaced observations."""
        stride = math.ceil(len(self.observations) / max_requests)
        return RawBlock(self.start, self.observations[::stride])

    def summary(self, overlap_costs: OverlapCosts) -> Block:
        """The block's statistics, after subtracting each request's overlap cost."""
        classes = {overlap for _, overlap in self.observations}
        costs = {overlap: _nearest_cost(overlap_costs, overlap) for overlap in classes}
        values = sorted([value - costs[overlap] for value, overlap in self.observations])
        tail_starts_at = values[(len(values) - 1) // 2] + TAIL_LOG_RATIO
        in_tail = sum([value > tail_starts_at for value in values])
        return Block(
            start=self.start,
            log_latency=trimmed_mean(values),
            mean_log_latency=sum(values) / len(values),
            tail_share=in_tail / len(values),
        )


def overlap_class(in_flight: int) -> int:
    """Counts from 0 to 3 each have a class. Then there is one for 4-7, one for 8-15, and so on."""
    if in_flight < EXACT_OVERLAP_CLASSES:
        return in_flight
    return 1 + in_flight.bit_length()


def learn_overlap_costs(blocks: Sequence[RawBlock]) -> OverlapCosts:
    """How far each class's median log latency is above the median of all requests.

    The costs are learned only once. A slow server also makes requests overlap, so learning them
    again would explain a regression away.
    """
    by_class = defaultdict(list)
    for block in blocks:
        for value, overlap in block.observations:
            by_class[overlap].append(value)
    overall_median = statistics.median(value for values in by_class.values() for value in values)
    costs = {}
    for overlap, values in by_class.items():
        if (count := len(values)) >= MIN_OVERLAP_REQUESTS:
            cost = statistics.median(values) - overall_median
            # An estimate from few requests is shrunk towards zero.
            costs[overlap] = cost * count / (count + MIN_OVERLAP_REQUESTS)
    return costs


def _nearest_cost(costs: OverlapCosts, overlap: int) -> float:
    """A class that was rare during learning takes the cost of the nearest class that was not."""
    if not costs:
        return 0.0
    nearest = min(costs, key=lambda known: abs(known - overlap))
    return costs[nearest]


def trimmed_mean(values: Sequence[float]) -> float:
    """The mean without the lowest and the highest TRIM_SHARE of the values."""
    cut = round(len(values) * TRIM_SHARE)
    kept = sorted(values)[cut : len(values) - cut]
    return sum(kept) / len(kept)
