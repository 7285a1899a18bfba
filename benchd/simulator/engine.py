"""The simulated model: slots, a queue for them, prefill and decode."""

import asyncio
import contextlib
import random
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from benchd.simulator.cache import PrefixCache

IDLE_WATTS, WORKING_WATTS, FULL_WATTS = 60.0, 240.0, 400.0

Fault = Literal["none", "hang", "overloaded", "error", "error_in_stream", "cut", "garbage"]
Flaw = Literal[
    "none",
    "disagree",
    "ignore_stop",
    "overrun",
    "echo",
    "miscount",
    "ignore_cancel",
    "accept_any_length",
    "frozen_counters",
]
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
    network_ms: _Milliseconds = 0.0  # before the server sees a request
    other_users: Annotated[int, Meta(ge=0, le=10_000)] = 0  # who send back to back
    kv_cache_tokens: Annotated[int, Meta(ge=1)] = 100_000  # running requests past it are preempted
    power_limit_watts: Annotated[float, Meta(gt=IDLE_WATTS)] = 400.0
    thermal_speed: Annotated[float, Meta(gt=0, le=1)] = 1.0  # under 1, the GPU is too hot
    version: str = "1"
    fault: Fault = "none"
    fault_rate: _Fraction = 1.0
    flaw: Flaw = "none"


class SimulatedEngine:
    def __init__(self, settings: Settings, rng: random.Random | None = None) -> None:
        self.settings = settings
        self.running = 0
        self._rng = rng or random.Random()
        self._loop = asyncio.get_running_loop()
        self._queue: dict[asyncio.Future[None], None] = {}  # in order of arrival
        self._kv_tokens = 0
        self._joules, self._metered_at = 0.0, self._loop.time()
        self._others: list[asyncio.Task[None]] = []
        self.restart()
        self.change()

    def restart(self) -> None:
        """Its counters and its cache start anew."""
        self.started_at = time.time()
        self.counts: dict[str, float] = defaultdict(int)
        self._cache = PrefixCache()

    def change(self, restart: bool = False, **changes: Any) -> None:
        """Raises msgspec.ValidationError if a name or value is wrong."""
        self.energy_joules()
        self.settings = msgspec.convert(msgspec.structs.asdict(self.settings) | changes, Settings)
        if restart:
            self.restart()
        while len(self._others) > self.settings.other_users:
            self._others.pop().cancel()
        while len(self._others) < self.settings.other_users:
            self._others.append(asyncio.create_task(self._other_user()))
        self._admit()

    @property
    def watts(self) -> float:
        return min(self._wanted_watts, self.settings.power_limit_watts)

    @property
    def speed(self) -> float:
        """Under 1 while heat or the power limit holds it back."""
        powered = (
            (self.watts - IDLE_WATTS) / (self._wanted_watts - IDLE_WATTS) if self.running else 1
        )
        return powered * self.settings.thermal_speed

    @property
    def _wanted_watts(self) -> float:
        load = min(1.0, self.running / self.settings.slots)
        return WORKING_WATTS + (FULL_WATTS - WORKING_WATTS) * load if load else IDLE_WATTS

    def energy_joules(self) -> float:
        """Also called before anything changes the power."""
        since, self._metered_at = self._metered_at, self._loop.time()
        self._joules += self.watts * (self._metered_at - since)
        return self._joules

    @property
    def kv_cache_usage(self) -> float:
        return min(1.0, self._kv_tokens / self.settings.kv_cache_tokens)

    @property
    def waiting(self) -> int:
        return len(self._queue)

    def next_fault(self) -> Fault:
        if self.running >= self.settings.slots and self.waiting >= self.settings.max_queue:
            return "overloaded"
        return self.settings.fault if self._rng.random() < self.settings.fault_rate else "none"

    async def generate(self, prompt: Sequence[str], tokens: int) -> AsyncGenerator[int, None]:
        """Yields when each token is due: how many of the prompt's tokens were cached."""
        await asyncio.sleep(self.settings.network_ms / 1000)
        arrived = self._loop.time()
        async with self._slot(len(prompt) + tokens):
            cached = await self._prefill(prompt)
            self.counts["ttft_seconds"] += self._loop.time() - arrived
            self.counts["first_tokens"] += 1
            due, luck = self._loop.time(), self._luck()
            for _ in range(tokens):
                await asyncio.sleep(due - self._loop.time())
                self.counts["output_tokens"] += self.settings.flaw != "frozen_counters"
                yield cached
                due += self.settings.decode_ms * luck / self.speed / 1000

    @contextlib.asynccontextmanager
    async def _slot(self, kv_tokens: int) -> AsyncIterator[None]:
        turn = self._loop.create_future()
        self._queue[turn] = None
        self._admit()
        held = 0
        try:
            await turn
            self._kv_tokens += (held := kv_tokens)
            yield
        finally:
            self._kv_tokens -= held
            if turn in self._queue:
                del self._queue[turn]
            elif not turn.cancelled():
                self.energy_joules()
                self.running -= 1
                self._admit()

    async def _prefill(self, prompt: Sequence[str]) -> int:
        cached = self._cache.use(prompt, self.settings.cache_tokens)
        self.counts["input_tokens"] += len(prompt)
        self.counts["cached_tokens"] += cached
        work = self.settings.base_ms + self.settings.prefill_ms * (len(prompt) - cached)
        if self._kv_tokens > self.settings.kv_cache_tokens:
            self.counts["preemptions"] += 1
            work *= 2  # it is thrown away and done again
        await asyncio.sleep(work * self._luck() / self.speed / 1000)
        return cached

    async def _other_user(self) -> None:
        while True:
            prompt = [str(self._rng.random())] * 64
            async with contextlib.aclosing(
                self.generate(prompt, self._rng.randint(8, 24))
            ) as tokens:
                async for _ in tokens:
                    pass
            await asyncio.sleep(0.001)

    def _luck(self) -> float:
        return self._rng.lognormvariate(0, self.settings.noise)

    def _admit(self) -> None:
        while self._queue and self.running < self.settings.slots:
            turn = next(iter(self._queue))
            del self._queue[turn]
            if not turn.cancelled():
                self.energy_joules()
                self.running += 1
                turn.set_result(None)
