"""Says which part of a request's time changed: overhead, prefill or decode. No I/O.

Each server is timed on a minimal prompt that it has cached, and on a fresh one of the workload's
length. The two give a line through the number of prompt tokens that are not cached. Its height at
no tokens is the overhead, and the rest of the long prompt's time is prefill. Decode is known from
the TPOT of the pairs or, without streaming, from the minimal prompt with more output.
"""

import math
import statistics
from collections.abc import Sequence
from typing import Literal, NamedTuple

from msgspec import Struct

from benchd.core.units import format_duration
from benchd.results.paired.pairs import Both
from benchd.results.verdict import Interval, RatioVerdict

PartName = Literal["overhead", "prefill", "decode"]

LEAST_SAMPLES = 6  # fewer have no 95% interval
# The line is only nearly straight, so a large change in one part leaks a little into the other.
LEAST_SHARE_OF_CHANGE = 0.2
LEAST_SHARE_OF_TIME = 0.01


class PartTimes(NamedTuple):
    """One sample of one server, in seconds."""

    first_token: float  # of the long prompt
    prefill: float  # the part of that
    decode: float  # of a typical request, if it was measured


class Part(Struct, frozen=True, kw_only=True):
    """The seconds that one part takes more on the new server, with their 95% interval."""

    part: PartName
    result: Literal["slower", "faster", "no change shown", "unknown"]
    change_seconds: float | None = None
    low_seconds: float | None = None
    high_seconds: float | None = None

    @property
    def words(self) -> str:
        if self.result == "no change shown":
            return f"{self.part} shows no change"
        if self.result == "unknown" or self.change_seconds is None:
            return f"{self.part} is unclear"
        return f"{self.part} is {format_duration(abs(self.change_seconds))} {self.result}"


def has_changed(verdict: RatioVerdict) -> bool:
    """Whether a figure surely differs, by however little."""
    return (verdict.ratio_low or 0) > 1 or (verdict.ratio_high or 1) < 1


def changed_parts(
    first: RatioVerdict,
    tpot: RatioVerdict | None,
    samples: Sequence[Both[PartTimes]],
    output_tokens: int,
) -> list[Part]:
    """`first` is for TTFT or, without streaming, the duration. Only its change needs samples."""
    names: tuple[PartName, ...] = "overhead", "prefill", "decode"
    if not has_changed(first) and first.result != "inconclusive":
        parts = [Part(part=name, result="no change shown") for name in names]
    elif len(samples) < LEAST_SAMPLES:
        parts = [Part(part=name, result="unknown") for name in names]
    else:
        parts = _from_samples(samples)
    if tpot:
        parts[-1] = _decode_from(tpot, output_tokens)
    return parts if output_tokens > 1 else parts[:-1]


def _decode_from(tpot: RatioVerdict, output_tokens: int) -> Part:
    if not (tpot.base and tpot.ratio and tpot.ratio_low and tpot.ratio_high):
        return Part(part="decode", result="unknown")
    if tpot.result == "inconclusive" and not has_changed(tpot):
        return Part(part="decode", result="unknown")
    seconds = tpot.base * (output_tokens - 1)
    ratios = tpot.ratio, tpot.ratio_low, tpot.ratio_high
    return _part("decode", Interval(*(seconds * (each - 1) for each in ratios)), 0.0)


def _from_samples(samples: Sequence[Both[PartTimes]]) -> list[Part]:
    wholes = [new.first_token - old.first_token for old, new in samples]
    # A server may be slow at small batches alone. Two parts that seem to move in opposite ways
    # are far more often such a bend in the line than real, so each stays within the whole change.
    prefills = [
        min(max(new.prefill - old.prefill, min(whole, 0)), max(whole, 0))
        for (old, new), whole in zip(samples, wholes, strict=True)
    ]
    overheads = [whole - prefill for whole, prefill in zip(wholes, prefills, strict=True)]
    decodes = [new.decode - old.decode for old, new in samples]
    least = LEAST_SHARE_OF_TIME * statistics.median(old.first_token for old, _ in samples)
    leak = max(least, LEAST_SHARE_OF_CHANGE * abs(statistics.median(wholes)))
    return [
        _part("overhead", _median(overheads), leak),
        _part("prefill", _median(prefills), leak),
        _part("decode", _median(decodes), least),
    ]


def _part(name: PartName, change: Interval, least_seconds: float) -> Part:
    is_changed = (change.low > 0 or change.high < 0) and abs(change.value) >= least_seconds
    return Part(
        part=name,
        result=("slower" if change.low > 0 else "faster") if is_changed else "no change shown",
        change_seconds=change.value,
        low_seconds=change.low,
        high_seconds=change.high,
    )


def _median(values: Sequence[float]) -> Interval:
    """With the sign test's 95% interval."""
    count, ordered = len(values), sorted(values)
    outside, tail = 0, 1
    while (tail := tail + math.comb(count, outside + 1)) <= 0.025 * 2**count:
        outside += 1
    return Interval(statistics.median(ordered), ordered[outside], ordered[-1 - outside])
