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

from msgspec import Struct

from benchd.alarm.noise import Pair, RunningMean

HOURS, HOUR_SECONDS = 24, 3600.0
LEAST_HOURS, LEAST_HOUR_BLOCKS = 18, 10
SMOOTHNESS = 0.3
DIGITS = 4


class DailyCycle(Struct):
    """How far a value and its control are from their levels at each hour of the day, in UTC."""

    offsets: list[Pair] = []  # empty if there is no cycle
    hours: dict[int, tuple[RunningMean, RunningMean]] = {}  # while the level is being learned

    def at(self, time: float) -> Pair:
        """Interpolated between the middles of the hours."""
        if not self.offsets:
            return 0.0, 0.0
        hour, share = divmod(time / HOUR_SECONDS - 0.5, 1)
        return _between(self.offsets[int(hour) % HOURS], self.offsets[int(hour + 1) % HOURS], share)

    def add(self, pair: Pair, time: float) -> None:
        """`pair` has the present cycle subtracted."""
        hour, offset = int(time // HOUR_SECONDS) % HOURS, self.at(time)
        value, control = self.hours.setdefault(hour, (RunningMean(), RunningMean()))
        value.add(pair[0] + offset[0])
        control.add(pair[1] + offset[1])

    def restart(self) -> None:
        """For a level that has moved. The present cycle stays until the new level is fixed."""
        self.hours = {}

    def fix(self, level: Pair) -> None:
        means = {
            hour: (value.value - level[0], control.value - level[1])
            for hour, (value, control) in self.hours.items()
            if value.weight >= LEAST_HOUR_BLOCKS
        }
        self.hours = {}
        if len(means) < LEAST_HOURS:
            return
        offsets = [_filled(means, hour) for hour in range(HOURS)]
        values = [value for value, _ in offsets]
        steps = [(b - a) ** 2 / 2 for a, b in itertools.pairwise([*values, values[0]])]
        is_smooth = statistics.fmean(steps) < SMOOTHNESS * statistics.pvariance(values)
        self.offsets = offsets if is_smooth else []


def _filled(means: dict[int, Pair], hour: int) -> Pair:
    """An hour with no healthy blocks lies on the line between its nearest neighbours."""
    back = next(n for n in range(HOURS) if (hour - n) % HOURS in means)
    ahead = next(n for n in range(HOURS) if (hour + n) % HOURS in means)
    before, after = means[(hour - back) % HOURS], means[(hour + ahead) % HOURS]
    value, control = _between(before, after, back / (back + ahead or 1))
    return round(value, DIGITS), round(control, DIGITS)


def _between(first: Pair, second: Pair, share: float) -> Pair:
    return first[0] + share * (second[0] - first[0]), first[1] + share * (second[1] - first[1])
