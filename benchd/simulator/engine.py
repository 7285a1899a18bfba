"""The simulated model: slots, a queue for them, prefill and decode."""

import asyncio
import contextlib
import random
from collections.abc import AsyncIterator, Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from benchd.simulator.cache import PrefixCache

Fault = Literal["none", "hang", "overloaded", "error", "error_in_stream", "cut", "garbage"]
_Milliseconds = Annotated[float, Meta(ge=0, le=3_600_000)]
_Fraction = Annotated[float, Meta(ge=0, le=1)]


class Settings(Struct, frozen=True, forbid_unknown_fields=True):
    slots: Annotated[int, Meta(ge=1)] = 4
    max_queue: Annotated[int, Meta(ge=0)] = 10_000
    base_ms: _Milliseconds = 10.0
    prefill_ms: _Milliseconds = 1.0  # for each prompt token that is not cached
    decode_ms: _Milliseconds = 10.0  # for each output token after the first
    noise: _Fraction = 0.05  # the spread of the logarithm of a request's speed
    cache_tokens: Annotated[int, Meta(ge=0)] = 100_000
    fault: Fault = "none"
    fault_rate: _Fraction = 1.0


class Engine:
    def __init__(self, settings: Settings, rng: random.Random | None = None) -> None:
        self.settings = settings
        self.running = 0
        self._rng = rng or random.Random()
        self._cache = PrefixCache()
        self._queue: dict[asyncio.Future[None], None] = {}  # in order of arrival

    def change(self, **changes: Any) -> None:
        """Raises msgspec.ValidationError if a name or value is wrong."""
        self.settings = msgspec.convert(msgspec.structs.asdict(self.settings) | changes, Settings)
        self._admit()

    @property
    def waiting(self) -> int:
        return len(self._queue)

    def next_fault(self) -> Fault:
        if self.running >= self.settings.slots and self.waiting >= self.settings.max_queue:
            return "overloaded"
        return self.settings.fault if self._rng.random() < self.settings.fault_rate else "none"

    @contextlib.asynccontextmanager
    async def slot(self) -> AsyncIterator[None]:
        turn = asyncio.get_running_loop().create_future()
        self._queue[turn] = None
        self._admit()
        try:
            await turn
            yield
        finally:
            if turn in self._queue:
                del self._queue[turn]
            elif not turn.cancelled():
                self.running -= 1
                self._admit()

    async def prefill(self, prompt: Sequence[str]) -> int:
        """Returns how many of the prompt's tokens were cached."""
        cached = self._cache.use(prompt, self.settings.cache_tokens)
        work = self.settings.base_ms + self.settings.prefill_ms * (len(prompt) - cached)
        await asyncio.sleep(work * self._luck() / 1000)
        return cached

    async def decode(self, tokens: int) -> AsyncIterator[int]:
        """Yields each token's number when it is due. The first comes with the prefill."""
        loop = asyncio.get_running_loop()
        due, luck = loop.time(), self._luck()
        for token in range(tokens):
            await asyncio.sleep(due - loop.time())
            yield token
            due += self.settings.decode_ms * luck / 1000

    def _luck(self) -> float:
        return self._rng.lognormvariate(0, self.settings.noise)

    def _admit(self) -> None:
        while self._queue and self.running < self.settings.slots:
            turn = next(iter(self._queue))
            del self._queue[turn]
            if not turn.cancelled():
                self.running += 1
                turn.set_result(None)
