"""Turns the moments of a request into its figures. Pure.

A figure that benchd's own lateness may have changed is left out, never reported wrong.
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

# In a longer stall a socket's buffer may fill, and then even the kernel's times are late.
LONG_STALL = 1.0
# A jump of the wall clock skews the kernel's times. A large one may be a suspended machine.
CLOCK_STEP, SUSPEND = 0.0002, 1.0


class Figures(Struct, kw_only=True):
    ttft: float | None = None
    tpot: float | None = None
    duration: float | None = None
    connect: float | None = None
    chunk_gaps: list[float] = []
    good: bool = False
    late: bool = False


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
    connect_doubt = stalls.within(timing.started, timing.connected or timing.started)
    found = Figures(connect=None if connect_doubt else connect, late=bool(connect_doubt))
    if outcome is Outcome.TIMEOUT:
        # A hung server must never improve a percentile, so its wait is always kept.
        found.duration = ended - sent
        found.ttft = None if times or not reply.streamed else found.duration
    if timing.sent is None or timing.handed is None:
        return found
    if abs(clock_jump) > (CLOCK_STEP if timing.kernel else SUSPEND):
        found.late = True
        found.good = outcome is Outcome.OK and _meets(times[0] - sent - abs(clock_jump), slo.ttft)
        return found

    def doubt(moment: float) -> float:
        """By how much an arrival time may be too late."""
        stall = stalls.around(moment)
        return stall if not timing.kernel or stall > LONG_STALL else 0.0

    held = timing.handed - sent
    sent_doubt = held if held > LATE_AFTER else 0.0 if timing.kernel else stalls.around(sent)
    first_doubt = doubt(times[0]) if times else 0.0
    if len(times) > 1 and times[0] == times[1]:  # one read, which has only its last byte's time
        first_doubt = loop_stalls.hiccups.around(times[0])
    end_doubt = doubt(ended) if outcome is Outcome.OK else 0.0
    last_doubt = doubt(times[-1]) if times else 0.0
    found.late |= bool(sent_doubt or first_doubt or last_doubt or end_doubt)
    if times and reply.streamed and not (sent_doubt or first_doubt):
        found.ttft = times[0] - sent
    if found.duration is None and not (sent_doubt or end_doubt):
        found.duration = ended - sent
    if outcome is not Outcome.OK:
        return found
    if reply.streamed and not (first_doubt or last_doubt):
        found.tpot = reply.tpot()
    found.chunk_gaps = [] if timing.deferred or not reply.streamed else _chunk_gaps(times, stalls)
    # Where a figure is in doubt, the server gets the benefit of that much and no more.
    least_ttft = times[0] - timing.started - first_doubt - sent_doubt - connect_doubt
    found.good = (
        _meets(least_ttft, slo.ttft)
        and _meets(reply.tpot(less=last_doubt), slo.tpot)
        and _meets(ended - sent - end_doubt - sent_doubt, slo.duration)
    )
    return found


def _meets(figure: float | None, bound: float | None) -> bool:
    return figure is None or bound is None or figure <= bound


def _chunk_gaps(times: list[float], stalls: Stalls) -> list[float]:
    """Without those that touch a stall, which would read as one long gap and many of zero."""
    edges = [0]
    for start, end in stalls.between(times[0], times[-1]):
        edges += bisect.bisect_left(times, start), bisect.bisect_right(times, end)
    edges.append(len(times))
    runs = (times[a:b] for a, b in zip(edges[::2], edges[1::2], strict=True))
    return list(itertools.chain.from_iterable(map(sub, run[1:], run) for run in runs))
