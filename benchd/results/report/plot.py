"""A plot as SVG, with lines, bars and shaded spans. Every text that it is given stays text.

Positions are percentages, so that a plot takes any width while its text keeps its size.
"""

import math
from collections.abc import Iterator, Sequence
from html import escape
from typing import Literal, NamedTuple

from benchd.results.report.axes import Axis, Scale
from benchd.results.report.labels import AROUND_A_POINT, BESIDE_A_LINE, LabelPlacer, Offset

__all__ = ["COLOURS", "SHORT", "TALL", "Axis", "Bar", "Line", "Point", "Span", "figure"]

COLOURS = 8
TALL, SHORT = 200, 90  # heights in pixels
MOST_DOTS = 16  # a line with more points shows a point only under the pointer
MOST_LABELS, LONGEST_LABEL = 40, 36
_PATH_UNITS = 1000


class Point(NamedTuple):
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


class Bar(NamedTuple):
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
    values = [(p.x, p.y) for line in lines for p in line.points if p.y is not None]
    values += [(x, bar.height) for bar in bars for x in (bar.start, bar.end)]
    if not values:
        return ""
    xs, ys = zip(*values, strict=True)
    canvas = _Canvas(across.fit(min(xs), max(xs)), up.fit(min(ys), max(ys)), height)
    spans = [span for span in spans if span.end >= canvas.x.low and span.start <= canvas.x.high]
    shapes = [
        *canvas.axes(across, up),
        *map(canvas.span, spans),
        *map(canvas.bar, bars),
        canvas.paths(lines),
        *(dot for line in lines for dot in canvas.dots(line)),
        *canvas.labels(lines, spans),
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


class _Canvas:
    """Draws the shapes of one plot."""

    def __init__(self, x: Scale, y: Scale, height: int) -> None:
        self.x, self.y, self._height = x, y, height

    def _left(self, x: float) -> str:
        return _percent(self.x.position(x))

    def _top(self, y: float) -> float:
        return round(self._height * (1 - self.y.position(y)), 1)

    def _extent(self, start: float, end: float) -> str:
        width = self.x.position(end) - self.x.position(start)
        return f'x="{self._left(start)}" width="{_percent(max(width, 0))}"'

    def axes(self, across: Axis, up: Axis) -> Iterator[str]:
        for tick, label in zip(self.y.ticks, up.labels(self.y), strict=True):
            top = self._top(tick)
            yield f'<line class="grid" x2="100%" y1="{top}" y2="{top}"/>'
            yield _text("0", top, Offset(-7, 4, "end"), label, "tick")
        for tick, label in zip(self.x.ticks, across.labels(self.x), strict=True):
            left, bottom = self._left(tick), self._height
            yield f'<line class="grid" x1="{left}" x2="{left}" y1="{bottom}" y2="{bottom + 4}"/>'
            yield _text(left, bottom, Offset(0, 17, "middle"), label, "tick")

    def span(self, span: Span) -> str:
        left, tip = self._left(span.start), _tip(span.tip or span.label)
        # The line at its start keeps a span visible that is narrower than a pixel.
        edge = f'<line x1="{left}" x2="{left}" y2="100%"/>'
        area = f'<rect {self._extent(span.start, span.end)} height="100%"/>'
        return f'<g class="span {span.tone}">{tip}{area * (span.end > span.start)}{edge}</g>'

    def bar(self, bar: Bar) -> str:
        top = min(self._top(bar.height), self._height - 2)  # one slow request must still show
        return (
            f'<rect class="bar" {self._extent(bar.start, bar.end)} y="{top}" '
            f'height="{self._height - top:.1f}">{_tip(bar.tip)}</rect>'
        )

    def paths(self, lines: Sequence[Line]) -> str:
        """A polyline takes no percentages, so the lines are in a drawing that is stretched."""
        shapes = []
        for line in lines:
            for stretch in _stretches(line):
                places = " ".join(
                    f"{_PATH_UNITS * self.x.position(point.x):.1f},{self._top(y):g}"
                    for point, y in stretch
                )
                if len(stretch) > 1:
                    shapes.append(f'<polyline class="{_style(line)}" points="{places}"/>')
        view = f'viewBox="0 0 {_PATH_UNITS} {self._height}" preserveAspectRatio="none"'
        return f"<svg {view}>{''.join(shapes)}</svg>" if shapes else ""

    def dots(self, line: Line) -> Iterator[str]:
        are_few = len(line.points) <= MOST_DOTS and not line.dashed
        for stretch in _stretches(line):
            for point, y in stretch:
                centre = f'cx="{self._left(point.x)}" cy="{self._top(y):g}"'
                is_shown = are_few or len(stretch) == 1 or point.label or point.mark
                if point.mark:
                    yield f'<circle class="mark" {centre} r="7"/>'
                if is_shown or point.tip:
                    style = _style(line) + ("" if is_shown else " hover")
                    yield f'<circle class="{style}" {centre} r="3">{_tip(point.tip)}</circle>'

    def labels(self, lines: Sequence[Line], spans: Sequence[Span]) -> Iterator[str]:
        """A label without room is left out. Its point or span still has its tip."""
        points = [
            (point, self._top(point.y))
            for line in lines
            for point in line.points
            if point.y is not None and (point.mark or point.label)
        ]
        points = sorted(points, key=lambda each: not each[0].mark)[:MOST_LABELS]
        placer = LabelPlacer(self._height)
        for point, top in points:
            placer.avoid_dot(self.x.position(point.x), top)
        for line in lines if 0 < len(points) < MOST_LABELS else ():
            for stretch in _stretches(line):
                placer.avoid_line([(self.x.position(p.x), self._top(y)) for p, y in stretch])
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


def _stretches(line: Line) -> list[list[tuple[Point, float]]]:
    """The parts of a line between its gaps, as each point with its y."""
    stretches: list[list[tuple[Point, float]]] = []
    before: Point | None = None
    for point in line.points:
        if point.y is not None:
            if before is None or before.y is None or point.x - before.x > line.longest_step:
                stretches.append([])
            stretches[-1].append((point, point.y))
        before = point
    return stretches


def _style(line: Line) -> str:
    return f"c{line.colour % COLOURS}{' dashed' * line.dashed}"


def _percent(share: float) -> str:
    return f"{100 * share:.2f}".rstrip("0").removesuffix(".") + "%"


def _tip(text: str) -> str:
    return f"<title>{escape(text)}</title>" if text else ""


def _text(x: str, y: float, offset: Offset, text: str, style: str) -> str:
    return (
        f'<text class="{style}" x="{x}" dx="{offset.dx}" y="{y + offset.dy:g}" '
        f'text-anchor="{offset.anchor}">{escape(text)}</text>'
    )
