"""Samples: readings of a server's own metrics and of its GPUs."""

from enum import StrEnum
from typing import Literal

from msgspec import Struct

TokenBasis = Literal["server", "probes"]  # whose count of tokens energy is divided by


class Throttle(StrEnum):
    POWER_CAP = "power_cap"
    THERMAL = "thermal"
    HARDWARE = "hardware"
    POWER_BRAKE = "power_brake"
    CLOCK_SETTING = "clock_setting"


class ServerState(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A server's own figures. Counts are since it started, for all of its users."""

    running: float | None = None
    waiting: float | None = None
    kv_cache_usage: float | None = None
    prefix_cache_hits: float | None = None
    prefix_cache_queries: float | None = None
    prefix_cache_hit_ratio: float | None = None
    preemptions: float | None = None
    requests: float | None = None
    input_tokens: float | None = None
    output_tokens: float | None = None
    ttft_seconds: float | None = None  # the sum over `first_tokens` requests
    first_tokens: float | None = None
    prefill_seconds: float | None = None  # the sum over `input_tokens`
    started_at: float | None = None


class GpuState(Struct, frozen=True, kw_only=True, omit_defaults=True):
    uuid: str
    targets: tuple[str, ...] = ()  # none, once no target uses it any more
    energy_joules: float | None = None  # since benchd began to watch it
    # Only when the total has just moved, and over a known time.
    step_joules: float | None = None
    step_seconds: float | None = None
    power_watts: float | None = None
    idle_watts: float | None = None
    power_limit_watts: float | None = None
    utilization_ratio: float | None = None
    memory_used_bytes: float | None = None
    memory_total_bytes: float | None = None
    temperature_celsius: float | None = None
    sm_clock_hertz: float | None = None
    memory_clock_hertz: float | None = None
    throttled: tuple[Throttle, ...] | None = None
    problem: str | None = None


class Sample(Struct, frozen=True, kw_only=True, omit_defaults=True, tag_field="kind", tag="sample"):
    """One reading of one source, for the targets that share it."""

    time: float
    source: Literal["server", "energy"]
    targets: tuple[str, ...]
    server: ServerState | None = None
    gpus: tuple[GpuState, ...] = ()
    error: str | None = None


def counter_increase(before: float, now: float) -> float:
    """Of a counter that starts again at 0 when its server does."""
    return now - before if now >= before else now
