"""What else was going on during each block, from the probe, the server and its GPUs."""

from collections.abc import Iterable, Iterator

from msgspec import Struct

from benchd.core.record import Record
from benchd.core.samples import GpuState, ServerState, counter_increase

RECENT_BLOCKS = 6  # an alarm's shortest window has at least so many slow ones
USUAL_BLOCKS = 5760

# Each figure is a ratio of two sums, so that blocks add up.
Sums = dict[str, tuple[float, float]]
Finding = tuple[str, float, float]


class Usual(Struct):
    """The sums over a baseline's healthy time."""

    sums: Sums = {}
    blocks: int = 0


class Evidence(Struct):
    open: Sums = {}
    recent: list[Sums] = []

    def note(self, findings: Iterable[Finding]) -> None:
        _add(self.open, findings)

    def close_block(self, usual: Usual, healthy: bool) -> None:
        """A block becomes usual only once as many again have followed it in good health."""
        self.recent.append(self.open)
        self.open = {}
        if len(self.recent) > 2 * RECENT_BLOCKS:
            oldest = self.recent.pop(0)
            if healthy:
                usual.blocks += 1
                settled = usual.blocks > USUAL_BLOCKS
                _add(
                    usual.sums,
                    (f for f in _findings(oldest) if not settled or f[0] not in usual.sums),
                )

    def now(self) -> dict[str, float]:
        sums: Sums = {}
        for block in self.recent[-RECENT_BLOCKS:]:
            _add(sums, _findings(block))
        return ratios(sums)


def ratios(sums: Sums) -> dict[str, float]:
    return {name: top / bottom for name, (top, bottom) in sums.items() if bottom}


def of_request(record: Record) -> Iterator[Finding]:
    if record.ttft_seconds is not None:
        yield "ttft", record.ttft_seconds, 1
    if record.tpot_seconds is not None:
        yield "tpot", record.tpot_seconds, 1
    if record.connect_seconds is not None:
        yield "connect", record.connect_seconds, 1
    if record.cached_tokens is not None and record.input_tokens:
        yield "cached", record.cached_tokens, record.input_tokens
    if record.prefix_tokens:
        yield "has_prefix", 1, 1


def of_server(state: ServerState, before: ServerState | None, seconds: float) -> Iterator[Finding]:
    for name in ("running", "waiting", "kv_cache_usage"):
        if (value := getattr(state, name)) is not None:
            yield name, value, 1

    def rose(name: str) -> float | None:
        old, new = getattr(before, name, None), getattr(state, name)
        return None if old is None or new is None else counter_increase(old, new)

    for name, top, bottom in (
        ("preemptions", rose("preemptions"), seconds),
        ("throughput", rose("output_tokens"), seconds),
        ("server_ttft", rose("ttft_seconds"), rose("first_tokens")),
        ("prefill", rose("prefill_seconds"), rose("input_tokens")),
        ("hit_ratio", rose("prefix_cache_hits"), rose("prefix_cache_queries")),
    ):
        if top is not None and bottom is not None and bottom >= 0:
            yield name, top, bottom


def of_gpu(gpu: GpuState) -> Iterator[Finding]:
    if gpu.power_limit_watts:
        yield "power_limit", gpu.power_limit_watts, 1
    if gpu.utilization_ratio != 0:  # an idle GPU lowers its clocks by itself
        if gpu.throttled is not None:
            yield "throttled", bool(gpu.throttled), 1
        if gpu.sm_clock_hertz:
            yield "clock", gpu.sm_clock_hertz, 1


def _findings(sums: Sums) -> Iterator[Finding]:
    return ((name, *pair) for name, pair in sums.items())


def _add(sums: Sums, findings: Iterable[Finding]) -> None:
    for name, top, bottom in findings:
        above, below = sums.get(name, (0.0, 0.0))
        sums[name] = above + top, below + bottom
