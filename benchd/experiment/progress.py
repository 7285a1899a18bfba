"""What a run tells whoever is watching it: how long it may take, and how far it has come."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from benchd.config.distributions import parse_stages
from benchd.config.probe import ProbeConfig
from benchd.config.run_length import RunLength
from benchd.core.text import plural
from benchd.core.units import format_span
from benchd.load.schedule import JITTER, MAX_FAILURE_WAIT
from benchd.results.schema import Run
from benchd.results.summary import Summary
from benchd.results.verdict import RatioVerdict
from benchd.workload.resolve import TraceSpan


class Progress(NamedTuple):
    """The state of a run. `summary` is None until the measurement begins."""

    stage: str
    length: RunLength
    elapsed: float  # seconds
    in_flight: int
    summary: Summary | None
    # A live comparison has these in place of a summary.
    pairs: int = 0
    verdicts: Sequence[RatioVerdict] = ()


class Observer(Protocol):
    """Is told how a benchmark is going. Its methods run on the event loop, and must be quick."""

    def announce(self, text: str) -> None:
        """Takes a sentence about what is to come, such as how long the load may last."""

    def start(self, label: str) -> None:
        """A level of a sweep, or a row of a plan, begins."""

    def show(self, progress: Progress) -> None:
        """Called several times per second."""

    def finish(self, outcome: Run | str) -> None:
        """The level or row has ended, with its run or with the reason that it has none."""


class _SendingTime(NamedTuple):
    seconds: float
    qualifier: str  # such as "up to "
    until: str | None  # what ends the run, unless that is simply the time


def describe_sending_time(
    probes: Sequence[ProbeConfig],
    length: RunLength,
    *,
    parts: str = "levels",
    may_stop: bool = False,
    trace: TraceSpan | None = None,
) -> str:
    """Says how long these probes may take, if they run one after another.

    With `may_stop`, the later ones may not run at all. `trace` is for a probe that replays one.
    """
    times = [_sending_time(probe, length.for_probe(probe), trace) for probe in probes]
    longest = max(times, key=lambda time: time.seconds)
    total = format_span(sum(time.seconds + length.warmup for time in times))
    text = f"Sending requests for {'up to ' if may_stop else longest.qualifier}{total}"
    if length.warmup:
        text += f", including {format_span(length.warmup * len(probes))} of warm-up"
    if len(probes) > 1:
        each = f"until {longest.until}" if longest.until else f"for {format_span(longest.seconds)}"
        text += f": {'up to ' if may_stop else ''}{len(probes):,} {parts}, each {each}"
    elif longest.until:
        text += f": until {longest.until}"
    if length.wait:
        text = f"Waiting up to {format_span(length.wait)} for the server. {text}"
    return f"{text}. Slow replies can add time; the timeout is {format_span(probes[0].timeout)}."


def _sending_time(probe: ProbeConfig, length: RunLength, trace: TraceSpan | None) -> _SendingTime:
    """By whichever of the run's limits comes first."""
    limits = []
    counted = plural(length.requests or 0, "request") + (
        " has" if length.requests == 1 else " have"
    )
    or_counted = f", or {counted} been sent" if length.requests else ""
    if length.duration and length.window:
        agreeing = f"three windows of {format_span(length.window)} in a row agree"
        limits.append(_SendingTime(length.duration, "up to ", agreeing))
    elif length.duration:
        qualifier = "up to " if length.requests or probe.speed else ""
        limits.append(_SendingTime(length.duration, qualifier, None))
    if length.requests and probe.rate:
        seconds = length.requests / probe.typical_turns / probe.rate
        limits.append(_SendingTime(seconds, "about ", f"{counted} been sent"))
    elif length.requests and not probe.open_loop:
        failing, paced = (
            probe.timeout + max(MAX_FAILURE_WAIT, probe.think_time or 0),
            probe.pace * (1 + JITTER),
        )
        ended = f"{counted} ended"
        if failing > paced:
            ended += " (that long only if every request times out)"
        turns = math.ceil(length.requests / probe.users)
        limits.append(_SendingTime(turns * max(failing, paced), "up to ", ended))
    if probe.stages:
        seconds = sum(stage.seconds for stage in parse_stages(probe.stages))
        limits.append(_SendingTime(seconds, "up to ", f"the stages end{or_counted}"))
    if trace and (trace.whole or not limits):
        qualifier = "" if trace.whole else "at least "
        limits.append(_SendingTime(trace.seconds, qualifier, f"the trace ends{or_counted}"))
    return min(limits, key=lambda limit: limit.seconds)
