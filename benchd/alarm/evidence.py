"""Collects the measurements from which `diagnosis` names a cause.

They come from the probe's requests, the server's own metrics and its GPUs. Each is kept as the sum
of its numerators and the sum of its denominators, such as cached tokens and prompt tokens, so that
blocks can be added together. A gauge has a denominator of 1, which makes its ratio a mean.

The current value of a measurement covers the last CURRENT_BLOCKS blocks. Its healthy value covers
blocks that were followed by HELD_BLOCKS more with no alarm, so that the start of a regression stays
out of it. After MAX_HEALTHY_BLOCKS the healthy values are fixed, as the baseline's level is.

The names of the measurements are stored in the state file, so they must not change.
"""

from collections.abc import Iterable, Iterator

from msgspec import Struct

from benchd.core.record import Record
from benchd.core.samples import GpuState, ServerState, counter_increase
from benchd.core.signals import judged_signals

CURRENT_BLOCKS = 6  # the shortest window that raises an alarm has at least this many slow blocks
HELD_BLOCKS = 2 * CURRENT_BLOCKS
MAX_HEALTHY_BLOCKS = 5760  # a day of 15-second blocks

Measurement = tuple[str, float, float]  # a name, a numerator and a denominator
Sums = dict[str, tuple[float, float]]  # for each name, the sums of numerators and of denominators

_STREAM_SIGNALS = judged_signals(stream=True)


class HealthyEvidence(Struct):
    """A workload's measurements, summed over the time in which it was healthy."""

    sums: Sums = {}
    blocks: int = 0

    def add_block(self, block: Sums) -> None:
        """Once the values are fixed, only a measurement that was not seen before is added."""
        self.blocks += 1
        if self.blocks > MAX_HEALTHY_BLOCKS:
            block = {name: pair for name, pair in block.items() if name not in self.sums}
        _add(self.sums, _measurements(block))

    def values(self) -> dict[str, float]:
        """The healthy value of each measurement."""
        return _ratios(self.sums)


class RecentEvidence(Struct):
    """A probe's measurements in the open block, and in each of the last closed blocks."""

    open_sums: Sums = {}
    closed_sums: list[Sums] = []

    def add(self, measurements: Iterable[Measurement]) -> None:
        _add(self.open_sums, measurements)

    def close_block(self, healthy_evidence: HealthyEvidence, is_healthy: bool) -> None:
        """Passes on a block that was held long enough, or drops the held blocks in an alarm."""
        self.closed_sums.append(self.open_sums)
        self.open_sums = {}
        if not is_healthy:
            del self.closed_sums[:-CURRENT_BLOCKS]
        elif len(self.closed_sums) > HELD_BLOCKS:
            healthy_evidence.add_block(self.closed_sums.pop(0))

    def values(self) -> dict[str, float]:
        """The current value of each measurement."""
        sums: Sums = {}
        for block in self.closed_sums[-CURRENT_BLOCKS:]:
            _add(sums, _measurements(block))
        return _ratios(sums)


def request_measurements(record: Record) -> Iterator[Measurement]:
    """What one streamed request shows."""
    for signal in _STREAM_SIGNALS:
        if (seconds := signal.read(record)) is not None:
            yield signal.name, seconds, 1
    if record.connect_seconds is not None:
        yield "connect", record.connect_seconds, 1
    if record.cached_tokens is not None and record.input_tokens:
        yield "cached", record.cached_tokens, record.input_tokens
    if record.prefix_tokens:
        yield "has_prefix", 1, 1


def server_measurements(
    state: ServerState, previous: ServerState | None, elapsed_seconds: float
) -> Iterator[Measurement]:
    """The server's gauges, and the increases of its counters since the previous reading."""
    for name in ("running", "waiting", "kv_cache_usage"):
        if (value := getattr(state, name)) is not None:
            yield name, value, 1

    def increase(counter: str) -> float | None:
        old, new = getattr(previous, counter, None), getattr(state, counter)
        return None if old is None or new is None else counter_increase(old, new)

    for name, numerator, denominator in (
        ("preemptions", increase("preemptions"), elapsed_seconds),
        ("throughput", increase("output_tokens"), elapsed_seconds),
        ("server_ttft", increase("ttft_seconds"), increase("first_tokens")),
        ("prefill", increase("prefill_seconds"), increase("input_tokens")),
        ("hit_ratio", increase("prefix_cache_hits"), increase("prefix_cache_queries")),
    ):
        if numerator is not None and denominator is not None and denominator >= 0:
            yield name, numerator, denominator


def gpu_measurements(gpu: GpuState) -> Iterator[Measurement]:
    """What one reading of a GPU shows."""
    if gpu.power_limit_watts:
        yield "power_limit", gpu.power_limit_watts, 1
    if gpu.utilization_ratio != 0:  # an idle GPU lowers its clocks by itself
        if gpu.throttled is not None:
            yield "throttled", bool(gpu.throttled), 1
        if gpu.sm_clock_hertz:
            yield "clock", gpu.sm_clock_hertz, 1


def _measurements(sums: Sums) -> Iterator[Measurement]:
    for name, (numerator, denominator) in sums.items():
        yield name, numerator, denominator


def _add(sums: Sums, measurements: Iterable[Measurement]) -> None:
    for name, numerator, denominator in measurements:
        numerators, denominators = sums.get(name, (0.0, 0.0))
        sums[name] = numerators + numerator, denominators + denominator


def _ratios(sums: Sums) -> dict[str, float]:
    return {
        name: numerator / denominator
        for name, (numerator, denominator) in sums.items()
        if denominator
    }
