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
from benchd.results.paired.pairs import Both, PairedLogs
from benchd.results.verdict import Interval

PartName = Literal["overhead", "prefill", "decode"]
PartResult = Literal["slower", "faster", "no change shown", "unknown"]

LEAST_SAMPLES = 6  # fewer have no 95% interval
# The line is only nearly straight, so a large change in one part leaks a little into the other.
LEAST_SHARE_OF_CHANGE = 0.2
LEAST_SHARE_OF_TIME = 0.02
UNCLEAR_SHARE_OF_TIME = 0.1  # an interval that reaches further could hide a change that matters


class PartTimes(NamedTuple):
    """One sample of one server, in seconds."""

    first_token: float  # of the long prompt
    prefill: float  # the part of that
    decode: float  # of a typical request, if it was measured


class Part(Struct, frozen=True, kw_only=True):
    """The seconds that one part takes more on the new server, with their 95% interval."""

    part: PartName
    result: PartResult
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


def may_have_changed(logs: PairedLogs) -> bool:
    """Whether a latency's change is worth the requests that would explain it."""
    return _change_in("prefill", logs).result != "no change shown"


def changed_parts(
    first: PairedLogs,
    tpot: PairedLogs | None,
    samples: Sequence[Both[PartTimes]],
    output_tokens: int,
) -> list[Part]:
    """`first` is for TTFT or, without streaming, the duration. Only its change needs samples."""
    names: tuple[PartName, ...] = "overhead", "prefill", "decode"
    if not may_have_changed(first):
        parts = [Part(part=name, result="no change shown") for name in names]
    elif len(samples) < LEAST_SAMPLES:
        parts = [Part(part=name, result="unknown") for name in names]
    else:
        parts = _from_samples(samples)
    if tpot:
        parts[-1] = _change_in("decode", tpot, output_tokens - 1)
    return parts if output_tokens > 1 else parts[:-1]


def _change_in(name: PartName, logs: PairedLogs, times: int = 1) -> Part:
    """Of a latency that a request spends so many times."""
    if len(logs.differences) < LEAST_SAMPLES:
        return Part(part=name, result="unknown")
    seconds = logs.geometric_means.old * times
    change = Interval(*(seconds * math.expm1(each) for each in _median(logs.differences)))
    return _part(name, change, seconds)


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
    first_token = statistics.median(old.first_token for old, _ in samples)
    leak = LEAST_SHARE_OF_CHANGE * abs(statistics.median(wholes))
    return [
        _part("overhead", _median(overheads), first_token, leak),
        _part("prefill", _median(prefills), first_token, leak),
        _part(
            "decode",
            _median(decodes),
            statistics.median(sum(old) - old.prefill for old, _ in samples),
        ),
    ]


def _part(name: PartName, change: Interval, old_seconds: float, leak: float = 0.0) -> Part:
    """`old_seconds` is the time that the change is held against."""
    is_sure = change.low > 0 or change.high < 0
    result: PartResult = "no change shown"
    if is_sure and abs(change.value) >= max(leak, LEAST_SHARE_OF_TIME * old_seconds):
        result = "slower" if change.low > 0 else "faster"
    elif max(-change.low, change.high) > max(2 * leak, UNCLEAR_SHARE_OF_TIME * old_seconds):
        result = "unknown"
    return Part(
        part=name,
        result=result,
        change_seconds=change.value,
        low_seconds=change.low,
        high_seconds=change.high,
    )


def _median(values: Sequence[float]) -> Interval:
    """With the sign test's 95% interval. The gate's own is too cautious to explain with."""
    count, ordered = len(values), sorted(values)
    outside = math.floor((count - 1 - 1.96 * math.sqrt(count)) / 2)
    return Interval(statistics.median(ordered), ordered[outside], ordered[-1 - outside])
