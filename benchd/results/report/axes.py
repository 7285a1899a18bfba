"""The axes of plots: their range, and ticks at round values."""

import functools
import math
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from benchd.core.units import format_number, format_seconds, format_span

MOST_STEPS = 5  # so that the labels fit side by side on a phone
MINUTE, HOUR, DAY = 60, 3600, 86_400
_TIME_STEPS = (
    *(1, 2, 5, 10, 15, 30),
    *(n * MINUTE for n in (1, 2, 5, 10, 15, 30)),
    *(n * HOUR for n in (1, 2, 3, 6, 12)),
    *(n * DAY for n in (1, 2, 7, 14)),
)


class Scale(NamedTuple):
    """The range of an axis and its ticks. `labels` replaces the axis's own format."""

    low: float
    high: float
    ticks: tuple[float, ...]
    labels: tuple[str, ...] = ()
    logarithmic: bool = False

    def position(self, value: float) -> float:
        """From 0 at the low end to 1 at the high end. A value outside is put at the nearer end."""
        low, high = self.low, self.high
        value = low if value < low else high if value > high else value
        if self.logarithmic:
            return math.log(value / low) / math.log(high / low)
        return (value - low) / (high - low)

    def value_at(self, position: float) -> float:
        if self.logarithmic:
            return self.low * math.pow(self.high / self.low, position)
        return self.low + (self.high - self.low) * position


def round_step(least: float) -> float:
    """The smallest of 1, 2 and 5 times a power of ten that is at least `least`."""
    unit = 10.0 ** math.floor(math.log10(least))
    return next(unit * n for n in (1, 2, 5, 10) if unit * n >= least * (1 - 1e-9))


def between(lowest: float, highest: float) -> Scale:
    """A linear scale from the round value below `lowest` to the one above `highest`."""
    # Labels have three digits, so a narrower range would repeat them.
    step = round_step(max((highest - lowest) / MOST_STEPS, highest / 100) or 1 / MOST_STEPS)
    while True:
        first, last = math.floor(lowest / step + 1e-9), math.ceil(highest / step - 1e-9)
        if last - first <= MOST_STEPS:
            ticks = tuple(step * n for n in range(first, max(last, first + 1) + 1))
            return Scale(ticks[0], ticks[-1], ticks)
        step = round_step(step * 1.5)


def from_zero(_lowest: float, highest: float) -> Scale:
    return between(0, highest or 1)


def logarithmic(lowest: float, highest: float) -> Scale:
    """For positive values. It ends at 1, 2 or 5 times a power of ten."""
    decades = range(math.floor(math.log10(lowest)) - 1, math.ceil(math.log10(highest)) + 2)

    def multiples(digits: Sequence[int]) -> list[float]:
        return [n * 10.0**decade for decade in decades for n in digits]

    low = max(value for value in multiples((1, 2, 5)) if value <= lowest)
    high = min(value for value in multiples((1, 2, 5)) if value >= highest and value > low)
    least_ratio = math.pow(high / low, 1 / MOST_STEPS)  # between two ticks
    digits = (1, 2, 5) if least_ratio <= 2 else (1, 3) if least_ratio <= 3 else (1,)
    ticks = tuple(value for value in multiples(digits) if low <= value <= high)
    return Scale(low, high, ticks[:: math.ceil(math.log10(least_ratio))], logarithmic=True)


class Axis(NamedTuple):
    """An axis. `show` formats a value, and `fit` makes a scale for the lowest and highest one."""

    title: str
    show: Callable[[float], str] = format_number
    fit: Callable[[float, float], Scale] = from_zero

    def labels(self, scale: Scale) -> tuple[str, ...]:
        return scale.labels or tuple(self.show(tick) if tick else "0" for tick in scale.ticks)


def fixed_axis(title: str, show: Callable[[float], str], scale: Scale) -> Axis:
    """An axis whose range does not depend on what is plotted."""
    return Axis(title, show, lambda _lowest, _highest: scale)


def seconds_axis(title: str = "") -> Axis:
    return Axis(title, format_seconds)


def share_axis(title: str = "") -> Axis:
    """For fractions, which it shows as percentages."""
    return Axis(title, lambda share: f"{100 * share:.3g}%")


def elapsed_axis(title: str, seconds: float) -> Axis:
    """From 0 to `seconds`, with ticks at round minutes and hours."""
    if seconds <= MOST_STEPS:
        return fixed_axis(title, format_span, from_zero(0, seconds))
    ticks = _multiples(_time_step(seconds), 0, seconds)
    return fixed_axis(title, format_span, Scale(0, seconds, ticks))


def clock_axis(start: float, end: float) -> Axis:
    """From one Unix time to another. It is in UTC, as the log is, and its title says so."""
    end = max(end, start + 1)
    step = _time_step(end - start)
    if step < MINUTE:  # labels with seconds are wider, so one fewer fits
        step = _time_step((end - start) * MOST_STEPS / (MOST_STEPS - 1))
    ticks = _multiples(step, start, end)

    def label(tick: float) -> str:
        if step >= MINUTE and tick % DAY == 0:
            return f"{_utc(tick):%b} {_utc(tick).day}"
        return f"{_utc(tick):%H:%M}" if step >= MINUTE else f"{_utc(tick):%H:%M:%S}"

    days = dict.fromkeys(f"{_utc(time):%Y-%m-%d}" for time in (start, end))
    scale = Scale(start, end, ticks, tuple(map(label, ticks)))
    return fixed_axis(f"{' to '.join(days)}, UTC", format_clock, scale)


@functools.lru_cache(128)  # each line of a run's plots has the same times
def format_clock(time: float) -> str:
    """A Unix time with its zone, such as `2027-01-15 08:00:00 UTC`."""
    return f"{_utc(time).isoformat(' ')[:19]} UTC"  # several times as fast as strftime


def _utc(time: float) -> datetime:
    # A damaged file can add up to a time past the calendar's end.
    return datetime.fromtimestamp(min(max(time, 0), 253_402_300_799), UTC)


def _time_step(seconds: float) -> float:
    least = seconds / MOST_STEPS
    return next((step for step in _TIME_STEPS if step >= least), 0) or DAY * round_step(least / DAY)


def _multiples(step: float, low: float, high: float) -> tuple[float, ...]:
    return tuple(step * n for n in range(math.ceil(low / step), math.floor(high / step) + 1))
