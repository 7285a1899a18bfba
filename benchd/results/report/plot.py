"""A plot as SVG, with lines, bars and shaded spans. Every text that it is given stays text.

Positions are percentages, so that a plot takes any width while its text keeps its size.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from html import escape
from typing import Literal, NamedTuple

from msgspec import Struct

from benchd.results.report.axes import Axis, Scale
from benchd.results.report.labels import AROUND_A_POINT, BESIDE_A_LINE, LabelPlacer, Offset

__all__ = ["COLOURS", "SHORT", "TALL", "Axis", "Bar", "Line", "Point", "Span", "figure"]

COLOURS = 8
TALL, SHORT = 200, 90  # heights in pixels
MOST_DOTS = 16  # a line with more points shows a point only under the pointer
MOST_LABELS, LONGEST_LABEL = 40, 36
_PATH_UNITS = 1000


class Point(Struct, frozen=True, gc=False):
    """A point of a line, or a gap in it if `y` is None."""

    x: float
    y: float | None
    tip: str = ""  # shown under the pointer
    mark: str = ""  # written beside it in bold, with a ring around the point
    label: str = ""  # written beside it, if there is room


class Line(NamedTuple):
    """A line through points. It is in the legend if it has a name."""

    name: str
    points: Sequence[Point]
    colour: int
    dashed: bool = False
    longest_step: float = math.inf  # points that are further apart in x have a gap between them


class Bar(Struct, frozen=True, gc=False):
    start: float
    end: float
    height: float
    tip: str = ""


class Span(NamedTuple):
    """A shaded range of x, such as an alarm, or a vertical line if it ends where it starts."""

    start: float
    end: float
    label: str = ""
    tone: Literal["critical", "warning", "neutral"] = "critical"
    tip: str = ""


def figure(
    title: str,
    across: Axis,
    up: Axis,
    lines: Sequence[Line] = (),
    *,
    bars: Sequence[Bar] = (),
    spans: Sequence[Span] = (),
    note: str = "",
    height: int = TALL,
) -> str:
    """The plot with its title, legend and note, or nothing if it has no point and no bar."""
    lines = [line for line in lines if any(point.y is not None for point in line.points)]
    points = [point for line in lines for point in line.points if point.y is not None]
    xs = [*[p.x for p in points], *[bar.start for bar in bars], *[bar.end for bar in bars]]
    ys = [*[p.y for p in points if p.y is not None], *[bar.height for bar in bars]]
    if not ys:
        return ""
    canvas = _Canvas(across.fit(min(xs), max(xs)), up.fit(min(ys), max(ys)), height)
    spans = [span for span in spans if span.end >= canvas.x.low and span.start <= canvas.x.high]
    placed = [(line, canvas.stretches(line)) for line in lines]
    shapes = [
        _y_axis(canvas.y, up.labels(canvas.y), height),
        _x_axis(canvas.x, across.labels(canvas.x), height),
        *map(canvas.span, spans),
        *map(canvas.bar, bars),
        canvas.paths(placed),
        *(_dots(line, stretches) for line, stretches in placed),
        *canvas.labels(placed, spans),
    ]
    unit = f"<small> · {escape(up.title)}</small>" if up.title else ""
    keys = " ".join(
        f'<span class="key {_style(line)}">{escape(line.name)}</span>'
        for line in lines
        if line.name
    )
    return (
        f"<figure><figcaption>{escape(title)}{unit}</figcaption>"
        f'<div class="plot"><svg height="{height}" role="img" aria-label="{escape(title)}">'
        f"{''.join(shapes)}</svg></div>"
        f'<p class="axis-title">{escape(across.title)}</p>'
        + (f'<p class="legend">{keys}</p>' if keys else "")
        + (f'<p class="note">{escape(note)}</p>' if note else "")
        + "</figure>"
    )


# A point, with its share of the plot's width, and its pixels from the top as text.
_Placed = tuple[Point, float, str]
_Stretches = list[list[_Placed]]  # the parts of a line between its gaps


class _Canvas:
    """Draws the shapes of one plot."""

    def __init__(self, x: Scale, y: Scale, height: int) -> None:
        self.x, self.y, self._height = x, y, height

    def _left(self, x: float) -> str:
        return _percent(self.x.position(x))

    def _extent(self, start: float, end: float) -> str:
        left = self.x.position(start)
        width = self.x.position(end) - left
        return f'x="{_percent(left)}" width="{_percent(width if width > 0 else 0)}"'

    def stretches(self, line: Line) -> _Stretches:
        stretches: _Stretches = []
        before: Point | None = None
        for point in line.points:
            if point.y is not None:
                if before is None or before.y is None or point.x - before.x > line.longest_step:
                    stretches.append([])
                top = f"{_top(self.y, point.y, self._height):.1f}".removesuffix(".0")
                stretches[-1].append((point, self.x.position(point.x), top))
            before = point
        return stretches

    def span(self, span: Span) -> str:
        left, tip = self._left(span.start), _tip(span.tip or span.label)
        # The line at its start keeps a span visible that is narrower than a pixel.
        edge = f'<line x1="{left}" x2="{left}" y2="100%"/>'
        area = f'<rect {self._extent(span.start, span.end)} height="100%"/>'
        return f'<g class="span {span.tone}">{tip}{area * (span.end > span.start)}{edge}</g>'

    def bar(self, bar: Bar) -> str:
        across, up = self._extent(bar.start, bar.end), _rise(self.y, bar.height, self._height)
        return f'<rect class="bar" {across} {up}>{_tip(bar.tip)}</rect>'

    def paths(self, lines: Sequence[tuple[Line, _Stretches]]) -> str:
        """A polyline takes no percentages, so the lines are in a drawing that is stretched."""
        shapes = []
        for line, stretches in lines:
            for stretch in stretches:
                places = " ".join([f"{_PATH_UNITS * x:.1f},{top}" for _, x, top in stretch])
                if len(stretch) > 1:
                    shapes.append(f'<polyline class="{_style(line)}" points="{places}"/>')
        view = f'viewBox="0 0 {_PATH_UNITS} {self._height}" preserveAspectRatio="none"'
        return f"<svg {view}>{''.join(shapes)}</svg>" if shapes else ""

    def labels(
        self, lines: Sequence[tuple[Line, _Stretches]], spans: Sequence[Span]
    ) -> Iterator[str]:
        """A label without room is left out. Its point or span still has its tip."""
        stretches = [stretch for _, own in lines for stretch in own]
        points = [
            (point, float(top))
            for stretch in stretches
            for point, _, top in stretch
            if point.mark or point.label
        ]
        points = sorted(points, key=lambda each: not each[0].mark)[:MOST_LABELS]
        placer = LabelPlacer(self._height)
        for point, top in points:
            placer.avoid_dot(self.x.position(point.x), top)
        for stretch in stretches if 0 < len(points) < MOST_LABELS else ():
            placer.avoid_line([(x, float(top)) for _, x, top in stretch])
        wanted: list[tuple[str, float, float, Sequence[Offset], str]] = [
            (p.mark or p.label, p.x, top, AROUND_A_POINT, "mark" if p.mark else "")
            for p, top in points
        ]
        wanted += [(s.label, s.start, 0, BESIDE_A_LINE, s.tone) for s in spans if s.label]
        for text, x, top, offsets, style in wanted[:MOST_LABELS]:
            if len(text) > LONGEST_LABEL:
                text = text[: LONGEST_LABEL - 1] + "…"
            if place := placer.place(text, self.x.position(x), top, offsets):
                style = f"label {style}{' wide-only' * place.needs_wide_plot}"
                yield _text(self._left(x), top, place.offset, text, style)


def _dots(line: Line, stretches: _Stretches) -> str:
    are_few = len(line.points) <= MOST_DOTS and not line.dashed
    dots, shown = [], _style(line)
    for stretch in stretches:
        for point, x, top in stretch:
            centre = f'cx="{_percent(x)}" cy="{top}"'
            is_shown = are_few or len(stretch) == 1 or point.label or point.mark
            if point.mark:
                dots.append(f'<circle class="mark" {centre} r="7"/>')
            if is_shown or point.tip:
                style = shown if is_shown else f"{shown} hover"
                dots.append(f'<circle class="{style}" {centre} r="3">{_tip(point.tip)}</circle>')
    return "".join(dots)


def _top(scale: Scale, y: float, height: int) -> float:
    """In pixels from the top of the plot."""
    return height * (1 - scale.position(y))


# Scales end at round values, so the plots of a fleet have few different ones. What depends only
# on a scale, or on a count and a scale, is therefore drawn once.
@functools.lru_cache(256)
def _y_axis(scale: Scale, labels: tuple[str, ...], height: int) -> str:
    shapes = []
    for tick, label in zip(scale.ticks, labels, strict=True):
        top = round(_top(scale, tick, height), 1)
        shapes.append(f'<line class="grid" x2="100%" y1="{top}" y2="{top}"/>')
        shapes.append(_text("0", top, Offset(-7, 4, "end"), label, "tick"))
    return "".join(shapes)


@functools.lru_cache(256)
def _x_axis(scale: Scale, labels: tuple[str, ...], bottom: int) -> str:
    shapes = []
    for tick, label in zip(scale.ticks, labels, strict=True):
        left = _percent(scale.position(tick))
        shapes.append(
            f'<line class="grid" x1="{left}" x2="{left}" y1="{bottom}" y2="{bottom + 4}"/>'
        )
        shapes.append(_text(left, bottom, Offset(0, 17, "middle"), label, "tick"))
    return "".join(shapes)


@functools.lru_cache(1024)
def _rise(scale: Scale, y: float, height: int) -> str:
    """The attributes of a bar that reaches up to `y`."""
    top = min(round(_top(scale, y, height), 1), height - 2)  # one slow request must still show
    return f'y="{top}" height="{height - top:.1f}"'


def _style(line: Line) -> str:
    return f"c{line.colour % COLOURS}{' dashed' * line.dashed}"


@functools.lru_cache(1024)  # bars share their edges, and the lines of a run their times
def _percent(share: float) -> str:
    return f"{100 * share:.2f}".rstrip("0").removesuffix(".") + "%"


def _tip(text: str) -> str:
    return f"<title>{escape(text)}</title>" if text else ""


def _text(x: str, y: float, offset: Offset, text: str, style: str) -> str:
    return (
        f'<text class="{style}" x="{x}" dx="{offset.dx}" y="{y + offset.dy:g}" '
        f'text-anchor="{offset.anchor}">{escape(text)}</text>'
    )
