"""Is the new run worse than the base, by more than the tolerance and beyond chance? Pure."""

import math
from collections.abc import Callable, Iterator

from benchd.core.units import duration, number, percent
from benchd.results import confidence
from benchd.results.confidence import Interval
from benchd.results.schema import Run
from benchd.results.verdict import Result, Verdict

LEAST_REQUESTS = 100
# How long a run lasted, and what it was judged by, do not change what a request costs.
# A dataset is known by its rows.
_NOT_WORKLOAD = {"duration", "requests", "warmup", "window", "stable", "slo", "timeout", "dataset"}
# Two intervals this wide just touch when the difference is at the edge of its own 95% interval.
_TOUCHING_WIDTH = 1.5


def differences(base: Run, new: Run) -> list[str]:
    keys = sorted((base.settings.keys() | new.settings.keys()) - _NOT_WORKLOAD)
    pairs = {key: (base.settings.get(key), new.settings.get(key)) for key in keys}
    return [
        f"{key} is {a} in BASE and {b} in NEW".replace("None", "unset")
        for key, (a, b) in pairs.items()
        if a != b
    ]


def attempts(run: Run) -> int:
    return sum(window.requests for window in run.windows)


def compare(base: Run, new: Run, tolerance: float) -> Iterator[Verdict]:
    for name in ("ttft", "tpot"):
        for label, rank in (("median", 50), ("p95", 95)):
            pair = [confidence.percentile(run, f"{name}_seconds", rank) for run in (base, new)]
            yield _judge(f"{name.upper()} {label}", pair[0], pair[1], 1 + tolerance, duration)
    if len({base.token_source, new.token_source} - {None}) < 2:
        speeds = confidence.throughput(base), confidence.throughput(new)
        yield _judge("Output tokens/s", *speeds, 1 - tolerance, number)
    else:  # chunks against tokens would compare the counting, not the server
        yield _judge("Requests/s", _request_rate(base), _request_rate(new), 1 - tolerance, number)
    yield _failures(base, new, tolerance)
    if base.energy or new.energy:
        before, now = _cost(base), _cost(new)
        if before and now and base.energy and new.energy and base.energy.basis != new.energy.basis:
            now = None
        yield _judge("Joules a token", before, now, 1 + tolerance, number)


def lost_row(label: str) -> Verdict:
    return _verdict(label, ("ran", "failed"), None, "FAIL")


def _request_rate(run: Run) -> Interval | None:
    if not (run.requests_per_second and run.output_tokens_per_second):
        return None
    return confidence.around(run.requests_per_second, confidence.throughput_error(run))


def _cost(run: Run) -> Interval | None:
    if not (run.energy and run.energy.joules_per_output_token and run.output_tokens_per_second):
        return None
    error = math.hypot(run.energy.watts_error or 0, confidence.throughput_error(run))
    return confidence.around(run.energy.joules_per_output_token, error)


def _judge(
    measure: str,
    base: Interval | None,
    new: Interval | None,
    worst: float,
    show: Callable[[float | None], str],
) -> Verdict:
    """`worst` is the ratio that is still tolerated. It is under 1 where more is better."""
    shown = show(base.value if base else None), show(new.value if new else None)
    if not (base and new and base.low > 0 and new.low > 0):
        return _verdict(measure, shown, None, "FAIL" if base and not new else "not judged")
    ratio = confidence.quotient(new, base)
    result: Result = "pass"
    if ratio.low > worst if worst >= 1 else ratio.high < worst:
        result = "FAIL"
    elif ratio.high < 1 / worst if worst >= 1 else ratio.low > 1 / worst:
        result = "better"
    return _verdict(measure, shown, ratio, result)


def _failures(base: Run, new: Run, tolerance: float) -> Verdict:
    def failed(run: Run) -> Interval:
        withheld = sum(n for why, n in run.skipped.items() if why.counts_against_server)
        each = withheld / len(run.windows)
        return confidence.share(
            [(w.failed + each, w.requests + each) for w in run.windows], _TOUCHING_WIDTH
        )

    before, now = failed(base), failed(new)
    ratio = Interval(
        now.value / before.value if before.value else math.inf if now.value else 1.0,
        now.low / before.high,
        now.high / before.low if before.low > 1e-12 else math.inf,
    )
    result: Result = "FAIL" if ratio.low > 1 + tolerance else "pass"
    return _verdict("Failures", (percent(before.value), percent(now.value)), ratio, result)


def _verdict(
    measure: str, shown: tuple[str, str], ratio: Interval | None, result: Result
) -> Verdict:
    cells = {"Base": shown[0], "New": shown[1], "Ratio": "-", "95% interval": "-"}
    if ratio:
        cells |= {
            "Ratio": f"{ratio.value:.2f}",
            "95% interval": f"{ratio.low:.2f} to {ratio.high:.2f}",
        }
    return Verdict(measure, cells, result)
