"""Reads many streams at once, a millisecond apart, in place of waking up for every token.

Waking up costs more than the token does. The kernel has noted when each arrived, so the delay
changes no figure. Linux only, like those notes.
"""

import asyncio
import functools
import select
from collections.abc import Callable

EVERY = 0.001


class Sweep:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._epoll = select.epoll()
        self._readers: dict[int, Callable[[], None]] = {}
        self._timer: asyncio.TimerHandle | None = None

    def add(self, fd: int, read: Callable[[], None]) -> None:
        self._epoll.register(fd, select.EPOLLIN)
        self._readers[fd] = read
        if self._timer is None:
            self._timer = self._loop.call_later(EVERY, self._sweep)

    def remove(self, fd: int) -> None:
        self._epoll.unregister(fd)
        del self._readers[fd]

    def _sweep(self) -> None:
        readers = self._readers
        self._timer = self._loop.call_later(EVERY, self._sweep) if readers else None
        for fd, _ in self._epoll.poll(0, len(readers) or 1):
            readers[fd]()


@functools.lru_cache(maxsize=1)
def sweep_of(loop: asyncio.AbstractEventLoop) -> Sweep:
    return Sweep(loop)
