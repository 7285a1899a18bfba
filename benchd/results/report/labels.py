"""Finds room for the labels in a plot, so that none covers another or leaves the plot.

A plot stretches to the width of the screen while its text keeps its size, and there is no script
to measure either. So a place is checked at several widths, with a generous guess at the width of
the text. A label that has no room on a phone may still be shown in a wider plot.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

# In pixels. page.css hides the labels that need a wide plot in one narrower than WIDTHS[2].
WIDTHS = (240, 320, 400, 500, 700, 1100)
CHARACTER_WIDTH, LINE_HEIGHT, DOT_RADIUS = 6.6, 13, 4
MOST_LINE_SAMPLES = 300
OVERHANG = 14  # how far a label may reach into the margin above and to the right


class Offset(NamedTuple):
    """Where the baseline of a label is, in pixels from its point."""

    dx: float
    dy: float
    anchor: Literal["start", "middle", "end"]


class Place(NamedTuple):
    offset: Offset
    needs_wide_plot: bool


class _Box(NamedTuple):
    """`x` is a share of the plot's width. The rest is in pixels, `left` and `right` from `x`."""

    x: float
    left: float
    right: float
    top: float
    bottom: float

    def is_level_with(self, other: "_Box") -> bool:
        return other.top < self.bottom and other.bottom > self.top

    def is_beside(self, other: "_Box", width: float) -> bool:
        apart = (other.x - self.x) * width
        return apart + other.left >= self.right or apart + other.right <= self.left


AROUND_A_POINT = (
    Offset(0, -11, "middle"),
    Offset(-8, -8, "end"),
    Offset(8, 16, "start"),
    Offset(11, 4, "start"),
    Offset(-11, 4, "end"),
    Offset(0, 20, "middle"),
    Offset(-4, -11, "start"),
    Offset(-8, 16, "end"),
    Offset(4, -11, "end"),
)
# Above the plot if there is room, and otherwise in rows down from its top.
BESIDE_A_LINE = tuple(
    offset for dy in (-4, 11, 25, 39) for offset in (Offset(3, dy, "start"), Offset(-3, dy, "end"))
)


class LabelPlacer:
    """Places the labels of one plot. The earlier ones get the better places."""

    def __init__(self, height: float) -> None:
        self._height = height
        self._taken: list[_Box] = []
        self._on_lines: list[_Box] = []  # a label covers these only if it has no other room

    def avoid_dot(self, x: float, y: float) -> None:
        self._taken.append(_Box(x, -DOT_RADIUS, DOT_RADIUS, y - DOT_RADIUS, y + DOT_RADIUS))

    def avoid_line(self, points: Sequence[tuple[float, float]]) -> None:
        for (x0, y0), (x1, y1) in itertools.pairwise(points):
            steps = math.ceil(max(abs(x1 - x0) * WIDTHS[2], abs(y1 - y0)) / LINE_HEIGHT)
            for step in range(min(steps, MOST_LINE_SAMPLES - len(self._on_lines))):
                x, y = x0 + (x1 - x0) * step / steps, y0 + (y1 - y0) * step / steps
                self._on_lines.append(_Box(x, -1, 1, y - 1, y + 1))

    def place(self, text: str, x: float, y: float, offsets: Sequence[Offset]) -> Place | None:
        """`x` is a share of the plot's width, and `y` is in pixels from its top."""
        length = len(text) * CHARACTER_WIDTH
        avoidances = (self._on_lines, []) if self._on_lines else ([],)
        for needs_wide_plot, widths in ((False, WIDTHS), (True, WIDTHS[2:])):
            for avoided, offset in itertools.product(avoidances, offsets):
                left = offset.dx - length * {"start": 0, "middle": 0.5, "end": 1}[offset.anchor]
                bottom = y + offset.dy + 3
                box = _Box(x, left, left + length, bottom - LINE_HEIGHT, bottom)
                if self._is_free(box, widths, avoided):
                    self._taken.append(box)
                    return Place(offset, needs_wide_plot)
        return None

    def _is_free(self, box: _Box, widths: Sequence[float], avoided: Sequence[_Box]) -> bool:
        if box.top < -OVERHANG or box.bottom > self._height:
            return False
        level = [each for each in (*self._taken, *avoided) if each.is_level_with(box)]
        for width in widths:
            if box.x * width + box.left < 0 or box.x * width + box.right > width + OVERHANG:
                return False
            if level and not all(box.is_beside(other, width) for other in level):
                return False
        return True
