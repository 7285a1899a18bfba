"""Gives diagnostic requests a server to themselves, so that they never overlap a probe's.

Exclusive use begins only at a moment when benchd has no request open on the server. A probe's
request that falls due during it is postponed by its whole length. So the probes' requests keep
their order and their spacing, and meet the server as they would have without the interruption.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator


class ExclusiveUse:
    """Counts a server's open requests, and lets one task at a time keep new ones waiting.

    Targets with one address, such as the models of one Triton, share it.
    """

    def __init__(self) -> None:
        self.in_flight = 0
        self.senders = 0  # of diagnostic requests, which divide one budget of time
        self._turn = asyncio.Lock()
        self._wanted: asyncio.Event | None = None  # is set once the target is idle and held
        self._held: asyncio.Future[float] | None = None  # its result is how long it lasted
        self._held_since = 0.0

    @property
    def is_held(self) -> bool:
        return self._held is not None

    def request_started(self) -> None:
        self.in_flight += 1

    def request_ended(self) -> None:
        self.in_flight -= 1
        if self._wanted:
            self._hold_if_idle()  # at once, since a closed-loop user is about to send again

    async def postponement(self) -> float:
        """Waits until the exclusive use has ended, and returns its length in seconds."""
        return await asyncio.shield(self._held) if self._held else 0.0

    def add_senders(self, count: int) -> None:
        self.senders += count

    @contextlib.asynccontextmanager
    async def when_idle(self, patience: float) -> AsyncIterator[bool]:
        """Yields whether the server became idle within `patience` seconds, and is now held."""
        async with contextlib.AsyncExitStack() as turn:
            is_held = False
            try:
                async with asyncio.timeout(patience):
                    await turn.enter_async_context(self._turn)
                    turn.callback(self._release)
                    await self._acquire()
                is_held = True
            except TimeoutError:
                await turn.aclose()
            yield is_held

    async def _acquire(self) -> None:
        while True:
            self._wanted = wanted = asyncio.Event()
            self._hold_if_idle()
            await wanted.wait()
            await asyncio.sleep(0)  # a request that was launched just before starts now
            if not self.in_flight:
                return
            self._release()

    def _hold_if_idle(self) -> None:
        if self._wanted and not self.in_flight:
            loop = asyncio.get_running_loop()
            self._held, self._held_since = loop.create_future(), loop.time()
            self._wanted.set()
            self._wanted = None

    def _release(self) -> None:
        if self._held:
            self._held.set_result(self._held.get_loop().time() - self._held_since)
        self._held = self._wanted = None
