"""How far above its level a window's mean must be to raise an alarm.

There is a threshold for each span. It is the larger of the smallest change that matters, and what
the noise model allows: THRESHOLD_SIGMAS standard deviations of the window's mean, plus the drift.

A young baseline's noise is a rough estimate, so its thresholds are widened in proportion to that
noise. A steady server therefore has tight thresholds from the start.
"""

import math

from msgspec import Struct, field

from benchd.alarm.floats import Floats, floats
from benchd.alarm.noise import SPANS, Spread

LATENCY_SPANS, TAIL_SPANS = (8, 16, 32, 64, 128), (32, 64, 128)
SHORTEST_SPAN, SUSTAINED_SPAN, LONGEST_SPAN = LATENCY_SPANS[0], 32, LATENCY_SPANS[-1]

THRESHOLD_SIGMAS = 5.0
# The standard deviations are widened by 1 + SAFETY_BLOCKS / blocks learned. Beyond the shortest
# span they are less certain the more persistent the noise is, so that counts too, to this power.
SAFETY_BLOCKS, PERSISTENCE_POWER = 12, 5
MIN_TAIL_THRESHOLD = 0.08

# Small drift, such as a mild daily cycle, is bounded and adds DRIFT_SIGMAS of itself. Large drift
# is a host whose speed wanders, and is treated as noise with WANDER_SIGMAS.
DRIFT_SIGMAS, WANDER_SIGMAS = 1.5, 4.5
# A host's speed wanders much further in an hour than in the minutes that a young baseline has seen.
# So the wander is taken to be at least the square root of YOUNG_BLOCKS / age times what TTFT and
# TPOT have shown together over a minute or two.
YOUNG_BLOCKS = 1500
# However much a host wanders, this much of it is worth an alarm.
MAX_HOST_SLOWDOWN = math.log(1.75)

PRIOR_TAIL_REQUESTS = 2  # a tail share is taken to be at least this many of the requests seen


class Thresholds(Struct, frozen=True, gc=False):
    """For each span, the mean excess over the level that raises an alarm."""

    limits: dict[int, float] = {}
    sigmas: Floats = field(default_factory=floats)  # for each of SPANS
    control_weight: float = 0.0
    floor: float = 0.0  # the smallest change that matters
    # What they were computed from.
    blocks: float = 0.0
    min_slowdown: float = 0.0

    def sigma(self, span: int) -> float:
        """The standard deviation of the mean of a window."""
        return self.sigmas[SPANS.index(span)]

    @property
    def highest(self) -> float:
        return max(self.limits.values(), default=self.floor)


def young_wander(shared_wander: float, age: int) -> float:
    return shared_wander * math.sqrt(YOUNG_BLOCKS / age)


def latency_limits(spread: Spread, level_blocks: float, least_wander: float) -> dict[int, float]:
    drift, wander = spread.drift, max(spread.drift, least_wander)
    limits = {}
    for span, sigma in _widened_sigmas(spread, level_blocks).items():
        bounded = THRESHOLD_SIGMAS * sigma + DRIFT_SIGMAS * drift
        wandering = WANDER_SIGMAS * math.hypot(sigma, wander)
        limits[span] = wandering if wandering > bounded else bounded
    return limits


def capped_for_host(
    limits: dict[int, float], without_host: dict[int, float], block_sigma: float
) -> dict[int, float]:
    """`without_host` are the limits of the noise that the host's speed does not explain."""
    capped = {}
    for span, limit in limits.items():
        independent = THRESHOLD_SIGMAS * block_sigma / math.sqrt(span)
        capped[span] = min(limit, max(MAX_HOST_SLOWDOWN, without_host[span], independent))
    return capped


def tail_limits(
    spread: Spread, share: float, level_blocks: float, block_requests: float
) -> dict[int, float]:
    """Few requests fall in the tail, and such a count has a longer upper tail than a bell curve.

    So the limit is at least that of a Poisson count, with the Cornish-Fisher term for its skew.
    """
    sigmas, drift = _widened_sigmas(spread, level_blocks), spread.drift
    share = max(share, 0.0) + PRIOR_TAIL_REQUESTS / (level_blocks * block_requests)
    limits = {}
    for span in TAIL_SPANS:
        requests = span * block_requests
        sigma = math.sqrt(share / requests * (1 + span / level_blocks))
        poisson = THRESHOLD_SIGMAS * sigma + (THRESHOLD_SIGMAS**2 - 1) / (6 * requests)
        limits[span] = max(THRESHOLD_SIGMAS * sigmas[span] + DRIFT_SIGMAS * drift, poisson)
    return limits


def _widened_sigmas(spread: Spread, level_blocks: float) -> dict[int, float]:
    """The level is itself an estimate, whose error adds to that of the window."""
    persistence = spread.persistence**PERSISTENCE_POWER
    widened = {}
    for span in LATENCY_SPANS:
        safety_blocks = SAFETY_BLOCKS * (persistence if span > SHORTEST_SPAN else 1)
        sigma, safety_factor = spread.sigmas[span], 1 + safety_blocks / spread.blocks
        widened[span] = sigma * safety_factor * math.sqrt(1 + span / level_blocks)
    return widened
