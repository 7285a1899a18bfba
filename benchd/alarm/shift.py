"""A shift: a lasting move of one statistic away from its level, upwards or downwards.

A block's "excess" is how far its statistic is above the level. A "span" is the length of a window.

Finding one. A shift has begun when the mean excess over the last window of any span is beyond that
span's threshold. Each block is first clipped, so a spike has to fill most of the shortest window.
The clip grows with the span, so spikes that keep coming back add up in a longer window. A single
burst does not count, since it would tip a window that chance has already raised. The onset is the
most likely start of a step of the measured size, found with a cumulative sum (CUSUM). A long
window may pass its threshold only after the server has recovered, and that begins no shift.

Ending one. A shift ends when a window's mean is under 1 / END_DIVISOR of its size, and so far under
its size that noise cannot explain the drop. The noise is the shift's own, if that is larger than
the healthy noise. The longer a shift lasts, the more tries chance has, so the more sigmas it takes.
One that fades slowly needs a window of SUSTAINED_SPAN, or it would end and begin again by chance.
"""

import heapq
import itertools
import math
import statistics
from collections.abc import Sequence

from msgspec import Struct, field

from benchd.alarm.noise import RunningMean
from benchd.alarm.own_part import OwnPart
from benchd.alarm.thresholds import (
    LATENCY_SPANS,
    LONGEST_SPAN,
    SHORTEST_SPAN,
    SUSTAINED_SPAN,
    THRESHOLD_SIGMAS,
    Thresholds,
)

CLIP_FACTOR, CLIP_SIGMAS = 4 / 3, 2.5  # times the shortest window's threshold, or a block's sigma
SPIKE_BLOCKS = 5  # the most that a spike of one minute can touch
BURST_SIGMAS = 3.5  # above the median of its window
ONSET_CLIP_FACTOR = 2  # in the search for the onset, a block counts as at most this times the step
NORMAL_BLOCKS = 4  # in a row, after which a rise that is only now found is over

SIZE_MEMORY_BLOCKS = 240
END_DIVISOR, END_THRESHOLD_SHARE = 3, 0.8
FADING_BLOCKS, FADING_SHARE = 16, 0.7
END_SIGMAS, END_SIGMAS_PER_DOUBLING = 4.0, 0.4  # doublings of its length beyond SIZE_MEMORY_BLOCKS
# A shift is found when noise happens to add to it, so at first its size is too large, by about one
# standard error, and its own noise is known only roughly.
ROUGH_NOISE_BLOCKS = 24


class Shift(Struct, gc=False):
    """One statistic has been above or below its level since `onset`."""

    onset: float
    direction: int  # 1 if the server is slower, and -1 if it is faster
    size: RunningMean  # the mean excess times the direction, so it is positive
    blocks: int  # since the onset
    block_variance: RunningMean = field(default_factory=RunningMean)  # its Allan variance
    allowance: float = 0.0  # the part of the daily pattern that has come on top of it
    own_part: OwnPart | None = None  # of a rise of an adjusted statistic

    @property
    def is_regression(self) -> bool:
        return self.direction > 0 and (self.own_part is None or self.own_part.is_enough)

    def follow_allowance(self, allowance: float, excess: Sequence[float], limit: float) -> float:
        """How much of the usual slowdown to subtract from the next block.

        The usual slowdown may not come today. Subtracting it all the same would end a regression
        that is still there, so more is subtracted only once the latency has clearly risen.
        """
        rise = statistics.median(excess[-SHORTEST_SPAN:] or [0.0]) - self.size.value
        has_come = rise > max(limit, (allowance - self.allowance) / END_DIVISOR)
        if allowance < self.allowance or self.direction < 0 or has_come:
            self.allowance = allowance
        return self.allowance

    def add_block(self, excess: Sequence[float], is_representative: bool) -> None:
        """`excess` ends with the new block's."""
        self.blocks += 1
        if not is_representative:
            return
        if len(excess) > 1:
            self.block_variance.add((excess[-1] - excess[-2]) ** 2 / 2, SIZE_MEMORY_BLOCKS)
        # The size lags, so that a recovery does not shrink it before the shift can end.
        lag = min(self.blocks // 2, SUSTAINED_SPAN, len(excess) - 1)
        self.size.add(self.direction * excess[-1 - lag], SIZE_MEMORY_BLOCKS)

    def has_ended(self, excess: Sequence[float], thresholds: Thresholds, least_span: int) -> bool:
        healthy_sigma = thresholds.sigma
        extra_variance = max(0.0, self.block_variance.value - healthy_sigma(1) ** 2)
        extra_variance *= 1 + ROUGH_NOISE_BLOCKS / self.blocks

        def sigma(span: int) -> float:
            return math.sqrt(healthy_sigma(span) ** 2 + extra_variance / span)

        size = self.size.value
        least_size = size - sigma(SHORTEST_SPAN) * math.sqrt(SHORTEST_SPAN / self.blocks)
        limits = thresholds.limits or {SUSTAINED_SPAN: size, LONGEST_SPAN: size}
        ends_under = min(
            max(size, limits[LONGEST_SPAN]) / END_DIVISOR,
            END_THRESHOLD_SHARE * limits[SUSTAINED_SPAN],
        )
        doublings = math.log2(max(self.blocks / SIZE_MEMORY_BLOCKS, 1))
        least_sigmas = END_SIGMAS + END_SIGMAS_PER_DOUBLING * doublings
        if self._is_fading(excess):
            least_span = max(least_span, SUSTAINED_SPAN)
        for span in LATENCY_SPANS:
            is_long_enough = span >= SUSTAINED_SPAN or size > THRESHOLD_SIGMAS * healthy_sigma(span)
            if is_long_enough and least_span <= span <= min(self.blocks, len(excess)):
                mean = self.direction * sum(excess[-span:]) / span
                is_sure = span == LONGEST_SPAN or least_size - mean > least_sigmas * sigma(span)
                if mean < ends_under and is_sure:
                    return True
        return False

    def _is_fading(self, excess: Sequence[float]) -> bool:
        """Whether it had shrunk well before now. It then stays near its threshold for a while."""
        earlier = excess[-SUSTAINED_SPAN - FADING_BLOCKS : -SUSTAINED_SPAN]
        if self.blocks < SUSTAINED_SPAN + FADING_BLOCKS or not earlier:
            return False
        return self.direction * statistics.fmean(earlier) < FADING_SHARE * self.size.value


def find_step(
    excess: Sequence[float],
    thresholds: Thresholds,
    clips: bool,
    blocks_for_falls: int,
    factor: float,
    peak: float = math.inf,
) -> list[float]:
    """If a window is beyond its threshold, the excess from the onset on. Otherwise an empty list.

    Only the last `blocks_for_falls` blocks can show a fall. `factor` multiplies the thresholds.
    No size in `excess` is above `peak`.
    """
    for span, threshold in thresholds.limits.items():
        limit = factor * threshold
        if span > len(excess):
            break
        if peak <= limit:
            continue
        window = excess[-span:]
        mean = sum(window) / span
        if abs(mean) <= limit or (mean < 0 and span > blocks_for_falls):
            continue
        direction = 1 if mean > 0 else -1
        if clips and not _is_sustained([direction * value for value in window], limit, thresholds):
            continue
        step = list(excess[-_blocks_since_onset([direction * e for e in excess], abs(mean)) :])
        if direction * sum(step) > 0 and not (direction > 0 and _is_over(step, clips)):
            return step
    return []


def _is_over(rise: list[float], is_latency: bool) -> bool:
    """Whether its last blocks are clearly normal again. A tail share is often zero by chance."""
    normal = statistics.fmean(rise) / END_DIVISOR
    if is_latency and max(rise[-NORMAL_BLOCKS:]) < normal:
        return True
    return statistics.fmean(rise[-SHORTEST_SPAN:]) < normal


def _is_sustained(window: list[float], limit: float, thresholds: Thresholds) -> bool:
    """Whether a window that is over its limit is so because of more than a spike."""
    highest = heapq.nlargest(SPIKE_BLOCKS + 1, window)
    if highest[-1] < statistics.median(highest[:-1]) / 2:
        return False
    clip = CLIP_FACTOR * limit * math.sqrt(len(window) / SHORTEST_SPAN)
    clip = max(clip, CLIP_SIGMAS * thresholds.sigma(1))
    values = _without_burst(window, limit / 2, thresholds.sigma(1))
    return sum([min(max(value, -clip), clip) for value in values]) > limit * len(window)


def _without_burst(window: list[float], neutral: float, sigma: float) -> list[float]:
    """One short burst, and the block on either side, speak neither for a shift nor against one."""
    median = statistics.median(window)
    bar = max(median + BURST_SIGMAS * sigma, 2 * median)
    peak = window.index(max(window))
    around = range(max(peak - 1, 0), min(peak + 2, len(window)))
    if window[peak] <= bar or sum(value > bar for value in window) > len(around):
        return window
    return [min(value, neutral) if n in around else value for n, value in enumerate(window)]


def allan_variance(excess: Sequence[float]) -> RunningMean:
    squares = [(later - earlier) ** 2 / 2 for earlier, later in itertools.pairwise(excess)]
    return RunningMean(statistics.fmean(squares or [0.0]), len(squares))


def _blocks_since_onset(excess: list[float], step_size: float) -> int:
    """The most likely length of a step of this size that lasts until now.

    Going back in time, each block scores its excess less half the step: above zero if it is nearer
    to the step than to the level. The onset is where the cumulative score is highest.
    """
    score, best_score, best_length = 0.0, -math.inf, 1
    for length, value in enumerate(reversed(excess), start=1):
        score += min(value, ONSET_CLIP_FACTOR * step_size) - step_size / 2
        if score > best_score:
            best_score, best_length = score, length
    return best_length
