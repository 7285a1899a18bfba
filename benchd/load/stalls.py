"""Notices when benchd itself could not run, so that the server is not blamed for it."""

import asyncio
import collections
import contextlib
from collections.abc import Iterator
from typing import NamedTuple

# Being held up for longer than this counts as late.
LATE_AFTER = 0.01
# How often the watch looks. Looking closely costs little once the loop is busy anyway.
CHECK_EVERY, BUSY_CHECK_EVERY, BUSY_FROM = 0.01, 0.002, 8
HICCUP_AFTER = 0.002


class Stalls:
    """The spans of time in which replies may have waited unread. Pure."""

    def __init__(self) -> None:
        self._spans: collections.deque[tuple[float, float]] = collections.deque(maxlen=4096)

    def add(self, start: float, end: float) -> None:
        if self._spans and start <= self._spans[-1][1]:
            start = self._spans.pop()[0]
        self._spans.append((start, end))

    def between(self, start: float, end: float) -> list[tuple[float, float]]:
        found = []
        for span in reversed(self._spans):
            if span[1] < start:
                break
            if span[0] <= end:
                found.append(span)
        return found[::-1]

    def around(self, moment: float) -> float:
        """The length of the stall that holds this moment, or 0."""
        return sum(end - start for start, end in self.between(moment, moment))

    def within(self, start: float, end: float) -> float:
        return sum(min(b, end) - max(a, start) for a, b in self.between(start, end))


class LoopStalls(NamedTuple):
    stalls: Stalls
    hiccups: Stalls  # these include the shorter ones, in which two quick tokens can still meet


class StallMonitor:
    """A timer that runs while any request is open. When it fires late, benchd was held up."""

    def __init__(
        self, check_every: float = CHECK_EVERY, busy_check_every: float = BUSY_CHECK_EVERY
    ) -> None:
        self._periods = check_every, busy_check_every
        self._loop = asyncio.get_running_loop()
        self._loop_stalls = LoopStalls(Stalls(), Stalls())
        self._open = 0
        self._period = check_every
        self._timer: asyncio.TimerHandle | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self._open += 1
        if self._timer is None:
            self._tick()
        try:
            yield
        finally:
            self._open -= 1

    def loop_stalls(self) -> LoopStalls:
        """Up to date, even if the overdue timer has not had its turn yet."""
        if self._timer:
            now, due = self._loop.time(), self._timer.when()
            for spans, limit in zip(self._loop_stalls, (LATE_AFTER, HICCUP_AFTER), strict=True):
                if now - due > limit:
                    # It may have begun right after the last look, and a backlog takes a while.
                    spans.add(due - self._period, now + limit)
        return self._loop_stalls

    def _tick(self) -> None:
        self.loop_stalls()
        quiet, busy = self._periods
        self._period = busy if self._open >= BUSY_FROM else quiet
        self._timer = self._loop.call_later(self._period, self._tick) if self._open else None
