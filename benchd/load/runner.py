"""Keeps a probe on its schedule, for the daemon and for experiments alike.

An open loop starts each request at its arrival time, whether or not earlier ones have ended. An
arrival that cannot be sent is recorded as skipped, and is never queued. A closed loop runs a fixed
number of users, each of which waits for its reply before it sends again. schedule.py computes the
times for both.

With conversations, each arrival begins one, and each user has one at a time. Only a first turn can
be skipped for the cap on requests in flight. A pause or a back-off ends a conversation, since its
next turn would no longer find the server's cache as a user's does.
"""

import asyncio
import contextlib
import itertools
import math
import random
from collections.abc import Callable, Iterator
from threading import Lock

from benchd.config.shard import WHOLE, Shard
from benchd.core.events import Emit
from benchd.core.randomness import UNSEEDED
from benchd.core.record import SkipReason
from benchd.core.tasks import in_thread, locked
from benchd.load.probe import AttemptEnd, PreparedRequest, Probe
from benchd.load.schedule import arrivals, next_arrival, next_start, shard_share, withheld_until
from benchd.load.supply import QueuedSupply, RequestSupply
from benchd.load.turns import Turns
from benchd.workload.passes import PlannedRow

STARTED_AT_ONCE = 4  # per turn of the event loop; more would delay reading replies


class Runner:
    """Starts a probe's requests when they are due, in an open or a closed loop."""

    def __init__(
        self,
        probe: Probe,
        sink: Callable[[], Emit],
        rng: random.Random | None = None,
        shard: Shard = WHOLE,
        may_send: Callable[[], bool] | None = None,
    ) -> None:
        """`sink` is called as each request starts, and returns where to emit its record.

        That lets a benchmark tell warm-up requests from measured ones, whenever they end. A closed
        loop asks `may_send` just before each request, and stops at the first refusal.
        """
        self.requests_left = math.inf
        self.next_due = 0.0  # when one more request would have started, in any shard
        self._sink, self._may_send = sink, may_send
        self._probe, self._shard = probe, shard
        self._rng = rng or UNSEEDED
        self._times, self._supply = self._plan()
        # An open loop's next arrival, and the request for it, which outlast a warm-up.
        self._offset: float | None = None
        self._upcoming: PreparedRequest | None = None
        self._loop = asyncio.get_running_loop()
        self._schedule: asyncio.Task[None] | None = None
        self._requests: set[asyncio.Task[AttemptEnd]] = set()  # of an open loop
        self._waiting_users: set[asyncio.Task[None]] = set()  # those with no request open

    @property
    def next_offset(self) -> float | None:
        """After an open loop has run: its next arrival's time in the schedule, if it has one."""
        return self._offset

    async def build_ahead(self, requests: int | None) -> None:
        """Builds the first requests, of at most this many, so that the run can start on time."""
        await self._supply.fill(requests or math.inf)

    def resume(self) -> None:
        """After a warm-up, the schedule starts afresh and the rows go on where they were."""
        self.requests_left = math.inf
        if not self._probe.config.speed:
            self._times, self._offset = self._arrivals(), None
        elif self._offset is None:  # the trace has ended, so it starts again
            self._times, self._supply = self._plan()

    async def run(self, delay: float = 0.0) -> None:
        """Returns once stopped, when every request has ended. Cancelling it cancels them."""
        with contextlib.closing(self._probe), self._supply.in_use():
            try:
                async with asyncio.TaskGroup() as self._group:
                    if self._probe.config.open_loop:
                        await self._run_open_loop(delay)
                    else:
                        self._schedule = self._group.create_task(self._start_users(delay))
            finally:
                self.stop()

    def stop_after(self, requests: int) -> None:
        """Starts at most this many more requests."""
        self.requests_left = min(self.requests_left, requests)

    def stop(self) -> None:
        """Starts no more requests."""
        self.requests_left = 0
        if self._schedule:
            self._schedule.cancel()
        for user in self._waiting_users:
            user.cancel()
        self._waiting_users.clear()

    async def _run_open_loop(self, delay: float) -> None:
        self._schedule = self._group.create_task(self._open_loop(delay))
        try:
            await asyncio.wait([self._schedule])
        finally:
            # On cancellation the group stops taking tasks before the schedule is cancelled, so it
            # must be told now to launch no more.
            self.stop()

    async def _open_loop(self, delay: float) -> None:
        async with asyncio.TaskGroup() as conversations:
            await self._send_arrivals(delay, conversations)
        self.requests_left = 0

    async def _send_arrivals(self, delay: float, conversations: asyncio.TaskGroup) -> None:
        probe, cap = self._probe, self._probe.config.in_flight_cap(self._shard)
        await self._prepare()
        await self._supply.fill(self.requests_left)
        if self._offset is None:
            start, self._offset = self._loop.time() + delay, next(self._times, None)
        else:
            start = self._loop.time() + delay - self._offset
        arrival_numbers = itertools.count()
        while (offset := self._offset) is not None and self.requests_left:
            request = self._upcoming = self._upcoming or await self._take()
            if next(arrival_numbers) % STARTED_AT_ONCE == 0 and start + offset < self._loop.time():
                await asyncio.sleep(0)  # a schedule that is behind never waits
            start += await self._wait_until(start + offset)
            if await self._prepare():
                start = self._loop.time() - offset  # shift the schedule by the time that took
            if reason := probe.withheld:
                self._skip(reason)
            elif len(self._requests) < cap:
                first_turn = self._launch(start + offset, request)
                if probe.config.converses:
                    conversations.create_task(self._send_later_turns(first_turn))
                self._upcoming = None
            else:
                self._skip(SkipReason.IN_FLIGHT_CAP)
            self._offset, missed = next_arrival(self._times, offset, self._loop.time() - start)
            gap = 0 if self._offset is None else self._offset - offset
            self.next_due = start + offset + gap / self._shard.of
            if missed:
                self._skip(probe.withheld or SkipReason.LATE, missed)
            if probe.config.speed:  # each row of a trace belongs to one arrival
                self._upcoming = None
                self._supply.discard(missed)

    async def _send_later_turns(self, first_turn: asyncio.Task[AttemptEnd]) -> None:
        ending = await asyncio.shield(first_turn)
        while conversation := ending.conversation:
            planned = ending.at + conversation.pause
            planned += await self._wait_until(planned)
            if await self._prepare():
                planned = self._loop.time()
            if not self.requests_left:
                return
            if reason := self._probe.withheld:
                self._skip(reason)
                self._probe.end_conversation(conversation)
                return
            ending = await asyncio.shield(self._launch(planned, conversation))

    def _plan(self) -> tuple[Iterator[float], RequestSupply]:
        """The arrival times of an open loop, and the requests to send."""
        probe, config, shard = self._probe, self._probe.config, self._shard
        times: Iterator[float]
        rows: Iterator[PlannedRow]
        if config.speed:
            timed, lock = shard_share(probe.source.timed(again=probe.unattended), shard), Lock()
            for_times, for_rows = (locked(each, lock) for each in itertools.tee(timed))
            times, rows = (time for time, _ in for_times), (row for _, row in for_rows)
        else:
            times, rows = self._arrivals(), shard_share(probe.source.planned, shard)
        if not probe.source.is_costly:
            return times, RequestSupply(rows)
        users, rate = shard.share(config.users), config.top_rate / shard.of
        return times, QueuedSupply(rows, probe.build, users, rate)

    def _arrivals(self) -> Iterator[float]:
        if not self._probe.config.open_loop:
            return iter(())
        return arrivals(self._probe.config, self._rng, self._probe.unattended, self._shard)

    async def _take(self) -> PreparedRequest:
        request = await self._supply.take(self.requests_left)
        if request.call and not self._probe.is_current(request):
            return await in_thread(lambda: self._probe.build(request.row))
        return request

    async def _start_users(self, delay: float) -> None:
        config = self._probe.config
        await self._prepare()
        await self._supply.fill(self.requests_left)
        for number, user in enumerate(shard_share(range(config.users), self._shard)):
            self._group.create_task(self._user(delay + config.pace * user / config.users))
            if number % STARTED_AT_ONCE == 0:
                await asyncio.sleep(0)
        self._schedule = None  # a task that has ended still takes memory

    async def _user(self, delay: float) -> None:
        """Sends its requests in its own task, which `stop` cancels only between them."""
        probe, loop, waiting = self._probe, self._loop, self._waiting_users
        pace, users, task = probe.config.pace, probe.config.users, asyncio.current_task()
        assert task is not None
        planned, failures, last_duration = loop.time() + delay, 0, None
        request: PreparedRequest | Turns | None = None
        while self.requests_left:
            waiting.add(task)
            request = request or await self._take()
            # The replies that came together are all recorded before any user sends again. Doing
            # like work together takes a fifth less CPU.
            await asyncio.sleep(0)
            if planned > loop.time() or probe.target.exclusive.is_held:
                planned += await self._wait_until(planned)
            if probe.unprepared and await self._prepare():
                planned = loop.time()
            if not self.requests_left:
                return
            started = loop.time()
            if reason := probe.withheld:
                self._skip(reason)
                if isinstance(request, Turns):
                    probe.end_conversation(request)
                    request = None
                backoff_ends = None if reason is SkipReason.PAUSED else probe.target.backoff.until
                resumes = withheld_until(started, last_duration, backoff_ends)
                planned = next_start(started, resumes, pace, 0, self._rng)
                continue
            if self._may_send and not self._may_send():
                self.stop()
                return
            self.next_due = started + pace / users
            waiting.discard(task)
            ending = await probe.attempt(planned, self._count_request(), request)
            request = ending.conversation
            if ending.ok:
                failures, last_duration = 0, ending.at - started
            else:
                failures += 1
            ready = ending.at + (request.pause if request else 0.0)
            planned = next_start(started, ready, pace, failures, self._rng)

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

    def _launch(self, planned: float, work: PreparedRequest | Turns) -> asyncio.Task[AttemptEnd]:
        request = self._group.create_task(self._probe.attempt(planned, self._count_request(), work))
        self._requests.add(request)
        request.add_done_callback(self._requests.discard)
        return request

    def _count_request(self) -> Emit:
        """For a request that starts now. Returns where its record goes."""
        emit = self._sink()
        self.requests_left -= 1
        if not self.requests_left:
            self.stop()
        return emit

    async def _wait_until(self, moment: float) -> float:
        """Returns the seconds by which diagnostic requests have postponed that moment."""
        exclusive, postponed = self._probe.target.exclusive, 0.0
        while True:
            if (wait := moment + postponed - self._loop.time()) > 0:
                await asyncio.sleep(wait)
            if not exclusive.is_held:
                return postponed
            postponed += await exclusive.postponement()
