"""Notices when benchd itself could not run, so that the server is not blamed for it."""

import asyncio
import collections
import contextlib
from collections.abc import Iterator

# Being held up for longer than this counts as late. It is also how often the watch looks.
LATE_AFTER = 0.01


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


class StallWatch:
    """A timer that runs while any request is open. When it fires late, benchd was held up."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._stalls = Stalls()
        self._open = 0
        self._timer: asyncio.TimerHandle | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self._open += 1
        if self._timer is None:
            self._timer = self._loop.call_later(LATE_AFTER, self._tick)
        try:
            yield
        finally:
            self._open -= 1

    def stalls(self) -> Stalls:
        """Up to date, even if the overdue timer has not had its turn yet."""
        now = self._loop.time()
        if self._timer and now - self._timer.when() > LATE_AFTER:
            # It may have begun right after the last look, and the backlog takes a while to read.
            self._stalls.add(self._timer.when() - LATE_AFTER, now + LATE_AFTER)
        return self._stalls

    def _tick(self) -> None:
        self.stalls()
        self._timer = self._loop.call_later(LATE_AFTER, self._tick) if self._open else None
