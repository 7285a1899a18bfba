"""Learns how far the mean of a block statistic over a window strays on a healthy server.

A "span" is the length of a window, in blocks. Blocks are correlated, so the variance of a window's
mean cannot be derived from that of single blocks. It is measured for each of SPANS, as the Allan
variance: half the mean squared difference between the means of two adjacent windows. Unlike the
variance about a fixed level, it does not grow when latency creeps up, so a creep cannot widen its
own threshold. Each estimate is a running mean with a memory of MEMORY_BLOCKS.

A young baseline has seen few long windows. Each span's estimate is therefore blended with an
extrapolation from the shorter spans, which has the weight of PRIOR_WINDOWS windows.

The Allan variance misses drift that is slower than a window, such as a daily cycle. The drift's
variance is estimated as the total variance of DRIFT_SPAN means less their Allan variance. It is
learned with the level. Later days can lower it, which corrects a bad start, but cannot raise it.

A statistic is a value less a control times a weight, which is called regression adjustment. The
model keeps the second moments of the value and the control, so it can give both the weight and the
noise that is left. Without a control, the control is always zero.
"""

import itertools
import math
from collections.abc import Sequence

from msgspec import Struct, field
from msgspec.structs import astuple

from benchd.alarm.floats import Floats, floats, short_floats

SPANS = (1, 2, 4, 8, 16, 32, 64, 128)
MEMORY_BLOCKS = 40_000  # about a week of 15-second blocks
PRIOR_WINDOWS, INDEPENDENT_PRIOR_WINDOWS = 12, 32
RARE_SPAN = 64  # so few windows this long are seen that a low variance is taken to be luck
DRIFT_SPAN = 8
LEAST_LATER_WINDOWS = 720  # a day of them
INDEPENDENT_RATIO = 0.5  # doubling the span halves the variance if blocks are independent
CHANCE_PERSISTENCE = 2.0  # divided by the square root of the blocks, about two standard errors
WEIGHT_SPANS = (2, 4, 8, 16)  # single blocks hold mostly each figure's own noise
MAX_CONTROL_WEIGHT = 1.25  # a host or a load slows two figures by about the same ratio
CONTROL_SIGMAS = 3.0  # how sure it must be that the value and the control are correlated
WANDER_SPANS = (2, 4, 8)
# Each span above 1, its place in `NoiseModel.moments` and in `LastWindows.means`, and its memory.
_LONGER_SPANS = [(span, 4 * n + 4, 6 * n, MEMORY_BLOCKS / span) for n, span in enumerate(SPANS[1:])]
_TOTAL, _LATER_TOTAL = 4 * len(SPANS), 4 * len(SPANS) + 4
_WEIGHT_PLACES = [_TOTAL, *(4 * SPANS.index(span) for span in WEIGHT_SPANS)]
_SQRT_2 = math.sqrt(2)

Pair = tuple[float, float]  # a value and its control


class RunningMean(Struct, gc=False):
    """A mean that is updated one value at a time. `weight` is the number of values in it."""

    value: float = 0.0
    weight: float = 0.0

    def add(self, value: float, max_weight: float = math.inf) -> None:
        """Once the weight reaches `max_weight`, the mean becomes an exponential moving average."""
        weight = self.weight + 1
        self.weight = weight = weight if weight < max_weight else max_weight
        self.value += (value - self.value) / weight


class Moments(Struct, frozen=True, gc=False):
    """The running mean squares of a value and of its control, and their mean product."""

    value: float = 0.0
    product: float = 0.0
    control: float = 0.0
    count: float = 0.0


class Spread(Struct, frozen=True, gc=False):
    """What a noise model says for one weight of the control."""

    sigmas: dict[int, float]  # the standard deviation of a window's mean, for each span
    drift: float  # also a standard deviation
    persistence: float  # 1 if consecutive blocks are independent, and up to 2 the more alike
    blocks: float


class LastWindows(Struct, gc=False):
    """What one replica has lately added to a model, from which its next windows are made.

    For each span above 1, `means` has three pairs of a value and its control: the last half of a
    window, the last window, and the window before that.
    """

    means: Floats = field(default_factory=lambda: short_floats([0.0] * 6 * (len(SPANS) - 1)))
    blocks: int = 0


class NoiseModel(Struct, gc=False):
    """The variance of one statistic over each span."""

    # The four fields of the Moments of each span, and then of `total` and `later_total`.
    moments: Floats = field(default_factory=lambda: floats([0.0] * (_LATER_TOTAL + 4)))

    @classmethod
    def of(cls, allan: Sequence[Moments], total: Moments) -> "NoiseModel":
        return cls(floats(itertools.chain(*map(astuple, (*allan, total, Moments())))))

    @property
    def allan(self) -> list[Moments]:
        """For each of SPANS."""
        fields = iter(self.moments[:_TOTAL])
        return list(map(Moments, fields, fields, fields, fields))

    @property
    def total(self) -> Moments:
        """Of DRIFT_SPAN means, about the level."""
        return Moments(*self.moments[_TOTAL:_LATER_TOTAL])

    @property
    def blocks(self) -> float:
        """About how many blocks it has learned from."""
        return self.moments[3] + 1

    def learn(
        self,
        value: float,
        control: float,
        windows: LastWindows,
        level: Pair,
        is_fixed: bool = False,
    ) -> None:
        """Takes one block, and learns from each window that ends with it.

        A window is made of two halves, and one ends with each new half, so windows overlap by half.
        Every second window is in turn a half for the next span.
        """
        means, moments = windows.means, self.moments
        halves = windows.blocks = windows.blocks + 1
        if halves > 1:
            value_step, control_step = value - means[0], control - means[1]
            _add(moments, 0, value_step / _SQRT_2, control_step / _SQRT_2, 1.0, MEMORY_BLOCKS)
        for span, place, at, memory in _LONGER_SPANS:
            half_value, half_control = means[at], means[at + 1]
            means[at], means[at + 1] = value, control
            if halves < 2:
                return
            value, control = (half_value + value) / 2, (half_control + control) / 2
            # Overlapping windows are not separate evidence, so each counts as a half.
            if halves >= 4:  # the window before the last is the one that this one adjoins
                value_step, control_step = value - means[at + 4], control - means[at + 5]
                _add(moments, place, value_step / _SQRT_2, control_step / _SQRT_2, 0.5, memory)
            means[at + 4], means[at + 5] = means[at + 2], means[at + 3]
            means[at + 2], means[at + 3] = value, control
            if span == DRIFT_SPAN:
                total = _LATER_TOTAL if is_fixed else _TOTAL
                _add(moments, total, value - level[0], control - level[1], 0.5, memory)
            if halves % 2:
                return
            halves //= 2

    def forget_slow_drift(self) -> None:
        """For when a daily cycle explains it. What is left is what the spans have measured.

        The variance of a span's means is half the sum of its Allan variance and all longer ones'.
        """
        parts = [*self.allan[SPANS.index(DRIFT_SPAN) :], self.allan[-1]]
        total = Moments(
            value=sum(moments.value for moments in parts) / 2,
            product=sum(moments.product for moments in parts) / 2,
            control=sum(moments.control for moments in parts) / 2,
            count=self.total.count,
        )
        self.moments[_TOTAL:_LATER_TOTAL] = floats(astuple(total))

    def control_weight(self) -> float:
        """The slope of the value on its control, or 0 if chance could explain their correlation.

        The control has noise of its own, which flattens a least-squares slope. A large change of
        the host's speed would then be only partly removed. So the slope is the ratio of the two
        standard deviations, which is called reduced major axis regression.
        """
        moments = self.moments.tolist()
        values, products, controls, counts = (moments[field:_TOTAL:4] for field in range(4))
        if not controls[0]:
            return 0.0
        evidence = [
            product / scale * count
            for value, product, control, count in zip(values, products, controls, counts)  # noqa: B905
            if (scale := math.sqrt(value * control))
        ]
        if sum(evidence) <= CONTROL_SIGMAS * math.sqrt(sum(counts)):
            return 0.0
        control = sum([moments[place + 2] for place in _WEIGHT_PLACES])
        value = sum([moments[place] for place in _WEIGHT_PLACES])
        return min(math.sqrt(value / control), MAX_CONTROL_WEIGHT) if control else 0.0

    def spread(self, control_weight: float) -> Spread:
        """Of the value less `control_weight` times the control."""
        variances, counts, fields = [], self.moments[3::4], iter(self.moments)
        for value, product, control, _ in zip(fields, fields, fields, fields):  # noqa: B905
            explained = control_weight * (2 * product - control_weight * control)
            variances.append(value - explained if value > explained else 0.0)
        *allan, total, later_total = variances
        *allan_counts, total_count, later_count = counts
        if later_count >= LEAST_LATER_WINDOWS:
            total = min(total, later_total)
        # What chance could explain of the drift, about one standard error, is left out.
        chance = 1 + 1 / math.sqrt(max(total_count, 1))
        drift = math.sqrt(max(0.0, total - chance * allan[SPANS.index(DRIFT_SPAN)]))
        blocks = self.blocks
        persistence = _persistence(allan[0], allan[1], blocks)
        return Spread(_sigmas(allan, allan_counts, persistence), drift, persistence, blocks)

    def shared_wander(self, control_weight: float) -> float:
        """The standard deviation, over a minute or two, of what moves the value and its control
        together and does not average out as independent noise does."""
        products = self.moments[1::4]
        lasting = [products[SPANS.index(span)] - products[0] / span for span in WANDER_SPANS]
        return math.sqrt(max(0.0, control_weight * sum(lasting) / len(lasting)))


def _persistence(single: float, double: float, blocks: float) -> float:
    """From the Allan variances of the spans 1 and 2."""
    chance = CHANCE_PERSISTENCE / math.sqrt(blocks)
    return min(max(2 * double / single - chance, 1.0), 2.0) if single else 1.0


def _sigmas(allan: list[float], counts: list[float], persistence: float) -> dict[int, float]:
    """Blends the measured variance of each span with what the shorter spans suggest."""
    prior_windows = PRIOR_WINDOWS if persistence > 1 else INDEPENDENT_PRIOR_WINDOWS
    variances: list[float] = []
    sigmas = {}
    for span, measured, count in zip(SPANS, allan, counts):  # noqa: B905
        prior = _extrapolate(variances, persistence) if variances else measured
        variance = (count * measured + prior_windows * prior) / (count + prior_windows)
        if span >= RARE_SPAN:
            variance = max(variance, INDEPENDENT_RATIO * variances[-1])
        variances.append(variance)
        sigmas[span] = math.sqrt(variance)
    return sigmas


def _add(
    moments: Floats, place: int, value: float, control: float, share: float, max_count: float
) -> None:
    """Updates the Moments at this place with a pair that counts as `share` of an observation."""
    count = moments[place + 3] + share
    moments[place + 3] = count = count if count < max_count else max_count
    weight, mean = share / count, moments[place]
    moments[place] = mean + weight * (value * value - mean)
    if (mean := moments[place + 2]) or control:
        moments[place + 1] += weight * (value * control - moments[place + 1])
        moments[place + 2] = mean + weight * (control * control - mean)


def _extrapolate(variances: list[float], persistence: float) -> float:
    """The next span's variance. It falls as it did over the last two doublings, or as it did over
    the first, which is measured best, if that is faster."""
    if persistence == 1 or len(variances) < 2 or not all(variances):
        return variances[-1] * persistence / 2
    doublings = 2 if len(variances) > 2 else 1
    ratio: float = (variances[-1] / variances[-1 - doublings]) ** (1 / doublings)
    if ratio > persistence / 2:
        ratio = persistence / 2
    return variances[-1] * (ratio if ratio > INDEPENDENT_RATIO else INDEPENDENT_RATIO)
