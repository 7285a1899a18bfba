"""The HTTP transport's periods and thresholds. Users do not set them; tests pass their own."""

from typing import NamedTuple

MAX_REPLY_BYTES = 64 << 20


class TransportTuning(NamedTuple):
    """The settings of one HTTP client. All times are seconds."""

    kernel_timestamps: bool = True
    max_reply_bytes: int = MAX_REPLY_BYTES
    dns_cache_life: float = 1.0
    # The kernel doubles its wait between SYNs, so it could notice a recovered host a minute late.
    redial_after: float = 3.0
    # llama.cpp and vLLM drop an idle connection after 5 s. A request must not race with that.
    longest_idle: float = 4.0
    # llama.cpp also closes right after each stream, though it offers keep-alive. A server is
    # trusted to keep connections once one has stayed open for this long.
    keep_alive_proof: float = 0.1
    batch_from_streams: int = 32  # see poller.py
    # See deferral.py for these two.
    defer_from_requests: int = 64
    timed_first: int = 128


DEFAULT_TRANSPORT = TransportTuning()
