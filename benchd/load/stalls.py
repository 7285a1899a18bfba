"""Detects event-loop stalls, in which benchd could not run, so the server is not blamed for them.

While any request is open, a timer fires every CHECK_EVERY seconds. From BUSY_FROM open requests it
fires often enough to notice any stall in which two tokens of a stream can arrive, but at most every
BUSY_CHECK_EVERY seconds.

A timer that is over LATE_AFTER seconds late marks a stall. One that is over SHORT_STALL_AFTER
seconds late marks a short stall, in which two quick tokens can still end up in one read. The
recorded span starts at the previous check, since the stall may have begun right after it. It
extends one threshold past the late check, since the backlog takes time to read.

figures.py decides what a stall does to a figure.
"""

import asyncio
import collections
import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

LATE_AFTER, SHORT_STALL_AFTER = 0.01, 0.002
CHECK_EVERY, BUSY_CHECK_EVERY, BUSY_FROM = 0.01, 0.002, 8
TIMER_ROUNDING = 0.001  # the event loop waits for whole milliseconds
TPOT_RISE = 0.02  # the share of the way to a slower request's TPOT that the expected one moves
MAX_SPANS = 4096  # older stalls are forgotten


class Stalls:
    """The spans of monotonic time in which replies may have waited unread."""

    def __init__(self) -> None:
        self._spans: collections.deque[tuple[float, float]] = collections.deque(maxlen=MAX_SPANS)
        self.last_end = -math.inf

    def add(self, start: float, end: float) -> None:
        if self._spans and start <= self._spans[-1][1]:
            start = self._spans.pop()[0]
        self._spans.append((start, end))
        self.last_end = end

    def between(self, start: float, end: float) -> list[tuple[float, float]]:
        """The stalls that overlap this period, oldest first."""
        overlapping = []
        for span in reversed(self._spans):
            if span[1] < start:
                break
            if span[0] <= end:
                overlapping.append(span)
        return overlapping[::-1]

    def _holding(self, moment: float) -> tuple[float, float]:
        """The stall that holds this moment, or an empty span at that moment."""
        for start, end in reversed(self._spans):
            if start <= moment:
                return (start, end) if moment <= end else (moment, moment)
        return moment, moment

    def around(self, moment: float) -> float:
        """The length of the stall that holds this moment, or 0."""
        if moment > self.last_end:  # as for nearly every request
            return 0.0
        start, end = self._holding(moment)
        return end - start

    def before(self, moment: float) -> float:
        """How long the stall that holds this moment had lasted by then, or 0."""
        return moment - self._holding(moment)[0]

    def after(self, moment: float) -> float:
        """How much longer the stall that holds this moment lasted, or 0."""
        return self._holding(moment)[1] - moment

    def within(self, start: float, end: float) -> float:
        """The seconds of this period that were spent in stalls."""
        return sum(min(b, end) - max(a, start) for a, b in self.between(start, end))


class LoopStalls(NamedTuple):
    """The event loop's recent stalls, at two thresholds."""

    stalls: Stalls  # over LATE_AFTER
    short_stalls: Stalls  # over SHORT_STALL_AFTER, so these include the long ones too


class StallMonitor:
    """Records the stalls of the running event loop, by how late its own timer fires."""

    def __init__(
        self, check_every: float = CHECK_EVERY, busy_check_every: float = BUSY_CHECK_EVERY
    ) -> None:
        self._periods = check_every, busy_check_every
        self._loop = asyncio.get_running_loop()
        self._loop_stalls = LoopStalls(Stalls(), Stalls())
        self._open_requests = 0
        self._period = check_every
        self._due = math.inf  # of the timer
        self._quick_tpot: float | None = None

    def request_opened(self) -> None:
        """Keeps the timer running until `request_closed`."""
        self._open_requests += 1
        if self._due == math.inf:
            self._tick()

    def request_closed(self) -> None:
        self._open_requests -= 1

    @contextlib.contextmanager
    def monitoring(self) -> Iterator[None]:
        """Keeps the timer running for the duration of one request."""
        self.request_opened()
        try:
            yield
        finally:
            self.request_closed()

    def note_tpot(self, seconds: float) -> None:
        """Takes a request's time per output token. The quickest of them set the timer's pace."""
        quick = self._quick_tpot or seconds
        self._quick_tpot = min(seconds, quick + TPOT_RISE * (seconds - quick))

    def loop_stalls(self) -> LoopStalls:
        """The stalls so far, including one that the overdue timer has not yet recorded."""
        now, due, found = self._loop.time(), self._due, self._loop_stalls
        if now - due > SHORT_STALL_AFTER:
            found.short_stalls.add(due - self._period, now + SHORT_STALL_AFTER)
            if now - due > LATE_AFTER:
                found.stalls.add(due - self._period, now + LATE_AFTER)
        return found

    def _tick(self) -> None:
        self.loop_stalls()
        if not self._open_requests:
            self._due = math.inf
            return
        self._period, busy = self._periods
        if self._open_requests >= BUSY_FROM:
            enough = (self._quick_tpot or 0.0) - SHORT_STALL_AFTER - TIMER_ROUNDING
            self._period = min(max(enough, busy), self._period)
        self._due = self._loop.time() + self._period
        self._loop.call_at(self._due, self._tick)
