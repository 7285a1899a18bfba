"""Learns a block statistic's healthy level, and how far its mean over a window strays from it.

A "span" is the length of a window, in blocks. Blocks are correlated, so the variance of a window's
mean cannot be derived from that of single blocks. It is measured for each of SPANS, as the Allan
variance: half the mean squared difference between the means of two adjacent windows. Unlike the
variance about a fixed level, it does not grow when latency creeps up, so a creep cannot widen its
own threshold. Each estimate is a running mean with a memory of MEMORY_BLOCKS.

A young baseline has seen few long windows. Each span's estimate is therefore blended with an
extrapolation from the two shorter spans, which has the weight of PRIOR_WINDOWS separate windows.

The Allan variance misses drift that is slower than a window, such as a daily cycle. The drift's
variance is estimated as the total variance of DRIFT_SPAN means less their Allan variance.

A window's threshold is THRESHOLD_SIGMAS standard deviations above the level, plus an allowance of
DRIFT_SIGMAS standard deviations of the drift, which is capped at MAX_DRIFT.
"""

import math

from msgspec import Struct, field

SPANS = (1, 2, 4, 8, 16, 32, 64, 128)
HISTORY_BLOCKS = 2 * SPANS[-1]  # two adjacent windows of the longest span
MEMORY_BLOCKS = 40_000  # about a week of 15-second blocks
PRIOR_WINDOWS = 8
THRESHOLD_SIGMAS = 5.0
DRIFT_SPAN, DRIFT_SIGMAS, MAX_DRIFT = 8, 1.5, 0.2
# Doubling the span halves the variance if blocks are independent, and at worst leaves it as it is.
MIN_VARIANCE_RATIO, MAX_VARIANCE_RATIO = 0.5, 1.0


class RunningMean(Struct):
    """A mean that is updated one value at a time. `weight` is the number of values in it."""

    value: float = 0.0
    weight: float = 0.0

    def add(self, value: float, max_weight: float = math.inf) -> None:
        """Once the weight reaches `max_weight`, the mean becomes an exponential moving average."""
        self.weight = min(self.weight + 1, max_weight)
        self.value += (value - self.value) / self.weight


class NoiseModel(Struct):
    """The healthy level of one block statistic, and its variance over each span."""

    level: RunningMean
    allan_variances: list[RunningMean] = field(
        default_factory=lambda: [RunningMean() for _ in SPANS]
    )
    total_variance: RunningMean = field(default_factory=RunningMean)  # of DRIFT_SPAN means

    def set_level(self, level: RunningMean) -> None:
        """Replaces the level and keeps the variances."""
        self.level = level

    def learn_level(self, value: float) -> None:
        self.level.add(value)

    def learn_noise(self, history: list[float]) -> None:
        """Updates each Allan variance from the two adjacent windows at the end of `history`."""
        for span, variance in zip(SPANS, self.allan_variances, strict=True):
            if len(history) >= 2 * span:
                later, earlier = history[-span:], history[-2 * span : -span]
                difference = (sum(later) - sum(earlier)) / span
                variance.add(difference * difference / 2, MEMORY_BLOCKS)

    def learn_drift(self, history: list[float]) -> None:
        """Updates the total variance from the window at the end of `history`."""
        if len(history) >= DRIFT_SPAN:
            window_mean = sum(history[-DRIFT_SPAN:]) / DRIFT_SPAN
            self.total_variance.add((window_mean - self.level.value) ** 2)

    @property
    def block_sigma(self) -> float:
        """The standard deviation of a single block."""
        return math.sqrt(self.allan_variances[0].value)

    def sigmas(self) -> dict[int, float]:
        """The standard deviation of a window's mean, for each span."""
        variances: list[float] = []
        for span, measured in zip(SPANS, self.allan_variances, strict=True):
            prior = _extrapolate(variances) if variances else measured.value
            windows = measured.weight / span  # overlapping windows are not separate evidence
            variances.append(
                (windows * measured.value + PRIOR_WINDOWS * prior) / (windows + PRIOR_WINDOWS)
            )
        return {span: math.sqrt(variance) for span, variance in zip(SPANS, variances, strict=True)}

    def thresholds(self, safety_factor: float) -> dict[int, float]:
        """For each span, the excess over the level that a healthy window's mean stays under.

        `safety_factor` widens the standard deviations, for when they come from few blocks.
        """
        allan_variance = self.allan_variances[SPANS.index(DRIFT_SPAN)].value
        drift_variance = max(0.0, self.total_variance.value - allan_variance)
        # Drift such as a daily cycle is bounded, so it needs fewer sigmas than random noise.
        drift = min(DRIFT_SIGMAS * math.sqrt(drift_variance), MAX_DRIFT)
        thresholds = {}
        for span, sigma in self.sigmas().items():
            # The level is itself an estimate, whose error adds to that of the window.
            level_error = math.sqrt(1 + span / self.level.weight)
            thresholds[span] = drift + THRESHOLD_SIGMAS * safety_factor * sigma * level_error
        return thresholds


def _extrapolate(variances: list[float]) -> float:
    """The next span's variance, if it falls by the same ratio as at the last doubling."""
    if len(variances) < 2 or not variances[-2]:
        return variances[-1]
    ratio = variances[-1] / variances[-2]
    return variances[-1] * min(MAX_VARIANCE_RATIO, max(MIN_VARIANCE_RATIO, ratio))
