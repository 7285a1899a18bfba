"""Where each kind of server has its metrics, and what turns them on. No I/O."""

from typing import NamedTuple

from benchd.backends.dialect import Server

_USUAL, _NIM = "/metrics", "/v1/metrics"  # NIM wraps several engines, and may pass for any of them


class ServerPages(NamedTuple):
    """The metrics pages of one kind of server."""

    paths: tuple[str, ...] = (_USUAL, _NIM)  # the likeliest first
    advice: str | None = None  # None if a server of this kind need not have metrics


_BY_BACKEND = {
    "vllm": ServerPages(advice="start vLLM without --disable-log-stats"),
    "llamacpp": ServerPages((_USUAL,), "start llama.cpp with --metrics"),
    "tgi": ServerPages((_USUAL,), "expose TGI's /metrics to benchd"),
    "triton": ServerPages((_USUAL,), "start Triton with --allow-metrics=true"),
}
_BY_OWNER = {
    "sglang": ServerPages(advice="start SGLang with --enable-metrics"),
    # Its /metrics is a queue of JSON statistics, which a read empties for every other reader.
    "tensorrt_llm": ServerPages(
        ("/prometheus/metrics", _NIM), "start trtllm-serve with return_perf_metrics: true"
    ),
    "library": ServerPages((_USUAL,), "use a version of Ollama that has /metrics"),
}


def pages_of(server: Server) -> ServerPages:
    return _BY_OWNER.get(server.owner) or _BY_BACKEND.get(server.backend) or ServerPages()
