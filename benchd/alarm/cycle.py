"""Learns a smooth daily cycle, such as that of a load which follows the sun.

Such a cycle changes too slowly to be a shift, so it never enters a `pattern`. Left alone it would
count as drift, and widen the thresholds by several times its size.

While a level is being learned, the mean of each hour of the day is kept too. When the level is
fixed, those means become the cycle if there are LEAST_HOURS of them and they are smooth: if half
the mean squared step from one hour to the next is under SMOOTHNESS of their variance. For a host
that merely wanders, that ratio is about one. The cycle is fixed with the level.
"""

import itertools
import statistics

from msgspec import Struct, field

from benchd.alarm.floats import Floats, floats, short_floats
from benchd.alarm.noise import Pair

HOURS, HOUR_SECONDS = 24, 3600.0
LEAST_HOURS, LEAST_HOUR_BLOCKS = 18, 10
SMOOTHNESS = 0.3
DIGITS = 4


class DailyCycle(Struct, gc=False):
    """How far a value and its control are from their levels at each hour of the day, in UTC."""

    # Both have a row for each hour. This has the value and the control, if there is a cycle.
    offsets: Floats = field(default_factory=floats)
    # While the level is being learned: the blocks so far, their mean value and their mean control.
    hours: Floats = field(default_factory=floats)

    def at(self, time: float) -> Pair:
        """Interpolated between the middles of the hours."""
        if not (offsets := self.offsets):
            return 0.0, 0.0
        hour, share = divmod(time / HOUR_SECONDS - 0.5, 1)
        first, second = int(hour) % HOURS * 2, int(hour + 1) % HOURS * 2
        before, after = (offsets[first], offsets[first + 1]), (offsets[second], offsets[second + 1])
        return _between(before, after, share)

    def add(self, value: float, control: float, time: float) -> None:
        """Both have the present cycle subtracted."""
        if self.offsets:
            offset = self.at(time)
            value, control = value + offset[0], control + offset[1]
        if not (hours := self.hours):
            hours = self.hours = short_floats([0.0] * 3 * HOURS)
        row = int(time // HOUR_SECONDS) % HOURS * 3
        blocks = hours[row] = hours[row] + 1
        hours[row + 1] += (value - hours[row + 1]) / blocks
        hours[row + 2] += (control - hours[row + 2]) / blocks

    def restart(self) -> None:
        """For a level that has moved. The present cycle stays until the new level is fixed."""
        self.hours = floats()

    def fix(self, level: Pair) -> None:
        rows = zip(self.hours[0::3], self.hours[1::3], self.hours[2::3], strict=True)
        means = {
            hour: (value - level[0], control - level[1])
            for hour, (blocks, value, control) in enumerate(rows)
            if blocks >= LEAST_HOUR_BLOCKS
        }
        self.restart()
        if len(means) < LEAST_HOURS:
            return
        offsets = [_filled(means, hour) for hour in range(HOURS)]
        values = [value for value, _ in offsets]
        steps = [(b - a) ** 2 / 2 for a, b in itertools.pairwise([*values, values[0]])]
        is_smooth = statistics.fmean(steps) < SMOOTHNESS * statistics.pvariance(values)
        self.offsets = floats(itertools.chain(*offsets) if is_smooth else ())


def _filled(means: dict[int, Pair], hour: int) -> Pair:
    """An hour with no healthy blocks lies on the line between its nearest neighbours."""
    back = next(n for n in range(HOURS) if (hour - n) % HOURS in means)
    ahead = next(n for n in range(HOURS) if (hour + n) % HOURS in means)
    before, after = means[(hour - back) % HOURS], means[(hour + ahead) % HOURS]
    value, control = _between(before, after, back / (back + ahead or 1))
    return round(value, DIGITS), round(control, DIGITS)


def _between(first: Pair, second: Pair, share: float) -> Pair:
    return first[0] + share * (second[0] - first[0]), first[1] + share * (second[1] - first[1])
