"""Calls back when a socket is readable, at less cost than the event loop's own `add_reader`.

That call takes several microseconds of Python for each request, and so does each event. On Linux
the sockets are therefore in an epoll instance of their own, and the event loop watches only that.

Waking up costs more than decoding a token does. The kernel notes when bytes arrive (see timing.py),
so reading them a moment later changes no figure. Once `batch_from_streams` streams are being read
chunk by chunk, further ones are therefore *batched*: they are read together every BATCH_EVERY
seconds. A stream's first output is never batched.
"""

import asyncio
import contextlib
import functools
import select
import sys
import threading
from collections.abc import Callable

BATCH_EVERY = 0.001
MOST_EVENTS = 256  # in one turn of the event loop, so that its timers are not kept waiting

Callback = Callable[[], object]

_of_thread = threading.local()


class Poller:
    """Watches sockets through the event loop itself, which works on every system."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop

    def watch(self, fd: int, on_readable: Callback) -> None:
        """Starts to watch a socket, or replaces its callback. It is no longer batched."""
        self.loop.add_reader(fd, on_readable)

    def watch_stream(self, fd: int, batch_from_streams: int) -> None:
        """Notes that a watched socket will be read chunk by chunk, so that it may be batched."""

    def forget(self, fd: int) -> None:
        """Must be called before a socket that may be watched is closed."""
        self.loop.remove_reader(fd)


class EpollPoller(Poller):
    """Watches sockets with Linux's epoll."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(loop)
        self._callbacks: dict[int, Callback] = {}
        self._streams: set[int] = set()
        self._batched: set[int] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._epoll = select.epoll()
        loop.add_reader(self._epoll.fileno(), self._dispatch, self._epoll, MOST_EVENTS)

    @functools.cached_property
    def _batch_epoll(self) -> "select.epoll":
        return select.epoll()

    def watch(self, fd: int, on_readable: Callback) -> None:
        if fd in self._batched:
            self.forget(fd)
        if fd not in self._callbacks:
            self._epoll.register(fd, select.EPOLLIN)
        self._callbacks[fd] = on_readable
        self._streams.discard(fd)

    def watch_stream(self, fd: int, batch_from_streams: int) -> None:
        self._streams.add(fd)
        if len(self._streams) >= batch_from_streams:
            with contextlib.suppress(OSError):  # no descriptor for epoll: stay unbatched
                self._batch_epoll.register(fd, select.EPOLLIN)
                self._epoll.unregister(fd)
                self._batched.add(fd)
                self._timer = self._timer or self.loop.call_later(BATCH_EVERY, self._read_batch)

    def forget(self, fd: int) -> None:
        if self._callbacks.pop(fd, None):
            (self._batch_epoll if fd in self._batched else self._epoll).unregister(fd)
            self._streams.discard(fd)
            self._batched.discard(fd)

    def _dispatch(self, epoll: "select.epoll", most: int) -> None:
        callbacks = self._callbacks
        for fd, _ in epoll.poll(0, most):
            callbacks[fd]()

    def _read_batch(self) -> None:
        self._timer = self.loop.call_later(BATCH_EVERY, self._read_batch) if self._batched else None
        self._dispatch(self._batch_epoll, len(self._batched) or 1)


def running_poller() -> Poller:
    """The poller of the running loop. Benchmarks in other threads have their own."""
    loop = asyncio.get_running_loop()
    poller: Poller | None = getattr(_of_thread, "poller", None)
    if poller is None or poller.loop is not loop:
        poller = _of_thread.poller = (EpollPoller if sys.platform == "linux" else Poller)(loop)
    return poller
