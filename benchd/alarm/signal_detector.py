"""One signal of one probe: raises and clears its alarm, and feeds its baseline."""

import itertools
import math
import statistics

from msgspec import Struct, field

from benchd.alarm.baseline import JUDGED_SPANS, Baseline, BlockHistory
from benchd.alarm.blocks import Block, OpenBlock
from benchd.alarm.noise import SIGMAS, Mean

KEPT_BLOCKS = JUDGED_SPANS[-1]
SHORTEST, CLEARING_SPAN, IMPROVEMENT_SPAN = JUDGED_SPANS[0], 32, 128
# Blocks join the baseline only after a wait, by which time a regression in them has shown.
LONGEST_WAIT = 120
DAY, SURE = 86_400.0, 1.5 * SIGMAS
# No block counts for more than this times the limit, so a spike must fill most of a window.
CLIP = 4 / 3
# Spikes, each too brief to count, are a regression once they fill this share of a long window.
SPIKE_SPAN, SPIKE_SHARE = 96, 0.2


class Alarm(Struct):
    raised_at: float
    onset: float
    ratio: float
    in_tail: bool  # a minority of requests is slow
    size: Mean  # the mean excess since the onset
    recurring: bool = False  # it comes and goes, and so must clear slowly
    repeated: bool = False  # another one cleared within the day before
    cause: str = "unknown"
    since: str | None = None
    evidence: list[str] = []


class SignalDetector(Struct):
    open: OpenBlock = field(default_factory=OpenBlock)
    learned: list[OpenBlock] = []  # until there is a baseline
    recent: list[Block] = []
    unjudged: int = 0  # how many of the last of `recent` may still raise an alarm
    waiting: int = 0  # and how many have yet to join the baseline
    history: BlockHistory = field(default_factory=BlockHistory)
    alarm: Alarm | None = None
    cleared_at: float = -DAY

    def judge(self, block: Block, baseline: Baseline, now: float) -> None:
        self.recent = [*self.recent[1 - KEPT_BLOCKS :], block]
        self.unjudged = min(self.unjudged + 1, KEPT_BLOCKS)
        if self.alarm:
            self._follow(self.alarm, baseline)
        elif alarm := self._regression(baseline, now):
            level = baseline.typical.level.value + alarm.size.value
            if not alarm.in_tail and baseline.take_back_improvement(level):
                self.start_over()
                return
            alarm.repeated = abs(now - self.cleared_at) < DAY
            alarm.recurring |= alarm.repeated and self.unjudged < CLEARING_SPAN
            self.alarm, self.waiting, self.history = alarm, 0, BlockHistory()
        else:
            self._feed(baseline)

    def _feed(self, baseline: Baseline) -> None:
        self.waiting += 1
        wait = min(max(baseline.age // 3, SHORTEST), LONGEST_WAIT)
        suspect = max(math.log(baseline.limits.min_slowdown), 2.5 * baseline.limits.noise[SHORTEST])
        if self.waiting > wait and statistics.fmean(self._excess(baseline, SHORTEST)) > suspect:
            # Under a young baseline's wide limit, but the limit tightens while these blocks wait.
            baseline.grow_older(self.recent[-wait])
            wait = LONGEST_WAIT
        for _ in range(min(2, self.waiting - wait)):
            if not any(self.is_faster(baseline, span) for span in (SHORTEST, 32)):
                baseline.admit(self.recent[-self.waiting], self.history)
            self.waiting -= 1

    def start_over(self) -> None:
        """After the baseline has moved, or an alarm has ended."""
        self.alarm, self.unjudged, self.waiting, self.history = None, 0, 0, BlockHistory()

    def is_faster(self, baseline: Baseline, span: int) -> bool:
        if self.unjudged < span or self.recent[-1].typical > baseline.typical.level.value:
            return False
        excess, limit = self._excess(baseline, span), baseline.limits.typical[span]
        return _exceeds([-value for value in excess], limit, baseline.typical.block_noise)

    def ratio(self, baseline: Baseline) -> float | None:
        if self.alarm:
            return self.alarm.ratio
        latest = self._excess(baseline, SHORTEST)
        return math.exp(statistics.median(latest)) if latest else None

    def _excess(self, baseline: Baseline, span: int, in_tail: bool = False) -> list[float]:
        if in_tail:
            return [block.tail - baseline.tail.level.value for block in self.recent[-span:]]
        level = baseline.typical.level.value
        return [block.typical - level for block in self.recent[-span:]]

    def _regression(self, baseline: Baseline, now: float) -> Alarm | None:
        for in_tail, by_span in ((False, baseline.limits.typical), (True, baseline.limits.tail)):
            excess = self._excess(baseline, self.unjudged, in_tail)
            noise = math.inf if in_tail else baseline.typical.block_noise
            for span, limit in by_span.items():
                if span <= len(excess) and _exceeds(excess[-span:], limit, noise):
                    lasted = _blocks_since_change(excess, statistics.fmean(excess[-span:]))
                    size = Mean(statistics.fmean(excess[-lasted:]), lasted)
                    alarm = Alarm(now, self.recent[-lasted].start, 1.0, in_tail, size)
                    self._measure(alarm, baseline)
                    return alarm
        return self._spikes(baseline, now)

    def _spikes(self, baseline: Baseline, now: float) -> Alarm | None:
        excess = self._excess(baseline, min(self.unjudged, SPIKE_SPAN))
        limit = max(math.log(2), SIGMAS * baseline.typical.block_noise)
        spikes = [place for place, value in enumerate(excess) if value > limit]
        if len(spikes) < SPIKE_SHARE * SPIKE_SPAN:
            return None
        lasted = len(excess) - spikes[0]
        size = Mean(statistics.fmean(excess[-lasted:]), lasted)
        alarm = Alarm(now, self.recent[-lasted].start, 1.0, False, size, recurring=True)
        self._measure(alarm, baseline)
        return alarm

    def _follow(self, alarm: Alarm, baseline: Baseline) -> None:
        lasted = sum(block.start >= alarm.onset for block in self.recent)
        excess = self._excess(baseline, KEPT_BLOCKS, alarm.in_tail)
        limit = (baseline.limits.tail if alarm.in_tail else baseline.limits.typical)[CLEARING_SPAN]
        # Far below what would raise it, so that a mild regression does not flap.
        back_under = min(alarm.size.value / 3, 0.8 * limit)
        gap, noise = alarm.size.value - back_under, baseline.limits.noise
        spans = (CLEARING_SPAN,) if alarm.in_tail or alarm.recurring else JUDGED_SPANS[:3]
        # Hours of tries would clear a mild one by chance, again and again.
        worn = alarm.repeated or self.recent[-1].start - alarm.raised_at > DAY / 4
        if worn and not alarm.in_tail and gap < SURE * noise[CLEARING_SPAN]:
            spans = (64 if gap > SURE * noise[64] else KEPT_BLOCKS,)
        for span in spans:
            reach = max(limit, alarm.size.value)
            mean = _clipped_mean(excess[-span:], reach, baseline.typical.block_noise)
            tail = statistics.fmean(self._excess(baseline, span, in_tail=True))
            if alarm.recurring and tail > baseline.limits.tail[CLEARING_SPAN] / 3:
                continue
            decisive = gap > SIGMAS * noise[span]
            over = lasted >= span or self.recent[-1].start < alarm.onset  # the clock was set back
            if over and mean < back_under and (span >= CLEARING_SPAN or decisive):
                self.start_over()
                self.cleared_at = self.recent[-1].start
                return
        latest = excess[-SHORTEST:]
        # Not while it recovers, or the alarm would end up smaller than it was.
        if statistics.fmean(latest) > 0.75 * alarm.size.value or min(latest) > back_under:
            self._measure(alarm, baseline)
        is_part = alarm.in_tail or excess[-1] > back_under / 2
        alarm.size.add(excess[-1] if is_part else alarm.size.value, 240)

    def _measure(self, alarm: Alarm, baseline: Baseline) -> None:
        slow = [block for block in self.recent[-CLEARING_SPAN:] if block.start >= alarm.onset]
        slow = slow or self.recent[-1:]
        if alarm.in_tail or alarm.recurring:  # a median would hide the slow part
            level = statistics.fmean(block.mean for block in slow)
        else:
            level = statistics.median(block.typical for block in slow)
        alarm.ratio = math.exp(level - baseline.typical.level.value)


def _exceeds(values: list[float], limit: float, block_noise: float) -> bool:
    """Both as they are, which is quick to rule out, and with spikes clipped."""
    return sum(values) > limit * len(values) and _clipped_mean(values, limit, block_noise) > limit


def _clipped_mean(values: list[float], limit: float, block_noise: float) -> float:
    reach = max(CLIP * limit, 2.5 * block_noise)
    return sum([reach if v > reach else -reach if v < -reach else v for v in values]) / len(values)


def _blocks_since_change(excess: list[float], size: float) -> int:
    """The likeliest start of a step of that size which lasts until now."""
    gains = list(
        itertools.accumulate(min(value, 2 * size) - size / 2 for value in reversed(excess))
    )
    return gains.index(max(gains)) + 1
