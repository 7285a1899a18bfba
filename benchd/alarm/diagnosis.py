"""Names the likely cause of an alarm from what has changed beside it."""

import math
from collections.abc import Callable, Mapping

from benchd.core.signals import SignalName
from benchd.core.units import format_duration

_NUMBER, _SHARE = "{:.1f}".format, "{:.0%}".format
_WORDS: dict[str, tuple[str, Callable[[float], str]]] = {
    "tpot": ("mean TPOT", format_duration),
    "connect": ("time to connect", format_duration),
    "cached": ("share of the prompt found in the cache", _SHARE),
    "hit_ratio": ("the server's prefix-cache hit rate", _SHARE),
    "running": ("requests running", _NUMBER),
    "waiting": ("requests waiting", _NUMBER),
    "kv_cache_usage": ("KV cache in use", _SHARE),
    "preemptions": ("preemptions a second", "{:.2f}".format),
    "throughput": ("the server's tokens a second", "{:,.0f}".format),
    "server_ttft": ("the server's own mean TTFT", format_duration),
    "prefill": ("the server's prefill time a token", format_duration),
    "power_limit": ("GPU power limit", "{:.0f} W".format),
    "throttled": ("share of busy time throttled", _SHARE),
    "clock": ("GPU clock when busy", lambda hertz: f"{hertz / 1e6:.0f} MHz"),
}


class _Change:
    """Every comparison with a figure that is not known is false."""

    def __init__(self, usual: Mapping[str, float], now: Mapping[str, float]) -> None:
        self._usual, self.now = usual, now

    def known(self, name: str) -> bool:
        return name in self._usual and name in self.now

    def rise(self, name: str) -> float:
        return self.now[name] - self._usual[name] if self.known(name) else math.nan

    def ratio(self, name: str) -> float:
        return self.now[name] / max(self._usual[name], 1e-12) if self.known(name) else math.nan

    def words(self, names: str) -> list[str]:
        return [
            f"{what}: {show(self.now[name])}, usually {show(self._usual[name])}"
            for name in filter(self.known, names.split())
            for what, show in [_WORDS[name]]
        ]


def diagnose(
    signal: SignalName, usual: Mapping[str, float], now: Mapping[str, float]
) -> tuple[str, list[str]]:
    """The cause, and the evidence in words."""
    change = _Change(usual, now)
    cause, evidence = _of_either(change) or (_of_ttft if signal == "ttft" else _of_tpot)(change)
    words = change.words(evidence)
    if cause == "unknown" and not change.known("waiting"):
        words.append("the server's own queue is not visible")
    return cause, words


def _of_either(change: _Change) -> tuple[str, str] | None:
    """Causes come before their effects: each of these also makes a queue."""
    held_back = change.rise("throttled") > 0.3 or change.ratio("clock") < 0.85
    if change.ratio("power_limit") < 0.95 and (held_back or change.ratio("tpot") > 1.1):
        return "power_limit", "power_limit throttled clock"
    # A GPU under more load also runs into its power cap, and slows by a few percent.
    if held_back and not change.ratio("clock") > 0.9 and not change.ratio("throughput") > 1.3:
        return "gpu_throttling", "throttled clock"
    if change.rise("preemptions") > 0.05 and change.ratio("preemptions") > 3:
        return "full_cache", "preemptions kv_cache_usage waiting"
    if change.now.get("kv_cache_usage", 0) > 0.9 and change.rise("kv_cache_usage") > 0.1:
        return "full_cache", "kv_cache_usage waiting"
    return None


def _of_ttft(change: _Change) -> tuple[str, str]:
    extra = change.rise("ttft")
    lost_hits = (
        "has_prefix" in change.now
        and not change.known("cached")
        and change.rise("hit_ratio") < -0.3
    )
    if change.rise("cached") < -0.3 or lost_hits:
        return "cold_cache", "cached hit_ratio"
    slower_decode = change.ratio("tpot") > 1.2
    queue_grew = change.rise("waiting") > 0.3 and change.ratio("waiting") > 1.5
    if (
        queue_grew
        and slower_decode
        and change.ratio("throughput") < 1.1
        and change.rise("running") < 0.5
    ):
        return "slower_decode", "tpot throughput waiting"
    if queue_grew or _more_load(change):
        return "queueing", "waiting running throughput tpot"
    # The server's mean is over all its users, so only a rise far short of ours clears it.
    server_unchanged = change.rise("server_ttft") < 0.25 * extra or (
        not change.known("server_ttft")
        and change.ratio("prefill") < 1 + 0.25 * (change.ratio("ttft") - 1)
    )
    if (server_unchanged or change.rise("connect") > 0.5 * extra) and not slower_decode:
        return "network", "server_ttft prefill connect waiting"
    if change.known("waiting") and (change.known("prefill") or change.known("server_ttft")):
        return "slower_prefill", "prefill server_ttft waiting running tpot"
    return "unknown", "tpot connect waiting"


def _of_tpot(change: _Change) -> tuple[str, str]:
    if _more_load(change):
        return "queueing", "running waiting throughput"
    return "slower_decode", "tpot running throughput"


def _more_load(change: _Change) -> bool:
    return change.ratio("throughput") > 1.3 and change.rise("running") > 0.5
