"""Confidence sequences: intervals that stay valid however often they are looked at. No I/O.

The method is testing by betting (Waudby-Smith and Ramdas). To test whether values are centred above
some number, a bettor starts with a wealth of 1, and on each value stakes a share of it on "above".
If the number is the true centre the game is fair, and by Ville's inequality the wealth then *ever*
reaches 1/a with a probability of at most a. The interval holds the numbers at which neither that
bettor nor the one who bets on "below" has reached it. The best stake is unknown, so the wealth is
the mean over STAKES.

The payoff is the value's distance from the number, clipped at `reach`. So an outlier counts no more
than any other clear case, and the centre is Huber's estimate of location. For pairs that are sent
in random order the game is fair whatever the host does, because its drift is then as likely to
help one side as the other.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from benchd.results.verdict import Interval

Floats = NDArray[np.float64]

STAKES = np.array([0.04, 0.1, 0.25, 0.5, 0.75, 0.95])
SURE = math.log(1 / 0.025)  # the log of the wealth that ends each side of a 95% interval
# Equal servers are at the very edge of what a test of counts allows, so that one is stricter.
SURE_OF_COUNTS = math.log(1 / 0.02)
_SHARE_STAKES = np.array([0.4, 1.0])
_BISECTIONS = 24


def location(values: Sequence[float], reach: float) -> Interval:
    """The centre of the values, with its 95% interval. That is unbounded while they are few."""
    array = np.asarray(values)
    first, last = float(array.min()) - reach, float(array.max()) + reach

    def payoffs(centre: float) -> Floats:
        return _payoffs(array, centre, reach)

    # The payoffs balance over a whole range if the values lie in two distant groups.
    value = (
        _boundary(lambda x: payoffs(x).mean() > 1e-9, first, last)
        + _boundary(lambda x: payoffs(x).mean() > -1e-9, first, last)
    ) / 2
    if _log_wealth(np.ones(len(array))) < SURE:
        return Interval(value, -math.inf, math.inf)
    return Interval(
        value,
        _boundary(lambda x: _log_wealth(payoffs(x)) >= SURE, first, value),
        _boundary(lambda x: _log_wealth(-payoffs(x)) < SURE, value, last),
    )


def values_needed(values: Sequence[float], reach: float, limit: float) -> float:
    """How many values like these it takes to tell on which side of `limit` their centre is."""
    payoffs = _payoffs(np.asarray(values), limit, reach)
    growth = float(np.log1p(np.outer(STAKES, payoffs * np.sign(payoffs.mean()))).mean(1).max())
    # About two of the stakes are near the best, and the others add little to the mean wealth.
    return (SURE + math.log(len(STAKES) / 2)) / growth if growth > 0 else math.inf


def least_odds(ones: int, others: int) -> float:
    """What the ratio of two counts is surely above, by Robbins's mixture with Jeffreys's prior."""
    if not ones:
        return 0.0
    mixture = math.lgamma(ones + 0.5) + math.lgamma(others + 0.5)
    mixture -= math.lgamma(ones + others + 1) + math.log(math.pi)

    def is_excluded(share: float) -> bool:
        return mixture - ones * math.log(share) - others * math.log1p(-share) >= SURE_OF_COUNTS

    share = _boundary(is_excluded, 0, ones / (ones + others))
    return share / (1 - share)


def excess_is_below(share: float, ones: float, others: float, trials: float) -> bool:
    """Whether, in matched trials, one kind of event surely exceeds the other by under `share`."""
    payoffs = np.array([share - 1, share + 1, share])
    counts = np.array([ones, others, trials - ones - others])
    return _log_mean_exp(np.log1p(np.outer(_SHARE_STAKES, payoffs)) @ counts) >= SURE


def _payoffs(values: Floats, centre: float, reach: float) -> Floats:
    return np.clip((values - centre) / reach, -1, 1)


def _log_wealth(payoffs: Floats) -> float:
    return _log_mean_exp(np.log1p(np.outer(STAKES, payoffs)).sum(1))


def _log_mean_exp(logs: Floats) -> float:
    return float(np.logaddexp.reduce(logs)) - math.log(len(logs))


def _boundary(holds: Callable[[float], object], low: float, high: float) -> float:
    """Where a condition that holds at `low` stops holding."""
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        low, high = (middle, high) if holds(middle) else (low, middle)
    return (low + high) / 2
