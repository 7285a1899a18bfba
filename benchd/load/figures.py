"""Turns the times of a request into its latency figures. No I/O.

A figure that benchd's own delays may have changed is left out, never reported wrong. Each time that
a figure uses has an uncertainty: the seconds by which it may be off, which is normally zero.

- Connecting is uncertain by the event-loop stalls that overlap it (see stalls.py).
- The send time is uncertain if the send call took over LATE_AFTER or, without kernel timestamps, if
  it falls in a stall.
- An arrival time is uncertain if it falls in a stall. With kernel timestamps, only a stall of over
  LONG_STALL counts.
- If the first two chunks came in one read, the first has lost its own timestamp, so even a short
  stall makes it uncertain.

A figure is reported only if both of its ends are certain. Otherwise the request is marked late. If
the wall clock jumped by over CLOCK_STEP (SUSPEND without kernel timestamps), no latency of the
reply is reported. The exception is a timeout, which always reports how long it waited.

The SLO is still judged for a late request, on each figure minus its uncertainty.
"""

import bisect
import itertools
from operator import sub

from msgspec import Struct

from benchd.backends.reply import Reply
from benchd.config.probe import Slo
from benchd.core.record import Outcome
from benchd.load.stalls import LATE_AFTER, LoopStalls, Stalls
from benchd.transport.timing import Timing

# Seconds. In a longer stall a socket's buffer may fill, and then even the kernel's times are late.
LONG_STALL = 1.0
# Seconds. A jump of the wall clock skews the kernel's times, and a large one may be a suspend.
CLOCK_STEP, SUSPEND = 0.0002, 1.0


class Figures(Struct, kw_only=True):
    """A request's latencies in seconds. One that is unknown or uncertain is None."""

    ttft: float | None = None
    tpot: float | None = None
    duration: float | None = None
    connect: float | None = None
    chunk_gaps: list[float] = []
    good: bool = False  # whether the request succeeded and met the SLO
    late: bool = False  # whether benchd's own delay made a time uncertain


def figures_of(
    outcome: Outcome,
    timing: Timing,
    reply: Reply,
    ended: float,
    *,
    loop_stalls: LoopStalls,
    clock_jump: float,
    slo: Slo,
) -> Figures:
    times, stalls = reply.output_times, loop_stalls.stalls
    sent = timing.started if timing.sent is None else timing.sent
    connect = None if timing.connected is None else timing.connected - timing.started
    connect_uncertainty = stalls.within(timing.started, timing.connected or timing.started)
    figures = Figures(
        connect=None if connect_uncertainty else connect, late=bool(connect_uncertainty)
    )
    if outcome is Outcome.TIMEOUT:
        # A hung server must never improve a percentile, so its wait is always kept.
        figures.duration = ended - sent
        figures.ttft = None if times or not reply.streamed else figures.duration
    if timing.sent is None or timing.send_returned is None:
        return figures
    if abs(clock_jump) > (CLOCK_STEP if timing.kernel else SUSPEND):
        figures.late = True
        figures.good = outcome is Outcome.OK and _meets(times[0] - sent - abs(clock_jump), slo.ttft)
        return figures

    def arrival_uncertainty(moment: float) -> float:
        """The seconds by which an arrival time may be too late."""
        stall = stalls.around(moment)
        return stall if not timing.kernel or stall > LONG_STALL else 0.0

    send_seconds = timing.send_returned - sent
    if send_seconds > LATE_AFTER:
        sent_uncertainty = send_seconds
    else:
        sent_uncertainty = 0.0 if timing.kernel else stalls.around(sent)
    first_uncertainty = arrival_uncertainty(times[0]) if times else 0.0
    if len(times) > 1 and times[0] == times[1]:  # one read, which has only its last byte's time
        first_uncertainty = loop_stalls.short_stalls.around(times[0])
    end_uncertainty = arrival_uncertainty(ended) if outcome is Outcome.OK else 0.0
    last_uncertainty = arrival_uncertainty(times[-1]) if times else 0.0
    figures.late |= bool(
        sent_uncertainty or first_uncertainty or last_uncertainty or end_uncertainty
    )
    if times and reply.streamed and not (sent_uncertainty or first_uncertainty):
        figures.ttft = times[0] - sent
    if figures.duration is None and not (sent_uncertainty or end_uncertainty):
        figures.duration = ended - sent
    if outcome is not Outcome.OK:
        return figures
    if reply.streamed and not (first_uncertainty or last_uncertainty):
        figures.tpot = reply.tpot()
    figures.chunk_gaps = [] if timing.deferred or not reply.streamed else _chunk_gaps(times, stalls)
    # The server is excused by the uncertainty and no more. The SLO's TTFT includes connecting.
    least_ttft = (
        times[0] - timing.started - first_uncertainty - sent_uncertainty - connect_uncertainty
    )
    figures.good = (
        _meets(least_ttft, slo.ttft)
        and _meets(reply.tpot(uncertainty=last_uncertainty), slo.tpot)
        and _meets(ended - sent - end_uncertainty - sent_uncertainty, slo.duration)
    )
    return figures


def _meets(figure: float | None, bound: float | None) -> bool:
    return figure is None or bound is None or figure <= bound


def _chunk_gaps(times: list[float], stalls: Stalls) -> list[float]:
    """Leaves out gaps that touch a stall, which would read as one long gap and many of zero."""
    edges = [0]
    for start, end in stalls.between(times[0], times[-1]):
        edges += bisect.bisect_left(times, start), bisect.bisect_right(times, end)
    edges.append(len(times))
    runs = (times[a:b] for a, b in zip(edges[::2], edges[1::2], strict=True))
    return list(itertools.chain.from_iterable(map(sub, run[1:], run) for run in runs))
