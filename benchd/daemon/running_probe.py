"""A probe that the daemon has started: its task, and the way from its requests to its health."""

import asyncio

from benchd.core.clock import Clock
from benchd.core.events import Emit, Entry
from benchd.daemon.probe_health import ProbeHealth
from benchd.daemon.request_history import RequestHistory
from benchd.load.probe import Probe
from benchd.load.runner import Runner


class RunningProbe:
    """Its runner starts after `delay` seconds, and then waits `first_request_after` more."""

    __slots__ = ("health", "probe", "runner", "task")

    def __init__(
        self,
        probe: Probe,
        health: ProbeHealth,
        emit: Emit,
        clock: Clock,
        tasks: asyncio.TaskGroup,
        delay: float,
        first_request_after: float,
    ) -> None:
        self.probe, self.health = probe, health
        health.history.expect_start(clock.monotonic() + delay)
        self.runner = Runner(probe, _Sink(health.history, emit, clock))
        self.task = tasks.create_task(_run(self.runner, delay, first_request_after))


class _Sink:
    """Takes one probe's entries. The runner calls it whenever a request falls due."""

    __slots__ = ("_clock", "_emit", "_history")

    def __init__(self, history: RequestHistory, emit: Emit, clock: Clock) -> None:
        self._history, self._emit, self._clock = history, emit, clock

    def __call__(self) -> Emit:
        self._history.request_due(self._clock.monotonic())
        return self._add

    def _add(self, entry: Entry) -> None:
        self._history.add(entry, self._clock.monotonic())
        self._emit(entry)


async def _run(runner: Runner, delay: float, first_request_after: float) -> None:
    await asyncio.sleep(delay)
    if runner.requests_left:
        await runner.run(first_request_after)
