"""Builds a probe's requests ahead of their time, where building one could make benchd late.

A short synthetic prompt is built when it is sent. Anything that reads a file, has an attachment or
is long is built in a thread, and waits in a queue. The queue holds as many requests as the probe
sends in AHEAD_SECONDS, which covers the reading of a dataset's next pass. It holds at least
LEAST_AHEAD, since arrivals come in clumps, and it stops growing at MOST_BYTES.

A thread that runs Python keeps the event loop waiting for up to 5 ms after each system call, so the
thread pauses whenever it has worked for a moment (see `core.tasks.Pacer`).
"""

import asyncio
import contextlib
import math
import threading
from collections import deque
from collections.abc import Callable, Iterator

from benchd.core.tasks import Pacer, in_thread
from benchd.load.probe import PreparedRequest
from benchd.workload.passes import PlannedRow

AHEAD_SECONDS, LEAST_AHEAD, MOST_AHEAD, MOST_BYTES = 3.0, 8, 20_000, 256 << 20
LARGE_BYTES = 64 << 20  # beyond this, only what is needed at once is worth its memory


class RequestSupply:
    """The requests for one runner's rows, in their order. Each is built only when it is sent."""

    def __init__(self, rows: Iterator[PlannedRow]) -> None:
        self._rows = rows

    async def fill(self, needed: float) -> None:
        """Waits until enough requests are ready, or the `needed` ones of the whole run."""

    async def take(self, needed: float = math.inf) -> PreparedRequest:
        """The next request. At most `needed` more will be taken, this one included."""
        return PreparedRequest(next(self._rows))

    def discard(self, count: int) -> None:
        """Drops the next requests, whose arrivals in a trace were skipped."""
        for _ in range(count):
            next(self._rows, None)

    def in_use(self) -> contextlib.AbstractContextManager[None]:
        """Afterwards no more is built. What has been built is kept for the next `fill`."""
        return contextlib.nullcontext()


class QueuedSupply(RequestSupply):
    """Builds the requests ahead of their time, in a thread."""

    def __init__(
        self,
        rows: Iterator[PlannedRow],
        build: Callable[[PlannedRow], PreparedRequest],
        at_once: int,
        rate: float,
    ) -> None:
        """`at_once` requests may be taken together."""
        super().__init__(rows)
        self._build, self._is_idle = build, False
        self._at_once = max(at_once, LEAST_AHEAD)
        self._first_depth = min(math.ceil(rate * AHEAD_SECONDS), MOST_AHEAD)
        self._loop = asyncio.get_running_loop()
        self._ready: deque[PreparedRequest] = deque()
        self._built_bytes = self._taken_bytes = 0  # each has one writer, so neither needs a lock
        self._taken_at: deque[float] = deque(maxlen=MOST_AHEAD)
        self._unwanted = self._dropped = 0
        self._dropping = threading.Lock()
        self._filling: asyncio.Future[None] | None = None
        self._waiting: deque[asyncio.Future[None]] = deque()

    async def fill(self, needed: float) -> None:
        self._is_idle = False
        if filling := self._refill(needed):
            await asyncio.shield(filling)

    async def take(self, needed: float = math.inf) -> PreparedRequest:
        while (request := self._pop()) is None:
            filling = self._refill(max(needed, 1))
            assert filling is not None
            self._waiting.append(built := self._loop.create_future())
            await asyncio.wait([filling, built], return_when=asyncio.FIRST_COMPLETED)
            built.cancel()
        self._taken_at.append(self._loop.time())
        if 2 * len(self._ready) < self._depth() and 2 * self._bytes < MOST_BYTES:
            self._refill(needed - 1)
        return request

    def discard(self, count: int) -> None:
        self._unwanted += count

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._is_idle = True

    @property
    def _bytes(self) -> int:
        return self._built_bytes - self._taken_bytes

    def _pop(self) -> PreparedRequest | None:
        with self._dropping:
            while self._ready:
                request = self._ready.popleft()
                self._taken_bytes += request.size
                if self._dropped == self._unwanted:
                    return request
                self._dropped += 1
        return None

    def _depth(self) -> int:
        while self._taken_at and self._taken_at[0] < self._loop.time() - AHEAD_SECONDS:
            self._taken_at.popleft()
        return max(self._at_once, self._first_depth, len(self._taken_at))

    def _refill(self, needed: float) -> asyncio.Future[None] | None:
        """Starts the thread unless it is running. Returns None if nothing is to be built."""
        if self._filling and not self._filling.done():
            return self._filling
        if self._filling:
            self._filling.result()  # an unexpected error must not go unseen
        depth = min(self._depth(), needed)
        if depth <= len(self._ready):
            return None
        self._filling = in_thread(lambda: self._build_until(depth))
        return self._filling

    def _build_until(self, depth: float) -> None:
        pacer, ready = Pacer(), self._ready
        while len(ready) < depth and not self._is_idle:
            if self._bytes > (MOST_BYTES if len(ready) < self._at_once else LARGE_BYTES):
                return
            if (row := next(self._rows, None)) is None:  # a trace has ended
                return
            with self._dropping:
                if not ready and self._dropped < self._unwanted:
                    self._dropped += 1
                    continue
            request = self._build(row)
            self._built_bytes += request.size
            ready.append(request)
            if self._waiting and not self._is_idle:
                self._loop.call_soon_threadsafe(self._wake)
            pacer.pause_if_due()

    def _wake(self) -> None:
        while self._waiting:
            if not (waiter := self._waiting.popleft()).done():
                waiter.set_result(None)
                return
