"""What is normal for one signal of one probe, or of a group of replicas."""

import math

from msgspec import Struct, field

from benchd.alarm.blocks import Block, OpenBlock, learn_overlap, trimmed_mean
from benchd.alarm.noise import HISTORY, Mean, NoiseModel

JUDGED_SPANS, TAIL_SPANS = (8, 16, 32, 64, 128), (32, 64, 128)
# The level is learned over one daily cycle. Then it is fixed, so that a creep cannot carry it.
SETTLES_AFTER = 86_400.0
# A young baseline may have seen only a calm spell: this is the least slowdown that it reports.
YOUNG_LIMIT, YOUNG_BLOCKS = math.log(1.8), 40
# A quiet night makes a server somewhat faster, so only a large gain is believed within a day.
LARGE_IMPROVEMENT, TRIAL_IF_LARGE, TRIAL = math.log(1.5), 120, 5760
LEAST_TAIL = 0.08
LEAST_CLIP = 0.35


class Limits(Struct, frozen=True):
    """For each span of blocks, the mean excess over the baseline that raises an alarm."""

    typical: dict[int, float] = {}
    tail: dict[int, float] = {}
    noise: dict[int, float] = {}
    age: int = 0  # the baseline's, when they were set
    min_slowdown: float = 0.0


class Former(Struct, frozen=True):
    """The level before an improvement that may yet turn out to be a quiet spell."""

    typical: Mean
    tail: Mean
    founded_at: float
    until_age: int


class Baseline(Struct):
    typical: NoiseModel
    tail: NoiseModel
    overlap: dict[int, float]
    founded_at: float
    age: int  # in blocks of time, however many replicas fill each
    latest: float = 0.0
    former: Former | None = None
    limits: Limits = field(default_factory=Limits)

    def admit(self, block: Block, history: "BlockHistory", founding: bool = False) -> None:
        level, reach = self.typical.level.value, max(3.5 * self.typical.block_noise, LEAST_CLIP)
        # A burst must not widen the limits, since judging clips it too.
        typical = min(max(block.typical, level - reach), level + reach)
        for wander, values, value in (
            (self.typical, history.typical, typical),
            (self.tail, history.tail, block.tail),
        ):
            values.append(value)
            del values[:-HISTORY]
            wander.learn_noise(values)
            if block.start - self.founded_at < SETTLES_AFTER:
                wander.learn_drift(values)
                if not founding:
                    wander.level.add(value)
        if not founding:
            self.grow_older(block)

    def grow_older(self, block: Block) -> None:
        if abs(block.start - self.latest) > SETTLES_AFTER or block.start > self.latest:
            self.age, self.latest = self.age + 1, block.start + 1
        if self.former and self.age > self.former.until_age:
            self.former = None

    def follow_improvement(self, blocks: list[Block]) -> None:
        typical, tail, founded_at = self.typical.level, self.tail.level, self.founded_at
        self.move_to(blocks)
        large = typical.value - self.typical.level.value > LARGE_IMPROVEMENT
        self.former = Former(
            typical, tail, founded_at, self.age + (TRIAL_IF_LARGE if large else TRIAL)
        )

    def take_back_improvement(self, level: float) -> bool:
        """If that level is only the former one again."""
        former = self.former
        if former is None or level > former.typical.value + self.limits.typical[32]:
            return False
        self.typical.level, self.tail.level = former.typical, former.tail
        self.founded_at, self.former = former.founded_at, None
        return True

    def move_to(self, blocks: list[Block]) -> None:
        """Takes these as the new normal. How much it wanders is still known."""
        self.typical.level, self.tail.level = _levels(blocks)
        self.founded_at, self.former = blocks[0].start, None

    def update_limits(self, min_slowdown: float) -> None:
        grown = self.age - self.limits.age > min(self.limits.age / 50, 240)
        if not grown and min_slowdown == self.limits.min_slowdown:
            return
        doubt, noise = 1 + 12 / self.age, self.typical.noise()
        typical = self.typical.limits(noise, doubt)
        tail = self.tail.limits(self.tail.noise(), doubt)
        young = min(1.0, (YOUNG_BLOCKS / self.age) ** 0.8)

        def least(span: int) -> float:
            """The shorter a slowdown has lasted, the larger it must be to matter."""
            return math.log(min_slowdown) * max(1.0, (32 / span) ** 0.35)

        self.limits = Limits(
            {span: max(typical[span], least(span), YOUNG_LIMIT * young) for span in JUDGED_SPANS},
            {span: max(tail[span], LEAST_TAIL, 0.2 * young) for span in TAIL_SPANS},
            noise,
            self.age,
            min_slowdown,
        )


class BlockHistory(Struct):
    """One replica's latest admitted blocks, in a row."""

    typical: list[float] = []
    tail: list[float] = []


def found(learned: list[OpenBlock], history: BlockHistory) -> Baseline:
    overlap = learn_overlap(learned)
    blocks = [block.summary(overlap) for block in learned]
    typical, tail = _levels(blocks)
    baseline = Baseline(
        NoiseModel(typical), NoiseModel(tail), overlap, blocks[0].start, len(blocks)
    )
    for block in blocks:
        baseline.admit(block, history, founding=True)
    return baseline


def _levels(blocks: list[Block]) -> tuple[Mean, Mean]:
    typical = trimmed_mean([block.typical for block in blocks])
    tail = sum(block.tail for block in blocks) / len(blocks)
    return Mean(typical, len(blocks)), Mean(tail, len(blocks))
