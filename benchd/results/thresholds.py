"""Bounds on a run's figures: given one by one, or by a TensorRT-LLM reference. No I/O."""

import difflib
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from benchd.core.signals import SIGNALS, TURN_SIGNALS, Signal
from benchd.core.units import (
    Unit,
    check_unit,
    format_value,
    parse_duration,
    parse_fraction,
)
from benchd.results.schema import Latency, Run
from benchd.results.shortfall import shortfalls
from benchd.results.verdict import Result, ThresholdVerdict

# Latency is that of the requests that worked, so a run that mostly failed could meet any bound.
MOST_FAILED = 0.01
# However wide the tolerance, a figure that has fallen by this share is noticed.
LARGEST_FALL = 0.5


class Figure(NamedTuple):
    """A figure of a run that can be bounded, plotted or put in a table."""

    read: Callable[[Run], float | None]
    unit: Unit = "number"

    def show(self, run: Run) -> str:
        return format_value(self.read(run), self.unit)


class Threshold(NamedTuple):
    """The range that one of FIGURES must be in, its ends included."""

    name: str
    low: float = -math.inf
    high: float = math.inf


def _latency(signal: Signal, statistic: str) -> Figure:
    def read(run: Run) -> float | None:
        return getattr(run.latency(signal), statistic, None) if run.measures(signal) else None

    return Figure(read, "seconds")


def _chunk_gap(statistic: str) -> Figure:
    def read(run: Run) -> float | None:
        return None if run.is_buffered else getattr(run.chunk_gap_seconds, statistic, None)

    return Figure(read, "seconds")


def figure_name(signal: Signal, statistic: str) -> str:
    return f"{signal.key.removesuffix('_seconds')}.{statistic}"


def _per_request(total: float | None, run: Run) -> float | None:
    return total / run.ok_requests if total is not None and run.ok_requests else None


def _failed(run: Run) -> float | None:
    failed = run.failed_requests + run.withheld_requests
    attempts = failed + run.ok_requests
    return (failed + run.incomplete_requests) / attempts if attempts else None


def _completed(run: Run) -> float | None:
    ended = run.ended_conversations
    return run.conversations.get("completed", 0) / ended if ended else None


FIGURES = {
    **{
        figure_name(signal, statistic): _latency(signal, statistic)
        for signal in SIGNALS.values()
        for statistic in Latency.__struct_fields__
    },
    "requests_per_second": Figure(lambda run: run.requests_per_second),
    "input_tokens_per_second": Figure(lambda run: run.input_tokens_per_second),
    "output_tokens_per_second": Figure(lambda run: run.output_tokens_per_second),
    "good_fraction": Figure(lambda run: run.good_fraction, "fraction"),
    "failed_fraction": Figure(_failed, "fraction"),
    "joules_per_output_token": Figure(
        lambda run: getattr(run.energy, "joules_per_output_token", None)
    ),
    "joules_per_request": Figure(lambda run: getattr(run.energy, "joules_per_request", None)),
    "input_tokens_per_request": Figure(lambda run: _per_request(run.input_tokens, run)),
    "output_tokens_per_request": Figure(lambda run: _per_request(run.output_tokens, run)),
    "elapsed": Figure(lambda run: run.elapsed_seconds, "seconds"),
    "requests": Figure(lambda run: run.ok_requests),
    **{f"chunk_gap.{statistic}": _chunk_gap(statistic) for statistic in Latency.__struct_fields__},
    "cached_fraction": Figure(lambda run: run.cached_fraction, "fraction"),
    "inputs_per_second": Figure(lambda run: run.inputs_per_second),
    "joules_per_input_token": Figure(
        lambda run: getattr(run.energy, "joules_per_input_token", None)
    ),
    **{
        figure_name(signal, statistic): _latency(signal, statistic)
        for signal in TURN_SIGNALS
        for statistic in Latency.__struct_fields__
    },
    "completed_fraction": Figure(_completed, "fraction"),
    "first_turns.cached_fraction": Figure(
        lambda run: getattr(run.first_turns, "cached_fraction", None), "fraction"
    ),
    "later_turns.cached_fraction": Figure(
        lambda run: getattr(run.later_turns, "cached_fraction", None), "fraction"
    ),
}
# For each key of a reference: benchd's figure, whether a fall fails, and whether a rise fails.
_REFERENCE = {
    "Requests/Sec": ("requests_per_second", True, False),
    "OP tokens/sec": ("output_tokens_per_second", True, False),
    "Avg. latency (ms)": ("duration.mean", False, True),
    "P99 latency (ms)": ("duration.p99", False, True),
    "P90 latency (ms)": ("duration.p90", False, True),
    "Total latency (ms)": ("elapsed", False, True),
    "Avg. Input tokens per request": ("input_tokens_per_request", True, True),
    "Avg. Output tokens per request": ("output_tokens_per_request", True, True),
    "Avg. IP tokens per request": ("input_tokens_per_request", True, True),  # as its tables say
    "Avg. OP tokens per request": ("output_tokens_per_request", True, True),
    "Total requests": ("requests", True, True),
}
_ALWAYS_ZERO = "Avg. InFlight requests"


def parse_threshold(text: str) -> Threshold:
    parts = re.fullmatch(r"([\w.]+) ?([<>])=? ?(.+)", " ".join(text.lower().split()))
    if not parts:
        raise ValueError("must be a figure and its bound in quotes, such as 'ttft.p95<500ms'")
    name, sign, bound = parts.groups()
    if name not in FIGURES:
        raise ValueError(f"names no figure; did you mean {_nearest(name, FIGURES)}?")
    if FIGURES[name].unit == "seconds":
        check_unit(bound, name)
    parsers: dict[Unit, Callable[[str], float]] = {
        "seconds": parse_duration,
        "fraction": parse_fraction,
    }
    value = parsers.get(FIGURES[name].unit, float)(bound)
    if not math.isfinite(value):
        raise ValueError("must have a number as its bound")
    return Threshold(name, high=value) if sign == "<" else Threshold(name, low=value)


def _nearest(name: str, known: Iterable[str]) -> str:
    return difflib.get_close_matches(name[:100], known, 1, 0)[0]


def from_reference(reference: Mapping[str, float], rtol: float, atol: float) -> Iterator[Threshold]:
    for key, value in reference.items():
        if key == _ALWAYS_ZERO:
            continue
        if key not in _REFERENCE:
            nearest = _nearest(key, _REFERENCE)
            raise ValueError(f"has no figure {key[:100]!r}; did you mean {nearest!r}?")
        if not 0 <= value < math.inf:
            raise ValueError(f"must have a number of 0 or more for {key!r}")
        name, may_not_fall, may_not_rise = _REFERENCE[key]
        slack, unit = atol + rtol * abs(value), 1000 if key.endswith("(ms)") else 1
        low = value - min(slack, LARGEST_FALL * value) if may_not_fall else -math.inf
        yield Threshold(name, low / unit, (value + slack) / unit if may_not_rise else math.inf)


def judge(run: Run, thresholds: Sequence[Threshold]) -> Iterator[ThresholdVerdict]:
    """A figure that is missing fails its threshold. No verdict holds if the run fell short."""
    names = {threshold.name for threshold in thresholds}
    if not names:
        return
    yield from (missing := list(shortfalls(run)))
    if not names & {"good_fraction", "failed_fraction"}:
        thresholds = [*thresholds, Threshold("failed_fraction", high=MOST_FAILED)]
    for name, low, high in thresholds:
        value = FIGURES[name].read(run)
        result: Result = "pass" if value is not None and low <= value <= high else "FAIL"
        yield ThresholdVerdict(
            measure=name,
            result="not judged" if missing else result,
            unit=FIGURES[name].unit,
            value=value,
            at_least=low if math.isfinite(low) else None,
            at_most=high if math.isfinite(high) else None,
        )
