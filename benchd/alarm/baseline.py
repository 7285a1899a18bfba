"""The healthy level of one signal, and the thresholds above it that raise an alarm.

A baseline has a noise model for each judged statistic of a block: the typical log latency and the
tail share. It starts from the blocks of the learning period, and then learns from healthy blocks.
The variances keep learning. The levels are fixed after LEVEL_FIXED_AFTER_SECONDS, one daily cycle,
so that a gradual slowdown cannot drag them upwards.

There is a threshold for each of LATENCY_SPANS and TAIL_SPANS. It is the largest of three figures:

- What the noise model allows, widened by 1 + SAFETY_BLOCKS / age while its estimates are rough.
- The smallest change that matters. For latency that is the `min_slowdown` setting, which applies
  from SUSTAINED_SPAN and is larger for shorter windows. For the tail it is MIN_TAIL_THRESHOLD.
- A floor for a young baseline, which may have seen only a calm period: YOUNG_LATENCY_THRESHOLD or
  YOUNG_TAIL_THRESHOLD. The floor starts to fall at an age of YOUNG_BLOCKS.

When the server becomes faster, the baseline follows it down on probation. If latency returns to the
previous level within PROBATION_BLOCKS, the improvement was only a quiet period, and that level is
restored with no alarm. A quiet period does not explain a LARGE_IMPROVEMENT, so its probation lasts
only SHORT_PROBATION_BLOCKS.
"""

import math

from msgspec import Struct, field

from benchd.alarm.blocks import Block, OverlapCosts, RawBlock, learn_overlap_costs, trimmed_mean
from benchd.alarm.noise import HISTORY_BLOCKS, NoiseModel, RunningMean

LATENCY_SPANS, TAIL_SPANS = (8, 16, 32, 64, 128), (32, 64, 128)
SHORTEST_SPAN, SUSTAINED_SPAN, LONGEST_SPAN = LATENCY_SPANS[0], 32, LATENCY_SPANS[-1]
LEVEL_FIXED_AFTER_SECONDS = 86_400.0

SAFETY_BLOCKS = 12
SHORT_SPAN_EXPONENT = 0.35  # how fast the smallest slowdown that matters grows as windows shorten
MIN_TAIL_THRESHOLD = 0.08
YOUNG_LATENCY_THRESHOLD, YOUNG_TAIL_THRESHOLD = math.log(1.8), 0.2
YOUNG_BLOCKS, YOUNG_DECAY_EXPONENT = 40, 0.8
# The thresholds are recomputed once the age has grown by a fiftieth, or by this many blocks.
REFRESH_AGE_DIVISOR, MAX_REFRESH_BLOCKS = 50, 240

# A block is learned as at most this far from the level: so many sigmas, or else this log ratio.
LEARNING_CLIP_SIGMAS, MIN_LEARNING_CLIP = 3.5, 0.35

LARGE_IMPROVEMENT = math.log(1.5)
PROBATION_BLOCKS, SHORT_PROBATION_BLOCKS = 5760, 120  # a day and half an hour, at 15 seconds

SAME_BLOCK_SECONDS = 1  # replicas' blocks that start this close together add to the age once
CLOCK_STEP_SECONDS = 86_400.0  # a block that is this far in the past means the clock was set back


class Thresholds(Struct, frozen=True):
    """For each span of blocks, the mean excess over the baseline that raises an alarm."""

    latency: dict[int, float] = {}  # as the logarithm of a ratio
    tail: dict[int, float] = {}  # as a difference between shares
    # What they were computed from.
    latency_sigmas: dict[int, float] = {}
    age: int = 0
    min_slowdown: float = 0.0


class PreviousLevel(Struct, frozen=True):
    """The levels before an improvement that is still on probation."""

    latency: RunningMean
    tail: RunningMean
    level_set_at: float
    until_age: int  # the baseline's age at which the probation ends


class BlockHistory(Struct):
    """The last consecutive blocks that one replica added to a baseline, for the Allan variance."""

    log_latencies: list[float] = []
    tail_shares: list[float] = []

    def append(self, log_latency: float, tail_share: float) -> None:
        self.log_latencies.append(log_latency)
        self.tail_shares.append(tail_share)
        del self.log_latencies[:-HISTORY_BLOCKS]
        del self.tail_shares[:-HISTORY_BLOCKS]


class Baseline(Struct):
    """What is healthy for one signal of one probe, or of a group of replicas."""

    latency: NoiseModel  # of a block's typical log latency
    tail: NoiseModel  # of a block's tail share
    overlap_costs: OverlapCosts
    level_set_at: float
    age: int  # in blocks
    aged_until: float = 0.0  # only a block that starts after this time adds to the age
    previous_level: PreviousLevel | None = None
    thresholds: Thresholds = field(default_factory=Thresholds)

    @classmethod
    def from_learning(cls, raw_blocks: list[RawBlock], history: BlockHistory) -> "Baseline":
        """The initial baseline from a learning period. Its blocks are appended to `history`."""
        overlap_costs = learn_overlap_costs(raw_blocks)
        blocks = [block.summary(overlap_costs) for block in raw_blocks]
        latency, tail = _levels(blocks)
        baseline = cls(
            latency=NoiseModel(latency),
            tail=NoiseModel(tail),
            overlap_costs=overlap_costs,
            level_set_at=blocks[0].start,
            age=len(blocks),
        )
        for block in blocks:
            baseline._learn_variances(block, history)
        return baseline

    def learn(self, block: Block, history: BlockHistory) -> None:
        """Learns from a healthy block, and appends it to its replica's `history`."""
        self._learn_variances(block, history)
        if not self._is_level_fixed(block):
            self.latency.learn_level(history.log_latencies[-1])  # as it was clipped
            self.tail.learn_level(block.tail_share)
        self.advance_age(block)

    def _learn_variances(self, block: Block, history: BlockHistory) -> None:
        # Judging clips a burst, so learning must clip it too, or it would widen the thresholds.
        level = self.latency.level.value
        clip = max(LEARNING_CLIP_SIGMAS * self.latency.block_sigma, MIN_LEARNING_CLIP)
        history.append(min(max(block.log_latency, level - clip), level + clip), block.tail_share)
        self.latency.learn_noise(history.log_latencies)
        self.tail.learn_noise(history.tail_shares)
        if not self._is_level_fixed(block):
            self.latency.learn_drift(history.log_latencies)
            self.tail.learn_drift(history.tail_shares)

    def _is_level_fixed(self, block: Block) -> bool:
        return block.start - self.level_set_at >= LEVEL_FIXED_AFTER_SECONDS

    def advance_age(self, block: Block) -> None:
        """Counts the block, unless its time is counted already, and ends an expired probation."""
        clock_was_set_back = self.aged_until - block.start > CLOCK_STEP_SECONDS
        if block.start > self.aged_until or clock_was_set_back:
            self.age += 1
            self.aged_until = block.start + SAME_BLOCK_SECONDS
        if self.previous_level and self.age > self.previous_level.until_age:
            self.previous_level = None

    def move_to(self, blocks: list[Block]) -> None:
        """Takes the levels from these blocks, and keeps the variances."""
        latency, tail = _levels(blocks)
        self._set_levels(latency, tail, blocks[0].start)

    def follow_improvement(self, blocks: list[Block]) -> None:
        """Moves down to these faster blocks, on probation."""
        latency, tail, level_set_at = self.latency.level, self.tail.level, self.level_set_at
        self.move_to(blocks)
        is_large = latency.value - self.latency.level.value > LARGE_IMPROVEMENT
        probation = SHORT_PROBATION_BLOCKS if is_large else PROBATION_BLOCKS
        self.previous_level = PreviousLevel(latency, tail, level_set_at, self.age + probation)

    def revert_improvement(self, log_latency: float) -> bool:
        """Restores the previous level if this latency is healthy by it. Returns whether it did."""
        previous = self.previous_level
        if previous is None:
            return False
        if log_latency > previous.latency.value + self.thresholds.latency[SUSTAINED_SPAN]:
            return False
        self._set_levels(previous.latency, previous.tail, previous.level_set_at)
        return True

    def _set_levels(self, latency: RunningMean, tail: RunningMean, set_at: float) -> None:
        self.latency.set_level(latency)
        self.tail.set_level(tail)
        self.level_set_at = set_at
        self.previous_level = None

    def update_thresholds(self, min_slowdown: float) -> None:
        """Recomputes the thresholds if the baseline has aged enough, or the setting has changed."""
        refresh_blocks = min(self.thresholds.age / REFRESH_AGE_DIVISOR, MAX_REFRESH_BLOCKS)
        is_stale = self.age - self.thresholds.age > refresh_blocks
        if not is_stale and min_slowdown == self.thresholds.min_slowdown:
            return
        safety_factor = 1 + SAFETY_BLOCKS / self.age
        latency_noise = self.latency.thresholds(safety_factor)
        tail_noise = self.tail.thresholds(safety_factor)
        youth = min(1.0, (YOUNG_BLOCKS / self.age) ** YOUNG_DECAY_EXPONENT)
        self.thresholds = Thresholds(
            latency={
                span: max(
                    latency_noise[span],
                    _min_excess(min_slowdown, span),
                    YOUNG_LATENCY_THRESHOLD * youth,
                )
                for span in LATENCY_SPANS
            },
            tail={
                span: max(tail_noise[span], MIN_TAIL_THRESHOLD, YOUNG_TAIL_THRESHOLD * youth)
                for span in TAIL_SPANS
            },
            latency_sigmas=self.latency.sigmas(),
            age=self.age,
            min_slowdown=min_slowdown,
        )


def _min_excess(min_slowdown: float, span: int) -> float:
    """The shorter a slowdown has lasted, the larger it must be to matter."""
    factor: float = (SUSTAINED_SPAN / span) ** SHORT_SPAN_EXPONENT
    return math.log(min_slowdown) * max(1.0, factor)


def _levels(blocks: list[Block]) -> tuple[RunningMean, RunningMean]:
    """The level of the log latency, and that of the tail share."""
    latency = trimmed_mean([block.log_latency for block in blocks])
    tail = sum(block.tail_share for block in blocks) / len(blocks)
    return RunningMean(latency, len(blocks)), RunningMean(tail, len(blocks))
