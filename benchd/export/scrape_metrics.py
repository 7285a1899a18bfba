"""The metrics that come from samples: of GPUs, of the servers' own metrics, and of scraping."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Literal, NamedTuple

from benchd.core.samples import GpuState, Sample, ServerState, Throttle, TokenKind
from benchd.export.families import Family, Lazy, Point
from benchd.scrape.cost import EnergyCosts
from benchd.scrape.server_metrics import START_TIME_JITTER

# The name after `benchd_gpu_`, the field of GpuState, and the help text.
_GPU_METRICS = (
    ("energy_joules_total", "energy_joules", "Joules used since benchd began to read the GPU."),
    ("power_watts", "power_watts", "The GPU's power draw, in watts."),
    ("idle_power_watts", "idle_watts", "The GPU's power draw when it has no work, in watts."),
    ("power_limit_watts", "power_limit_watts", "The GPU's enforced power limit, in watts."),
    ("utilization_ratio", "utilization_ratio", "Share of the time that the GPU was busy, 0 to 1."),
    ("memory_used_bytes", "memory_used_bytes", "GPU memory in use, in bytes."),
    ("memory_total_bytes", "memory_total_bytes", "Total GPU memory, in bytes."),
    ("temperature_celsius", "temperature_celsius", "The GPU's temperature, in degrees Celsius."),
    ("sm_clock_hertz", "sm_clock_hertz", "Clock frequency of the GPU's cores (SMs), in hertz."),
    ("memory_clock_hertz", "memory_clock_hertz", "Clock frequency of the GPU's memory, in hertz."),
)
# The name after `benchd_server_`, the field of ServerState, and the help text.
_SERVER_GAUGES = (
    ("running_requests", "running", "Requests that the server is processing, from all clients."),
    ("waiting_requests", "waiting", "Requests in the server's queue, from all clients."),
    (
        "kv_cache_usage_ratio",
        "kv_cache_usage",
        "Share of the server's key-value (KV) cache in use, 0 to 1.",
    ),
    (
        "prefix_cache_hit_ratio",
        "prefix_cache_hit_ratio",
        "The recent hit rate of the prefix cache as the server reports it, 0 to 1.",
    ),
)
_SERVER_COUNTERS = (
    (
        "prefix_cache_hits_total",
        "prefix_cache_hits",
        "Prompt tokens that the server found in its prefix cache.",
    ),
    (
        "prefix_cache_queries_total",
        "prefix_cache_queries",
        "Prompt tokens that the server looked up in its prefix cache.",
    ),
    (
        "preemptions_total",
        "preemptions",
        "Requests that the server preempted because its key-value (KV) cache was full.",
    ),
    ("requests_total", "requests", "Requests that the server completed, for all clients."),
    ("input_tokens_total", "input_tokens", "Prompt tokens that the server read, for all clients."),
    ("output_tokens_total", "output_tokens", "Tokens that the server generated, for all clients."),
    (
        "ttft_seconds_total",
        "ttft_seconds",
        "Sum of the times to first token (TTFT) that the server measured, in seconds.",
    ),
    (
        "first_tokens_total",
        "first_tokens",
        "Requests whose time to first token is included in benchd_server_ttft_seconds_total.",
    ),
)

LabelsByTarget = Mapping[str, dict[str, str]]


class _Gpu(NamedTuple):
    state: GpuState
    start_time: float  # of its energy and token counters, which last until the GPU is released


class _SourceHealth(NamedTuple):
    up: bool
    errors: int
    start_time: float


class _Counter(NamedTuple):
    value: float
    start_time: float


class _ServerCounters:
    """The last value of each of a server's counters, and when benchd first saw its present count.

    This outlasts pauses and failed scrapes, because the server goes on counting through them.
    """

    def __init__(self) -> None:
        self.by_field: dict[str, _Counter] = {}
        self._process_started_at: float | None = None

    def update(self, state: ServerState, now: float) -> None:
        if state.started_at:
            before = self._process_started_at
            if before and abs(state.started_at - before) > START_TIME_JITTER:
                self.by_field.clear()
            self._process_started_at = state.started_at
        for _, field, _ in _SERVER_COUNTERS:
            value, last = getattr(state, field), self.by_field.get(field)
            if value is not None:
                start_time = last.start_time if last and value >= last.value else now
                self.by_field[field] = _Counter(value, start_time)


class ScrapeMetrics:
    """The latest readings of every GPU and server, and the health of their sources."""

    def __init__(self, costs: EnergyCosts) -> None:
        self._costs = costs
        self._gpus: dict[str, _Gpu] = {}
        self._servers: dict[str, ServerState] = {}
        self._server_counters: dict[str, _ServerCounters] = {}
        self._sources: dict[tuple[str, str], _SourceHealth] = {}

    def add(self, sample: Sample) -> None:
        if sample.unavailable:  # such a source is neither up nor failing
            return
        for target in sample.targets:
            self._add_health(target, sample)
            if sample.server:
                self._servers[target] = sample.server
                counters = self._server_counters.setdefault(target, _ServerCounters())
                counters.update(sample.server, sample.time)
            elif sample.source == "server":
                self._servers.pop(target, None)
        for state in sample.gpus:
            if state.targets:
                known = self._gpus.get(state.uuid)
                self._gpus[state.uuid] = _Gpu(state, known.start_time if known else sample.time)
            else:
                self._gpus.pop(state.uuid, None)

    def _add_health(self, target: str, sample: Sample) -> None:
        key, failed = (target, sample.source), sample.error is not None
        before = self._sources.get(key) or _SourceHealth(True, 0, sample.time)
        self._sources[key] = _SourceHealth(not failed, before.errors + failed, before.start_time)

    def forget_readings(self, target: str) -> None:
        self._costs.forget(target)
        self._servers.pop(target, None)
        for source in ("server", "energy"):
            self._sources.pop((target, source), None)

    def restart_server_counters(self, target: str) -> None:
        """Whatever the server reports next is a new count, even if it is higher than the last."""
        self._servers.pop(target, None)
        self._server_counters.pop(target, None)

    def families(self, labels: LabelsByTarget) -> list[Family]:
        """The points are made as they are read, from copies of the present readings."""
        return [
            *self._gpu_families(labels),
            *self._server_families(labels),
            *self._source_families(labels),
        ]

    def _gpu_families(self, labels: LabelsByTarget) -> Iterator[Family]:
        gpus = self._gpus.copy()
        for name, field, help_text in _GPU_METRICS:
            yield _family(f"benchd_gpu_{name}", help_text, _gpu_points(gpus, field))
        yield _family(
            "benchd_gpu_throttled",
            "1 while the GPU's clocks are throttled for this reason, otherwise 0.",
            (
                Point({"gpu": uuid, "reason": str(reason)}, int(reason in gpu.state.throttled))
                for uuid, gpu in gpus.items()
                if gpu.state.throttled is not None
                for reason in Throttle
            ),
        )
        yield _family(
            "benchd_gpu_output_tokens_total",
            "This GPU's share of the tokens generated by the targets that it serves. "
            "The basis label says whether the server or benchd's probes counted them.",
            list(self._gpu_token_points("output")),
        )
        yield _family(
            "benchd_gpu_input_tokens_total",
            "This GPU's share of the tokens read by its targets, if they only embed or rerank. "
            "The basis label says whether the server or benchd's probes counted them.",
            list(self._gpu_token_points("input")),
        )
        yield _family(
            "benchd_target_gpu_info",
            "Always 1. There is a series for each GPU that serves the target.",
            (
                Point({**labels[target], "gpu": uuid}, 1)
                for uuid, gpu in gpus.items()
                for target in gpu.state.targets
                if target in labels
            ),
        )

    def _gpu_token_points(self, kind: TokenKind) -> Iterator[Point]:
        """Tokens are exported only together with energy, so that both cover the same time."""
        for uuid, gpu in self._gpus.items():
            tokens = self._costs.tokens(uuid) if self._costs.kind(uuid) == kind else None
            if gpu.state.energy_joules is not None and tokens is not None:
                labels = {"gpu": uuid, "basis": self._costs.basis(uuid)}
                yield Point(labels, tokens, gpu.start_time)

    def _server_families(self, labels: LabelsByTarget) -> Iterator[Family]:
        servers, counters = self._servers.copy(), self._server_counters.copy()

        def points(field: str) -> Iterator[Point]:
            for target, state in servers.items():
                if (value := getattr(state, field)) is not None:
                    # A counter's value is taken together with its start time, which may be newer.
                    yield Point(
                        labels[target], *counters[target].by_field.get(field, (value, None))
                    )

        for name, field, help_text in (*_SERVER_GAUGES, *_SERVER_COUNTERS):
            yield _family(f"benchd_server_{name}", help_text, points(field))

    def _source_families(self, labels: LabelsByTarget) -> Iterator[Family]:
        sources = Lazy(
            ({**labels[target], "source": source}, health)
            for (target, source), health in self._sources.copy().items()
        )
        up = (Point(each, int(health.up)) for each, health in sources)
        errors = (Point(each, health.errors, health.start_time) for each, health in sources)
        yield _family(
            "benchd_telemetry_up",
            "1 if the last read of the server's metrics or energy source succeeded, otherwise 0.",
            up,
        )
        yield _family(
            "benchd_telemetry_errors_total",
            "Failed reads of the server's metrics or of the energy source.",
            errors,
        )


def _gpu_points(gpus: Mapping[str, _Gpu], field: str) -> Iterator[Point]:
    for uuid, gpu in gpus.items():
        if (value := getattr(gpu.state, field)) is not None:
            yield Point({"gpu": uuid}, value, gpu.start_time)


def _family(name: str, help_text: str, points: Iterable[Point]) -> Family:
    kind: Literal["counter", "gauge"] = "counter" if name.endswith("_total") else "gauge"
    return Family(name, kind, help_text, points)
