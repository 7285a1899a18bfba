"""A line plot as SVG."""

import html
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

LEFT, RIGHT, TOP, BOTTOM = 68, 505, 22, 262
COLOURS = 8
MOST_MARKERS = 16


class Point(NamedTuple):
    """A point with its tooltip, and the text beside it if it is marked."""

    x: float
    y: float
    tip: str = ""
    mark: str = ""


class Line(NamedTuple):
    """A line through points. It is in the legend if it has a name."""

    name: str
    points: Sequence[Point]
    colour: int
    dashed: bool = False


class Axis(NamedTuple):
    """An axis from 0, with the function that formats its ticks."""

    title: str
    show: Callable[[float], str]


def ticks(highest: float) -> list[float]:
    """Round numbers from 0 to past the highest."""
    rough = (highest or 1) / 5
    unit = 10 ** math.floor(math.log10(rough))
    step = next(unit * n for n in (1, 2, 5, 10) if unit * n >= rough)
    return [step * n for n in range(math.floor(highest * 1.02 / step) + 2)]


def figure(title: str, across: Axis, up: Axis, lines: Sequence[Line]) -> str:
    if not (lines := [line for line in lines if line.points]):
        return ""
    points = [point for line in lines for point in line.points]
    xs, ys = ticks(max(point.x for point in points)), ticks(max(point.y for point in points))

    def at(x: float, y: float) -> tuple[float, float]:
        return round(LEFT + (RIGHT - LEFT) * x / xs[-1], 1), round(
            BOTTOM - (BOTTOM - TOP) * y / ys[-1], 1
        )

    parts = [
        _text((LEFT + RIGHT) / 2, BOTTOM + 34, "middle", across.title),
        _text(4, 11, "start", up.title),
    ]
    parts += [_text(at(x, 0)[0], BOTTOM + 16, "middle", across.show(x) if x else "0") for x in xs]
    for y in ys:
        height = at(0, y)[1]
        parts += [
            f'<path class="grid" d="M{LEFT} {height}H{RIGHT}"/>',
            _text(LEFT - 6, height + 4, "end", up.show(y) if y else "0"),
        ]
    legend = ""
    for line in lines:
        style = f"c{line.colour % COLOURS}{' dashed' * line.dashed}"
        places = [at(point.x, point.y) for point in line.points]
        parts.append(
            f'<polyline class="{style}" points="{" ".join(f"{x},{y}" for x, y in places)}"/>'
        )
        for point, (x, y) in zip(line.points, places, strict=True) if not line.dashed else ():
            radius, tip = 3.5 if len(places) <= MOST_MARKERS else 1.5, html.escape(point.tip)
            parts.append(
                f'<circle class="{style}" cx="{x}" cy="{y}" r="{radius}">'
                f"<title>{tip}</title></circle>"
            )
            if point.mark:
                side = "end" if x > (LEFT + RIGHT) / 2 else "start"
                parts.append(f'<circle class="mark" cx="{x}" cy="{y}" r="8"/>')
                parts.append(
                    _text(x + (12 if side == "start" else -12), y - 9, side, point.mark, "mark")
                )
        legend += f'<span class="key {style}">{html.escape(line.name)}</span> ' if line.name else ""
    drawing = f'<svg viewBox="0 0 530 302" role="img" aria-label="{title}">{"".join(parts)}</svg>'
    return f"<figure><figcaption>{title}</figcaption>{drawing}{legend}</figure>"


def _text(x: float, y: float, anchor: str, text: str, style: str = "") -> str:
    return (
        f'<text class="{style}" x="{x}" y="{y}" text-anchor="{anchor}">{html.escape(text)}</text>'
    )
