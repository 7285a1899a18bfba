"""Turns the times of a request into its latency figures. No I/O.

benchd's own delays must not be charged to the server. Each time that a figure uses therefore has an
uncertainty: the seconds by which it may be off, which is normally zero.

- Connecting is uncertain by the event-loop stalls that overlap it (see stalls.py).
- The send time is uncertain if the send call took over LATE_AFTER or, without kernel timestamps, if
  it falls in a stall.
- An arrival time that falls in a stall may be as early as the stall's start. With kernel
  timestamps, only a stall of over LONG_STALL counts, unless the reply has nearly filled its socket.
- If the first two chunks came in one read, the first has lost its own timestamp, so even a short
  stall makes it uncertain. So it does for a last chunk that came in one read with the end, by no
  more than the time that the server last took between the two.

So a figure is a range. If that is under SMALL_UNCERTAINTY of its value, its middle is reported.
Otherwise the request is marked late. Leaving all those figures out would be a bias too, since a
server that freezes and catches up makes benchd busy with its slowest requests. So a figure is left
out only if its range includes the probe's recent median. Any other is surely slower or surely
faster than is typical. It is reported as its middle up to MODERATE_UNCERTAINTY, and beyond that as
the end of its range that is nearer to that median.

If the wall clock jumped by over CLOCK_STEP (SUSPEND without kernel timestamps), no latency of the
reply is reported. The exception is a timeout, which always reports how long it waited.

A timeout ends when it was due, however late benchd noticed. Output after that is not timed.

A deferred stream that ended unexpectedly has no TPOT, since its last output has no time of its own.

The SLO is judged on the low end of each range. A buffered stream never meets a bound on TPOT.
"""

import bisect
import math
import statistics
from array import array
from collections import defaultdict
from operator import sub

from msgspec import Struct

from benchd.backends.reply import Reply
from benchd.config.probe_sections import Slo
from benchd.core.record import Outcome
from benchd.load.pace import NO_PACE, pace_of
from benchd.load.stalls import LATE_AFTER, LoopStalls, Stalls
from benchd.transport.timing import Timing

# Seconds. In a longer stall a socket's buffer may fill, and then even the kernel's times are late.
LONG_STALL = 1.0
# Seconds. A jump of the wall clock skews the kernel's times, and a large one may be a suspend.
CLOCK_STEP, SUSPEND = 0.0002, 1.0
SMALL_UNCERTAINTY, MODERATE_UNCERTAINTY = 0.1, 0.3
RECENT_FIGURES = 64
_OK, _TIMEOUT = Outcome.OK, Outcome.TIMEOUT  # on Python 3.11, looking up a member is slow


class Figures(Struct, kw_only=True):
    """A request's latencies in seconds. One that is unknown, or was left out, is None."""

    ttft: float | None = None
    tpot: float | None = None
    duration: float | None = None
    connect: float | None = None
    chunk_gaps: list[float] = []
    good: bool = False  # whether the request succeeded and met the SLO
    late: bool = False  # whether benchd's own delay made a figure too uncertain
    buffered: bool = False
    began_with_burst: bool = False  # which only timing every chunk shows


def _no_values() -> "array[float]":
    return array("d")


class RecentFigures:
    """The last exact values of each of a probe's figures, by which uncertain ones are settled."""

    def __init__(self) -> None:
        self._exact: dict[str, array[float]] = defaultdict(_no_values)
        self.seconds_after_output = 0.0  # to the end, of the last reply in which they were apart

    def report(
        self, figures: Figures, name: str, value: float, less: float, more: float = 0.0
    ) -> float | None:
        """For a figure that may be `less` seconds lower, or `more` higher, than it was read."""
        if not (less or more) and value >= 0:
            self._keep(name, value)
            return value
        reported, is_late = self.settle(name, max(value - less, 0.0), value + more)
        figures.late |= is_late
        return reported

    def _keep(self, name: str, value: float) -> None:
        values = self._exact[name]
        if len(values) == RECENT_FIGURES:
            del values[0]
        values.append(value)

    def settle(self, name: str, low: float, high: float) -> tuple[float | None, bool]:
        """The value to report for a figure in this range, and whether it is too uncertain."""
        if low == high:
            self._keep(name, low)
            return low, False
        if high - low <= SMALL_UNCERTAINTY * high:
            return (low + high) / 2, False
        if not self._exact[name]:
            return None, True
        typical = statistics.median(self._exact[name])
        if low <= typical <= high:
            return None, True
        if high - low <= MODERATE_UNCERTAINTY * high:
            return (low + high) / 2, True
        return low if typical < low else high, True


class _Uncertainty(Struct, frozen=True):
    """The seconds by which a request's times may be too late."""

    connected: float = 0.0
    sent: float = 0.0
    first_output: float = 0.0
    ended: float = 0.0


_EXACT = _Uncertainty()


def figures_of(
    outcome: Outcome,
    timing: Timing,
    reply: Reply,
    ended: float,
    *,
    loop_stalls: LoopStalls,
    clock_jump: float,
    slo: Slo,
    recent: RecentFigures,
) -> Figures:
    times, stalls, figures = reply.output_times, loop_stalls.stalls, Figures()
    sent, is_ok = timing.started if timing.sent is None else timing.sent, outcome is _OK
    uncertain = _uncertainty(timing, times, ended if is_ok else None, loop_stalls)
    if timing.connected is not None:
        connect = timing.connected - timing.started
        figures.connect = recent.report(figures, "connect", connect, uncertain.connected)
    if outcome is _TIMEOUT:
        # A hung server must never improve a percentile, so its wait is always kept.
        figures.duration = ended - sent
        figures.ttft = None if times or not reply.streamed else figures.duration
    if timing.sent is None or timing.send_returned is None:
        return figures
    if abs(clock_jump) > (CLOCK_STEP if timing.kernel else SUSPEND):
        figures.late = True
        figures.good = is_ok and _meets(times[0] - sent - abs(clock_jump), slo.ttft)
        return figures

    ttft_less, duration_less = (
        uncertain.sent + uncertain.first_output,
        uncertain.sent + uncertain.ended,
    )
    if times and reply.streamed:
        figures.ttft = recent.report(figures, "ttft", times[0] - sent, ttft_less)
    if figures.duration is None:
        figures.duration = recent.report(figures, "duration", ended - sent, duration_less)
    has_gaps = timing.gap_weight and reply.streamed and times
    if outcome is _TIMEOUT:
        figures.ttft = figures.ttft and min(figures.ttft, ended - sent)
        if has_gaps:
            # A stream that never went on has stalled for at least the rest of its timeout.
            figures.chunk_gaps = _chunk_gaps([*times[: bisect.bisect(times, ended)], ended], stalls)
    if not is_ok:
        return figures

    if has_gaps:
        figures.chunk_gaps = _chunk_gaps(times, stalls)
    pace = pace_of(reply, sent, uncertain.first_output) if reply.streamed else NO_PACE
    figures.buffered, least_tpot = pace.buffered, None
    if pace.buffered:  # the gaps are the proxy's, and mostly zero whatever the server did
        figures.chunk_gaps = []
    figures.began_with_burst = pace.has_spread_burst
    if pace.is_known:
        # The clock starts with the last chunk of the first read, which has kept its timestamp.
        less = _arrival_uncertainty(times[-1], timing, stalls)
        if ended > times[-1]:
            recent.seconds_after_output = ended - times[-1]
        elif recent.seconds_after_output:
            unread = loop_stalls.short_stalls.before(ended)
            less = max(less, min(unread, recent.seconds_after_output))
        more = _arrival_uncertainty(times[-1] - pace.seconds, timing, stalls)
        tokens = pace.tokens
        least_tpot = (pace.seconds - less) / tokens
        if not timing.ended_unread:
            tpot = pace.seconds / tokens
            figures.tpot = recent.report(figures, "tpot", tpot, less / tokens, more / tokens)
    # The server is excused by the uncertainty and no more. The SLO's TTFT includes connecting.
    figures.good = (
        _meets(times[0] - timing.started - ttft_less - uncertain.connected, slo.ttft)
        and _meets(least_tpot, slo.tpot)
        and not (pace.buffered and slo.tpot)
        and _meets(ended - sent - duration_less, slo.duration)
    )
    return figures


def _uncertainty(
    timing: Timing, times: list[float], ended: float | None, loop_stalls: LoopStalls
) -> _Uncertainty:
    """`ended` is None for a request whose end is no arrival."""
    stalls, short_stalls = loop_stalls
    sent = timing.started if timing.sent is None else timing.sent
    sending = (timing.send_returned or sent) - sent
    if sending <= LATE_AFTER:
        if short_stalls.last_end < timing.started > stalls.last_end:
            return _EXACT
        sending = 0.0 if timing.kernel else stalls.after(sent)
    first_output = _arrival_uncertainty(times[0], timing, stalls) if times else 0.0
    if len(times) > 1 and times[0] == times[1]:  # one read, which has only its last byte's time
        first_output = short_stalls.before(times[0])
    return _Uncertainty(
        connected=stalls.within(timing.started, timing.connected or timing.started),
        sent=sending,
        first_output=first_output,
        ended=0.0 if ended is None else _arrival_uncertainty(ended, timing, stalls),
    )


def _arrival_uncertainty(moment: float, timing: Timing, stalls: Stalls) -> float:
    is_exact = (
        timing.kernel and moment < timing.backlog_from and stalls.around(moment) <= LONG_STALL
    )
    return 0.0 if is_exact else stalls.before(moment)


def _meets(figure: float | None, bound: float | None) -> bool:
    return figure is None or bound is None or figure <= bound


def _chunk_gaps(times: list[float], stalls: Stalls) -> list[float]:
    """Chunks that came during a stall read as one long gap and many of zero, which are left out.

    A pause of the server must not go missing with them. So the part of such a gap that is sure is
    kept, if it is longer than the stalls at its ends or than every exact gap of the stream.
    """
    gaps = list(map(sub, times[1:], times))
    if stalls.last_end < times[0]:
        return gaps
    stall_of = {
        chunk: (start, end)
        for start, end in stalls.between(times[0], times[-1])
        for chunk in range(bisect.bisect_left(times, start), bisect.bisect_right(times, end))
    }
    if not stall_of:
        return gaps
    touched = stall_of.keys() | {chunk - 1 for chunk in stall_of}
    kept = [gap for number, gap in enumerate(gaps) if number not in touched]
    longest_exact = max(kept, default=math.inf)
    for number in sorted(touched - {-1, len(gaps)}):
        spans = [stall_of.get(n, (times[n], times[n])) for n in (number, number + 1)]
        earliest_arrival, stalled = spans[1][0], sum(end - start for start, end in spans)
        if (sure := earliest_arrival - times[number]) > min(stalled, longest_exact):
            kept.append(sure)
    return kept
