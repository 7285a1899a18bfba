"""Bounds on a run's figures: given one by one, or by a TensorRT-LLM reference. Pure."""

import difflib
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from benchd.core.record import Outcome
from benchd.core.units import duration, number, parse_duration, parse_fraction, percent
from benchd.results.schema import Latency, Run
from benchd.results.verdict import Verdict

# Latency is that of the requests that worked, so a run that mostly failed could meet any bound.
MOST_FAILED = 0.01
# However wide the tolerance, a figure that has fallen by this share is noticed.
LARGEST_FALL = 0.5


class Figure(NamedTuple):
    read: Callable[[Run], float | None]
    show: Callable[[float | None], str] = number


class Threshold(NamedTuple):
    name: str
    low: float = -math.inf
    high: float = math.inf


def _latency(name: str, statistic: str) -> Figure:
    return Figure(lambda run: getattr(getattr(run, f"{name}_seconds"), statistic, None), duration)


def _per_request(total: float | None, run: Run) -> float | None:
    return (
        total / run.requests[Outcome.OK] if total is not None and run.requests[Outcome.OK] else None
    )


def _failed(run: Run) -> float | None:
    withheld = sum(count for reason, count in run.skipped.items() if reason.counts_against_server)
    failed = withheld + sum(count for outcome, count in run.requests.items() if outcome.failed)
    return (
        failed / (failed + run.requests[Outcome.OK]) if failed or run.requests[Outcome.OK] else None
    )


FIGURES = {
    **{
        f"{n}.{s}": _latency(n, s)
        for n in ("ttft", "tpot", "duration")
        for s in Latency.__struct_fields__
    },
    "requests_per_second": Figure(lambda run: run.requests_per_second),
    "input_tokens_per_second": Figure(lambda run: run.input_tokens_per_second),
    "output_tokens_per_second": Figure(lambda run: run.output_tokens_per_second),
    "good_fraction": Figure(lambda run: run.good_fraction, percent),
    "failed_fraction": Figure(_failed, percent),
    "joules_per_output_token": Figure(
        lambda run: getattr(run.energy, "joules_per_output_token", None)
    ),
    "joules_per_request": Figure(lambda run: getattr(run.energy, "joules_per_request", None)),
    "input_tokens_per_request": Figure(lambda run: _per_request(run.input_tokens, run)),
    "output_tokens_per_request": Figure(lambda run: _per_request(run.output_tokens, run)),
    "elapsed": Figure(lambda run: run.elapsed_seconds, duration),
    "requests": Figure(lambda run: run.requests[Outcome.OK]),
}
# A reference's key: benchd's figure, and whether it may not fall, and may not rise.
_REFERENCE = {
    "Requests/Sec": ("requests_per_second", True, False),
    "OP tokens/sec": ("output_tokens_per_second", True, False),
    "Avg. latency (ms)": ("duration.mean", False, True),
    "P99 latency (ms)": ("duration.p99", False, True),
    "P90 latency (ms)": ("duration.p90", False, True),
    "Total latency (ms)": ("elapsed", False, True),
    "Avg. Input tokens per request": ("input_tokens_per_request", True, True),
    "Avg. Output tokens per request": ("output_tokens_per_request", True, True),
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
    parsers: dict[object, Callable[[str], float]] = {
        duration: parse_duration,
        percent: parse_fraction,
    }
    value = parsers.get(FIGURES[name].show, float)(bound)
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


def judge(run: Run, thresholds: Sequence[Threshold]) -> Iterator[Verdict]:
    """A figure that is missing fails its threshold."""
    names = {threshold.name for threshold in thresholds}
    if names and not names & {"good_fraction", "failed_fraction"}:
        thresholds = [*thresholds, Threshold("failed_fraction", high=MOST_FAILED)]
    for name, low, high in thresholds:
        read, show = FIGURES[name]
        value = read(run)
        bounds = [
            f"{word} {show(x)}"
            for word, x in (("at least", low), ("at most", high))
            if math.isfinite(x)
        ]
        met = value is not None and low <= value <= high
        yield Verdict(
            name, {"Measured": show(value), "Bound": ", ".join(bounds)}, "pass" if met else "FAIL"
        )
