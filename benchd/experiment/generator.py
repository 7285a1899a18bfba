"""The load generator: sends the requests of one run, and tells measured ones from the warm-up's.

`Bench` gives the orders. `LocalGenerator` carries them out in its own process. With `--workers`,
each worker has one of those, and workers/generator.py passes the orders on.

Every moment is a monotonic time, which all the processes of a machine share.
"""

import asyncio
import random
from collections.abc import Callable
from typing import Protocol

from benchd.config.run_length import RunLength
from benchd.config.shard import Shard
from benchd.core.events import Emit, Entry
from benchd.core.request import Trace
from benchd.load.calibrate import Calibration
from benchd.load.probe import Probe, Sampler
from benchd.load.runner import Runner
from benchd.load.schedule import shard_requests
from benchd.load.stalls import StallMonitor
from benchd.load.target import Target
from benchd.workload.source import RequestSource

# Takes an entry, the moment at which it was emitted, and whether it belongs to the warm-up.
Deliver = Callable[[Entry, float, bool], None]


class LoadGenerator(Protocol):
    """Sends one run's load, and delivers its entries in the order in which they were emitted."""

    probe: Probe  # to be prepared before the generator is
    notice: float  # how many seconds ahead `measure_from` must be called

    @property
    def in_flight(self) -> int: ...

    @property
    def is_sending(self) -> bool:
        """Whether it will start more requests."""

    @property
    def next_due(self) -> float:
        """When one more request would have started."""

    @property
    def delivered_until(self) -> float:
        """The moment up to which every entry has been delivered."""

    @property
    def dataset_notes(self) -> list[str]: ...

    async def prepare(self) -> None:
        """Builds the first requests, so that the run can start on time."""

    async def run(self, seconds: float | None = None) -> None:
        """Sends until it is stopped or the time is over. Returns when every request has ended."""

    async def resume(self) -> None:
        """Gets ready to `run` again, after a warm-up."""

    def measure_from(self, moment: float) -> None:
        """The requests that start from then on are measured, and the run's limits apply."""

    def stop(self) -> None:
        """Starts no more requests."""

    def call_at(self, moment: float, act: Callable[[float], None]) -> None:
        """Calls `act` with the time, after the entries from before it. One call may be waiting."""

    async def finish(self) -> None:
        """Delivers what is left of a run that has ended or was cancelled."""

    def close(self) -> None:
        """Afterwards nothing is sent or called, whatever went wrong."""


class LocalGenerator:
    """Sends one shard of a run from this process."""

    notice = 0.0

    def __init__(
        self,
        target: Target,
        source: RequestSource,
        length: RunLength,
        shard: Shard,
        deliver: Deliver,
        *,
        stalls: StallMonitor,
        sampler: Sampler | None,
        rng: random.Random | None = None,
        calibration: Calibration | None = None,
        count_request: Callable[[], int] | None = None,
    ) -> None:
        """`count_request` adds one to a count that the machine's workers share, and returns it."""
        self._length, self._deliver = length, deliver
        self._sampler = sampler
        self._now, self._loop = target.clock.monotonic, asyncio.get_running_loop()
        self.probe = probe = Probe(
            target,
            source.probe,
            stalls,
            source=source,
            sampler=self._trace if sampler else None,
            calibration=calibration,
        )
        if shard.number:
            probe.reseed_for_shard(shard.number)
        # With a fixed share each, the users of a lucky worker would stop early, and the server
        # would end the run under less load. Arrivals need no common count: they have their times.
        counts_together = length.requests and not probe.config.open_loop
        self._count_request = count_request if counts_together else None
        counted = shard.machine if self._count_request else shard
        self._requests = length.requests and shard_requests(probe.config, length.requests, counted)
        may_send = self._may_send if self._count_request else None
        self._runner = Runner(probe, self._sink, rng, shard, may_send)
        self._is_measuring = self._is_running = False
        self._first_delay = 0.0
        self._timers: list[asyncio.TimerHandle] = []

    @property
    def in_flight(self) -> int:
        return self.probe.in_flight

    @property
    def is_sending(self) -> bool:
        return self._runner.requests_left > 0

    @property
    def next_due(self) -> float:
        return self._runner.next_due

    @property
    def next_row_at(self) -> float | None:
        """The time in a trace of the next row to send. None if there is none, or no trace."""
        return self._runner.next_offset if self.probe.config.speed else None

    @property
    def delivered_until(self) -> float:
        return self._now()

    @property
    def dataset_notes(self) -> list[str]:
        return self.probe.source.notes

    async def prepare(self) -> None:
        await self._runner.build_ahead(None if self._length.warmup else self._requests)

    async def run(self, seconds: float | None = None, start: float | None = None) -> None:
        """`start` is a moment that several generators have agreed on."""
        delay, self._is_running = self._first_delay, True
        if start is not None:
            await asyncio.sleep(start - self._now())
            if self.probe.config.open_loop:  # its schedule does not move by how late it woke
                delay += start - self._now()
        if seconds is not None:
            self._call_at((start or self._now()) + seconds, self.stop)
        try:
            await self._runner.run(delay)
        finally:
            self._is_running = False
            self._cancel_timers()

    async def resume(self, trace_at: float | None = None) -> None:
        """`trace_at` is the earliest `next_row_at` of all the generators that share a trace."""
        if trace_at is not None:
            if self.next_row_at is None:  # the trace's last rows are the others'
                return
            self._first_delay = self.next_row_at - trace_at
        self._runner.resume()
        await self._runner.build_ahead(self._requests)

    def measure_from(self, moment: float) -> None:
        if self._is_running and moment > self._now():
            self._call_at(moment, self._begin_measuring)
        else:
            self._begin_measuring()
        if self._length.duration and self._length.stable is None:
            self._call_at(moment + self._length.duration, self.stop)

    def stop(self) -> None:
        self._runner.stop()

    def call_at(self, moment: float, act: Callable[[float], None]) -> None:
        self._call_at(moment, lambda: act(self._now()))

    async def finish(self) -> None:
        self.close()

    def close(self) -> None:
        self._cancel_timers()
        self.probe.close()

    def _begin_measuring(self) -> None:
        self._is_measuring = True
        if self._requests is not None:
            self._runner.stop_after(self._requests)

    def _may_send(self) -> bool:
        if not (self._is_measuring and self._count_request and self._requests):
            return True
        left = self._requests - self._count_request()  # after this one
        if left == 0:
            self._runner.stop_after(1)
        return left >= 0

    def _sink(self) -> Emit:
        return self._emit_measured if self._is_measuring else self._emit_warm_up

    def _emit_warm_up(self, entry: Entry) -> None:
        self._deliver(entry, self._now(), True)

    def _emit_measured(self, entry: Entry) -> None:
        self._deliver(entry, self._now(), False)

    def _trace(self) -> Trace | None:
        return self._sampler() if self._sampler and self._is_measuring else None

    def _call_at(self, moment: float, act: Callable[[], None]) -> None:
        self._timers.append(self._loop.call_later(moment - self._now(), act))

    def _cancel_timers(self) -> None:
        while self._timers:
            self._timers.pop().cancel()
