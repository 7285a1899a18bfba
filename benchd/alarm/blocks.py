"""Groups requests into blocks of time, and summarises each block.

Consecutive requests have correlated latencies, so the alarm judges blocks and not requests. It
works with log latencies (the natural logarithm of seconds), because a slowdown multiplies latency
and so adds a constant to its logarithm.

A block closes at the first request after a multiple of the block length, if it has MIN_REQUESTS.
Once it is MAX_STRETCH block lengths old, one request is enough. It keeps at most MAX_REQUESTS.
Its summary has:

- The typical latency: the mean log latency without the fastest and slowest TRIM_SHARE of requests.
- The tail share: the share of requests more than TAIL_LOG_RATIO above the median. A block with
  fewer than MEDIAN_REQUESTS borrows the preceding requests for that median.
- The controls: other measurements of the same moment that may explain its latency.

benchd's own requests slow each other down when they overlap on a server. Each request is put in an
overlap class by how many others were in flight. The cost of each class with MIN_OVERLAP_REQUESTS
is learned with the baseline, and subtracted before a block is summarised.
"""

import bisect
import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence

from msgspec import Struct, field
from msgspec.structs import replace

from benchd.alarm.floats import Floats, floats, rounded
from benchd.alarm.sizes import SizeCosts, Sizes, learn_size_costs

MIN_REQUESTS, MAX_REQUESTS = 3, 2048
MAX_STRETCH = 1.75  # under 2, so that each request of a probe that sends every 30 s is a block
TRIM_SHARE = 0.2
TAIL_LOG_RATIO, MEDIAN_REQUESTS = math.log(2), 9
OUTAGE_TIMEOUT_SHARE, OUTAGE_FAILURE_SHARE = 0.1, 0.5
EXACT_OVERLAP_CLASSES = 4
MIN_OVERLAP_REQUESTS = 10

OverlapCosts = dict[int, float]  # the log latency that each overlap class adds


class Controls(Struct, frozen=True, gc=False):
    """The logarithms of what may explain a block's latency. One that is unknown is None."""

    paired: float | None = None  # the probe's other signal: TPOT for TTFT, and the reverse
    load: float | None = None  # one plus the requests that the server has running or waiting
    peers: float | None = None  # the same signal on the group's other replicas


NO_CONTROLS = Controls()


class Block(Struct, frozen=True, gc=False):
    """The summary of one block of requests."""

    start: float
    log_latency: float  # the typical latency: a trimmed mean
    mean_log_latency: float  # not trimmed, so it includes the tail
    tail_share: float
    requests: int = 1  # with a latency, which includes the timeouts
    timeouts: int = 0
    failures: int = 0  # requests that failed in another way, and so have no latency
    controls: Controls = NO_CONTROLS

    @property
    def is_outage(self) -> bool:
        """Such a block says nothing of what is normal."""
        if not (self.timeouts or self.failures):
            return False
        return (
            self.timeouts > OUTAGE_TIMEOUT_SHARE * self.requests
            or self.failures > OUTAGE_FAILURE_SHARE * (self.requests + self.failures)
        )


class RawBlock(Struct, gc=False):
    """The requests of one block, before they are summarised. There is a column for each figure.

    The columns begin with the last few requests before this block, which are not its own.
    """

    start: float = 0.0
    log_latencies: Floats = field(default_factory=floats)
    overlaps: bytearray = field(default_factory=bytearray)  # the overlap classes
    # Of turns, until their cost is subtracted. It ends with the last request that has any.
    sizes: list[Sizes] | None = None
    preceding: int = 0  # how many of the requests are from before this block
    requests: int = 0  # its own
    timeouts: int = 0
    failures: int = 0
    controls: Controls = NO_CONTROLS

    def is_complete(self, now: float, block_seconds: float) -> bool:
        """Whether a request that ends now belongs to the next block."""
        if now // block_seconds <= self.start // block_seconds:
            return False
        # A very slow server completes few requests, which must not delay its alarm.
        is_overdue = now - self.start > MAX_STRETCH * block_seconds
        return self.requests >= (1 if is_overdue else MIN_REQUESTS)

    def add(
        self,
        now: float,
        block_seconds: float,
        log_latency: float,
        overlap: int = 0,
        sizes: Sizes = (),
        timed_out: bool = False,
    ) -> None:
        if not self.requests or now < self.start - block_seconds:  # the clock may be set back
            self.start = round(now, 3)
        if self.requests < MAX_REQUESTS:
            if sizes:
                self.sizes = known = self.sizes or []
                if len(known) < len(self.overlaps):
                    known += [()] * (len(self.overlaps) - len(known))
                known.append(sizes)
            self.log_latencies.append(log_latency)
            self.overlaps.append(overlap)
            self.requests += 1
            if timed_out:
                self.timeouts += 1

    def add_failure(self) -> None:
        self.failures += 1

    def successor(self) -> "RawBlock":
        first = max(len(self.overlaps) - (MEDIAN_REQUESTS - 1), 0)
        overlaps, sizes = self.overlaps[first:], self.sizes and self.sizes[first:]
        return RawBlock(0.0, self.log_latencies[first:], overlaps, sizes, len(overlaps))

    def own_requests(self) -> Iterator[tuple[float, int, Sizes]]:
        """The log latency, the overlap class and the sizes of each."""
        requests = zip(self.log_latencies, self.overlaps, self._all_sizes(), strict=True)
        return itertools.islice(requests, self.preceding, None)

    def thinned(self, max_requests: int) -> "RawBlock":
        """A copy with at most `max_requests` evenly spaced requests."""
        stride = math.ceil(self.requests / max_requests)
        borrowed = slice(self._first_borrowed(), self.preceding)
        own, sizes = slice(self.preceding, None, stride), self._all_sizes()
        return replace(
            self,
            log_latencies=self.log_latencies[borrowed] + self.log_latencies[own],
            overlaps=self.overlaps[borrowed] + self.overlaps[own],
            sizes=self.sizes and sizes[borrowed] + sizes[own],
            preceding=len(self.overlaps[borrowed]),
            requests=len(self.overlaps[own]),
            failures=self.failures // stride,
        )

    def without_size_costs(self, costs: SizeCosts) -> "RawBlock":
        if not (costs.shares and self.sizes):
            return self
        adjusted = floats(costs.subtracted_from(self.log_latencies, self._all_sizes()))
        return replace(self, log_latencies=adjusted, sizes=None)

    def typical(self) -> float:
        """The typical log latency as it was measured, with no overlap costs subtracted."""
        return rounded(trimmed_mean(self.log_latencies[self.preceding :]))

    def summary(self, overlap_costs: OverlapCosts, controls: Controls) -> Block:
        """The block's statistics, after subtracting each request's overlap cost."""
        first, count = self._first_borrowed(), self.requests
        around = self.log_latencies[first:].tolist()
        if any(overlap_costs.values()):
            overlaps = self.overlaps[first:]
            costs = {overlap: _nearest_cost(overlap_costs, overlap) for overlap in set(overlaps)}
            around = [value - costs[each] for value, each in zip(around, overlaps, strict=True)]
        values = sorted(around[-count:])
        around = sorted(around) if len(around) > count else values
        tail_starts_at = around[(len(around) - 1) // 2] + TAIL_LOG_RATIO
        in_tail = count - bisect.bisect_right(values, tail_starts_at)
        return Block(
            self.start,
            rounded(trimmed_mean(values)),
            rounded(sum(values) / count),
            rounded(in_tail / count) if in_tail else 0.0,
            count,
            self.timeouts,
            self.failures,
            controls,
        )

    def _first_borrowed(self) -> int:
        missing = MEDIAN_REQUESTS - self.requests
        return self.preceding if missing <= 0 else max(self.preceding - missing, 0)

    def _all_sizes(self) -> list[Sizes]:
        known = self.sizes or []
        return known + [()] * (len(self.overlaps) - len(known))


def overlap_class(in_flight: int) -> int:
    """Counts from 0 to 3 each have a class. Then there is one for 4-7, one for 8-15, and so on."""
    if in_flight < EXACT_OVERLAP_CLASSES:
        return in_flight
    return 1 + in_flight.bit_length()


def size_costs_of(blocks: Sequence[RawBlock]) -> SizeCosts:
    return learn_size_costs(
        [
            (value, sizes)
            for block in blocks
            if block.sizes
            for value, _, sizes in block.own_requests()
            if sizes
        ]
    )


def learn_overlap_costs(blocks: Sequence[RawBlock]) -> OverlapCosts:
    """How far each class's median log latency is above the median of all requests.

    The costs are learned only once. A slow server also makes requests overlap, so learning them
    again would explain a regression away.
    """
    by_class = defaultdict(list)
    for block in blocks:
        for value, overlap, _ in block.own_requests():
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
    if overlap in costs:
        return costs[overlap]
    nearest = min(costs, key=lambda known: abs(known - overlap))
    return costs[nearest]


def trimmed_mean(values: Sequence[float]) -> float:
    """The mean without the lowest and the highest TRIM_SHARE of the values."""
    count = len(values)
    cut = round(count * TRIM_SHARE)
    return sum(sorted(values)[cut : count - cut]) / (count - 2 * cut)
