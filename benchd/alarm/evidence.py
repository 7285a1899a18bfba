"""Collects the measurements from which `diagnosis` names a cause.

They come from the probe's requests, the diagnostic requests, the server's own metrics and its GPUs.
Each is kept as the sum of its numerators and the sum of its denominators, such as cached tokens and
prompt tokens, so that blocks can be added together. A gauge has a denominator of 1, which makes its
ratio a mean.

The current value of a measurement covers those of the last CURRENT_BLOCKS blocks that came after
the alarm's onset. Its healthy value covers blocks that were followed by HELD_BLOCKS more with no
alarm, so that the start of a regression stays out of it. After MAX_HEALTHY_BLOCKS a healthy value
is fixed, as the baseline's level is.

The later turns of conversations have measurements of their own, whose names start with LATER.

The names of the measurements are stored in the state file, so they must not change.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator

import msgspec
from msgspec import Struct

from benchd.alarm.uncached import has_warm_prefix
from benchd.core.diagnostic import Diagnostic
from benchd.core.record import Record
from benchd.core.samples import GpuState, ServerState, counter_increase
from benchd.core.signals import SIGNALS

CURRENT_BLOCKS, HELD_BLOCKS = 8, 12
MAX_HEALTHY_BLOCKS = 5760  # a day of 15-second blocks
OF_LONG_PROMPT = ("long_prefill", "repeated_share")
LATER = "later_"
OF_REQUESTS = (*SIGNALS, "cached", "cached_tokens", "reports_cached")  # which later turns have too

Measurement = tuple[str, float, float]  # a name, a numerator and a denominator
Sums = dict[str, tuple[float, float]]  # for each name, the sums of numerators and of denominators

# A measurement, the server's counter for it, and the counter that divides it, or None for time.
_COUNTER_RATIOS = (
    ("preemptions", "preemptions", None),
    ("throughput", "output_tokens", None),
    ("server_ttft", "ttft_seconds", "first_tokens"),
    ("prefill", "prefill_seconds", "input_tokens"),
    ("hit_ratio", "prefix_cache_hits", "prefix_cache_queries"),
)
_NOTHING = 0.0, 0.0
_pack, _unpack = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder(Sums).decode
_read_signals = operator.attrgetter(*(signal.field for signal in SIGNALS.values()))
# The names of a request's latencies, and of its measurements of the cache.
_OF_FIRST_TURNS, _OF_LATER_TURNS = (
    (
        [pre + name for name in SIGNALS],
        pre + "reports_cached",
        pre + "cached",
        pre + "cached_tokens",
    )
    for pre in ("", LATER)
)


class EvidenceBlock(Struct, frozen=True, gc=False):
    """The measurements of one closed block."""

    start: float
    packed: bytes  # its sums as MessagePack, which takes a fifth of a dictionary's memory
    load: float | None  # the logarithm of one plus the server's running and waiting requests

    @classmethod
    def of(cls, start: float, sums: Sums) -> "EvidenceBlock":
        load = None
        running, readings = sums.get("running", _NOTHING)
        if readings:
            waiting, of_queue = sums.get("waiting", _NOTHING)
            requests = running / readings + (waiting / of_queue if of_queue else 0.0)
            load = round(math.log1p(max(0.0, requests)), 3)
        return cls(start, _pack(sums), load)

    @property
    def sums(self) -> Sums:
        return _unpack(self.packed)


class HealthyEvidence(Struct):
    """A workload's measurements, summed over the time in which it was healthy."""

    sums: Sums = {}
    blocks: dict[str, int] = {}  # how many blocks had each measurement

    def add_block(self, block: Sums) -> None:
        if block.get("timed_out", _NOTHING)[0]:
            return
        sums, blocks = self.sums, self.blocks
        for name, (numerator, denominator) in block.items():
            if (count := blocks.get(name, 0)) < MAX_HEALTHY_BLOCKS:
                numerators, denominators = sums.get(name, _NOTHING)
                sums[name] = numerators + numerator, denominators + denominator
                blocks[name] = count + 1

    def values(self) -> dict[str, float]:
        """The healthy value of each measurement."""
        return _ratios(self.sums)


class RecentEvidence(Struct, gc=False):
    """A probe's measurements in the block that is open, and in each of the last closed ones."""

    opened_at: float
    numerators: dict[str, float] = {}
    denominators: dict[str, float] = {}  # with the same names, in the same order
    closed: list[EvidenceBlock] = []

    def __post_init__(self) -> None:
        self.denominators = defaultdict(float, {n: self.denominators[n] for n in self.numerators})
        self.numerators = defaultdict(float, self.numerators)

    def add(self, measurements: Iterable[Measurement]) -> None:
        numerators, denominators = self.numerators, self.denominators
        for name, numerator, denominator in measurements:
            numerators[name] += numerator
            denominators[name] += denominator

    def add_request(self, record: Record, timed_out: bool, history_tokens: int | None) -> None:
        """Takes one that succeeded or timed out. `add` would take three times as long for it.

        `history_tokens` are the input tokens of its conversation's previous turn.
        """
        numerators, denominators = self.numerators, self.denominators
        is_later = record.turn and record.is_later_turn
        signals, reports, share, count = _OF_LATER_TURNS if is_later else _OF_FIRST_TURNS
        for name, seconds in zip(signals, _read_signals(record)):  # noqa: B905
            if seconds is not None:
                numerators[name] += seconds
                denominators[name] += 1.0
        if waited := record.duration_seconds or record.ttft_seconds or timed_out:
            numerators["timed_out"] += waited if timed_out else 0.0
            denominators["timed_out"] += waited
        if record.connect_seconds is not None:
            numerators["connect"] += record.connect_seconds
            denominators["connect"] += 1.0
        if tokens := record.input_tokens:
            cached = record.cached_tokens or 0.0  # vLLM leaves out a count of zero
            numerators[reports] += 0.0 if record.cached_tokens is None else 1.0
            denominators[reports] += 1.0
            numerators[share] += cached
            denominators[share] += tokens
            numerators[count] += cached
            denominators[count] += 1.0
            if history_tokens and tokens > history_tokens:
                # Unlike the cached share, this is near zero for any turn that finds the cache warm.
                recomputed = max(history_tokens - cached, 0)
                self.add([(LATER + "recomputed", recomputed, tokens - history_tokens)])
        if has_warm_prefix(record):
            numerators["has_prefix"] += 1.0
            denominators["has_prefix"] += 1.0

    def close_block(self, now: float, healthy_evidence: HealthyEvidence | None) -> None:
        """Passes on a block that was held long enough, if it is given where to."""
        self.closed.append(self._open_block())
        self.opened_at = round(now, 3)
        self.numerators.clear()
        self.denominators.clear()
        if healthy_evidence is None:
            del self.closed[:-CURRENT_BLOCKS]
        elif len(self.closed) > HELD_BLOCKS:
            healthy_evidence.add_block(self.closed.pop(0).sums)

    def discard(self) -> None:
        """Keeps the closed blocks out of the healthy values."""
        self.closed.clear()

    def load(self) -> float | None:
        """In the last closed block."""
        return self.closed[-1].load if self.closed else None

    def since(self, onset: float) -> tuple[dict[str, float], float]:
        """The current value of each measurement, and the time from which they were measured."""
        last = [*self.closed[-CURRENT_BLOCKS:], self._open_block()]
        # The block in which the slowdown began is partly healthy.
        blocks = [block for block in last if block.start > onset + 1] or last[-2:]
        total: Sums = {}
        for block in blocks:
            for name, (numerator, denominator) in block.sums.items():
                numerators, denominators = total.get(name, _NOTHING)
                total[name] = numerators + numerator, denominators + denominator
        return _ratios(total), blocks[0].start

    def _open_block(self) -> EvidenceBlock:
        return EvidenceBlock.of(self.opened_at, self._open_sums())

    def _open_sums(self) -> Sums:
        pairs = zip(self.numerators.values(), self.denominators.values(), strict=True)
        return dict(zip(self.numerators, pairs, strict=True))


def of_later_turns(values: dict[str, float]) -> dict[str, float]:
    """With the measurements of later turns in the place of those of first turns."""
    shared = {name: value for name, value in values.items() if name not in OF_REQUESTS}
    return {name.removeprefix(LATER): value for name, value in shared.items()}


def diagnostic_measurements(diagnostic: Diagnostic) -> Iterator[Measurement]:
    """What one round of diagnostic requests shows."""
    round_trip, minimal = diagnostic.round_trip_seconds, diagnostic.minimal_seconds
    if round_trip is not None:
        yield "round_trip", round_trip, 1
    if minimal is not None:
        yield "minimal", minimal - (round_trip or 0.0), 1
    # Sums of differences, in which a queue's noise cancels out.
    if (extra := diagnostic.extra_seconds) is not None and diagnostic.extra_tokens:
        yield "long_prefill", extra, diagnostic.extra_tokens
        if diagnostic.repeated_seconds is not None and diagnostic.long_seconds:
            repeated = diagnostic.repeated_seconds - (round_trip or 0.0)
            yield "repeated", repeated, 1
            yield "repeated_share", repeated, diagnostic.long_seconds - (round_trip or 0.0)


def server_measurements(
    state: ServerState, previous: ServerState | None, elapsed_seconds: float
) -> list[Measurement]:
    """The server's gauges, and the increases of its counters since the previous reading."""
    found: list[Measurement] = []
    for name in ("running", "waiting", "kv_cache_usage"):
        if (value := getattr(state, name)) is not None:
            found.append((name, value, 1.0))
    for name, counter, divisor in _COUNTER_RATIOS if previous else ():
        if (new := getattr(state, counter)) is None or (old := getattr(previous, counter)) is None:
            continue
        denominator = elapsed_seconds
        if divisor:
            before, now = getattr(previous, divisor), getattr(state, divisor)
            if before is None or now is None:
                continue
            denominator = counter_increase(before, now)
        if denominator >= 0:
            found.append((name, counter_increase(old, new), denominator))
    return found


def gpu_measurements(gpu: GpuState) -> Iterator[Measurement]:
    """What one reading of a GPU shows."""
    if gpu.power_limit_watts:
        yield "power_limit", gpu.power_limit_watts, 1
    if gpu.utilization_ratio != 0:  # an idle GPU lowers its clocks by itself
        if gpu.throttled is not None:
            yield "throttled", bool(gpu.throttled), 1
        if gpu.sm_clock_hertz:
            yield "clock", gpu.sm_clock_hertz, 1


def _ratios(sums: Sums) -> dict[str, float]:
    return {
        name: numerator / denominator
        for name, (numerator, denominator) in sums.items()
        if denominator
    }
