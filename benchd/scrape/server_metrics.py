"""Maps the metrics of each kind of server to `ServerState`, and detects restarts. No I/O."""

import statistics
from collections import defaultdict
from collections.abc import Iterator

from benchd.backends.dialect import Server
from benchd.core.samples import ServerState
from benchd.scrape.page import ScrapedSeries, ScrapedValue

# For each figure, the series that may hold it, the best first: `name` or `name label=value`.
# The names without a prefix are NIM's.
_SOURCES = {
    "running": (
        "vllm:num_requests_running",
        "sglang:num_running_reqs",
        "llamacpp:requests_processing",
        "tgi_batch_current_size",
        "nv_trt_llm_request_metrics request_type=scheduled",
        "nv_trt_llm_request_metrics request_type=active",
        "trtllm_num_requests_running",
        "ollama_requests_running",
        "num_requests_running",
    ),
    "waiting": (
        "vllm:num_requests_waiting",
        "sglang:num_queue_reqs",
        "llamacpp:requests_deferred",
        "tgi_queue_size",
        "nv_trt_llm_request_metrics request_type=waiting",
        "trtllm_num_requests_waiting",
        "dynamo_frontend_queued_requests",
        "dynamo_frontend_stage_requests",
        "ollama_requests_waiting",
        "num_requests_waiting",
        "nv_inference_pending_request_count",  # misses the engine's own queue
    ),
    "kv_cache_usage": (
        "vllm:kv_cache_usage_perc",
        "vllm:gpu_cache_usage_perc",
        "sglang:token_usage",
        "llamacpp:kv_cache_usage_ratio",
        "nv_trt_llm_kv_cache_block_metrics kv_cache_block_type=fraction",
        "trtllm_kv_cache_utilization",
        "gpu_cache_usage_perc",
    ),
    "prefix_cache_hits": (
        "vllm:prefix_cache_hits_total",
        "vllm:gpu_prefix_cache_hits_total",
        "sglang:cached_tokens_total",
        "trtllm_prompt_cached_tokens_total",
    ),
    "prefix_cache_queries": (
        "vllm:prefix_cache_queries_total",
        "vllm:gpu_prefix_cache_queries_total",
        "sglang:prompt_tokens_total",
        "trtllm_prompt_tokens_total",
    ),
    "prefix_cache_hit_ratio": ("vllm:gpu_prefix_cache_hit_rate", "sglang:cache_hit_rate"),
    "preemptions": ("vllm:num_preemptions_total", "sglang:num_retracted_requests_total"),
    "input_tokens": (
        "vllm:prompt_tokens_total",
        "sglang:prompt_tokens_total",
        "llamacpp:prompt_tokens_total",
        "tgi_request_input_length_sum",
        "nv_llm_input_token_len_sum",
        "trtllm_prompt_tokens_total",
        "dynamo_frontend_input_sequence_tokens_sum",
        "prompt_tokens_total",
    ),
    "output_tokens": (
        "vllm:generation_tokens_total",
        "sglang:generation_tokens_total",
        "llamacpp:tokens_predicted_total",
        "tgi_request_generated_tokens_sum",
        "nv_llm_output_token_len_sum",
        "trtllm_generation_tokens_total",
        "dynamo_frontend_output_tokens_total",
        "dynamo_frontend_output_sequence_tokens_sum",
        "generation_tokens_total",
    ),
    "ttft_seconds": (
        "vllm:time_to_first_token_seconds_sum",
        "sglang:time_to_first_token_seconds_sum",
        "nv_inference_first_response_histogram_ms_sum",
        "trtllm_time_to_first_token_seconds_sum",
        "dynamo_frontend_time_to_first_token_seconds_sum",
        "ollama_time_to_first_token_seconds_sum",
        "time_to_first_token_seconds_sum",
    ),
    "first_tokens": (
        "vllm:time_to_first_token_seconds_count",
        "sglang:time_to_first_token_seconds_count",
        "nv_inference_first_response_histogram_ms_count",
        "trtllm_time_to_first_token_seconds_count",
        "dynamo_frontend_time_to_first_token_seconds_count",
        "ollama_time_to_first_token_seconds_count",
        "time_to_first_token_seconds_count",
    ),
    "requests": (
        "nv_inference_request_success",
        "tgi_request_success",
        "vllm:request_success_total",
        "sglang:num_requests_total",
        "trtllm_request_success_total",
        "dynamo_frontend_requests_total status=success",
        "ollama_requests_total",
        "request_success_total",
        "request_finish_total",
    ),
    "prefill_seconds": ("llamacpp:prompt_seconds_total",),
    "started_at": ("process_start_time_seconds",),
}
_AVERAGED = ("kv_cache_usage", "prefix_cache_hit_ratio", "started_at")
_KV_BLOCKS = "nv_trt_llm_kv_cache_block_metrics kv_cache_block_type="
_ENGINE_SERIES = ("nv_trt_llm_", "nv_llm_")
_DYNAMO_IN_FLIGHT = ("dynamo_frontend_active_requests", "dynamo_frontend_inflight_requests")
# SGLang's ranks that work on the same requests, and so repeat each other. `dp_rank` is not one.
_REPEATING_RANKS = {"tp_rank", "pp_rank", "moe_ep_rank"}


def _spellings(name: str) -> set[str]:
    return {name, name.replace(":", "_")}  # some servers replace colons with underscores


NAMES = sorted(
    {
        name
        for sources in (*_SOURCES.values(), _DYNAMO_IN_FLIGHT)
        for source in sources
        for name in _spellings(source.split()[0])
    }
)


def server_state(page: ScrapedSeries, server: Server) -> ServerState | None:
    """None if the page says nothing about the model."""
    if not page:
        return None
    figures = {
        figure: value
        for figure, sources in _SOURCES.items()
        if (value := next(_values(page, server, figure, sources), None)) is not None
    }
    used, total = (_select(page, server, _KV_BLOCKS + kind) for kind in ("used", "max"))
    if used and sum(total) >= 1:
        figures.setdefault("kv_cache_usage", sum(used) / sum(total))
    in_flight = next(_values(page, server, "in_flight", _DYNAMO_IN_FLIGHT), None)
    if in_flight is not None:  # it includes the requests that wait
        figures.setdefault("running", max(0.0, in_flight - figures.get("waiting", 0.0)))
    return ServerState(**figures) if figures.keys() - {"started_at"} else None


def _values(
    page: ScrapedSeries, server: Server, figure: str, sources: tuple[str, ...]
) -> Iterator[float]:
    for source in sources:
        if values := _select(page, server, source):
            value = statistics.fmean(values) if figure in _AVERAGED else sum(values)
            yield value / 1000 if source.endswith("_ms_sum") else value


def _select(page: ScrapedSeries, server: Server, source: str) -> list[float]:
    name, _, condition = source.partition(" ")
    label, _, text = condition.partition("=")
    series = page.get(name) or page.get(name.replace(":", "_"))
    if not series:  # a page has only the sources of one kind of server
        return []
    series = [
        s for s in _of_model(name, series, server) if not label or s.labels.get(label) == text
    ]
    # SGLang shows a total beside its parts by priority.
    totals = [s for s in series if not s.labels.get("priority")] or series
    copies = defaultdict(list)
    for labels, value in totals:
        others = frozenset(pair for pair in labels.items() if pair[0] not in _REPEATING_RANKS)
        copies[others].append(value)
    return [max(values) for values in copies.values()]


def _of_model(name: str, series: list[ScrapedValue], server: Server) -> list[ScrapedValue]:
    def model(one: ScrapedValue) -> str | None:
        return one.labels.get("model_name") or one.labels.get("model")

    if name.startswith("dynamo_"):
        # A frontend's other series are other models'. Some versions write names in lower case.
        return [one for one in series if model(one) in (server.model, server.model.lower(), None)]
    if matching := [one for one in series if model(one) in (server.model, None)]:
        return matching
    # An ensemble's engine has another name, and so has the base model of an adapter.
    is_ensemble = server.triton_model and server.triton_model.kind == "ensemble"
    may_differ = (name.startswith(_ENGINE_SERIES) and is_ensemble) or server.backend != "triton"
    return series if may_differ and len(set(map(model, series))) == 1 else []


_COUNTERS = ("requests", "input_tokens", "output_tokens")
# This many apparent restarts within this many seconds mean that replicas share the address.
REPLICA_SWITCHES, REPLICA_SECONDS = 3, 30.0
# The pages of a large fleet are read less often, so the time stretches to hold this many reads.
REPLICA_READS, LONGEST_REPLICA_SECONDS = 10, 150.0
START_TIME_JITTER = 1.5  # seconds by which a reported start time may vary without a restart


class RestartDetector:
    """Detects a server's restart by a counter that falls or a start time that changes."""

    def __init__(self) -> None:
        self._last: ServerState | None = None
        self._restart_times: tuple[float, ...] = ()
        self._read_at, self._within = 0.0, REPLICA_SECONDS

    def restarted(self, state: ServerState, at: float) -> bool:
        last, self._last = self._last, state
        gap, self._read_at = at - self._read_at, at
        if last is None:
            return False
        self._within = min(max(REPLICA_SECONDS, REPLICA_READS * gap), LONGEST_REPLICA_SECONDS)
        pairs = [(getattr(last, name), getattr(state, name)) for name in _COUNTERS]
        fell = any(now < before for before, now in pairs if None not in (before, now))
        start_changed = (
            last.started_at
            and state.started_at
            and abs(last.started_at - state.started_at) > START_TIME_JITTER
        )
        if fell or start_changed:
            self._restart_times = (*self._restart_times, at)[-REPLICA_SWITCHES:]
            return True
        return False

    def several_replicas(self, at: float) -> bool:
        times = self._restart_times
        if len(times) < REPLICA_SWITCHES:
            return False
        frequent = times[-1] - times[0] < self._within
        recent = at - times[-1] < self._within
        return frequent and recent
