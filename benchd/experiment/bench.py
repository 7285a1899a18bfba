"""One measured run of one probe."""

import asyncio
import math
import time
from collections.abc import Callable
from typing import NamedTuple

import msgspec
from msgspec import Struct

from benchd import __version__
from benchd.analysis.energy import RunEnergy
from benchd.analysis.result import Run
from benchd.analysis.summary import Summary
from benchd.backends.reply import NOT_A_STREAM
from benchd.config.schema import ProbeConfig
from benchd.export.outputs import Outputs
from benchd.load.probe import Probe
from benchd.load.runner import Runner
from benchd.load.stalls import StallWatch
from benchd.load.target import Target
from benchd.process import until
from benchd.record import Entry, Outcome, Record, Sample
from benchd.telemetry.monitor import Monitor

PROGRESS_EVERY = 0.25
IDLE_SECONDS = 3.1
_WRONG_PLACE = (301, 302, 303, 307, 308, 401, 403, 404, 405)


class Extent(Struct, frozen=True):
    """A run ends at whichever of its limits comes first."""

    duration: float | None = None
    requests: int | None = None
    warmup: float = 0.0


class Progress(NamedTuple):
    stage: str
    elapsed: float
    in_flight: int
    summary: Summary


class Bench:
    def __init__(
        self, target: Target, config: ProbeConfig, extent: Extent, outputs: Outputs
    ) -> None:
        self._target, self._extent, self._outputs = target, extent, outputs
        self._probe = probe = Probe(target, config, StallWatch())
        self._sample = outputs.add_probe(target.config, config, lambda: probe.in_flight)
        self._runner = Runner(probe, self._discard)
        self._summary = Summary()
        self._stage = "connecting"
        self._began: float | None = None
        self._began_at = time.time()
        self._still_warming = 0.0
        self._misdirected = False
        self._final_length: float | None = None
        self._energy = RunEnergy(warmed_up=bool(extent.warmup) and not config.rate)
        self._monitor = Monitor([target], self._on_telemetry)

    async def run(self, stop: asyncio.Event, show: Callable[[Progress], None]) -> Run:
        async with asyncio.TaskGroup() as group:
            beside = [group.create_task(self._keep_showing(show))]
            # Reading a server's page costs it a little, so a run does that only when asked.
            if watched := self._target.config.energy or self._target.config.metrics:
                beside.append(group.create_task(self._monitor.run()))
            finished = await until(stop, self._measure())
            self._probe.close()
            self._final_length = length = self._length()
            if watched and finished and self._target.server:
                await until(stop, self._monitor.poll())  # for the server's last tokens
            for task in beside:
                task.cancel()
        return self._result(length, interrupted=not finished)

    async def _measure(self) -> None:
        await self._target.detect()
        if event := self._target.detected():
            self._outputs.emit(event)
            await self._watch_idle()
        self._stage = "calibrating"
        await self._probe.prepare()
        if self._probe.problem:
            self._began = time.monotonic()
            await self._probe.attempt(self._began, self._emit)
            return
        if self._extent.warmup:
            self._stage = "warming up"
            loop = asyncio.get_running_loop()
            if not self._probe.config.rate:
                # Users run on without a break, so that they do not all start at once again.
                loop.call_later(self._extent.warmup, self._begin)
                await self._runner.run()
                return
            # Arrivals pause instead: a queue left by the warm-up would hold up the measured ones.
            loop.call_later(self._extent.warmup, self._runner.stop)
            await self._runner.run()
            if self._misdirected:
                return
            self._runner = Runner(self._probe, self._emit)
        if self._target.config.energy:
            await self._monitor.poll()  # so that the server's count starts after calibration
        self._begin()
        await self._runner.run()

    async def _watch_idle(self) -> None:
        energy = self._target.config.energy
        if energy and not energy.idle_watts:
            self._stage = "measuring idle power"
            await self._monitor.poll()
            if self._energy.readable:
                await asyncio.sleep(IDLE_SECONDS)

    def _on_telemetry(self, entry: Entry) -> None:
        self._outputs.emit(entry)
        if isinstance(entry, Sample):
            at = None if self._began is None else self._elapsed()
            self._energy.add(entry, at, over=self._final_length is not None)

    def _begin(self) -> None:
        """Only the requests that start from now on are kept."""
        if not self._runner.requests_left:
            return
        self._stage, self._began, self._began_at = "measuring", time.monotonic(), time.time()
        self._probe.sample, self._runner.emit = self._sample, self._emit
        self._runner.requests_left = self._extent.requests or math.inf
        if self._extent.duration:
            asyncio.get_running_loop().call_later(self._extent.duration, self._runner.stop)

    def _emit(self, entry: Entry) -> None:
        self._outputs.emit(entry)
        self._summary.add(entry, self._elapsed())
        if self._is_misdirected(entry):
            self._misdirected = True
            self._runner.stop()

    def _discard(self, entry: Entry) -> None:
        config = self._probe.config
        if self._is_misdirected(entry):
            self._emit(entry)
        elif isinstance(entry, Record) and (entry.duration_seconds or 0) >= config.pace:
            # This user's part of the run begins only now.
            self._still_warming += self._elapsed() / config.users

    def _is_misdirected(self, entry: Entry) -> bool:
        """Whether it met the same wrong path or closed door as calibration, so that all will."""
        failure = self._probe.calibration.failure
        if not (failure and isinstance(entry, Record) and entry.status == failure.status):
            return False
        return entry.status in _WRONG_PLACE or entry.error == failure.message == NOT_A_STREAM

    def _elapsed(self) -> float:
        return 0.0 if self._began is None else time.monotonic() - self._began

    def _length(self) -> float:
        """A run of N requests lasts for N gaps between them, though the last is not waited for."""
        counted = self._began and sum(self._summary.requests.values()) == self._extent.requests
        least = self._runner.next_due - (self._began or 0) if counted else 0.0
        return max(self._elapsed(), least) - self._still_warming

    async def _keep_showing(self, show: Callable[[Progress], None]) -> None:
        while True:
            await asyncio.sleep(PROGRESS_EVERY)
            stage = self._stage if self._runner.requests_left else "finishing"
            show(Progress(stage, self._elapsed(), self._probe.in_flight, self._summary))

    def _result(self, length: float, interrupted: bool) -> Run:
        target, server, probe = self._target, self._target.server, self._probe.config
        settings = probe.workload() | msgspec.structs.asdict(self._extent)
        settings |= {"timeout": probe.timeout, "slo": msgspec.to_builtins(probe.slo)}
        measured, energy = self._summary.measured(length), None
        if target.config.energy:
            ok = self._summary.requests[Outcome.OK]
            energy = self._energy.result(
                length, measured["output_tokens"], ok, length + self._still_warming
            )
        return Run(
            benchd_version=__version__,
            time=self._began_at,
            target=target.config.name,
            url=str(target.endpoint.address),
            backend=server.backend if server else target.config.backend,
            model=target.endpoint.printable(server.model) if server else target.config.model,
            server_version=target.endpoint.printable(server.version) or None if server else None,
            workload=probe.fingerprint(),
            rate=probe.rate,
            concurrency=None if probe.rate else probe.users,
            settings=settings,
            interrupted=interrupted,
            saturation=self._summary.saturation(length) if probe.rate and not interrupted else None,
            energy=energy,
            energy_joules=energy.joules if energy else None,
            **measured,
        )
