"""One measured run of one probe."""

import asyncio
import functools
import itertools
import time
from collections.abc import Callable
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from benchd import __version__
from benchd.backends.reply import NOT_A_STREAM
from benchd.config.probe import ProbeConfig
from benchd.config.run_length import ALONE, Part, RunLength
from benchd.core.events import Entry
from benchd.core.record import Outcome, Record
from benchd.core.runs import Split
from benchd.core.samples import Sample
from benchd.core.tasks import run_until
from benchd.experiment.tally import Tally
from benchd.export.outputs import Outputs
from benchd.load.probe import Probe
from benchd.load.runner import Runner
from benchd.load.schedule import own_requests
from benchd.load.stalls import StallMonitor
from benchd.load.target import Target
from benchd.results.energy import RunEnergy
from benchd.results.schema import Run
from benchd.results.stability import AGREEING_WINDOWS, Stability
from benchd.results.summary import Summary
from benchd.scrape.scraper import Scraper

PROGRESS_EVERY = 0.25
IDLE_SECONDS = 3.1
WARM_UP = -1  # its place among the windows
_WRONG_PLACE = (301, 302, 303, 307, 308, 401, 403, 404, 405)


class Progress(NamedTuple):
    stage: str
    extent: RunLength
    elapsed: float
    in_flight: int
    summary: Summary | None


class Bench:
    def __init__(
        self,
        target: Target,
        config: ProbeConfig,
        extent: RunLength,
        outputs: Outputs,
        part: Part = ALONE,
        stalls: StallMonitor | None = None,
    ) -> None:
        self._target, self._extent, self._outputs = target, extent, outputs
        sampler, self._window = outputs.new_sampler(), WARM_UP
        self._probe = probe = Probe(
            target,
            config,
            stalls or StallMonitor(),
            sampler=lambda: sampler() if sampler and self._tallies else None,
        )
        self._part, config = part, probe.config
        self._requests = extent.requests and own_requests(config, extent.requests, part.shard)
        self._users = part.shard.share(config.users)
        if part.shard.number:
            probe.reseed_for_shard(part.shard.number)
        ends_by_itself = config.speed or config.stages
        if extent.stable is not None or not ends_by_itself:
            self._extent = extent.bounded()
        outputs.add_probe(target.config, config, lambda: probe.in_flight)
        self._runner = Runner(probe, self._sink, shard=part.shard)
        self._monitor = Scraper([target], self._on_telemetry)
        self._energy_before = RunEnergy()
        self._stability = Stability(extent.stable or 0, judge_throughput=not config.open_loop)
        # The first covers the whole run. Until a level is stable, one more opens with each window.
        self._tallies: list[Tally] = []
        self._stage = "connecting"
        self._stable = self._over = self.misdirected = False

    async def run(self, stop: asyncio.Event, show: Callable[[Progress], None]) -> Run:
        async with asyncio.TaskGroup() as self._group:
            self._beside = [self._group.create_task(self._keep_showing(show))]
            # Reading a server's page costs it a little, so a run does that only when asked.
            if watched := self._target.config.energy or self._target.config.metrics:
                self._beside.append(self._group.create_task(self._monitor.run()))
            finished = await run_until(stop, self._measure())
            self._probe.close()
            if not self._tallies:
                self._open_tally(0)
            tally, self._over = self._tallies[0], True
            length, watched_for = self._length(tally), tally.elapsed
            if watched and finished and self._target.server:
                await run_until(stop, self._monitor.poll())  # for the server's last tokens
            for task in self._beside:
                task.cancel()
        return self._result(tally, length, watched_for, interrupted=not finished)

    async def _measure(self) -> None:
        await self._target.detect()
        if event := self._target.server_event():
            self._outputs.emit(event)
            await self._watch_idle()
        self._stage = "calibrating"
        await self._probe.prepare()
        if self._probe.problem:
            self.misdirected = True
            self._open_tally(0)
            await self._probe.attempt(self._tallies[0].began, self._sink())
            return
        if self._part.start_at:
            self._stage = "waiting for its start"
            await asyncio.sleep(self._part.start_at - time.time())
        if warmup := self._extent.warmup:
            self._stage = "warming up"
            if not self._probe.config.open_loop:
                # Users run on without a break, so that they do not all start at once again.
                self._after(warmup, self._begin)
                await self._runner.run()
                return
            # Arrivals pause instead: a queue left by the warm-up would hold up the measured ones.
            self._after(warmup, self._runner.stop)
            await self._runner.run()
            if self.misdirected:
                return
            self._runner = Runner(self._probe, self._sink, shard=self._part.shard)
        if self._target.config.energy:
            await self._monitor.poll()  # so that the server's count starts after calibration
        self._begin()
        await self._runner.run()

    async def _watch_idle(self) -> None:
        energy = self._target.config.energy
        if energy and not energy.idle_watts:
            self._stage = "measuring idle power"
            await self._monitor.poll()
            if self._energy_before.readable:
                await asyncio.sleep(IDLE_SECONDS)

    def _after(self, seconds: float, act: Callable[[], None]) -> None:
        timer = asyncio.get_running_loop().call_later(seconds, act)
        self._beside[0].add_done_callback(lambda _: timer.cancel())

    def _begin(self) -> None:
        if not self._runner.requests_left:
            return
        self._stage = "measuring"
        if self._requests:
            self._runner.stop_after(self._requests)
        self._open_tally(0)
        if self._extent.stable is not None:
            self._beside.append(self._group.create_task(self._stop_once_stable()))
        elif self._extent.duration:
            self._after(self._extent.duration, self._runner.stop)

    def _open_tally(self, window: int) -> None:
        amid_load = self._probe.in_flight > 0 or window > 0
        self._tallies.append(
            Tally(window, self._probe.config, self._users, self._energy_before, amid_load)
        )
        del self._tallies[1:-AGREEING_WINDOWS]
        self._window = window

    def _sink(self) -> Callable[[Entry], None]:
        return functools.partial(self._emit, self._window)

    async def _stop_once_stable(self) -> None:
        first, length, most = self._tallies[0], self._extent.window or 0, self._extent.duration or 0
        for window in itertools.count(1):
            await asyncio.sleep(window * length - first.elapsed)
            self._stable = self._stability.close_window() and bool(self._runner.requests_left)
            if self._stable:
                self._tallies = [self._tallies[-AGREEING_WINDOWS]]
            if self._stable or (window + 1) * length > most + 1e-6:
                self._runner.stop()
                return
            self._open_tally(window)

    def _emit(self, window: int, entry: Entry) -> None:
        if self._is_misdirected(entry):
            self.misdirected, window = True, max(window, 0)
            self._runner.stop()
            if not self._tallies:
                self._open_tally(0)
        if window != WARM_UP:
            self._outputs.emit(entry)
        if self._tallies and isinstance(entry, Record):
            self._stability.add(entry)
        for tally in self._tallies:
            tally.add(entry, window)

    def _on_telemetry(self, entry: Entry) -> None:
        self._outputs.emit(entry)
        if isinstance(entry, Sample):
            self._energy_before.add(entry, None)
            for tally in self._tallies:
                tally.add_sample(entry, self._over)

    def _is_misdirected(self, entry: Entry) -> bool:
        """Whether it met the same wrong path or closed door as calibration, so that all will."""
        failure = self._probe.calibration.failure
        if not (failure and isinstance(entry, Record) and entry.status == failure.status):
            return False
        return entry.status in _WRONG_PLACE or entry.error == failure.message == NOT_A_STREAM

    def _length(self, tally: Tally) -> float:
        """A run of N requests lasts for N gaps between them, though the last is not waited for."""
        counted = sum(tally.summary.requests.values()) == self._requests
        least = self._runner.next_due - tally.began if counted else 0
        sending = 0 if counted or self._stable else self._extent.duration or 0
        busy = min(tally.elapsed, max(tally.summary.busy_until, sending))
        return max(busy, least) - tally.lost

    async def _keep_showing(self, show: Callable[[Progress], None]) -> None:
        while True:
            await asyncio.sleep(PROGRESS_EVERY)
            stage = self._stage if self._runner.requests_left else "finishing"
            elapsed, summary = (
                (self._tallies[0].elapsed, self._tallies[0].summary) if self._tallies else (0, None)
            )
            show(
                Progress(
                    stage,
                    replace(self._extent, requests=self._requests),
                    elapsed,
                    self._probe.in_flight,
                    summary,
                )
            )

    def _result(self, tally: Tally, length: float, watched: float, interrupted: bool) -> Run:
        target, server, probe = self._target, self._target.server, self._probe.config
        settings = probe.workload(self._probe.source.digest) | msgspec.structs.asdict(self._extent)
        settings |= {"timeout": probe.timeout, "slo": msgspec.to_builtins(probe.slo)}
        shard = self._part.shard
        measured, energy = tally.summary.measured(length), None
        if target.config.energy:
            ok = tally.summary.requests[Outcome.OK]
            spent = max(length, watched - tally.lost)  # the GPU drew power for hung requests too
            energy = tally.energy.result(spent, measured["output_tokens"], ok, spent + tally.lost)
        return Run(
            benchd_version=__version__,
            time=tally.began_at,
            target=target.config.name,
            url=str(target.endpoint.address),
            backend=server.backend if server else target.config.backend,
            model=target.endpoint.printable(server.model) if server else target.config.model,
            server_version=target.endpoint.printable(server.version) or None if server else None,
            workload=self._probe.workload,
            rate=probe.rate,
            concurrency=None if probe.open_loop else probe.users,
            settings=settings,
            interrupted=interrupted,
            split=Split(shard.of, shard.number, self._part.start_at) if shard.of > 1 else None,
            offered_per_second=tally.summary.offered if probe.open_loop else None,
            dataset_notes=self._probe.source.notes,
            stable=None if self._extent.stable is None else self._stable,
            saturation=tally.summary.saturation(length)
            if probe.rate and not interrupted  # a trace or a ramp has no one rate to fall behind
            else None,
            energy=energy,
            energy_joules=energy.joules if energy else None,
            **measured,
        )
