"""Names the likely cause of an alarm, by comparing measurements with their healthy values.

The rules are tried in order, and the first that fits wins. Causes come before their effects: a
throttled GPU or a full KV cache also makes a queue grow, so those rules come before the ones for
queueing. The later rules depend on the signal, because only TTFT includes the queue, the prefill
and the network. Each rule also names the measurements to show as evidence.

The constants below are the rules' thresholds. A `_RATIO` applies to the current value divided by
the healthy one, and a `_RISE` or `_DROP` to their difference. A measurement that is missing on
either side gives NaN, for which every comparison is false. So `not x > limit` also holds if x is
unknown, and `x <= limit` does not.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from benchd.core.signals import SIGNALS, TPOT, SignalName
from benchd.core.units import format_duration

UNKNOWN_CAUSE = "unknown"

# The GPU.
THROTTLED_SHARE_RISE, THROTTLED_CLOCK_RATIO, NORMAL_CLOCK_RATIO = 0.3, 0.85, 0.9
LOWER_POWER_LIMIT_RATIO, POWER_LIMITED_TPOT_RATIO = 0.95, 1.1
# The KV cache and the prefix cache.
PREEMPTIONS_RISE, PREEMPTIONS_RATIO = 0.05, 3
FULL_CACHE_USAGE, CACHE_USAGE_RISE = 0.9, 0.1
CACHE_HIT_DROP = 0.3
# The load and the queue.
MORE_LOAD_THROUGHPUT_RATIO, SAME_LOAD_THROUGHPUT_RATIO, MORE_LOAD_RUNNING_RISE = 1.3, 1.1, 0.5
QUEUE_RISE, QUEUE_RATIO = 0.3, 1.5
SLOWER_DECODE_RATIO = 1.2
# The network, as shares of the rise in the TTFT that benchd measures.
MAX_SERVER_SHARE, MIN_CONNECT_SHARE = 0.25, 0.5

_MIN_DIVISOR = 1e-12  # a rise from zero is a very large ratio

_NUMBER, _PERCENT = "{:.1f}".format, "{:.0%}".format
# For each measurement that is shown as evidence: its label, and how to format its value.
_LABELS: dict[str, tuple[str, Callable[[float], str]]] = {
    TPOT.name: (f"mean {TPOT.label}", format_duration),
    "connect": ("time to connect", format_duration),
    "cached": ("share of prompt tokens found in the prefix cache", _PERCENT),
    "hit_ratio": ("the server's prefix cache hit rate", _PERCENT),
    "running": ("requests running", _NUMBER),
    "waiting": ("requests waiting", _NUMBER),
    "kv_cache_usage": ("KV cache in use", _PERCENT),
    "preemptions": ("preemptions per second", "{:.2f}".format),
    "throughput": ("the server's output tokens per second", "{:,.0f}".format),
    "server_ttft": ("the server's own mean TTFT", format_duration),
    "prefill": ("the server's prefill time per prompt token", format_duration),
    "power_limit": ("GPU power limit", "{:.0f} W".format),
    "throttled": ("share of busy time in which the GPU was throttled", _PERCENT),
    "clock": ("GPU clock when busy", lambda hertz: f"{hertz / 1e6:.0f} MHz"),
}


class _Match(NamedTuple):
    """The outcome of a rule that fits."""

    cause: str
    shown: list[str]  # the measurements that are its evidence


class _Comparison:
    """The current value of each measurement against its healthy value."""

    def __init__(self, healthy: Mapping[str, float], current: Mapping[str, float]) -> None:
        self._healthy, self.current = healthy, current

    def is_known(self, name: str) -> bool:
        return name in self._healthy and name in self.current

    def rise(self, name: str) -> float:
        if not self.is_known(name):
            return math.nan
        return self.current[name] - self._healthy[name]

    def ratio(self, name: str) -> float:
        if not self.is_known(name):
            return math.nan
        return self.current[name] / max(self._healthy[name], _MIN_DIVISOR)

    def describe(self, name: str) -> str:
        label, show = _LABELS[name]
        return f"{label}: {show(self.current[name])}, usually {show(self._healthy[name])}"


def diagnose(
    signal: SignalName, healthy: Mapping[str, float], current: Mapping[str, float]
) -> tuple[str, list[str]]:
    """The likely cause of an alarm on this signal, and the evidence for it in words."""
    change = _Comparison(healthy, current)
    signal_rules = _ttft_cause if SIGNALS[signal].includes_queueing else _tpot_cause
    cause, shown = _gpu_cause(change) or _kv_cache_cause(change) or signal_rules(change)
    evidence = [change.describe(name) for name in shown if change.is_known(name)]
    if cause == UNKNOWN_CAUSE and not change.is_known("waiting"):
        evidence.append("benchd has no readings of the server's queue to compare")
    return cause, evidence


def _gpu_cause(change: _Comparison) -> _Match | None:
    is_throttled = (
        change.rise("throttled") > THROTTLED_SHARE_RISE
        or change.ratio("clock") < THROTTLED_CLOCK_RATIO
    )
    limit_is_lower = change.ratio("power_limit") < LOWER_POWER_LIMIT_RATIO
    if limit_is_lower and (is_throttled or change.ratio("tpot") > POWER_LIMITED_TPOT_RATIO):
        return _Match("power_limit", ["power_limit", "throttled", "clock"])
    # A GPU under more load also reaches its power cap, and then slows by a few percent.
    clock_is_normal = change.ratio("clock") > NORMAL_CLOCK_RATIO
    does_more_work = change.ratio("throughput") > MORE_LOAD_THROUGHPUT_RATIO
    if is_throttled and not clock_is_normal and not does_more_work:
        return _Match("gpu_throttling", ["throttled", "clock"])
    return None


def _kv_cache_cause(change: _Comparison) -> _Match | None:
    if (
        change.rise("preemptions") > PREEMPTIONS_RISE
        and change.ratio("preemptions") > PREEMPTIONS_RATIO
    ):
        return _Match("full_cache", ["preemptions", "kv_cache_usage", "waiting"])
    is_full = change.current.get("kv_cache_usage", 0) > FULL_CACHE_USAGE
    if is_full and change.rise("kv_cache_usage") > CACHE_USAGE_RISE:
        return _Match("full_cache", ["kv_cache_usage", "waiting"])
    return None


def _ttft_cause(change: _Comparison) -> _Match:
    if _prefix_cache_is_cold(change):
        return _Match("cold_cache", ["cached", "hit_ratio"])
    decode_is_slower = change.ratio("tpot") > SLOWER_DECODE_RATIO
    queue_grew = change.rise("waiting") > QUEUE_RISE and change.ratio("waiting") > QUEUE_RATIO
    if queue_grew and decode_is_slower and _load_is_unchanged(change):
        return _Match("slower_decode", ["tpot", "throughput", "waiting"])
    if queue_grew or _load_has_risen(change):
        return _Match("queueing", ["waiting", "running", "throughput", "tpot"])
    if _delay_is_outside_server(change) and not decode_is_slower:
        return _Match("network", ["server_ttft", "prefill", "connect", "waiting"])
    server_reports_timing = change.is_known("prefill") or change.is_known("server_ttft")
    if change.is_known("waiting") and server_reports_timing:
        return _Match("slower_prefill", ["prefill", "server_ttft", "waiting", "running", "tpot"])
    return _Match(UNKNOWN_CAUSE, ["tpot", "connect", "waiting"])


def _tpot_cause(change: _Comparison) -> _Match:
    if _load_has_risen(change):
        return _Match("queueing", ["running", "waiting", "throughput"])
    return _Match("slower_decode", ["tpot", "running", "throughput"])


def _prefix_cache_is_cold(change: _Comparison) -> bool:
    if change.is_known("cached"):
        return change.rise("cached") < -CACHE_HIT_DROP
    # The server's hit rate covers all its clients, so it counts only if the probe has a prefix.
    return "has_prefix" in change.current and change.rise("hit_ratio") < -CACHE_HIT_DROP


def _delay_is_outside_server(change: _Comparison) -> bool:
    extra_seconds = change.rise("ttft")
    if change.rise("connect") > MIN_CONNECT_SHARE * extra_seconds:
        return True
    # The server's means cover all its clients, so only a rise far under benchd's rules it out.
    if change.is_known("server_ttft"):
        return change.rise("server_ttft") < MAX_SERVER_SHARE * extra_seconds
    return change.ratio("prefill") < 1 + MAX_SERVER_SHARE * (change.ratio("ttft") - 1)


def _load_has_risen(change: _Comparison) -> bool:
    return (
        change.ratio("throughput") > MORE_LOAD_THROUGHPUT_RATIO
        and change.rise("running") > MORE_LOAD_RUNNING_RISE
    )


def _load_is_unchanged(change: _Comparison) -> bool:
    return (
        change.ratio("throughput") < SAME_LOAD_THROUGHPUT_RATIO
        and change.rise("running") < MORE_LOAD_RUNNING_RISE
    )
