"""The one runner: keeps a probe on its schedule, for the daemon and for experiments alike."""

import asyncio
import contextlib
import math
import random

from benchd.load.probe import Ending, Probe
from benchd.load.schedule import arrivals, next_arrival, next_turn
from benchd.record import Emit, SkipReason

USERS_STARTED_AT_ONCE = 4  # more would hold up the reading of replies


class Runner:
    def __init__(self, probe: Probe, emit: Emit, rng: random.Random | None = None) -> None:
        self.emit = emit  # each request keeps the one that was set when it started
        self.requests_left = math.inf
        self.next_due = 0.0  # when one more request would have started
        self._probe = probe
        self._rng = rng or random.Random()
        self._loop = asyncio.get_running_loop()
        self._schedule: asyncio.Task[None] | None = None
        self._requests: set[asyncio.Task[Ending]] = set()

    async def run(self, delay: float = 0.0) -> None:
        """Returns once stopped, when every request has ended. Cancelling it cancels them."""
        rate = self._probe.config.rate
        with contextlib.closing(self._probe):
            async with asyncio.TaskGroup() as self._group:
                schedule = self._open_loop(rate, delay) if rate else self._closed_loop(delay)
                self._schedule = self._group.create_task(schedule)

    def stop(self) -> None:
        """Starts no more requests."""
        self.requests_left = 0
        if self._schedule:
            self._schedule.cancel()

    async def _open_loop(self, rate: float, delay: float) -> None:
        probe, config = self._probe, self._probe.config
        while self.requests_left:
            await probe.prepare()
            start, delay = self._loop.time() + delay, 0.0
            times = arrivals(start, rate, config.arrival or "poisson", self._rng)
            planned = next(times)
            while self.requests_left:
                await self._sleep_until(planned)
                if probe.unprepared:
                    break
                if len(self._requests) < config.in_flight_cap:
                    self._launch(planned)
                else:
                    self.emit(probe.skipped(SkipReason.IN_FLIGHT_CAP))
                planned, missed = next_arrival(times, planned, self._loop.time())
                self.next_due = planned
                if missed:
                    self.emit(probe.skipped(SkipReason.LATE, missed))

    async def _closed_loop(self, delay: float) -> None:
        config = self._probe.config
        await self._probe.prepare()
        async with asyncio.TaskGroup() as users:
            for user in range(config.users):
                users.create_task(self._user(delay + config.pace * user / config.users))
                if user % USERS_STARTED_AT_ONCE == 0:
                    await asyncio.sleep(0)

    async def _user(self, delay: float) -> None:
        planned, failures = self._loop.time() + delay, 0
        while True:
            await self._sleep_until(planned)
            if self._probe.unprepared:
                await self._probe.prepare()
                planned = self._loop.time()
            if not self.requests_left:
                return
            started = self._loop.time()
            self.next_due = started + self._probe.config.pace / self._probe.config.users
            ending = await asyncio.shield(self._launch(planned))
            failures = 0 if ending.ok else failures + 1
            planned = next_turn(started, ending.at, self._probe.config.pace, failures, self._rng)

    def _launch(self, planned: float) -> asyncio.Task[Ending]:
        request = self._group.create_task(self._probe.attempt(planned, self.emit))
        self._requests.add(request)
        request.add_done_callback(self._requests.discard)
        self.requests_left -= 1
        if not self.requests_left:
            self.stop()
        return request

    async def _sleep_until(self, moment: float) -> None:
        if (wait := moment - self._loop.time()) > 0:
            await asyncio.sleep(wait)
