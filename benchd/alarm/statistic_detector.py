"""Follows one statistic of one replica: finds and ends its shifts, and teaches its pattern.

A slowdown enters the pattern only once it has ended, so one that stays never becomes usual. While
the pattern hides a slowdown, that day renews the pattern, but cannot raise it. An outage never
enters it.
"""

import statistics

from msgspec import Struct, field

from benchd.alarm.baseline import StatisticBaseline
from benchd.alarm.blocks import Block, trimmed_mean
from benchd.alarm.floats import Floats, rounded, short_floats
from benchd.alarm.noise import RunningMean
from benchd.alarm.own_part import DOUBT_SPAN, OwnPart
from benchd.alarm.pattern import LONGEST_SLOWDOWN_SECONDS, ROUGHLY, SLOTS_PER_DAY, slot_of
from benchd.alarm.recent_blocks import RecentBlocks
from benchd.alarm.shift import Shift, allan_variance, find_step
from benchd.alarm.statistic import ADJUSTED, Statistic
from benchd.alarm.thresholds import LONGEST_SPAN, SHORTEST_SPAN, SUSTAINED_SPAN

SMOOTHED_BLOCKS = 9
HELD_SLOTS = 3  # a shift is found up to LONGEST_SPAN blocks after its onset
PATTERN_THRESHOLD_SHARE = 0.5  # of the highest threshold: a smaller excess is not worth keeping


class StatisticDetector(Struct, gc=False):
    """The recent excess of one statistic over its baseline, and its shift if it has one."""

    # Of the last blocks, less the pattern's allowance.
    excess: Floats = field(default_factory=short_floats)
    shift: Shift | None = None
    # The excess of the last few blocks, with no allowance subtracted.
    totals: Floats = field(default_factory=short_floats)
    slots: dict[int, float] = {}  # the highest smoothed excess of each slot not yet in the pattern
    allowance: float = 0.0  # of the current slot
    blocks_without_allowance: int = 0
    # The largest size in `excess`. No window's mean is larger, so most windows need no look.
    peak: float = 0.0

    def __post_init__(self) -> None:
        self._find_peak()

    def judge(
        self,
        statistic: Statistic,
        block: Block,
        recent: RecentBlocks,
        baseline: StatisticBaseline,
        least_ending_span: int | None,
        threshold_factor: float,
    ) -> None:
        """`recent` ends with the block. With no `least_ending_span`, no rise can end."""
        shift, pair = self.shift, baseline.read(statistic, block)
        own = block.log_latency - baseline.level_at(block.start) if shift else 0.0
        # Without its control a block is too noisy to begin a shift, but it can help to end one.
        total = baseline.excess(pair) if pair else own
        excess = rounded(total)
        self._follow_pattern(statistic, 0.0 if block.is_outage else excess, block.start, baseline)
        allowance = self.allowance
        if shift and (allowance or shift.allowance):
            allowance = shift.follow_allowance(allowance, self.excess, baseline.thresholds.highest)
        if shift and allowance and shift.is_regression:
            # Near the end of its hours the usual slowdown may have left, which is no recovery.
            least = baseline.pattern.least_allowance(slot_of(block.start))
            allowance = min(allowance, max(total - shift.size.value, least))
        self._add_excess(rounded(total - allowance) if allowance else excess)
        if shift is None:
            if self.peak > baseline.thresholds.floor:
                self._find_shift(statistic, recent, baseline, threshold_factor)
            return
        shift.add_block(self.excess, is_representative=least_ending_span is not None)
        if shift.own_part:
            shift.own_part.add(own - allowance, shift.size.value)
        least_span = least_ending_span if shift.is_regression else 0
        if least_span is not None and shift.has_ended(self.excess, baseline.thresholds, least_span):
            self._end_shift(shift, block.start, baseline)

    def reset(self) -> None:
        """Drops the shift, and keeps the blocks so far from beginning another."""
        self.excess, self.totals, self.peak = short_floats(), short_floats(), 0.0
        self.shift, self.slots = None, {}

    def current_excess(self, span: int = SUSTAINED_SPAN) -> Floats:
        """Of the last blocks since the shift's onset."""
        return self.excess[-min(span, self.shift.blocks if self.shift else span) :]

    def inheritance(self) -> "StatisticDetector | None":
        """What a new workload's detector must know of a server that is slow now, if it is."""
        shift = self.shift if self.shift and self.shift.is_regression else None
        if not (shift or self.allowance):
            return None
        return StatisticDetector(shift=shift, totals=self.totals[:])

    def known_excess(self, statistic: Statistic) -> float:
        """How slow the server is, with the part that is usual at this hour."""
        if self.shift and (statistic == "tail" or not any(self.totals)):  # too few, or an outage
            return self.shift.size.value + self.shift.allowance
        return max(0.0, trimmed_mean(self.totals or [0.0]))

    def is_usual(self, baseline: StatisticBaseline, now: float) -> bool:
        """Whether the server has been about this slow at roughly this time on earlier days."""
        allowance = baseline.pattern.allowance(slot_of(now), ROUGHLY)
        margin = min(baseline.thresholds.limits.values(), default=0.0)
        return allowance > 0 and trimmed_mean(self.totals or [0.0]) < allowance + margin

    def _end_shift(self, shift: Shift, now: float, baseline: StatisticBaseline) -> None:
        last = self.excess[-SHORTEST_SPAN:]
        # Only a slowdown that has gone, and is not merely hidden by the pattern, can become usual.
        total = statistics.fmean(self.totals[-SHORTEST_SPAN:])
        has_gone = not shift.allowance or total < baseline.thresholds.floor / 2
        if shift.is_regression and has_gone and now - shift.onset < LONGEST_SLOWDOWN_SECONDS:
            self._add_to_pattern(self.slots, baseline)
        self.reset()
        if shift.direction < 0:
            self.excess = last  # an improvement may have ended in a regression
            self._find_peak()

    def _add_excess(self, excess: float) -> None:
        dropped = self.excess.pop(0) if len(self.excess) >= LONGEST_SPAN else 0.0
        self.excess.append(excess)
        if (size := abs(self.excess[-1])) >= self.peak:
            self.peak = size
        elif abs(dropped) == self.peak:
            self._find_peak()

    def _find_peak(self) -> None:
        self.peak = max(map(abs, self.excess), default=0.0)

    def _follow_pattern(
        self, statistic: Statistic, excess: float, start: float, baseline: StatisticBaseline
    ) -> None:
        slot, pattern, totals = slot_of(start), baseline.pattern, self.totals
        if len(totals) == SMOOTHED_BLOCKS:
            del totals[0]
        totals.append(excess)
        if slot not in self.slots:
            is_slower = self.shift is not None and self.shift.direction > 0
            held = SLOTS_PER_DAY if is_slower else HELD_SLOTS
            for old in [each for each in self.slots if not 0 < slot - each <= held]:
                hidden = min(self.slots.pop(old), 0.0 if is_slower else pattern.allowance(old))
                self._add_to_pattern({old: hidden}, baseline)
            pattern.forget_before(slot)
            self.allowance = pattern.allowance(slot)
        highest = self.slots.setdefault(slot, 0.0)
        if excess > highest and len(totals) == SMOOTHED_BLOCKS:
            # A burst must not become the allowance, but a tail share is made of rare events.
            mean = statistics.fmean if statistic == "tail" else trimmed_mean
            self.slots[slot] = max(rounded(mean(totals)), highest)
        self.blocks_without_allowance = 0 if self.allowance else self.blocks_without_allowance + 1

    @staticmethod
    def _add_to_pattern(slots: dict[int, float], baseline: StatisticBaseline) -> None:
        least = PATTERN_THRESHOLD_SHARE * baseline.thresholds.highest
        baseline.pattern.add({slot: excess for slot, excess in slots.items() if excess > least})

    def _find_shift(
        self,
        statistic: Statistic,
        recent: RecentBlocks,
        baseline: StatisticBaseline,
        threshold_factor: float,
    ) -> None:
        # A share cannot spike without bound, so it is not clipped.
        clips = statistic != "tail"
        thresholds, blocks_for_falls = baseline.thresholds, self.blocks_without_allowance
        step = find_step(
            self.excess, thresholds, clips, blocks_for_falls, threshold_factor, self.peak
        )
        if not step:
            return
        mean = statistics.fmean(step)
        own_part = None
        if statistic in ADJUSTED and mean > 0:
            blocks = recent.last()
            own = [block.log_latency - baseline.level_at(block.start) for block in blocks]
            pairs = (baseline.read(statistic, block) for block in blocks)
            explained = [
                value - baseline.excess(pair) if pair else 0.0
                for value, pair in zip(own, pairs, strict=True)
            ]
            own = [value - self.allowance for value in own]
            sigma = baseline.noise.spread(control_weight=0.0).sigmas[DOUBT_SPAN]
            own_part = OwnPart.at_onset(own, explained, len(step), mean, sigma)
        self.shift = Shift(
            onset=recent.from_end(len(step)).start,
            direction=1 if mean > 0 else -1,
            size=RunningMean(abs(mean), len(step)),
            blocks=len(step),
            block_variance=allan_variance(step),
            allowance=self.allowance,
            own_part=own_part,
        )
