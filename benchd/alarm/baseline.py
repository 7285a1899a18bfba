"""What is healthy for one signal: a level, its noise and its daily course, for each statistic.

A baseline starts from the blocks of the learning period, and then learns from healthy blocks. The
noise keeps being learned. A level is fixed after LEVEL_FIXED_AFTER_SECONDS, one daily cycle, so
that a gradual slowdown cannot drag it upwards.

An adjusted statistic is judged only while its control is worth it: when the adjustment lowers the
threshold to CONTROL_BENEFIT of the raw latency's, or less.
"""

import math
import statistics
from collections.abc import Sequence

from msgspec import Struct, field
from msgspec.structs import replace

from benchd.alarm.blocks import Block, OverlapCosts, trimmed_mean
from benchd.alarm.cycle import DailyCycle
from benchd.alarm.floats import floats
from benchd.alarm.noise import LastWindows, NoiseModel, Pair, RunningMean, Spread
from benchd.alarm.pattern import Pattern, slot_of
from benchd.alarm.sizes import NO_SIZE_COSTS, SizeCosts
from benchd.alarm.statistic import ADJUSTED, STATISTICS, Statistic, pair_of
from benchd.alarm.thresholds import (
    MAX_HOST_SLOWDOWN,
    MIN_TAIL_THRESHOLD,
    SHORTEST_SPAN,
    Thresholds,
    capped_for_host,
    latency_limits,
    tail_limits,
    young_wander,
)

LEVEL_FIXED_AFTER_SECONDS = 86_400.0
LEAST_FIXED_LEVEL_BLOCKS = 240  # an outage may have filled that day

CONTROL_BENEFIT, LEAST_CONTROL_BLOCKS = 0.85, 16
# The thresholds are recomputed once the blocks learned have grown by this share, or this number.
REFRESH_SHARE, MAX_REFRESH_BLOCKS = 0.02, 240
# A block is learned as at most this far from the level: so many sigmas, or else this log ratio.
LEARNING_CLIP_SIGMAS, MIN_LEARNING_CLIP = 3.5, 0.35
CLOCK_STEP_SECONDS = 86_400.0  # a block that is this far in the past means the clock was set back

Windows = dict[Statistic, LastWindows]


class StatisticBaseline(Struct, gc=False):
    """The healthy level and noise of one statistic, and its daily and weekly pattern."""

    level: RunningMean = field(default_factory=RunningMean)
    control_level: RunningMean = field(default_factory=RunningMean)
    level_set_at: float = 0.0
    noise: NoiseModel = field(default_factory=NoiseModel)
    cycle: DailyCycle = field(default_factory=DailyCycle)
    pattern: Pattern = field(default_factory=Pattern)
    thresholds: Thresholds = field(default_factory=Thresholds)  # has no limits if it is not judged

    def read(self, statistic: Statistic, block: Block) -> Pair | None:
        """The block's value and control less the daily cycle, or None if it lacks the control."""
        pair = pair_of(statistic, block)
        if pair is None or not self.cycle.offsets:
            return pair
        return self.without_cycle(pair, block.start)

    def without_cycle(self, pair: Pair, time: float) -> Pair:
        value, control = self.cycle.at(time)
        return pair[0] - value, pair[1] - control

    def level_at(self, time: float) -> float:
        return self.level.value + self.cycle.at(time)[0]

    def is_fixed(self, time: float) -> bool:
        is_old = time - self.level_set_at >= LEVEL_FIXED_AFTER_SECONDS
        return is_old and self.level.weight >= LEAST_FIXED_LEVEL_BLOCKS

    def excess(self, pair: Pair) -> float:
        """How far the value is above its level, less what the control explains."""
        explained = self.thresholds.control_weight * (pair[1] - self.control_level.value)
        return pair[0] - self.level.value - explained

    def move_to(self, statistic: Statistic, blocks: Sequence[Block]) -> None:
        """Takes the level from these blocks, and keeps the noise."""
        values, controls = [], []
        for block in blocks:
            if not block.is_outage and (pair := self.read(statistic, block)):
                values.append(pair[0] - self.pattern.allowance(slot_of(block.start)))
                controls.append(pair[1])
        if values:
            mean = trimmed_mean if statistic == "latency" else statistics.fmean
            self.level = RunningMean(mean(values), len(values))
            self.control_level = RunningMean(mean(controls), len(values))
            self.level_set_at = blocks[0].start
            self.cycle.restart()

    def lower_level(self, by: float) -> None:
        self.level = RunningMean(self.level.value - by, self.level.weight)

    def learn(self, pair: Pair, start: float, windows: LastWindows, clips: bool) -> None:
        (value, control), level = pair, self.level
        if (
            clips
            and self.thresholds.limits
            and abs(excess := self.excess(pair)) > MIN_LEARNING_CLIP
        ):
            # Judging clips a burst, so learning must clip it too, or it would widen the thresholds.
            clip = max(LEARNING_CLIP_SIGMAS * self.thresholds.sigma(1), MIN_LEARNING_CLIP)
            value = value - excess + min(max(excess, -clip), clip)
        if not level.weight:
            self.level_set_at = start
        is_fixed = self.is_fixed(start)
        if not is_fixed:
            level.add(value)
            self.control_level.add(control)
            self.cycle.add(value, control, start)
        elif self.cycle.hours:
            self.cycle.fix(self.levels)
            if self.cycle.offsets:
                self.noise.forget_slow_drift()
            return  # this pair has the earlier cycle subtracted
        self.noise.learn(value, control, windows, (level.value, self.control_level.value), is_fixed)

    @property
    def levels(self) -> Pair:
        return self.level.value, self.control_level.value

    def set_thresholds(self, thresholds: Thresholds) -> None:
        self.thresholds = thresholds


class _Host(Struct, frozen=True, gc=False):
    """The paired signal shows how much of the noise is the speed of the server's host."""

    wander: float
    unexplained: Spread


class Baseline(Struct, gc=False):
    """What is healthy for one signal of one probe, or of a group of replicas."""

    statistics: dict[Statistic, StatisticBaseline]
    overlap_costs: OverlapCosts
    block_requests: RunningMean  # how many requests a block has
    age: int  # in blocks. The blocks that replicas add for the same time count once
    aged_until: float = 0.0  # only a block that starts at this time or later adds to the age
    unrefreshed_blocks: int = 0  # learned since the thresholds were computed
    size_costs: SizeCosts = NO_SIZE_COSTS

    @classmethod
    def from_learning(
        cls,
        blocks: Sequence[Block],
        overlap_costs: OverlapCosts,
        size_costs: SizeCosts,
        windows: Windows,
        predecessor: "Baseline | None",
    ) -> "Baseline":
        """The first baseline. Its blocks are also added to their replica's `windows`.

        The daily course is a matter of ratios, so it carries over from the `predecessor`, which is
        the baseline of the probe's earlier workload.
        """
        requests = statistics.fmean(block.requests for block in blocks)
        block_requests = RunningMean(requests, len(blocks))
        baseline = cls({}, overlap_costs, block_requests, len(blocks), size_costs=size_costs)
        # A server on which most requests fail must still get a baseline from the others.
        blocks = [replace(block, failures=0) for block in blocks]
        for statistic in STATISTICS:
            earlier = predecessor.statistics.get(statistic) if predecessor else None
            part = StatisticBaseline(
                cycle=DailyCycle(earlier.cycle.offsets if earlier else floats())
            )
            if pairs := [pair for block in blocks if (pair := part.read(statistic, block))]:
                baseline.statistics[statistic] = part
                part.move_to(statistic, blocks)
                part.pattern.add(earlier.pattern.slots if earlier else {})
                windows[statistic] = LastWindows()
                for pair in pairs:
                    part.noise.learn(*pair, windows[statistic], part.levels)
        return baseline

    @property
    def latency(self) -> StatisticBaseline:
        return self.statistics["latency"]

    def learn(
        self, block: Block, windows: Windows, skipped: Sequence[Statistic], block_seconds: float
    ) -> None:
        """Learns from a healthy block, except for the `skipped` statistics and the usual hours."""
        start = block.start
        for statistic in STATISTICS:
            if (pair := pair_of(statistic, block)) is None or statistic in skipped:
                continue
            if (part := self.statistics.get(statistic)) is None:
                part = self.statistics[statistic] = StatisticBaseline()
            if (last := windows.get(statistic)) is None:
                last = windows[statistic] = LastWindows()
            if not (part.pattern.slots and part.pattern.allowance(slot_of(start))):
                adjusted = part.without_cycle(pair, start) if part.cycle.offsets else pair
                part.learn(adjusted, start, last, statistic != "tail")
        self.block_requests.add(block.requests, LEAST_FIXED_LEVEL_BLOCKS)
        self.unrefreshed_blocks += 1
        is_new_time = not 0 < self.aged_until - block.start < CLOCK_STEP_SECONDS
        if is_new_time and "latency" not in skipped:
            self.age += 1
            self.aged_until = (block.start // block_seconds + 1) * block_seconds

    def move_level(self, statistic: Statistic, blocks: Sequence[Block]) -> None:
        if statistic in self.statistics:
            self.statistics[statistic].move_to(statistic, blocks)
            self.recompute_thresholds(self.latency.thresholds.min_slowdown)

    def update_thresholds(self, min_slowdown: float) -> None:
        """Recomputes the thresholds if enough was learned since, or the setting has changed."""
        last = self.latency.thresholds
        learned = self.unrefreshed_blocks
        is_stale = learned > REFRESH_SHARE * last.blocks or learned > MAX_REFRESH_BLOCKS
        if is_stale or min_slowdown != last.min_slowdown:
            self.recompute_thresholds(min_slowdown)

    def recompute_thresholds(self, min_slowdown: float) -> None:
        self.unrefreshed_blocks = 0
        spreads, weights = {}, {}
        for statistic, part in self.statistics.items():
            weights[statistic] = weight = part.noise.control_weight()
            spreads[statistic] = part.noise.spread(weight)
        host = None
        if slope := weights.get("paired"):
            wander = self.statistics["paired"].noise.shared_wander(slope)
            host = _Host(young_wander(wander, self.age), spreads["paired"])
        for statistic in STATISTICS:  # the raw latency first, since the others compare with it
            if statistic in self.statistics:
                part, spread = self.statistics[statistic], spreads[statistic]
                thresholds = self._thresholds(
                    statistic, weights[statistic], spread, host, min_slowdown
                )
                if statistic in ADJUSTED and thresholds.limits and not part.thresholds.limits:
                    part.pattern.add(self.latency.pattern.slots)  # it has yet to learn its own
                part.set_thresholds(thresholds)

    def _thresholds(
        self,
        statistic: Statistic,
        weight: float,
        spread: Spread,
        host: _Host | None,
        min_slowdown: float,
    ) -> Thresholds:
        part = self.statistics[statistic]
        level_blocks, floor, limits = max(part.level.weight, 1), math.log(min_slowdown), {}
        if statistic == "tail":
            floor = MIN_TAIL_THRESHOLD
            limits = tail_limits(spread, part.level.value, level_blocks, self.block_requests.value)
        elif statistic == "latency" or (weight > 0 and spread.blocks >= LEAST_CONTROL_BLOCKS):
            host = None if statistic == "paired" else host
            limits = latency_limits(spread, level_blocks, host.wander if host else 0.0)
            if host and max(limits.values()) > MAX_HOST_SLOWDOWN:
                without_host = latency_limits(host.unexplained, level_blocks, 0.0)
                unadjusted = part.noise.spread(0.0) if weight else spread
                limits = capped_for_host(limits, without_host, unadjusted.sigmas[1])
        limits = {span: limit if limit > floor else floor for span, limit in limits.items()}
        if limits and statistic in ADJUSTED:
            raw_limit = self.latency.thresholds.limits[SHORTEST_SPAN]
            if limits[SHORTEST_SPAN] > CONTROL_BENEFIT * raw_limit:
                limits = {}
        sigmas = floats(spread.sigmas.values())
        return Thresholds(limits, sigmas, weight, floor, spread.blocks, min_slowdown)
