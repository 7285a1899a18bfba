"""Compact numbers. A daemon holds thousands for each probe, and a `float` object takes 32 bytes."""

from array import array
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    Floats = array[float]
else:
    Floats = array  # which takes no type argument before Python 3.12

SCALE = 100_000  # a log latency is kept to five decimals, which is a precision of 0.001%


def floats(values: Iterable[float] = ()) -> Floats:
    return array("d", values)


def short_floats(values: Iterable[float] = ()) -> Floats:
    """In single precision, whose seven digits are enough for a log latency."""
    return array("f", values)


def rounded(value: float) -> float:
    """To five decimals, in a third of the time that `round(value, 5)` takes."""
    return round(value * SCALE) / SCALE
