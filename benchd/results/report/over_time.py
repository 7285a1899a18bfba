"""Plots of how a run went, from its windows of requests that ended one after another."""

import itertools
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from benchd.core.signals import Signal
from benchd.core.units import format_number, format_percent, format_seconds
from benchd.results.report.axes import (
    Axis,
    elapsed_axis,
    fixed_axis,
    from_zero,
    seconds_axis,
    share_axis,
)
from benchd.results.report.facts import end_of
from benchd.results.report.plot import TALL, Line, Point, Span, figure
from benchd.results.schema import Run, Window

LEAST_POINTS = 3
# Requests end in waves, so a throughput is steady only over several times a request's duration.
LEAST_DURATIONS, LEAST_REQUESTS = 10, 20
# A window that took this many times as long as the usual one holds a time without requests.
LONGEST_WINDOW = 3
BLUE, ORANGE, GREEN, PINK = range(4)


class TimeFrame(NamedTuple):
    """What the plots of one run share: their time axis, and what is marked on it."""

    axis: Axis
    origin: float = 0.0  # where the run's start is on the axis
    spans: Sequence[Span] = ()
    gaps: Sequence[float] = ()  # times on the axis across which no line is drawn
    height: int = TALL


def elapsed_frame(runs: Sequence[Run]) -> TimeFrame:
    longest = max(end_of(run) - run.time for run in runs)
    return TimeFrame(elapsed_axis("Time since the run began", longest))


def has_course(run: Run) -> bool:
    """Whether the run has enough windows to show a change over time."""
    return len(run.windows) >= LEAST_POINTS


def _line(
    name: str,
    colour: int,
    run: Run,
    frame: TimeFrame,
    read: Callable[[Window], float | None],
    show: Callable[[float], str],
) -> Line:
    points = [Point(time, None) for time in frame.gaps]
    for window in run.windows:
        time, value = frame.origin + window.end_seconds, read(window)
        tip = "" if value is None else f"{frame.axis.show(time)}, {name}: {show(value)}"
        points.append(Point(time, value, tip))
    line = Line(name, sorted(points, key=lambda point: point.x), colour)
    ends = [window.end_seconds for window in run.windows]
    lengths = [later - earlier for earlier, later in itertools.pairwise(ends)]
    if not lengths:
        return line
    # While its requests are open, a run is not silent, however far apart their ends are.
    slowest = run.duration_seconds.max if run.duration_seconds else 0
    return line._replace(longest_step=LONGEST_WINDOW * statistics.median(lengths) + slowest)


def _percentile(signal: Signal, name: str) -> Callable[[Window], float | None]:
    return lambda window: getattr(window.latency(signal), name, None)


def latency_figure(run: Run, signal: Signal, frame: TimeFrame, title: str = "") -> str:
    """With a `title`, it is one of many alike, which share a legend."""
    lines = [
        _line(name, colour, run, frame, _percentile(signal, name), format_seconds)
        for name, colour in (("p95", ORANGE), ("p50", BLUE))
    ]
    if title:
        lines = [line._replace(name="") for line in lines]
    up = seconds_axis(signal.label if title else "")
    return figure(
        title or signal.label, frame.axis, up, lines, spans=frame.spans, height=frame.height
    )


def medians_figure(runs: Sequence[Run], signal: Signal) -> str:
    """One line for each run, in the colour of its place in `runs`."""
    frame = elapsed_frame(runs)
    lines = [
        _line(run.label, colour, run, frame, _percentile(signal, "p50"), format_seconds)
        for colour, run in enumerate(runs)
        if has_course(run)
    ]
    return figure(signal.label, frame.axis, seconds_axis("median"), lines)


def outcomes_figure(run: Run, frame: TimeFrame, title: str = "") -> str:
    """Nothing if every request was good."""
    if all(window.good == window.requests for window in run.windows):
        return ""
    lines = [_line("good", GREEN, run, frame, lambda w: w.good / w.requests, format_percent)]
    if run.failed_requests:
        failed = _line("failed", PINK, run, frame, lambda w: w.failed / w.requests, format_percent)
        lines.append(failed)
    up = fixed_axis("share of sent requests", share_axis().show, from_zero(0, 1))
    return figure(
        title or "Outcomes", frame.axis, up, lines, spans=frame.spans, height=frame.height
    )


def throughput_figure(run: Run, frame: TimeFrame) -> str:
    if not (run.duration_seconds and run.output_tokens):
        return ""
    points, since, tokens, requests = [], 0.0, 0, 0
    for window in run.windows:
        if window.end_seconds > run.elapsed_seconds + run.duration_seconds.p50:
            break  # the run was only waiting for hung requests, which says nothing of throughput
        tokens, requests = tokens + window.output_tokens, requests + window.requests
        seconds = window.end_seconds - since
        if seconds > LEAST_DURATIONS * run.duration_seconds.p50 and requests >= LEAST_REQUESTS:
            time, rate = frame.origin + window.end_seconds, tokens / seconds
            points.append(Point(time, rate, f"{frame.axis.show(time)}: {format_number(rate)}"))
            since, tokens, requests = window.end_seconds, 0, 0
    if len(points) < LEAST_POINTS:
        return ""
    return figure("Throughput", frame.axis, Axis("output tokens/s"), [Line("", points, BLUE)])
