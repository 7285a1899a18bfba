"""The history as `/api/history` returns it: the view of one probe, and the view of all.

A series has one value for each interval, which is null if nothing was measured in it.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgspec

from benchd.alarm.description import describe
from benchd.core.errors import UserError
from benchd.core.record import Outcome
from benchd.core.signals import ALARM_SIGNALS
from benchd.history.period import Period
from benchd.history.reader import Grid, HistoryReader
from benchd.history.rows import AlarmRow, ProbeKey
from benchd.history.schema import MINUTE
from benchd.history.summary import Summary

VIEW_VERSION = 1
PROBE_POINTS, FLEET_POINTS = 360, 24
MAX_LISTED = 200  # alarms, events or failures
MAX_FLEET_ROWS = 500_000  # summaries that one view of all probes may have to read
PERCENTILES = (50, 95, 99)
FAILED = tuple(outcome.value for outcome in Outcome if outcome.failed)

Json = dict[str, Any]


def probe_view(
    reader: HistoryReader, key: ProbeKey, period: Period, finest_step: int = MINUTE
) -> Json:
    grid = reader.grid(*period, PROBE_POINTS, finest_step)
    summaries = reader.summaries(key, grid)
    total = merged(summaries)

    def series(read: Callable[..., float | None], *arguments: Any) -> list[float | None]:
        return [_rounded(read(summary, *arguments)) for summary in summaries]

    signals = {
        name: {f"p{percent}": series(percentile, name, percent) for percent in PERCENTILES}
        | {part: series(Summary.mean, f"{name}_{part}") for part in ("baseline", "threshold")}
        for name in ALARM_SIGNALS
        if name in total.latencies
    }
    return _frame(reader, period, grid, key) | {
        "target": key[0],
        "probe": key[1],
        "total": totals(total),
        "states": [_states(summary.state_seconds) for summary in summaries],
        "requests": {
            name: [summary.counts[name] if summary.counts else None for summary in summaries]
            for name in sorted(total.counts)
        },
        "signals": signals,
        "ttft_split": {
            "network": series(Summary.mean, "network"),
            "fixed": series(Summary.mean, "fixed"),
            "prefill": series(_prompt_prefill),
        },
        "server": {name: series(Summary.mean, name) for name in ("waiting", "running")},
        "energy": {
            "watts": series(Summary.mean, "watts"),
            "joules_per_output_token": series(joules_per_token),
        },
    }


def fleet_view(reader: HistoryReader, period: Period, finest_step: int = MINUTE) -> Json:
    """Raises UserError if that would take too long."""
    grid = reader.grid(*period, FLEET_POINTS, finest_step)
    if len(reader.probes(grid.start)) * (grid.end - grid.start) / grid.level.step > MAX_FLEET_ROWS:
        raise UserError(
            f"that is over the limit of {MAX_FLEET_ROWS:,} summaries; "
            "ask for a shorter time, or for one target and probe"
        )
    probes = [
        {"target": target, "probe": probe, "states": list(map(_states, states))}
        for (target, probe), states in sorted(reader.states(grid).items())
    ]
    return _frame(reader, period, grid, None) | {"probes": probes}


def merged(summaries: Iterable[Summary]) -> Summary:
    total = Summary()
    for summary in summaries:
        total.merge(summary)
    return total


def totals(summary: Summary) -> Json:
    """The figures of a whole period. `good_share` is of all that count for or against a server."""
    counts = summary.counts
    failed = sum(counts[outcome] for outcome in FAILED)
    requests = counts[Outcome.OK] + failed
    judged = requests + counts["skipped"]
    return {
        "requests": requests,
        "failed": failed,
        "skipped": counts["skipped"],
        "good_share": counts["good"] / judged if judged else None,
        "state_seconds": _states(summary.state_seconds),
        "signals": {
            name: {f"p{each}": _rounded(percentile(summary, name, each)) for each in PERCENTILES}
            for name in ALARM_SIGNALS
            if name in summary.latencies
        },
        "joules_per_output_token": _rounded(joules_per_token(summary)),
    }


def percentile(summary: Summary, signal: str, percent: float) -> float | None:
    histogram = summary.latencies.get(signal)
    return histogram.percentile(percent) if histogram else None


def joules_per_token(summary: Summary) -> float | None:
    watts, tokens_per_second = summary.mean("costed_watts"), summary.mean("costed_tokens")
    return watts / tokens_per_second if watts and tokens_per_second else None


def describe_alarm(alarm: AlarmRow) -> str:
    return describe(alarm.signal, alarm.ratio, alarm.cause, alarm.since, past=True)


def lists(reader: HistoryReader, grid: Grid, key: ProbeKey | None, limit: int) -> Json:
    span = grid.start, grid.end
    return {
        "alarms": [
            msgspec.structs.asdict(alarm) | {"summary": describe_alarm(alarm)}
            for alarm in reader.alarms(*span, limit, key)
        ],
        "events": reader.events(*span, limit, key),
        "failures": reader.failures(*span, limit, key),
    }


def _frame(reader: HistoryReader, period: Period, grid: Grid, key: ProbeKey | None) -> Json:
    times: Sequence[int] = range(grid.start, grid.end, grid.step)
    return {
        "v": VIEW_VERSION,
        "since": period.since,
        "until": period.until,
        "step": grid.step,
        "times": list(times),
    } | lists(reader, grid, key, MAX_LISTED)


def _prompt_prefill(summary: Summary) -> float | None:
    """The prefill of the probe's own prompts, less the tokens that were cached."""
    per_token, tokens = percentile(summary, "prefill", 50), summary.mean("prompt_tokens")
    return None if per_token is None or tokens is None else per_token * tokens


def _states(seconds: dict[str, float]) -> dict[str, float]:
    return {state: round(each, 1) for state, each in seconds.items()}


def _rounded(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.4g}")
