"""Keeps a probe on its schedule, for the daemon and for experiments alike.

An open loop starts each request at its arrival time, whether or not earlier ones have ended. An
arrival that cannot be sent is recorded as skipped, and is never queued. A closed loop runs a fixed
number of users, each of which waits for its reply before it sends again. schedule.py computes the
times for both.
"""

import asyncio
import contextlib
import math
import random
from collections.abc import Callable, Iterator

from benchd.config.shard import WHOLE, Shard
from benchd.core.events import Emit
from benchd.core.record import SkipReason
from benchd.load.probe import AttemptEnd, Probe
from benchd.load.schedule import arrivals, next_arrival, next_turn, shard_share, withheld_until
from benchd.workload.source import PlannedRow

USERS_STARTED_AT_ONCE = 4  # per turn of the event loop; more would delay reading replies


class Runner:
    """Starts a probe's requests when they are due, in an open or a closed loop."""

    def __init__(
        self,
        probe: Probe,
        sink: Callable[[], Emit],
        rng: random.Random | None = None,
        shard: Shard = WHOLE,
    ) -> None:
        """`sink` is called as each request starts, and returns where to emit its record.

        That lets a benchmark tell warm-up requests from measured ones, whenever they end.
        """
        self.requests_left = math.inf
        self.next_due = 0.0  # when one more request would have started, in any shard
        self._sink = sink
        self._probe, self._shard = probe, shard
        self._rows = shard_share(probe.source.planned, shard)
        self._rng = rng or random.Random()
        self._loop = asyncio.get_running_loop()
        self._schedule: asyncio.Task[None] | None = None
        self._requests: set[asyncio.Task[AttemptEnd]] = set()

    async def run(self, delay: float = 0.0) -> None:
        """Returns once stopped, when every request has ended. Cancelling it cancels them."""
        with contextlib.closing(self._probe):
            async with asyncio.TaskGroup() as self._group:
                schedule = (
                    self._open_loop(delay)
                    if self._probe.config.open_loop
                    else self._closed_loop(delay)
                )
                self._schedule = self._group.create_task(schedule)
                try:
                    await asyncio.wait([self._schedule])
                finally:
                    # On cancellation the group stops taking tasks before the users are
                    # cancelled, so they must be told now to launch no more.
                    self.stop()

    def stop_after(self, requests: int) -> None:
        """Starts at most this many more requests."""
        self.requests_left = min(self.requests_left, requests)

    def stop(self) -> None:
        """Starts no more requests."""
        self.requests_left = 0
        if self._schedule:
            self._schedule.cancel()

    async def _open_loop(self, delay: float) -> None:
        probe, cap = self._probe, self._probe.config.in_flight_cap(self._shard)
        await self._prepare()
        start, due = self._loop.time() + delay, self._arrivals()
        arrival = next(due, None)
        while arrival and self.requests_left:
            offset, row = arrival
            start += await self._wait_until(start + offset)
            if await self._prepare():
                start = self._loop.time() - offset  # shift the schedule by the time that took
            if reason := probe.withheld:
                self._skip(reason)
            elif len(self._requests) < cap:
                self._launch(start + offset, row)
            else:
                self._skip(SkipReason.IN_FLIGHT_CAP)
            arrival, missed = next_arrival(due, offset, self._loop.time() - start)
            gap = arrival[0] - offset if arrival else 0
            self.next_due = start + offset + gap / self._shard.of
            if missed:
                self._skip(probe.withheld or SkipReason.LATE, missed)
        self.requests_left = 0

    def _arrivals(self) -> Iterator[tuple[float, PlannedRow]]:
        probe, shard = self._probe, self._shard
        if probe.config.speed:
            return shard_share(probe.source.timed(again=probe.unattended), shard)
        times = arrivals(probe.config, self._rng, probe.unattended, shard)
        return zip(times, self._rows, strict=False)

    async def _closed_loop(self, delay: float) -> None:
        config = self._probe.config
        await self._prepare()
        async with asyncio.TaskGroup() as users:
            for number, user in enumerate(shard_share(range(config.users), self._shard)):
                users.create_task(self._user(delay + config.pace * user / config.users))
                if number % USERS_STARTED_AT_ONCE == 0:
                    await asyncio.sleep(0)

    async def _user(self, delay: float) -> None:
        probe, pace = self._probe, self._probe.config.pace
        planned, failures, last_duration = self._loop.time() + delay, 0, None
        while True:
            planned += await self._wait_until(planned)
            if await self._prepare():
                planned = self._loop.time()
            if not self.requests_left:
                return
            started = self._loop.time()
            if reason := probe.withheld:
                self._skip(reason)
                backoff_ends = None if reason is SkipReason.PAUSED else probe.target.backoff.until
                planned = next_turn(
                    started,
                    withheld_until(started, last_duration, backoff_ends),
                    pace,
                    0,
                    self._rng,
                )
                continue
            self.next_due = started + pace / probe.config.users
            ending = await asyncio.shield(self._launch(planned, next(self._rows)))
            if ending.ok:
                failures, last_duration = 0, ending.at - started
            else:
                failures += 1
            planned = next_turn(started, ending.at, pace, failures, self._rng)

    async def _prepare(self) -> bool:
        """Prepares the probe if needed, and returns whether it did.

        Preparing sends requests too, so it waits while the probe is paused or backing off.
        """
        if needed := self._probe.unprepared and not self._probe.withheld:
            await self._probe.prepare()
        return needed

    def _skip(self, reason: SkipReason, count: int = 1) -> None:
        emit = self._sink()
        emit(self._probe.skipped(reason, count))

    def _launch(self, planned: float, row: PlannedRow) -> asyncio.Task[AttemptEnd]:
        request = self._group.create_task(self._probe.attempt(planned, self._sink(), row))
        self._requests.add(request)
        request.add_done_callback(self._requests.discard)
        self.requests_left -= 1
        if not self.requests_left:
            self.stop()
        return request

    async def _wait_until(self, moment: float) -> float:
        """Returns the seconds by which diagnostic requests have postponed that moment."""
        exclusive, postponed = self._probe.target.exclusive, 0.0
        while True:
            if (wait := moment + postponed - self._loop.time()) > 0:
                await asyncio.sleep(wait)
            if not exclusive.is_held:
                return postponed
            postponed += await exclusive.postponement()
