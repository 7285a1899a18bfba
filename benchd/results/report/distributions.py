"""How each latency is distributed: tables of percentiles, histograms and cumulative curves."""

import bisect
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from benchd.core.signals import Signal
from benchd.core.stored_histogram import StoredHistogram
from benchd.core.text import plural
from benchd.core.units import format_percent, format_seconds
from benchd.results.chunk_gaps import CHUNK_GAP
from benchd.results.histogram import percentiles, ranks
from benchd.results.report.axes import (
    Axis,
    Scale,
    between,
    fixed_axis,
    from_zero,
    logarithmic,
    share_axis,
)
from benchd.results.report.facts import latencies_of, slo_of
from benchd.results.report.formats import Table
from benchd.results.report.plot import Bar, Line, Point, Span, figure
from benchd.results.schema import Latency, Run

COLUMNS = ("min", "mean", "p50", "p75", "p90", "p95", "p99", "p99.9", "max", "Count")
LEAST_FOR_P999 = 1000  # with fewer requests it is only the maximum again
LOGARITHMIC_FROM = 20  # the ratio of the longest latency to the shortest
SHORTEST_PLOTTED = 1e-6  # seconds; a logarithmic axis has no 0
_CURVE_PERMILLES = (0, 10, *range(20, 1000, 20), 990, 999, 1000)


def run_percentiles(run: Run) -> Table:
    """A row for each latency of one run."""
    measured = {CHUNK_GAP: run.chunk_gap_count}
    rows = [
        [name, *_cells(latency, run.histograms.get(field), measured.get(field))]
        for name, (field, latency) in latencies_of(run).items()
        if latency
    ]
    return _percentile_table(rows)


def signal_percentiles(runs: Sequence[Run], signal: Signal) -> Table:
    """A row for each run that measured the signal."""
    rows = [
        [run.label, *_cells(latency, run.histograms.get(signal.key))]
        for run in runs
        if (latency := run.latency(signal))
    ]
    return _percentile_table(rows)


def _percentile_table(rows: list[list[str]]) -> Table:
    head = ["", *COLUMNS]
    filled = [n for n in range(len(head)) if any(row[n] != "-" for row in rows)]
    return Table([head[n] for n in filled], [[row[n] for n in filled] for row in rows])


def _cells(
    latency: Latency, stored: StoredHistogram | None, measured: int | None = None
) -> list[str]:
    """`measured` is the number of values, for a histogram in which one may stand for many."""
    seconds = {name: getattr(latency, name) for name in Latency.__struct_fields__}
    count = "-"
    if stored:
        total, [p75] = measured or sum(stored.counts), percentiles(stored, [75])
        seconds |= {"min": stored.min, "p75": p75}
        if total >= LEAST_FOR_P999:
            [seconds["p99.9"]] = _quantiles(stored, [999])
        count = f"{total:,}"
    return [*(format_seconds(seconds.get(name)) for name in COLUMNS[:-1]), count]


def _value(stored: StoredHistogram, bucket: int) -> float:
    """The latency that stands for the bucket."""
    return min(max(float(stored.ratio ** (bucket - 0.5)), stored.min), stored.max)


def _quantiles(stored: StoredHistogram, permilles: Sequence[int]) -> list[float]:
    """By nearest rank, in one pass. Whole thousandths keep rounding errors out of the rank."""
    last_ranks = ranks(stored)
    places = (bisect.bisect_left(last_ranks, -(-n * last_ranks[-1] // 1000)) for n in permilles)
    return [_value(stored, stored.buckets[place]) for place in places]


class _Bin(NamedTuple):
    """The range of one bar of a histogram."""

    start: float
    end: float
    label: str
    next_bucket: int  # the first whose middle is in a later bin


def _place(seconds: float, scale: Scale, bins: int) -> int:
    return min(int(scale.position(seconds) * bins), bins - 1)


@functools.lru_cache(256)  # scales end at round values, so the runs of a fleet share few
def _bins(scale: Scale, bins: int, ratio: float) -> list[_Bin]:
    found = []
    for place in range(bins):
        start, end = scale.value_at(place / bins), scale.value_at((place + 1) / bins)
        bucket = math.floor(math.log(end, ratio)) - 1  # surely not in a later bin
        while place < bins - 1 and _place(ratio ** (bucket - 0.5), scale, bins) <= place:
            bucket += 1
        found.append(_Bin(start, end, f"{format_seconds(start)} to {format_seconds(end)}", bucket))
    return found


def _binned(stored: StoredHistogram, scale: Scale, bins: int) -> Iterator[tuple[_Bin, int]]:
    """Each bin that is not empty, and its count. A bin may hold thousands of buckets."""
    buckets, first = stored.buckets, 0
    lowest, highest = (_place(_value(stored, buckets[n]), scale, bins) for n in (0, -1))
    *earlier, last = _bins(scale, bins, stored.ratio)[lowest : highest + 1]
    for each in earlier:
        if (end := bisect.bisect_left(buckets, each.next_bucket, first)) > first:
            yield each, sum(stored.counts[first:end])
            first = end
    yield last, sum(stored.counts[first:])


def _latency_axis(signal: Signal, histograms: Sequence[StoredHistogram]) -> tuple[Axis, Scale]:
    lowest = max(min(each.min for each in histograms), SHORTEST_PLOTTED)
    highest = max(lowest, *(each.max for each in histograms))
    if highest > LOGARITHMIC_FROM * lowest:
        title, scale = f"{signal.label} (logarithmic scale)", logarithmic(lowest, highest)
    else:
        title, scale = signal.label, between(lowest, highest)
    return fixed_axis(title, format_seconds, scale), scale


def _slo_lines(runs: Sequence[Run], signal: Signal) -> list[Span]:
    """The bound of the SLO, if the runs agree on it."""
    bound, *others = {slo_of(run).get(signal.name) for run in runs}
    if others or not bound:
        return []
    return [Span(bound, bound, "SLO", "critical", f"SLO: {format_seconds(bound)}")]


def histogram_figure(run: Run, signal: Signal) -> str:
    stored, latency = run.histograms.get(signal.key), run.latency(signal)
    if not (stored and latency) or (total := sum(stored.counts)) < 2:
        return ""
    axis, scale = _latency_axis(signal, [stored])
    bins = _bin_count(scale, total)
    bars = []
    for (start, end, label, _), count in _binned(stored, scale, bins):
        tip = f"{label}: {plural(count, 'request')} ({format_percent(count / total)})"
        bars.append(Bar(start, end, count, tip))
    marked = {"p50": latency.p50, "p95": latency.p95}
    marks = [
        Span(value, value, name, "neutral", f"{name}: {format_seconds(value)}")
        for name, value in marked.items()
    ]
    # From 5, so that the ticks are whole numbers of requests.
    requests = Axis("number of requests", fit=lambda _, highest: from_zero(0, max(highest, 5)))
    spans = [*_slo_lines([run], signal), *marks]
    return figure(signal.label, axis, requests, bars=bars, spans=spans)


def _bin_count(scale: Scale, requests: int) -> int:
    """More bins for more requests. On a linear scale, every tick is at the edge of a bin."""
    steps = 5 if scale.logarithmic else len(scale.ticks) - 1
    wanted = min(max(3 * math.sqrt(requests), 15), 50)
    return steps * min((4, 5, 10, 20), key=lambda each: abs(steps * each - wanted))


def cumulative_figure(runs: Sequence[Run], signal: Signal) -> str:
    """One curve for each run, in the colour of its place in `runs`."""
    measured = [
        (colour, run, stored)
        for colour, run in enumerate(runs)
        if (stored := run.histograms.get(signal.key))
    ]
    if not measured:
        return ""
    lines = []
    for colour, run, stored in measured:
        quantiles = zip(_CURVE_PERMILLES, _quantiles(stored, _CURVE_PERMILLES), strict=True)
        points = [
            Point(value, n / 1000, f"{run.label}: {n / 10:g}% within {format_seconds(value)}")
            for n, value in quantiles
        ]
        lines.append(Line(run.label, points, colour))
    axis, _ = _latency_axis(signal, [stored for _, _, stored in measured])
    within = share_axis("requests within this time")
    return figure(signal.label, axis, within, lines, spans=_slo_lines(runs, signal))
