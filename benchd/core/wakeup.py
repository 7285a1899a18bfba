"""A flag that one task waits for. An `asyncio.Event` takes 900 bytes, and targets have several."""

import asyncio


class Wakeup:
    """Stays set until the waiting task has taken it."""

    __slots__ = ("_is_set", "_waiter")

    def __init__(self) -> None:
        self._is_set = False
        self._waiter: asyncio.Future[None] | None = None

    def set(self) -> None:
        self._is_set = True
        self._wake()

    async def take(self, timeout: float) -> bool:
        """Waits at most this many seconds. Returns whether it is set, and clears it."""
        if not self._is_set and timeout > 0:
            loop = asyncio.get_running_loop()
            self._waiter, timer = loop.create_future(), loop.call_later(timeout, self._wake)
            try:
                await self._waiter
            finally:
                timer.cancel()
                self._waiter = None
        was_set, self._is_set = self._is_set, False
        return was_set

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
