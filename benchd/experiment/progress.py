"""What a run tells whoever is watching it: how long it may take, and how far it has come."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from benchd.config.distributions import parse_stages
from benchd.config.probe import ProbeConfig
from benchd.config.run_length import RunLength
from benchd.core.units import format_span
from benchd.results.schema import Run
from benchd.results.summary import Summary


class Progress(NamedTuple):
    """The state of a run. `summary` is None until the measurement begins."""

    stage: str
    length: RunLength
    elapsed: float  # seconds
    in_flight: int
    summary: Summary | None


class Observer(Protocol):
    """Is told how a benchmark is going. Its methods run on the event loop, and must be quick."""

    def announce(self, text: str) -> None:
        """Called once, with a sentence that says how long the load may last."""

    def start(self, label: str) -> None:
        """A level of a sweep, or a row of a plan, begins."""

    def show(self, progress: Progress) -> None:
        """Called several times per second."""

    def finish(self, outcome: Run | str) -> None:
        """The level or row has ended, with its run or with the reason that it has none."""


class _SendingTime(NamedTuple):
    seconds: float  # infinite if it is not known
    qualifier: str  # such as "up to"
    reason: str


def describe_sending_time(
    probes: Sequence[ProbeConfig], length: RunLength, parts: str = "levels"
) -> str:
    """A sentence on how long these probes send requests, if they run one after another."""
    times = [_sending_time(probe, length.for_probe(probe)) for probe in probes]
    longest = max(times, key=lambda time: time.seconds)
    total = sum(time.seconds + length.warmup for time in times)
    reason = longest.reason
    if length.warmup:
        reason += f", after a warm-up of {format_span(length.warmup)}"
    if len(probes) > 1:
        reason = f"{len(probes):,} {parts}, each {reason}"
    if math.isinf(total):
        return f"Sending requests {reason}."
    if len(probes) == 1 and not (longest.qualifier or length.warmup):
        return f"Sending requests for {format_span(total)}."
    return f"Sending requests for {longest.qualifier}{format_span(total)}: {reason}."


def _sending_time(probe: ProbeConfig, length: RunLength) -> _SendingTime:
    """By whichever of the run's limits comes first."""
    limits = []
    if length.duration and length.window:
        reason = f"until three windows of {format_span(length.window)} in a row agree"
        limits.append(_SendingTime(length.duration, "up to ", reason))
    elif length.duration:
        qualifier = "up to " if length.requests or probe.speed else ""
        limits.append(
            _SendingTime(length.duration, qualifier, f"for {format_span(length.duration)}")
        )
    if length.requests and probe.rate:
        reason = f"until {length.requests:,} requests are sent"
        limits.append(_SendingTime(length.requests / probe.rate, "about ", reason))
    elif length.requests and not probe.open_loop:
        turns = math.ceil(length.requests / probe.users)
        reason = f"until {length.requests:,} requests have ended"
        if probe.timeout > probe.pace:
            reason += " (that long only if all of them time out)"
        limits.append(_SendingTime(turns * max(probe.timeout, probe.pace), "at most ", reason))
    if probe.stages:
        seconds = sum(stage.seconds for stage in parse_stages(probe.stages))
        limits.append(_SendingTime(seconds, "up to ", "until the stages end"))
    if probe.speed:
        sooner = f" or {length.requests:,} requests are sent" if length.requests else ""
        limits.append(_SendingTime(math.inf, "", f"until the trace ends{sooner}"))
    return min(limits, key=lambda limit: limit.seconds)
