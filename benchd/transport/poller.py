"""Reads many streams at once, in place of waking up for every token.

Waking up costs more than a token does, and a read more than decoding it. The kernel notes when
bytes arrive, so reading late changes no figure. Linux only, like those notes.
"""

import asyncio
import collections
import functools
import itertools
import select
from typing import Protocol

POLL_EVERY = 0.001
# Among very many streams, most are read only now and then until their end is near. Their first
# and last tokens are still timed alone; the gaps between chunks come from the others.
DEFER, DEFER_FROM, ONE_POLLED_IN = 0.05, 256, 8
NO_DEFERRING_AFTER_MISS = 60.0


class Stream(Protocol):
    def read(self) -> bool:
        """Returns whether more may be waiting."""

    def seconds_left(self) -> float | None:
        """A guess. None once it has ended."""


class BatchPoller:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._epoll = select.epoll()
        self._awake: dict[int, Stream] = {}
        self._napping: dict[int, Stream] = {}
        self._alarms: collections.deque[tuple[float, int, Stream]] = collections.deque()
        self._turns = itertools.count()
        self._sleepless_until = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def add(self, fd: int, stream: Stream) -> bool:
        """Returns whether it naps."""
        crowded = len(self._awake) + len(self._napping) >= DEFER_FROM
        self._place(fd, stream, may_nap=crowded and next(self._turns) % ONE_POLLED_IN > 0)
        if self._timer is None:
            self._timer = self._loop.call_later(POLL_EVERY, self._sweep)
        return fd in self._napping

    def remove(self, fd: int) -> None:
        self._napping.pop(fd, None)
        if self._awake.pop(fd, None):
            self._epoll.unregister(fd)

    def _place(self, fd: int, stream: Stream, may_nap: bool) -> None:
        now, left = self._loop.time(), stream.seconds_left()
        if may_nap and left and left > 1.5 * DEFER and now > self._sleepless_until:
            self._napping[fd] = stream
            self._alarms.append((now + DEFER, fd, stream))
        else:
            self._epoll.register(fd, select.EPOLLIN)
            self._awake[fd] = stream

    def _sweep(self) -> None:
        awake, alarms, now = self._awake, self._alarms, self._loop.time()
        self._timer = self._loop.call_later(POLL_EVERY, self._sweep) if awake or alarms else None
        for fd, _ in self._epoll.poll(0, len(awake) or 1):
            awake[fd].read()
        while alarms and alarms[0][0] <= now:
            _, fd, stream = alarms.popleft()
            if self._napping.get(fd) is stream:
                del self._napping[fd]
                may_nap = not stream.read()
                if stream.seconds_left() is None:  # ends cannot be foreseen on this server
                    self._sleepless_until = now + NO_DEFERRING_AFTER_MISS
                self._place(fd, stream, may_nap)


@functools.lru_cache(maxsize=1)
def sweep_of(loop: asyncio.AbstractEventLoop) -> BatchPoller:
    return BatchPoller(loop)
