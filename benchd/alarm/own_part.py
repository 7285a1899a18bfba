"""Decides whose rise it is when an adjusted statistic goes up: the signal's or its control's.

An adjusted statistic also rises when its control falls: faster decoding makes TTFT look slow beside
TPOT. The rise is a regression only if the signal's own part of it is large enough. There are two
estimates of that part:

- The signal's jump at the onset, since the host's speed changes little in so short a time.
- The signal's mean excess since the onset, which takes over as the host's speed averages out.

The own part must be OWN_SHARE of the rise, or CLEAR_OWN_PART. On a rough host neither estimate is
sure at first, and a missed regression is the worse mistake. So the rise is also the signal's while
the control's part is under DOUBT_SIGMAS of the host's noise.
"""

import math
import statistics
from collections.abc import Sequence

from msgspec import Struct

from benchd.alarm.noise import RunningMean

JUMP_BLOCKS, BEFORE_BLOCKS = 2, 8  # on each side of the onset, and before it
FIRST_JUMP_WEIGHT, JUMP_MEMORY_BLOCKS = 0.7, 64  # the weight halves in this many blocks
MEAN_MEMORY_BLOCKS = 240
OWN_SHARE, LEAST_OWN_SHARE, CLEAR_OWN_PART = 0.4, 0.1, math.log(1.25)
DOUBT_SIGMAS, DOUBT_SPAN = 3.0, 4
# Shares of the rise by which the own part must cross its limit before the verdict changes.
WITHDRAW_MARGIN, BLAME_MARGIN = 0.25, 0.125


class OwnPart(Struct):
    """How much of an adjusted statistic's rise the signal made itself."""

    mean_excess: RunningMean  # the signal's since the onset, before any adjustment
    jump: float | None = None  # None if there were no blocks before the onset
    excess_before: float = 0.0  # just before the onset
    host_sigma: float = 0.0
    is_enough: bool = True

    @classmethod
    def at_onset(
        cls,
        excess: Sequence[float],
        explained: Sequence[float],
        blocks: int,
        rise: float,
        sigma: float,
    ) -> "OwnPart":
        """`excess` is the signal's in each recent block, of which `blocks` are since the onset.

        `explained` is the part of each that the control explains, and `sigma` the standard
        deviation of the signal's mean over a minute on the healthy server.
        """
        part = cls(RunningMean(statistics.fmean(excess[-blocks:]), blocks), host_sigma=sigma)
        if len(excess) >= blocks + JUMP_BLOCKS:
            # The rise less the control's fall is the same jump, with other noise.
            part.jump = (_jump(excess, blocks) + rise + _jump(explained, blocks)) / 2
            part.excess_before = statistics.fmean(excess[:-blocks][-BEFORE_BLOCKS:])
        part.is_enough = part._estimate(part.excess_before / 2) > part._limit(rise)
        return part

    def add(self, excess: float, rise: float) -> None:
        """The host may have kept the speed that it had before the onset, or gone back to its usual
        one. The verdict changes only if it is wrong either way."""
        self.mean_excess.add(excess, MEAN_MEMORY_BLOCKS)
        estimates = self._estimate(0.0), self._estimate(self.excess_before)
        if self.is_enough:
            self.is_enough = max(estimates) > self._limit(rise) - WITHDRAW_MARGIN * rise
        else:
            self.is_enough = min(estimates) > self._limit(rise) + BLAME_MARGIN * rise

    @property
    def _freshness(self) -> float:
        return 1 / (1 + self.mean_excess.weight / JUMP_MEMORY_BLOCKS)

    def _estimate(self, host_excess: float) -> float:
        by_mean = self.mean_excess.value - host_excess
        if self.jump is None:
            return by_mean
        weight = FIRST_JUMP_WEIGHT * self._freshness
        return weight * self.jump + (1 - weight) * by_mean

    def _limit(self, rise: float) -> float:
        doubt = DOUBT_SIGMAS * self.host_sigma * self._freshness
        return min(OWN_SHARE * rise, CLEAR_OWN_PART, max(rise - doubt, LEAST_OWN_SHARE * rise))


def _jump(values: Sequence[float], blocks_since: int) -> float:
    onset = len(values) - blocks_since
    before, after = values[onset - JUMP_BLOCKS : onset], values[onset : onset + JUMP_BLOCKS]
    return statistics.fmean(after) - statistics.fmean(before)
