"""The sections of a report on a daemon's records, in which each probe is one run."""

from collections.abc import Iterator, Sequence

from benchd.core.signals import judged_signals
from benchd.core.text import plural
from benchd.core.units import format_span
from benchd.results.report.axes import clock_axis, format_clock
from benchd.results.report.document import Tile, grid, section, table
from benchd.results.report.facts import end_of
from benchd.results.report.formats import Table
from benchd.results.report.headlines import failures
from benchd.results.report.over_time import TimeFrame, latency_figure, outcomes_figure
from benchd.results.report.plot import SHORT, Span
from benchd.results.report.recorded_events import RecordedAlarm, RecordedEvents
from benchd.results.schema import Run

MOST_ALARMS = 200


def worst_first(probes: Sequence[Run], events: RecordedEvents | None) -> list[Run]:
    def rank(run: Run) -> tuple[bool, bool, int, float, str]:
        alarms = events.alarms(run.target) if events else []
        is_open = any(alarm.end is None for alarm in alarms)
        return bool(run.ok_requests), not is_open, -len(alarms), run.good_fraction or 0, run.label

    return sorted(probes, key=rank)


def probe_headlines(probes: Sequence[Run], events: RecordedEvents | None) -> Iterator[Tile]:
    failing = sum(run.failed_requests > 0 for run in probes)
    yield Tile("Probes", f"{len(probes):,}", f"{failing:,} with failed requests")
    yield failures(probes)
    if events and all(events.covers(run.target) for run in probes):
        alarms = _alarms(probes, events)
        still_open = sum(alarm.end is None for _, alarm in alarms)
        detail = f"{still_open:,} open at the end"
        yield Tile("Latency alarms", f"{len(alarms):,}", detail, is_bad=bool(still_open))


def clock_frames(probes: Sequence[Run], events: RecordedEvents | None) -> list[TimeFrame]:
    """A frame for each probe. They share one axis, so that their plots can be compared."""
    if not probes:
        return []
    end = max(map(end_of, probes))
    axis = clock_axis(min(run.time for run in probes), end)
    if events is None:
        return [TimeFrame(axis, run.time) for run in probes]
    return [
        TimeFrame(
            axis,
            run.time,
            list(_spans(run, events)),
            [(start + stop) / 2 for start, stop in events.gaps(run.target)],
        )
        for run in probes
    ]


def _spans(run: Run, events: RecordedEvents) -> Iterator[Span]:
    for alarm in events.alarms(run.target):
        start, end = alarm.event.onset, alarm.end or end_of(run)
        yield Span(
            start, end, alarm.size, "critical" if alarm.is_critical else "warning", alarm.summary
        )
    for start, end in events.gaps(run.target):
        tip = f"No requests for {format_span(end - start)} from {format_clock(start)}"
        yield Span(start, end, "no requests", "neutral", tip)
    for change in events.server_changes(run.target):
        name = change.name.replace("_", " ")
        yield Span(
            change.time, change.time, name, "neutral", f"{format_clock(change.time)}: {name}"
        )


def _alarms(probes: Sequence[Run], events: RecordedEvents) -> list[tuple[str, RecordedAlarm]]:
    names = dict.fromkeys(run.target for run in probes)  # several files may hold the same probe
    return [(name, alarm) for name in names for alarm in events.alarms(name)]


def alarms_section(probes: Sequence[Run], events: RecordedEvents | None) -> str:
    alarms = _alarms(probes, events) if events else []
    alarms.sort(key=lambda each: (each[1].end is not None, -each[1].event.onset))
    rows = [
        [
            name,
            format_clock(alarm.event.onset),
            "still open" if alarm.end is None else format_span(alarm.end - alarm.event.onset),
            alarm.size,
            alarm.cause,
        ]
        for name, alarm in alarms[:MOST_ALARMS]
    ]
    more = len(alarms) - len(rows)
    notes = [f"{plural(more, 'older alarm')} did not fit."] if more else []
    head = ["Probe", "Began", "Lasted", "Size", "Cause"]
    about = "Open alarms first, then the latest. The size is the latency divided by its baseline."
    return section("Latency alarms", table(Table(head, rows, notes), "words"), about=about)


def overview_section(
    probes: Sequence[Run], frames: Sequence[TimeFrame], events: RecordedEvents | None
) -> str:
    """Small plots of each probe that has a frame, since one plot of many lines cannot be read."""
    figures = []
    for run, frame in zip(probes, frames, strict=False):
        small = frame._replace(height=SHORT)
        alarmed = {alarm.event.signal for alarm in events.alarms(run.target)} if events else set()
        first, *others = judged_signals(run.streamed)
        for signal in (first, *(other for other in others if other.name in alarmed)):
            figures.append(latency_figure(run, signal, small, run.label))
        if run.failed_requests:
            figures.append(outcomes_figure(run, small, run.label))
    about = (
        "Worst first. The lower, blue line is the median latency, and the orange line is p95. Each "
        "plot has its own scale of latency, and all show the same times."
    )
    if len(frames) < len(probes):
        about += f" Only the worst {len(frames)} probes are plotted."
    return section("Over time", grid(figures), about=about)
