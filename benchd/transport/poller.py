"""Reads many streams in one batch, in place of waking the event loop for every token.

Waking up costs more than a token does, and a read costs more than decoding it. The kernel notes
when bytes arrive, so reading them later changes neither TTFT nor TPOT. Like those timestamps, this
works only on Linux.

A stream's first token is always read at once. After it, the stream is handled by how busy the
event loop is, with the two thresholds of `TransportTuning`:

- From `batch_from_requests` open requests, it is polled with all others every POLL_EVERY seconds.
- From `defer_from_streams` streams, it is read only every DEFER seconds until its expected end is
  near, so its last token is still timed by itself. One stream in ONE_POLLED_IN is never deferred,
  and supplies the gaps between chunks.
- If a deferred stream ends sooner than expected, its last token was read together with others.
  Deferring then stops for NO_DEFERRING_AFTER_MISS seconds.
"""

import asyncio
import collections
import functools
import itertools
import select
import threading
from typing import Protocol

POLL_EVERY = 0.001
DEFER = 0.05
ONE_POLLED_IN = 8
NO_DEFERRING_AFTER_MISS = 60.0

_of_thread = threading.local()


class Stream(Protocol):
    """A reply that is being received."""

    def read(self) -> bool:
        """Reads what has arrived. Returns whether more may be waiting."""

    def seconds_left(self) -> float | None:
        """An estimate of the time to its end. None once it has ended."""


class BatchPoller:
    """The open requests of one event loop, and those of their streams that it reads in batches."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.open_requests = 0
        self._polled: dict[int, Stream] = {}
        self._deferred: dict[int, Stream] = {}
        self._wakeups: collections.deque[tuple[float, int, Stream]] = collections.deque()
        self._turns = itertools.count()
        self._no_deferring_until = 0.0
        self._timer: asyncio.TimerHandle | None = None

    @functools.cached_property
    def _epoll(self) -> "select.epoll":
        return select.epoll()

    def request_opened(self) -> None:
        self.open_requests += 1

    def request_closed(self) -> None:
        self.open_requests -= 1

    def add(self, fd: int, stream: Stream, defer_from: int) -> bool:
        """Takes over the reading of a stream. Returns whether it is deferred."""
        crowded = len(self._polled) + len(self._deferred) >= defer_from
        self._place(fd, stream, may_defer=crowded and next(self._turns) % ONE_POLLED_IN > 0)
        if self._timer is None:
            self._timer = self.loop.call_later(POLL_EVERY, self._poll)
        return fd in self._deferred

    def remove(self, fd: int) -> None:
        self._deferred.pop(fd, None)
        if self._polled.pop(fd, None):
            self._epoll.unregister(fd)

    def _place(self, fd: int, stream: Stream, may_defer: bool) -> None:
        epoll = self._epoll  # made before any stream is taken, since that can fail
        now, left = self.loop.time(), stream.seconds_left()
        if may_defer and left and left > 1.5 * DEFER and now > self._no_deferring_until:
            self._deferred[fd] = stream
            self._wakeups.append((now + DEFER, fd, stream))
        else:
            epoll.register(fd, select.EPOLLIN)
            self._polled[fd] = stream

    def _poll(self) -> None:
        polled, wakeups, now = self._polled, self._wakeups, self.loop.time()
        self._timer = self.loop.call_later(POLL_EVERY, self._poll) if polled or wakeups else None
        for fd, _ in self._epoll.poll(0, len(polled) or 1):
            polled[fd].read()
        while wakeups and wakeups[0][0] <= now:
            _, fd, stream = wakeups.popleft()
            if self._deferred.get(fd) is stream:
                del self._deferred[fd]
                may_defer = not stream.read()
                if stream.seconds_left() is None:  # this server's streams end unexpectedly
                    self._no_deferring_until = now + NO_DEFERRING_AFTER_MISS
                self._place(fd, stream, may_defer)


def poller_of(loop: asyncio.AbstractEventLoop) -> BatchPoller:
    """The poller of the running loop. Benchmarks in other threads have their own."""
    poller: BatchPoller | None = getattr(_of_thread, "poller", None)
    if poller is None or poller.loop is not loop:
        poller = _of_thread.poller = BatchPoller(loop)
    return poller
