"""The series that come from samples: GPUs, the servers' own figures, and their sources."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Literal

from benchd.core.samples import GpuState, Sample, ServerState, Throttle
from benchd.export.families import Family, Point
from benchd.scrape.cost import EnergyCosts

# The name after `benchd_gpu_`, the field of GpuState, and the help text.
_GPU = (
    ("energy_joules_total", "energy_joules", "Energy used since benchd began to watch the GPU."),
    ("power_watts", "power_watts", "Power drawn."),
    ("idle_power_watts", "idle_watts", "Power drawn with no work."),
    ("power_limit_watts", "power_limit_watts", "The power limit in force."),
    ("utilization_ratio", "utilization_ratio", "Share of the time that a kernel ran."),
    ("memory_used_bytes", "memory_used_bytes", "Memory in use."),
    ("memory_total_bytes", "memory_total_bytes", "Memory in all."),
    ("temperature_celsius", "temperature_celsius", "Temperature of the die."),
    ("sm_clock_hertz", "sm_clock_hertz", "Clock of the cores."),
    ("memory_clock_hertz", "memory_clock_hertz", "Clock of the memory."),
)
_SERVER = (
    ("running_requests", "running", "Requests that the server is working on."),
    ("waiting_requests", "waiting", "Requests in the server's queue."),
    ("kv_cache_usage_ratio", "kv_cache_usage", "Share of the KV cache in use."),
    ("prefix_cache_hits_total", "prefix_cache_hits", "Prompt tokens found in the prefix cache."),
    ("prefix_cache_queries_total", "prefix_cache_queries", "Prompt tokens looked up there."),
    ("prefix_cache_hit_ratio", "prefix_cache_hit_ratio", "The server's own recent hit rate."),
    ("preemptions_total", "preemptions", "Requests put back for lack of KV cache."),
    ("requests_total", "requests", "Requests that the server finished, for all its users."),
    ("input_tokens_total", "input_tokens", "Prompt tokens, for all the server's users."),
    ("output_tokens_total", "output_tokens", "Generated tokens, for all the server's users."),
    ("ttft_seconds_total", "ttft_seconds", "The sum of TTFTs as the server measures them."),
    ("first_tokens_total", "first_tokens", "The number of TTFTs in that sum."),
)

Labels = Mapping[str, dict[str, str]]


class ScrapeMetrics:
    def __init__(self, costs: EnergyCosts) -> None:
        self._costs = costs
        self._gpus: dict[str, GpuState] = {}
        self._servers: dict[str, ServerState | None] = {}
        self._up: dict[tuple[str, str], bool] = {}
        self._errors: Counter[tuple[str, str]] = Counter()

    def add(self, sample: Sample) -> None:
        for target in sample.targets:
            self._up[target, sample.source] = sample.error is None
            self._errors[target, sample.source] += sample.error is not None
            if sample.source == "server":
                self._servers[target] = sample.server
        for gpu in sample.gpus:
            self._gpus[gpu.uuid] = gpu
            if not gpu.targets:
                del self._gpus[gpu.uuid]

    def forget(self, target: str) -> None:
        self._costs.forget(target)
        self._servers.pop(target, None)
        for source in ("server", "energy"):
            self._up.pop((target, source), None)
            self._errors.pop((target, source), None)

    def families(self, labels: Labels) -> list[Family]:
        gpus = [({"gpu": uuid}, gpu) for uuid, gpu in self._gpus.items()]
        servers = [(labels[target], state) for target, state in self._servers.items() if state]
        sources = {key: {**labels[key[0]], "source": key[1]} for key in self._up}
        return [
            *_figures("benchd_gpu_", _GPU, gpus),
            *_figures("benchd_server_", _SERVER, servers),
            _family("benchd_gpu_throttled", "Whether its clocks are held down.", self._throttled()),
            _family(
                "benchd_gpu_output_tokens_total", "The GPU's share of the tokens.", self._tokens()
            ),
            _family(
                "benchd_target_gpu_info",
                "Which GPUs serve a target.",
                [
                    ({**labels[t], **own}, 1)
                    for own, gpu in gpus
                    for t in gpu.targets
                    if t in labels
                ],
            ),
            _family(
                "benchd_telemetry_up",
                "Whether the source could be read the last time.",
                [(sources[key], int(up)) for key, up in self._up.items()],
            ),
            _family(
                "benchd_telemetry_errors_total",
                "Failed readings of a source.",
                [(sources[key], count) for key, count in self._errors.items()],
            ),
        ]

    def _throttled(self) -> list[Point]:
        return [
            ({"gpu": uuid, "reason": str(reason)}, int(reason in gpu.throttled))
            for uuid, gpu in self._gpus.items()
            if gpu.throttled is not None
            for reason in Throttle
        ]

    def _tokens(self) -> list[Point]:
        """Only beside its energy, so that their ratio is always of the same time."""
        return [
            ({"gpu": uuid, "basis": self._costs.basis(uuid)}, tokens)
            for uuid, gpu in self._gpus.items()
            if gpu.energy_joules is not None and (tokens := self._costs.tokens(uuid)) is not None
        ]


def _figures(
    prefix: str,
    rows: tuple[tuple[str, str, str], ...],
    states: list[tuple[dict[str, str], GpuState]] | list[tuple[dict[str, str], ServerState]],
) -> Iterator[Family]:
    for name, field, about in rows:
        values = ((labels, getattr(state, field)) for labels, state in states)
        yield _family(prefix + name, about, [point for point in values if point[1] is not None])


def _family(name: str, about: str, points: list[Point]) -> Family:
    kind: Literal["counter", "gauge"] = "counter" if name.endswith("_total") else "gauge"
    return Family(name, kind, about, points)
