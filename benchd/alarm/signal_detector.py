"""Judges one signal of one probe: raises and clears its alarm, and feeds its baseline.

A block's "excess" is its typical log latency, or its tail share, less the baseline's level. A
"span" is the length of a window, in blocks. After each block, one of three things happens.

Raising. An alarm is raised when the mean excess over the last window of any span is above that
span's threshold. Each block is first clipped to CLIP_FACTOR times the threshold (or CLIP_SIGMAS
standard deviations, if that is more), so a spike has to fill most of a window. Spikes that are each
too brief raise an intermittent alarm once they fill SPIKE_SHARE of SPIKE_SPAN blocks. The onset is
the most likely start of a step of the measured size, found with a cumulative sum (CUSUM).

Clearing. An alarm clears when a window's mean excess is under 1 / CLEAR_DIVISOR of the alarm's, and
under CLEAR_THRESHOLD_SHARE of the threshold. That hysteresis keeps a mild regression from flapping.
The window is SUSTAINED_SPAN, or a shorter one of CLEARING_SPANS if noise cannot explain the drop.
Given hours of tries, noise alone would clear a mild alarm. So one that is repeated, or older than
LONG_ALARM_SECONDS, needs a window long enough for the drop to be CONFIDENT_SIGMAS deep.

Feeding. With no alarm, a block is added to the baseline after a delay that gives a regression in it
time to show. The delay grows with the baseline's age, up to MAX_DELAY_BLOCKS. Blocks are not added
while the server is clearly faster, because a quiet period would lower the baseline.
"""

import math
import statistics

from msgspec import Struct, field

from benchd.alarm.active_alarm import Alarm
from benchd.alarm.baseline import (
    LONGEST_SPAN,
    SHORTEST_SPAN,
    SUSTAINED_SPAN,
    Baseline,
    BlockHistory,
)
from benchd.alarm.blocks import Block, Observation, RawBlock
from benchd.alarm.noise import THRESHOLD_SIGMAS, RunningMean

KEPT_BLOCKS = LONGEST_SPAN
KEPT_LEARNING_BLOCKS = 100  # how many stay among the recent blocks once there is a baseline
LEARNING_BLOCK_REQUESTS = 64  # blocks are stored whole while learning, so they are thinned to this

CLIP_FACTOR, CLIP_SIGMAS = 4 / 3, 2.5
SPIKE_SPAN, SPIKE_SHARE, MIN_SPIKE_EXCESS = 96, 0.2, math.log(2)
ONSET_CLIP_FACTOR = 2  # in the search for the onset, a block counts as at most this times the step

CLEARING_SPANS = (SHORTEST_SPAN, 16, SUSTAINED_SPAN)
SLOW_CLEARING_SPAN = 64
CLEAR_DIVISOR, CLEAR_THRESHOLD_SHARE = 3, 0.8
CONFIDENT_SIGMAS = 1.5 * THRESHOLD_SIGMAS
LONG_ALARM_SECONDS = 6 * 3600.0
REPEAT_WITHIN_SECONDS = 86_400.0
RECOVERING_SHARE = 0.75  # of the alarm's mean excess: under this, the server may be recovering

DELAY_AGE_DIVISOR, MAX_DELAY_BLOCKS = 3, 120
SUSPECT_SIGMAS = 2.5  # a short window this far above the level waits for the longest delay
MAX_FED_BLOCKS = 2  # after each block, so that a backlog drains gradually


class SignalDetector(Struct):
    """The blocks and the alarm of one signal of one probe. Replicas may share its baseline."""

    open_block: RawBlock = field(default_factory=RawBlock)
    learning_blocks: list[RawBlock] = []  # collected until there is a baseline
    recent: list[Block] = []
    eligible_count: int = 0  # how many of the last recent blocks may still raise an alarm
    pending_count: int = 0  # how many of the last recent blocks have yet to feed the baseline
    history: BlockHistory = field(default_factory=BlockHistory)
    alarm: Alarm | None = None
    cleared_at: float = -REPEAT_WITHIN_SECONDS

    def add(self, now: float, observation: Observation, block_seconds: float) -> RawBlock | None:
        """Adds a request. Pass a block that this returns to `learn` or to `judge`."""
        return self.open_block.add(now, observation, block_seconds)

    def learn(self, block: RawBlock, inherited: list[RawBlock], needed: int) -> Baseline | None:
        """Collects a block, and returns a new baseline once there are `needed` blocks.

        `inherited` are earlier blocks from a replica that left before it had finished learning.
        """
        self.learning_blocks[:0] = inherited
        self.learning_blocks.append(block.thinned(LEARNING_BLOCK_REQUESTS))
        if len(self.learning_blocks) < needed:
            return None
        baseline = Baseline.from_learning(self.learning_blocks, self.history)
        kept = self.learning_blocks[-KEPT_LEARNING_BLOCKS:]
        self.recent = [each.summary(baseline.overlap_costs) for each in kept]
        self.learning_blocks = []
        return baseline

    def judge(self, block: RawBlock, baseline: Baseline, now: float) -> None:
        """Compares a block with the baseline, which may raise or clear the alarm."""
        # There are learning blocks here if another replica finished the shared baseline first.
        for each in (*self.learning_blocks, block):
            self._judge_block(each.summary(baseline.overlap_costs), baseline, now)
        self.learning_blocks = []

    def reset(self) -> None:
        """Drops the alarm, and keeps the blocks so far from raising one or feeding the baseline."""
        self.alarm = None
        self.eligible_count = self.pending_count = 0
        self.history = BlockHistory()

    def is_faster(self, baseline: Baseline, span: int) -> bool:
        """Whether the last window is as far under the baseline as an alarm would be over it."""
        if self.eligible_count < span:
            return False
        if self.recent[-1].log_latency > baseline.latency.level.value:
            return False
        gains = [-excess for excess in self._latency_excess(baseline, span)]
        return _exceeds(gains, baseline.thresholds.latency[span], baseline.latency.block_sigma)

    def eligible_blocks(self, max_blocks: int) -> list[Block]:
        """The last blocks since the detector was reset."""
        count = min(self.eligible_count, max_blocks)
        return self.recent[len(self.recent) - count :]

    def current_blocks(self) -> list[Block]:
        """The blocks that show the current latency. In an alarm, none is from before its onset."""
        if self.alarm is None:
            return self.recent[-SHORTEST_SPAN:]
        return [block for block in self.recent[-SUSTAINED_SPAN:] if block.start >= self.alarm.onset]

    def last_block_before(self, time: float) -> float:
        """The start of the last recent block before `time`, or `time` if there is none."""
        starts = [block.start for block in self.recent if block.start < time]
        return starts[-1] if starts else time

    def ratio(self, baseline: Baseline) -> float | None:
        """The current latency divided by the baseline, or None if there are no blocks."""
        if self.alarm:
            return self.alarm.ratio
        latest = self._latency_excess(baseline, SHORTEST_SPAN)
        return math.exp(statistics.median(latest)) if latest else None

    def _judge_block(self, block: Block, baseline: Baseline, now: float) -> None:
        self.recent.append(block)
        del self.recent[:-KEPT_BLOCKS]
        self.eligible_count = min(self.eligible_count + 1, KEPT_BLOCKS)
        if self.alarm:
            self._update_alarm(self.alarm, baseline)
        elif alarm := self._find_step(baseline, now) or self._find_spikes(baseline, now):
            self._raise(alarm, baseline, now)
        else:
            self._feed(baseline)

    def _latency_excess(self, baseline: Baseline, span: int) -> list[float]:
        level = baseline.latency.level.value
        return [block.log_latency - level for block in self.recent[-span:]]

    def _tail_excess(self, baseline: Baseline, span: int) -> list[float]:
        level = baseline.tail.level.value
        return [block.tail_share - level for block in self.recent[-span:]]

    def _find_step(self, baseline: Baseline, now: float) -> Alarm | None:
        """An alarm for a lasting rise in the typical latency, or else in the tail share."""
        excess = self._latency_excess(baseline, self.eligible_count)
        if step := _step(excess, baseline.thresholds.latency, baseline.latency.block_sigma):
            return self._new_alarm(step, now)
        excess = self._tail_excess(baseline, self.eligible_count)
        # A share cannot spike without bound, so it is not clipped.
        if step := _step(excess, baseline.thresholds.tail, block_sigma=math.inf):
            return self._new_alarm(step, now, in_tail=True)
        return None

    def _find_spikes(self, baseline: Baseline, now: float) -> Alarm | None:
        """An alarm for frequent spikes in the typical latency."""
        excess = self._latency_excess(baseline, min(self.eligible_count, SPIKE_SPAN))
        threshold = max(MIN_SPIKE_EXCESS, THRESHOLD_SIGMAS * baseline.latency.block_sigma)
        spikes = [index for index, value in enumerate(excess) if value > threshold]
        if len(spikes) < SPIKE_SHARE * SPIKE_SPAN:
            return None
        return self._new_alarm(excess[spikes[0] :], now, intermittent=True)

    def _new_alarm(
        self, excess: list[float], now: float, in_tail: bool = False, intermittent: bool = False
    ) -> Alarm:
        """`excess` has a value for each block from the onset on."""
        return Alarm(
            raised_at=now,
            onset=self.recent[-len(excess)].start,
            ratio=1.0,
            in_tail=in_tail,
            mean_excess=RunningMean(statistics.fmean(excess), len(excess)),
            intermittent=intermittent,
        )

    def _raise(self, alarm: Alarm, baseline: Baseline, now: float) -> None:
        """Makes the alarm active, unless the slowdown is only the end of a quiet period."""
        level = baseline.latency.level.value
        if not alarm.in_tail and baseline.revert_improvement(level + alarm.mean_excess.value):
            self.reset()
            return
        alarm.update_ratio(self.recent, level)
        if abs(now - self.cleared_at) < REPEAT_WITHIN_SECONDS:
            alarm.mark_repeated(returned_quickly=self.eligible_count < SUSTAINED_SPAN)
        self.alarm = alarm
        # The blocks that were waiting to feed the baseline may be part of the regression.
        self.pending_count = 0
        self.history = BlockHistory()

    def _update_alarm(self, alarm: Alarm, baseline: Baseline) -> None:
        """Clears the alarm, or else updates its size."""
        if alarm.in_tail:
            excess = self._tail_excess(baseline, KEPT_BLOCKS)
            threshold = baseline.thresholds.tail[SUSTAINED_SPAN]
        else:
            excess = self._latency_excess(baseline, KEPT_BLOCKS)
            threshold = baseline.thresholds.latency[SUSTAINED_SPAN]
        size = alarm.mean_excess.value
        clear_below = min(size / CLEAR_DIVISOR, CLEAR_THRESHOLD_SHARE * threshold)
        for span in self._clearing_spans(alarm, baseline, drop=size - clear_below):
            mean = _clipped_mean(excess[-span:], max(threshold, size), baseline.latency.block_sigma)
            if mean < clear_below and self._may_clear(alarm, baseline, span):
                self.reset()
                self.cleared_at = self.recent[-1].start
                return
        # Blocks from the recovery are left out, or the alarm would end smaller than it was.
        latest = excess[-SHORTEST_SPAN:]
        if statistics.fmean(latest) > RECOVERING_SHARE * size or min(latest) > clear_below:
            alarm.update_ratio(self.recent, baseline.latency.level.value)
        is_still_slow = alarm.in_tail or excess[-1] > clear_below / 2
        alarm.add_excess(excess[-1] if is_still_slow else size)

    def _clearing_spans(self, alarm: Alarm, baseline: Baseline, drop: float) -> list[int]:
        """The windows that may clear the alarm, whose excess has to fall by `drop`."""
        if alarm.in_tail:
            return [SUSTAINED_SPAN]
        sigmas = baseline.thresholds.latency_sigmas
        is_old = self.recent[-1].start - alarm.raised_at > LONG_ALARM_SECONDS
        is_mild = drop < CONFIDENT_SIGMAS * sigmas[SUSTAINED_SPAN]
        if is_mild and (alarm.repeated or is_old):
            if drop > CONFIDENT_SIGMAS * sigmas[SLOW_CLEARING_SPAN]:
                return [SLOW_CLEARING_SPAN]
            return [LONGEST_SPAN]
        if alarm.intermittent:
            return [SUSTAINED_SPAN]
        return [
            span
            for span in CLEARING_SPANS
            if span == SUSTAINED_SPAN or drop > THRESHOLD_SIGMAS * sigmas[span]
        ]

    def _may_clear(self, alarm: Alarm, baseline: Baseline, span: int) -> bool:
        """The window must lie after the onset, and an intermittent alarm's tail must be back."""
        if alarm.intermittent:
            tail_excess = statistics.fmean(self._tail_excess(baseline, span))
            if tail_excess > baseline.thresholds.tail[SUSTAINED_SPAN] / CLEAR_DIVISOR:
                return False
        blocks_since_onset = sum(block.start >= alarm.onset for block in self.recent)
        clock_was_set_back = self.recent[-1].start < alarm.onset
        return blocks_since_onset >= span or clock_was_set_back

    def _feed(self, baseline: Baseline) -> None:
        """Adds the blocks that have waited long enough to the baseline."""
        self.pending_count += 1
        delay = min(max(baseline.age // DELAY_AGE_DIVISOR, SHORTEST_SPAN), MAX_DELAY_BLOCKS)
        if self.pending_count > delay and self._looks_slow(baseline):
            # This may be a regression that is under a young baseline's wide thresholds. The
            # baseline ages while the blocks are held back, so that its thresholds still tighten.
            baseline.advance_age(self.recent[-delay])
            delay = MAX_DELAY_BLOCKS
        for _ in range(min(MAX_FED_BLOCKS, self.pending_count - delay)):
            if not any(self.is_faster(baseline, span) for span in (SHORTEST_SPAN, SUSTAINED_SPAN)):
                baseline.learn(self.recent[-self.pending_count], self.history)
            self.pending_count -= 1

    def _looks_slow(self, baseline: Baseline) -> bool:
        thresholds = baseline.thresholds
        noise = SUSPECT_SIGMAS * thresholds.latency_sigmas[SHORTEST_SPAN]
        mean_excess = statistics.fmean(self._latency_excess(baseline, SHORTEST_SPAN))
        return mean_excess > max(math.log(thresholds.min_slowdown), noise)


def _step(excess: list[float], thresholds: dict[int, float], block_sigma: float) -> list[float]:
    """If a window is over its threshold, the excess from the onset on. Otherwise an empty list."""
    for span, threshold in thresholds.items():
        if span <= len(excess) and _exceeds(excess[-span:], threshold, block_sigma):
            length = _blocks_since_onset(excess, step_size=statistics.fmean(excess[-span:]))
            return excess[-length:]
    return []


def _exceeds(values: list[float], threshold: float, block_sigma: float) -> bool:
    """Whether both the mean and the clipped mean are over the threshold. The first is cheaper."""
    return (
        sum(values) > threshold * len(values)
        and _clipped_mean(values, threshold, block_sigma) > threshold
    )


def _clipped_mean(values: list[float], threshold: float, block_sigma: float) -> float:
    clip = max(CLIP_FACTOR * threshold, CLIP_SIGMAS * block_sigma)
    return sum([min(max(value, -clip), clip) for value in values]) / len(values)


def _blocks_since_onset(excess: list[float], step_size: float) -> int:
    """The most likely length of a step of this size that lasts until now.

    Going back in time, each block scores its excess less half the step: above zero if it is nearer
    to the step than to the baseline. The onset is where the cumulative score is highest.
    """
    score, best_score, best_length = 0.0, -math.inf, 1
    for length, value in enumerate(reversed(excess), start=1):
        score += min(value, ONSET_CLIP_FACTOR * step_size) - step_size / 2
        if score > best_score:
            best_score, best_length = score, length
    return best_length
