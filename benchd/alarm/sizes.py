"""Takes the size of a conversation's turns out of their latency.

A turn's latency depends on how long its conversation has grown and on what the turn adds. Left
in, that would make a long prompt or conversation look like a slowdown, and short ones would hide
one. So latency is modelled as a fixed part plus a part in proportion to each size:

    latency = typical * (1 + sum of share * (size / mean size - 1))

The shares are fitted once, with the baseline, by least squares on relative errors. No size depends
on how much the server found in its cache, so a cold cache is never explained away.
"""

import math
import statistics
from collections.abc import Sequence
from itertools import repeat
from operator import mul, truediv

from msgspec import Struct

from benchd.core.record import Record

# The turn's number, its input tokens, the new ones among those, and its output tokens.
# A size of 0 is not known or does not matter, and is taken to be the mean.
Sizes = tuple[int, ...]

MAX_FITTED, LEAST_FITTED = 400, 12  # requests
REWEIGHTINGS, SWEEPS = 3, 30
OUTLIER_RATIO = 3.0  # a request counts as at most this far from the model
# Added to each size's relative variance, so that one which hardly varies gets no share by chance.
RIDGE = 0.002
LEAST_FACTOR = 0.02


class SizeCosts(Struct, frozen=True):
    """The fitted model. Without shares, every cost is zero."""

    means: tuple[float, ...] = ()
    shares: tuple[float, ...] = ()  # of the latency of a request whose sizes are the means
    offset: float = 0.0  # makes the mean cost zero, so that the baseline stays a real latency

    def cost(self, sizes: Sizes) -> float:
        """The log latency that these sizes add."""
        if not (self.shares and sizes):
            return 0.0
        return math.log(_factor(self.shares, sizes, self.means)) - self.offset


NO_SIZE_COSTS = SizeCosts()


def sizes_of(turn: Record, before: tuple[int, int] | None) -> Sizes:
    """`before` has the input and output tokens of the conversation's previous turn."""
    tokens = turn.input_tokens or 0
    new_tokens = max(tokens - sum(before), 1) if tokens and before else 0
    output_tokens = 0 if turn.ttft_seconds else turn.output_tokens or 0
    return 0 if tokens else turn.turn or 0, tokens, new_tokens, output_tokens


def learn_size_costs(requests: Sequence[tuple[float, Sizes]]) -> SizeCosts:
    """From the log latency and the sizes of each request."""
    if len(requests) < LEAST_FITTED:
        return NO_SIZE_COSTS
    # A fixed stride could pick the same turn of every conversation.
    fitted = sorted(requests, key=hash)[:MAX_FITTED]
    columns = zip(*(sizes for _, sizes in fitted), strict=True)
    means = tuple(statistics.fmean([size for size in each if size] or [1]) for each in columns)
    rows = [_deviations(sizes, means) for _, sizes in fitted]
    shares, factors = [0.0] * len(means), [1.0] * len(rows)
    for reweighting in range(REWEIGHTINGS):
        errors = [value - math.log(f) for (value, _), f in zip(fitted, factors, strict=True)]
        typical = statistics.median(errors)
        # Before the first fit, a request that is far from the others may just be a large one.
        limit = math.log(OUTLIER_RATIO) * (1 if reweighting else 2)
        ratios = [math.exp(min(max(error - typical, -limit), limit)) for error in errors]
        shares = _fit_shares(rows, factors, ratios)
        factors = [_factor(shares, sizes, means) for _, sizes in fitted]
    return SizeCosts(means, tuple(shares), statistics.fmean(map(math.log, factors)))


def _deviations(sizes: Sizes, means: Sequence[float]) -> list[float]:
    return [size / mean - 1 if size else 0.0 for size, mean in zip(sizes, means, strict=True)]


def _factor(shares: Sequence[float], sizes: Sizes, means: Sequence[float]) -> float:
    total = 0.0
    for index, size in enumerate(sizes):
        if size:
            total += shares[index] * (size / means[index] - 1)
    return factor if (factor := 1.0 + total) > LEAST_FACTOR else LEAST_FACTOR


def _fit_shares(rows: list[list[float]], factors: list[float], ratios: list[float]) -> list[float]:
    """Non-negative least squares, by coordinate descent on the normal equations.

    `ratios` are the latencies divided by the last fit, whose `factors` also weight the rows.
    """
    columns = [
        list(map(truediv, each, factors)) for each in (repeat(1.0), *zip(*rows, strict=True))
    ]
    products = [[sum(map(mul, one, other)) for other in columns] for one in columns]
    targets = [sum(map(mul, column, ratios)) for column in columns]
    for index in range(1, len(columns)):
        products[index][index] += RIDGE * len(rows)
    fit = [1.0] + [0.0] * (len(columns) - 1)
    for _ in range(SWEEPS):
        for index, row in enumerate(products):
            step = (targets[index] - sum(map(mul, row, fit))) / row[index]
            fit[index] = max(fit[index] + step, 0.0)
    scale = max(fit[0], sum(fit[1:]))  # the fixed part cannot be negative
    return [each / scale for each in fit[1:]]
