"""The history as `/api/history` returns it: the view of one probe, and the view of all.

A series has one value for each interval, which is null if nothing was measured in it.
"""

from collections.abc import Callable
from typing import Any, get_args

import msgspec

from benchd.alarm.description import CAUSES, describe
from benchd.core.errors import UserError
from benchd.core.events import ConversationEnding
from benchd.core.signals import ALARM_SIGNALS
from benchd.core.tasks import TurnPacer
from benchd.history.period import Period
from benchd.history.reader import Grid, HistoryReader
from benchd.history.rows import AlarmRow, ProbeKey
from benchd.history.schema import MINUTE
from benchd.history.summary import Summary, merged

VIEW_VERSION = 1
PROBE_POINTS, FLEET_POINTS = 360, 30
MAX_LISTED = 200  # alarms, events or failures
MAX_FLEET_ROWS = 500_000  # summaries that one view of all probes may have to read
PERCENTILES = (50, 95, 99)

Json = dict[str, Any]


def probe_view(
    reader: HistoryReader, key: ProbeKey, period: Period, finest_step: int = MINUTE
) -> Json:
    grid = reader.grid(period, PROBE_POINTS, finest_step)
    summaries = reader.summaries(key, grid)
    total = merged(summaries)

    def series(read: Callable[..., float | None], *arguments: Any) -> list[float | None]:
        return [_rounded(read(summary, *arguments)) for summary in summaries]

    signals = {
        name: {f"p{percent}": series(Summary.percentile, name, percent) for percent in PERCENTILES}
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
        "cached_share": {
            turns or "all": series(Summary.cached_share, turns) for turns in total.counts_cached
        },
        "server": {name: series(Summary.mean, name) for name in ("waiting", "running")},
        "energy": {
            "watts": series(Summary.mean, "watts"),
            "joules_per_output_token": series(Summary.joules_per, "output"),
            "joules_per_input_token": series(Summary.joules_per, "input"),
        },
    }


def fleet_view(reader: HistoryReader, period: Period, finest_step: int = MINUTE) -> Json:
    """Raises UserError if that would take too long."""
    grid = reader.grid(period, FLEET_POINTS, finest_step)
    if len(reader.probes(grid.start)) * (grid.end - grid.start) / grid.level.step > MAX_FLEET_ROWS:
        raise UserError(
            f"that is over the limit of {MAX_FLEET_ROWS:,} summaries; "
            "ask for a shorter time, or for one target and probe"
        )
    probes, pacer = [], TurnPacer()
    for (target, probe), seconds in sorted(reader.states(grid).items()):
        states = [
            _states({state: each[index] for state, each in seconds.items() if each[index]})
            for index in range(grid.length)
        ]
        # As objects, the intervals of thousands of probes would take ten times the memory.
        view = {"target": target, "probe": probe, "states": states}
        probes.append(msgspec.Raw(msgspec.json.encode(view)))
        pacer.pause_if_due()
    return _frame(reader, period, grid, None) | {"probes": probes}


def totals(summary: Summary) -> Json:
    """The figures of a whole period."""
    return {
        "requests": summary.requests,
        "failed": summary.failed,
        "skipped": summary.counts["skipped"],
        "incomplete": summary.counts["incomplete"],
        "inputs": _whole(summary.sum("inputs")),
        "conversations": {
            ending: count
            for ending in get_args(ConversationEnding)
            if (count := _whole(summary.sum(f"conversations_{ending}")))
        },
        "cached_share": {
            turns or "all": _rounded(summary.cached_share(turns)) for turns in summary.counts_cached
        },
        "good_share": summary.good_share,
        "state_seconds": _states(summary.state_seconds),
        "signals": {
            name: {f"p{each}": _rounded(summary.percentile(name, each)) for each in PERCENTILES}
            for name in ALARM_SIGNALS
            if name in summary.latencies
        },
        "joules_per_output_token": _rounded(summary.joules_per_token),
        "joules_per_input_token": _rounded(summary.joules_per("input")),
    }


def alarm_json(alarm: AlarmRow) -> Json:
    return msgspec.structs.asdict(alarm) | {"summary": describe_alarm(alarm)}


def describe_alarm(alarm: AlarmRow) -> str:
    cause = alarm.cause if alarm.cause in CAUSES else "unknown"  # a later release may add some
    return describe(alarm.signal, alarm.ratio, cause, alarm.since, past=True)


def _frame(reader: HistoryReader, period: Period, grid: Grid, key: ProbeKey | None) -> Json:
    period, scope = grid.covered(period), (grid.start, grid.end, MAX_LISTED, key)
    return {
        "v": VIEW_VERSION,
        "since": period.since,
        "until": period.until,
        "step": grid.step,
        "times": list(range(grid.start, grid.end, grid.step)),
        "alarms": [alarm_json(alarm) for alarm in reader.alarms(*scope)],
        "events": reader.events(*scope),
        "failures": reader.failures(*scope),
        "list_limit": MAX_LISTED,
    }


def _prompt_prefill(summary: Summary) -> float | None:
    """The prefill of the probe's own prompts, less the tokens that were cached."""
    per_token, tokens = summary.percentile("prefill", 50), summary.mean("prompt_tokens")
    return None if per_token is None or tokens is None else per_token * tokens


def _states(seconds: dict[str, float]) -> dict[str, float]:
    return {state: round(each, 1) for state, each in seconds.items()}


def _whole(total: float | None) -> int | None:
    return None if total is None else round(total)


def _rounded(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.4g}")
