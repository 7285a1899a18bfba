"""Takes the size of a conversation's turns out of their latency.

A turn's latency depends on how long its conversation has grown and on what the turn adds. Left
in, that would make a long prompt or conversation look like a slowdown, and short ones would hide
one. So latency is modelled as a fixed part plus a part in proportion to each size:

    latency = typical * (1 + sum of share * (size / mean size - 1))

The shares are fitted once, with the baseline, by least squares on relative errors. No size depends
on how much the server found in its cache, so a cold cache is never explained away.
"""

import statistics
from collections.abc import Iterable, Sequence
from itertools import repeat
from math import exp, log
from operator import mul, sub, truediv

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
        return -self.subtracted_from([0.0], [sizes])[0]

    def subtracted_from(self, log_latencies: Iterable[float], turns: list[Sizes]) -> list[float]:
        """Each log latency, less the cost of its turn's sizes."""
        factors, offset = _factors(self.shares, self.means, turns), self.offset
        return [
            value - (log(factor) - offset) if sizes else value
            for value, sizes, factor in zip(log_latencies, turns, factors)  # noqa: B905
        ]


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
    values, turns = zip(*fitted, strict=True)
    columns = list(zip(*turns, strict=True))
    means = tuple(statistics.fmean([size for size in each if size] or [1]) for each in columns)
    # A size that is never known can get no share, so it is left out of the fit.
    known = [index for index, column in enumerate(columns) if any(column)]
    deviations = [[size / means[n] - 1 if size else 0.0 for size in columns[n]] for n in known]
    shares, factors = [0.0] * len(means), [1.0] * len(turns)
    for reweighting in range(REWEIGHTINGS):
        errors = list(map(sub, values, map(log, factors)))
        typical = statistics.median(errors)
        # Before the first fit, a request that is far from the others may just be a large one.
        limit = log(OUTLIER_RATIO) * (1 if reweighting else 2)
        ratios = [
            exp(limit if error > limit else -limit if error < -limit else error)
            for error in map(sub, errors, repeat(typical))
        ]
        for index, share in zip(known, _fit_shares(deviations, factors, ratios), strict=True):
            shares[index] = share
        factors = _factors(shares, means, turns)
    return SizeCosts(means, tuple(shares), statistics.fmean(map(log, factors)))


def _factors(
    shares: Sequence[float], means: Sequence[float], turns: Sequence[Sizes]
) -> list[float]:
    """By how much each turn's sizes multiply the latency."""
    # Most sizes are never known or cost nothing.
    terms = [(index, share, means[index]) for index, share in enumerate(shares) if share]
    factors = []
    for sizes in turns:
        total = 0.0
        for index, share, mean in terms if sizes else ():
            if size := sizes[index]:
                total += share * (size / mean - 1)
        factors.append(factor if (factor := 1.0 + total) > LEAST_FACTOR else LEAST_FACTOR)
    return factors


def _fit_shares(
    deviations: list[list[float]], factors: list[float], ratios: list[float]
) -> list[float]:
    """Non-negative least squares, by coordinate descent on the normal equations.

    `deviations` has a column for each size: its ratio to the mean, less 1. `ratios` are the
    latencies divided by the last fit, whose `factors` also weight the rows.
    """
    columns = [list(map(truediv, each, factors)) for each in (repeat(1.0), *deviations)]
    products = [[sum(map(mul, one, other)) for other in columns] for one in columns]
    targets = [sum(map(mul, column, ratios)) for column in columns]
    for index in range(1, len(columns)):
        products[index][index] += RIDGE * len(ratios)
    fit = [1.0] + [0.0] * (len(columns) - 1)
    for _ in range(SWEEPS):
        for index, row in enumerate(products):
            step = (targets[index] - sum(map(mul, row, fit))) / row[index]
            fit[index] = moved if (moved := fit[index] + step) >= 0 else 0.0
    scale = max(fit[0], sum(fit[1:]))  # the fixed part cannot be negative
    return [each / scale for each in fit[1:]]
