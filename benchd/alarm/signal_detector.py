"""Judges one signal of one probe: raises and clears its alarm, and feeds its baseline.

The alarm is active while any of the signal's statistics has a regression (see shift.py). It cannot
clear while more requests fail than before its onset, since the slow ones may have become errors.

With no alarm, a block is added to the baseline after a delay that gives a regression in it time to
show. The delay grows with the baseline's age, up to MAX_DELAY_BLOCKS.
"""

import itertools
import math
import statistics
from collections.abc import Sequence

from msgspec import Struct, field
from msgspec.structs import replace

from benchd.alarm.active_alarm import Alarm, average_for
from benchd.alarm.baseline import Baseline, Windows
from benchd.alarm.blocks import Block, Controls, RawBlock, trimmed_mean
from benchd.alarm.comparison import Slowdown
from benchd.alarm.description import ratio_notes
from benchd.alarm.diagnosis import HUNG
from benchd.alarm.learning import learn_baseline
from benchd.alarm.recent_blocks import KEPT_BLOCKS, RecentBlocks
from benchd.alarm.shift import Shift
from benchd.alarm.sizes import Sizes
from benchd.alarm.statistic import ADJUSTED, Statistic
from benchd.alarm.statistic_detector import StatisticDetector
from benchd.alarm.thresholds import LONGEST_SPAN, SHORTEST_SPAN, SUSTAINED_SPAN, THRESHOLD_SIGMAS
from benchd.core.events import AlarmSettings

KEPT_LEARNING_BLOCKS = 100  # how many stay among the recent blocks once there is a baseline
LEARNING_BLOCK_REQUESTS = 64  # blocks are stored whole while learning, so they are thinned to this

# An alarm cannot clear while the share of failures is over this factor and margin of the usual.
FAILURE_FACTOR, FAILURE_MARGIN, LEAST_ATTEMPTS = 2, 0.03, 30
RECOVERING_SHARE = 0.5  # of the slowdown: with the last blocks under this, it may be ending
# A slow tail makes the typical latency noisier than it was learned.
SLOW_TAIL_THRESHOLD_FACTOR = 2.0

DELAY_AGE_DIVISOR, MAX_DELAY_BLOCKS = 6, 120
SUSPECT_SIGMAS = 2.5  # a short window this far above the level waits for the longest delay
MAX_FED_BLOCKS = 2  # after each block, so that a backlog drains gradually

# The alarm's ratio is that of the first of these that has a regression.
_RATIO_ORDER: tuple[Statistic, ...] = ("latency", *ADJUSTED, "tail")


class SignalDetector(Struct, gc=False):
    """The blocks and the alarm of one signal of one probe. Replicas may share its baseline."""

    open_block: RawBlock = field(default_factory=RawBlock)
    learning_blocks: list[RawBlock] = []  # collected until there is a baseline
    recent: RecentBlocks = field(default_factory=RecentBlocks)
    statistics: dict[Statistic, StatisticDetector] = {}
    pending_count: int = 0  # how many of the last recent blocks have yet to feed the baseline
    windows: Windows = {}
    alarm: Alarm | None = None
    last_cleared: tuple[float, str] | None = None  # the time and the cause of the last alarm
    measured_at: float = 0.0  # the time of the last value
    missed: int = 0  # how many chances to measure it have passed since then
    blind: bool = False  # it has not been measured for a while

    @property
    def has_values(self) -> bool:
        return bool(self.alarm or self.recent or self.learning_blocks or self.open_block.requests)

    @property
    def is_abandoned(self) -> bool:
        """Whether it is blind although no attempt to measure it has failed."""
        return self.blind and not self.missed

    @property
    def judged_blocks(self) -> int:
        """How many of the last blocks were judged since the detector was last reset."""
        raw = self.statistics.get("latency")
        return len(raw.excess) if raw else 0

    def add(
        self,
        now: float,
        block_seconds: float,
        seconds: float,
        overlap: int,
        sizes: Sizes,
        timed_out: bool,
    ) -> RawBlock | None:
        """Returns the block that this request closes, if any, for `learn` or `judge`."""
        closed = self.close_block() if self.open_block.is_complete(now, block_seconds) else None
        self.open_block.add(now, block_seconds, math.log(seconds), overlap, sizes, timed_out)
        self.measured_at, self.missed, self.blind = now, 0, False
        return closed

    def add_missing_value(self, now: float, blind_after: float) -> None:
        self.missed += 1
        if self.missed > 1:
            self.expire(now, blind_after)

    def add_failure(self) -> None:
        self.open_block.add_failure()

    def expire(self, now: float, blind_after: float) -> None:
        self.blind = self.blind or now - self.measured_at > blind_after

    def resume(self, now: float) -> None:
        self.measured_at = now

    def close_block(self) -> RawBlock:
        closed, self.open_block = self.open_block, self.open_block.successor()
        return closed

    def learn(
        self,
        block: RawBlock,
        controls: Controls,
        inherited: list[RawBlock],
        settings: AlarmSettings,
        predecessor: Baseline | None = None,
    ) -> Baseline | None:
        """Collects a block, and returns a new baseline once there are enough blocks.

        `inherited` are earlier blocks from a replica that left before it had finished learning.
        """
        self.learning_blocks[:0] = inherited
        self.learning_blocks.append(
            replace(block.thinned(LEARNING_BLOCK_REQUESTS), controls=controls)
        )
        if len(self.learning_blocks) < settings.learning_blocks:
            return None
        learned = learn_baseline(self.learning_blocks, self.windows, predecessor)
        if learned is None:
            del self.learning_blocks[0]
            return None
        baseline, blocks = learned
        baseline.recompute_thresholds(settings.min_slowdown)
        self._keep_inherited_regressions(baseline, blocks[:SHORTEST_SPAN])
        self.recent, self.learning_blocks = RecentBlocks.of(blocks[-KEPT_LEARNING_BLOCKS:]), []
        return baseline

    def judge(
        self,
        block: RawBlock,
        controls: Controls,
        baseline: Baseline,
        now: float,
        block_seconds: float,
        mixes_turns: bool,
    ) -> None:
        """Compares a block, less its size costs, with the baseline. That may change the alarm."""
        weight = self._weight(block, block_seconds) if block.timeouts else 1
        if self.learning_blocks:  # another replica has finished the shared baseline first
            for each in self.learning_blocks:
                self._judge_block(
                    each.without_size_costs(baseline.size_costs), each.controls, baseline
                )
            self.learning_blocks = []
        for _ in range(weight):
            self._judge_block(block, controls, baseline)
        if self.alarm or (self.has_shift() and self._regressions()):
            self._update_alarm(baseline, now, mixes_turns)

    def _weight(self, block: RawBlock, block_seconds: float) -> int:
        """A hung server ends one request per timeout, which must not delay its alarm. So from the
        third timeout in a row on, the hang has as many blocks as it has lasted."""
        if block.timeouts < block.requests or not self.open_block.timeouts:
            return 1
        hang = [
            *itertools.takewhile(lambda b: b.timeouts == b.requests, self.recent.newest_first())
        ]
        lasted = (self.open_block.start - hang[-1].start) / block_seconds if hang else 0
        return min(max(round(lasted) - len(hang), 1), SHORTEST_SPAN)

    def feed(self, baseline: Baseline, block_seconds: float) -> None:
        """Adds the blocks that have waited long enough to the baseline."""
        delay = min(max(baseline.age // DELAY_AGE_DIVISOR, SHORTEST_SPAN), MAX_DELAY_BLOCKS)
        if delay < min(self.pending_count, MAX_DELAY_BLOCKS) and self._looks_slow(baseline):
            delay = MAX_DELAY_BLOCKS
        shifted = [name for name, each in self.statistics.items() if each.shift]
        for _ in range(min(MAX_FED_BLOCKS, self.pending_count - delay)):
            block = self.recent.from_end(self.pending_count)
            if not block.is_outage:
                baseline.learn(block, self.windows, shifted, block_seconds)
            self.pending_count -= 1

    def discard_pending(self) -> None:
        """Keeps the blocks so far out of the baseline, since they may be part of a regression."""
        self.pending_count, self.windows = 0, {}

    def reset(self) -> None:
        """Drops the alarm, and keeps the blocks so far from raising one or feeding the baseline."""
        self.alarm, self.statistics = None, {}
        self.discard_pending()

    def restart_statistic(self, statistic: Statistic) -> None:
        """For a statistic whose level has moved, so that its excess so far means nothing."""
        self.statistics.pop(statistic, None)
        self.discard_pending()

    def allowance(self, statistic: Statistic) -> float:
        """The excess that is usual at this time of day."""
        return self.statistics[statistic].allowance if statistic in self.statistics else 0.0

    def has_shift(self) -> bool:
        for detector in self.statistics.values():  # noqa: SIM110, since `any` takes twice as long
            if detector.shift:
                return True
        return False

    def is_unusual(self) -> bool:
        """Whether the raw latency is away from its level, or is expected to be."""
        raw = self.statistics.get("latency")
        return raw is not None and bool(raw.shift or raw.allowance)

    def for_new_workload(self) -> "SignalDetector":
        """A fresh detector that keeps the alarm and the regressions behind it."""
        if self.alarm:
            self.alarm.mark_inherited()
        kept = {name: each.inheritance() for name, each in self.statistics.items()}
        return SignalDetector(
            statistics={name: each for name, each in kept.items() if each},
            alarm=self.alarm,
            measured_at=self.measured_at,
        )

    def current_blocks(self, onset: float | None) -> list[Block]:
        """The blocks that show the current latency. None is from before `onset`."""
        if onset is None:
            return self.recent.last(SHORTEST_SPAN)
        return [block for block in self.recent.last(SUSTAINED_SPAN) if block.start >= onset]

    def slowdown_since(self, onset: float, baseline: Baseline) -> Slowdown | None:
        """None until there are two blocks to tell by."""
        values = [block.log_latency for block in self.current_blocks(onset)]
        if len(values) < 2:
            return None
        level, latency = self.level(baseline), baseline.latency
        variance_share = 1 / len(values) + 1 / max(latency.level.weight, 1)
        error = latency.thresholds.sigma(1) * math.sqrt(variance_share)
        return Slowdown(math.exp(level), statistics.fmean(values) - level, error)

    def last_block_before(self, time: float) -> float:
        """The start of the last recent block before `time`, or `time` if there is none."""
        for count in (SUSTAINED_SPAN, KEPT_BLOCKS):  # it is nearly always among the last few
            if starts := [start for start in self.recent.starts(count) if start < time]:
                return starts[-1]
        return time

    def level(self, baseline: Baseline) -> float:
        """The baseline's log latency at the time of day of the last value."""
        return baseline.latency.level_at(self.measured_at)

    def is_at_level(self, baseline: Baseline) -> bool:
        """Whether the last blocks would raise no alarm, with a level that has just moved."""
        latest = self.recent.log_latencies(SHORTEST_SPAN)
        limit = baseline.latency.thresholds.floor + self.allowance("latency")
        return bool(latest) and statistics.median(latest) - self.level(baseline) < limit

    def ratio(self, baseline: Baseline) -> float | None:
        """The current latency divided by the baseline, or None if there are no blocks."""
        if not self.recent:
            return None
        if self.alarm:
            return self.alarm.ratio
        latest = statistics.median(self.recent.log_latencies(SHORTEST_SPAN))
        return math.exp(latest - self.level(baseline))

    def is_still_slow(self) -> bool:
        """Whether the last blocks show a regression as clearly as those before them did."""
        for name, shift in self._regressions().items():
            if name == "tail":
                last = statistics.fmean(self.statistics[name].current_excess() or [0.0])
            else:
                last = statistics.median(self.statistics[name].current_excess(3) or [0.0])
            if last >= RECOVERING_SHARE * shift.size.value:
                return True
        return False

    def is_slow_after_hang(self, baseline: Baseline) -> bool:
        """Whether the timeouts have stopped, and left a slowdown that has another cause."""
        if self.alarm is None or self.alarm.cause != HUNG:
            return False
        has_stopped = not any(block.timeouts for block in self.recent.last(SHORTEST_SPAN))
        return has_stopped and not self.is_at_level(baseline)

    def _regressions(self) -> dict[Statistic, Shift]:
        return {
            name: each.shift
            for name, each in self.statistics.items()
            if each.shift and each.shift.is_regression
        }

    def _keep_inherited_regressions(self, baseline: Baseline, first: Sequence[Block]) -> None:
        """A new baseline was learned on a slow server, so it is lowered by the known slowdown.

        If the server recovered while it was being learned, the first blocks stand out already.
        """
        self._drop_unknown_controls(baseline)
        for name, detector in self.statistics.items():
            part, known = baseline.statistics[name], detector.known_excess(name)
            pairs = [pair for block in first if (pair := part.read(name, block))]
            excess = [part.excess(pair) for pair in pairs]
            seen = statistics.fmean(excess or [0.0])
            for span in (1, 2, 4):
                mean = sum(excess[:span]) / span
                if mean > THRESHOLD_SIGMAS * part.thresholds.sigma(span):
                    seen = max(seen, mean)
            has_recovered = seen > RECOVERING_SHARE * known
            part.lower_level(max(0.0, known - (seen if has_recovered else 0.0)))

    def _drop_unknown_controls(self, baseline: Baseline) -> None:
        """An inherited regression moves to the raw latency if the baseline lacks its control."""
        for name in self.statistics.keys() - baseline.statistics.keys():
            moved = self.statistics.pop(name)
            if moved.shift and "latency" not in self._regressions():
                self.statistics["latency"] = moved

    def _judge_block(self, raw: RawBlock, controls: Controls, baseline: Baseline) -> None:
        block = raw.summary(baseline.overlap_costs, controls)
        self.recent.append(block)
        if self.pending_count < KEPT_BLOCKS:
            self.pending_count += 1
        if not self.statistics.keys() <= baseline.statistics.keys():
            self._drop_unknown_controls(baseline)
        least_ending_span: int | None = 0
        has_slow_tail = False
        if alarm := self.alarm:
            has_slow_tail = "tail" in self._regressions()
            alarm.add_block()
            if self._is_failing(alarm):
                least_ending_span = None
            elif alarm.intermittent:
                least_ending_span = SUSTAINED_SPAN
        for name, part in baseline.statistics.items():
            detector = self.statistics.get(name)
            if not part.thresholds.limits and not (detector and detector.shift):
                self.statistics.pop(name, None)
                continue
            if detector is None:
                detector = self.statistics[name] = StatisticDetector()
            factor = SLOW_TAIL_THRESHOLD_FACTOR if has_slow_tail else 1.0
            had_shift = detector.shift is not None
            detector.judge(name, block, self.recent, part, least_ending_span, factor)
            if had_shift and detector.shift is None:
                self.discard_pending()

    def _update_alarm(self, baseline: Baseline, now: float, mixes_turns: bool) -> None:
        regressions = self._regressions()
        if not regressions:
            assert self.alarm is not None
            self.alarm.set_held_by_failures(False)
            self.last_cleared, self.alarm = (now, self.alarm.cause), None
            # The slowdown is still in the long windows of the latencies that had no shift.
            for name, each in self.statistics.items():
                if not each.shift and name != "tail":
                    each.reset()
            return
        if self.alarm is None:
            first = min(regressions.values(), key=lambda shift: shift.onset)
            self.alarm = Alarm(
                raised_at=now,
                onset=first.onset,
                blocks=first.blocks,
                usual_failure_share=_failure_share(
                    [each for each in self.recent.last()[: -first.blocks] if not each.is_outage]
                ),
            )
        alarm, name = self.alarm, next(name for name in _RATIO_ORDER if name in regressions)
        detector = self.statistics[name]
        log_ratios: Sequence[float] = detector.current_excess(LONGEST_SPAN)
        if name == "tail":
            blocks = self.recent.last(len(log_ratios))
            log_ratios = [each.mean_log_latency - self.level(baseline) for each in blocks]
        notes = ratio_notes(name, regressions[name].size.value, bool(regressions[name].allowance))
        is_recovering = not self.is_still_slow()
        alarm.measure(log_ratios, average_for(name == "tail", mixes_turns), is_recovering, notes)
        alarm.set_held_by_failures(is_recovering and self._is_failing(alarm))

    def escalate(self, baseline: Baseline, now: float, block_seconds: float) -> None:
        """Raises the alarm's severity if that is due. Call it once the alarm has its cause."""
        assert self.alarm is not None
        if self.alarm.severity == "critical":
            return
        starts = self.recent.starts(SUSTAINED_SPAN)
        gaps = [later - earlier for earlier, later in itertools.pairwise(starts)]
        stretch = max(1.0, trimmed_mean(gaps or [0.0]) / block_seconds)  # trimmed of any pause
        for name in self._regressions():
            detector = self.statistics[name]
            if not detector.is_usual(baseline.statistics[name], now):
                self.alarm.escalate([] if name == "tail" else detector.excess, stretch)

    def _is_failing(self, alarm: Alarm) -> bool:
        blocks = attempts = failed = 0
        for requests, failures in self.recent.counts_newest_first():
            if blocks >= SHORTEST_SPAN and attempts >= LEAST_ATTEMPTS:
                break
            blocks, attempts, failed = blocks + 1, attempts + requests + failures, failed + failures
        share = failed / attempts if failed else 0.0
        return share > FAILURE_FACTOR * alarm.usual_failure_share + FAILURE_MARGIN

    def _looks_slow(self, baseline: Baseline) -> bool:
        for name, detector in self.statistics.items():
            thresholds = baseline.statistics[name].thresholds
            if name == "tail" or detector.peak <= thresholds.floor:
                continue
            for span in (SHORTEST_SPAN, SUSTAINED_SPAN):
                noise = SUSPECT_SIGMAS * thresholds.sigma(span)
                mean = sum(detector.excess[-span:]) / span
                if mean > max(thresholds.floor, noise):
                    return True
        return False


def _failure_share(blocks: Sequence[Block]) -> float:
    failures = sum(block.failures for block in blocks)
    return failures / (failures + sum(block.requests for block in blocks)) if failures else 0.0
