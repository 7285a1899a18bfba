"""One measured run of one probe: takes it through detection, calibration, warm-up and load."""

import asyncio
import contextlib
import random
from collections.abc import Callable, Coroutine

from msgspec.structs import replace

from benchd.backends.error_messages import NOT_A_STREAM
from benchd.config.run_length import RunLength
from benchd.config.shard import WHOLE, Shard
from benchd.core.events import Entry
from benchd.core.record import Record
from benchd.core.runs import PlanRow, Split
from benchd.core.samples import Sample
from benchd.core.tasks import in_thread, run_until
from benchd.core.units import format_span
from benchd.experiment.first_conversations import FirstConversations
from benchd.experiment.generator import LoadGenerator, LocalGenerator
from benchd.experiment.measurement import Measurement, describe_run
from benchd.experiment.progress import Observer, Progress
from benchd.experiment.readiness import wait_until_ready
from benchd.experiment.workers.generator import WorkerGenerator, useful_workers
from benchd.experiment.workers.pool import WorkerFailure, WorkerPool
from benchd.export.outputs import Outputs
from benchd.load.probe import Probe
from benchd.load.schedule import shard_requests
from benchd.load.stalls import StallMonitor
from benchd.load.target import Target
from benchd.results.energy import RunEnergy
from benchd.results.schema import Run
from benchd.scrape.scraper import Scraper
from benchd.transport.failure import Failure
from benchd.workload.source import RequestSource

PROGRESS_EVERY = 0.25  # seconds
IDLE_SECONDS = 3.1  # enough for three readings of the GPU's idle power
_WRONG_URL_OR_CREDENTIALS = (301, 302, 303, 307, 308, 401, 403, 404, 405)


class Bench:
    """Decides when one run starts and stops. A generator sends it, and `Measurement` counts it."""

    def __init__(
        self,
        target: Target,
        source: RequestSource,
        length: RunLength,
        outputs: Outputs,
        *,
        shard: Shard = WHOLE,
        start_at: float | None = None,
        row: PlanRow | None = None,
        observer: Observer | None = None,
        on_detected: Callable[[], None] | None = None,
        stalls: StallMonitor | None = None,
        rng: random.Random | None = None,
        pool: WorkerPool | None = None,
        needs_full_load: bool = False,
    ) -> None:
        """With `needs_full_load`, conversations at a rate first get to build up their load."""
        self._needs_full_load = needs_full_load or length.stable is not None
        self._first_conversations = FirstConversations()
        # True once it is clear that no request can succeed with this URL and these settings.
        self.misconfigured = False
        self.worker_failure: str | None = None
        self._target, self._outputs, self._row = target, outputs, row
        self._shard, self._start_at = shard, start_at
        self._observer, self._on_detected = observer, on_detected
        self._stalls = stalls or StallMonitor()
        config = source.probe
        self._length = length.for_probe(config)
        self._requests = length.requests and shard_requests(config, length.requests, shard)
        self._workers, self._fewer_workers = (
            useful_workers(config, length, shard) if pool else (1, None)
        )
        self._generator = generator = self._new_generator(source, rng, pool)
        self._probe = generator.probe
        self._scraper = Scraper([target], self._on_scraped, target.clock)
        self._energy_before = RunEnergy(kind="output" if config.generates else "input")
        self._measurement: Measurement | None = None
        self._calibration_failure: Failure | None = None
        self._wait_note: str | None = None
        self._stage = "connecting"
        self._tasks = asyncio.TaskGroup()
        self._cleanup = contextlib.ExitStack()
        outputs.add_probe(target.config, config, lambda: generator.in_flight)

    def _new_generator(
        self, source: RequestSource, rng: random.Random | None, pool: WorkerPool | None
    ) -> LoadGenerator:
        target, stalls, sampler = self._target, self._stalls, self._outputs.new_sampler()
        run = self._length, self._shard, self._on_entry
        if pool is None or self._workers == 1:
            return LocalGenerator(target, source, *run, stalls=stalls, sampler=sampler, rng=rng)
        probe = Probe(target, source.probe, stalls, source=source)
        return WorkerGenerator(probe, *run, pool=pool, count=self._workers, is_traced=bool(sampler))

    async def run(self, stop: asyncio.Event) -> Run:
        """Setting `stop` ends the run early, with the figures of the requests that had ended.

        So does the failure of a worker, which sets `worker_failure`.
        """
        config, generator = self._target.config, self._generator
        async with self._tasks:
            with self._cleanup:
                if self._observer:
                    self._start_task(self._report_progress(self._observer))
                # A scrape costs the server a little, so a run scrapes only when it is asked to.
                if scrapes := config.energy or config.metrics:
                    self._start_task(self._scraper.run())
                finished = await self._send_until(stop)
                measurement = self._measuring()
                measurement.stop(generator.delivered_until)
                if scrapes and finished and self._target.server:
                    await run_until(stop, self._scraper.poll())  # for the server's last tokens
        sent_all = sum(measurement.summary.requests.values()) == self._requests
        source, digest = self._probe.source, None
        if source.dataset and finished and not self.misconfigured:
            digest = await in_thread(source.whole_digest)
        next_due = generator.next_due if sent_all else None
        return measurement.result(
            next_due, not finished, digest, generator.dataset_notes, self._wait_note
        )

    async def _send_until(self, stop: asyncio.Event) -> bool:
        """Returns whether the run came to its own end."""
        try:
            with contextlib.closing(self._generator):
                finished = await run_until(stop, self._run_stages())
                await self._generator.finish()
                return finished
        except WorkerFailure as failure:
            self.worker_failure = str(failure)
            return False

    async def _run_stages(self) -> None:
        generator, clock = self._generator, self._target.clock
        if wait := self._length.wait:
            self._stage = f"waiting up to {format_span(wait)} for the server"
            self._wait_note = await wait_until_ready(
                self._target, self._probe.config, self._stalls, wait
            )
        await self._target.detect()
        if event := self._target.server_event():
            self._outputs.emit(event)
            if self._on_detected:
                self._on_detected()
            await self._measure_idle_power()
        self._stage = "calibrating"
        await self._probe.prepare()
        self._calibration_failure = self._probe.calibration.failure
        if self._probe.problem:
            self.misconfigured = True
            self._measuring()
            await self._probe.attempt(
                clock.monotonic(), lambda entry: self._on_entry(entry, clock.monotonic(), False)
            )
            return
        if self._observer and self._fewer_workers:
            self._observer.announce(self._fewer_workers)
        if self._workers > 1:
            self._stage = f"preparing {self._workers} workers"
        await generator.prepare()
        if self._start_at:
            self._stage = "waiting for --start-at"
            await asyncio.sleep(self._start_at - clock.wall() - generator.notice)
        config = self._probe.config
        if config.converses and config.rate and (self._length.warmup or self._needs_full_load):
            # Conversations run on too, since their later turns are most of the load.
            self._stage = "warming up"
            self._start_task(self._measure_once_loaded())
            await generator.run()
            return
        if warmup := self._length.warmup:
            self._stage = "warming up"
            if not config.open_loop:
                # Users run on without a break, so that they do not all start at once again.
                self._call_later(warmup, self._begin_measuring)
                await generator.run()
                return
            # Arrivals pause instead: a queue left by the warm-up would delay the measured ones.
            await generator.run(warmup)
            if self.misconfigured:
                return
            await generator.resume()
        if self._target.config.energy:
            await self._scraper.poll()  # so that the server's token count starts after calibration
        self._begin_measuring()
        await generator.run()

    async def _measure_once_loaded(self) -> None:
        await asyncio.sleep(self._length.warmup)
        if self._needs_full_load:
            await self._first_conversations.ended.wait()
        self._begin_measuring()

    async def _measure_idle_power(self) -> None:
        energy = self._target.config.energy
        if energy and not energy.idle_watts:
            self._stage = "measuring idle power"
            await self._scraper.poll()
            if self._energy_before.readable:
                await asyncio.sleep(IDLE_SECONDS)

    def _begin_measuring(self) -> None:
        generator = self._generator
        if not generator.is_sending:
            return
        self._stage, measurement = "measuring", self._measuring(generator.notice)
        generator.measure_from(measurement.began)
        if self._length.stable is not None:
            self._judge_stability_after(measurement, windows=1)

    def _measuring(self, delay: float = 0.0) -> Measurement:
        """The measurement, which begins in `delay` seconds if it has not begun yet."""
        if self._measurement is None:
            probe, shard = self._probe, self._shard
            split = Split(shard.of, shard.number, self._start_at) if shard.of > 1 else None
            self._measurement = Measurement(
                probe,
                describe_run(probe, self._length, split, self._workers, self._row),
                self._length,
                self._energy_before,
                self._outputs.emit,
                users=shard.share(probe.config.users),
                amid_load=self._generator.in_flight > 0,
                delay=delay,
            )
        return self._measurement

    def _judge_stability_after(self, measurement: Measurement, windows: int) -> None:
        window, longest = self._length.window or 0, self._length.duration or 0

        def judge(now: float) -> None:
            if not self._generator.is_sending:  # a trace has ended
                return
            if measurement.close_window() or (windows + 1) * window > longest + 1e-6:
                self._generator.stop()
            else:
                measurement.open_window(now)
                self._judge_stability_after(measurement, windows + 1)

        self._generator.call_at(measurement.began + windows * window, judge)

    def _on_entry(self, entry: Entry, at: float, is_warm_up: bool) -> None:
        measurement, failure = self._measurement, self._calibration_failure
        if failure and _failed_like(failure, entry):
            self.misconfigured = True
            self._generator.stop()
            self._measuring().add(entry, at, is_warm_up=False)
        elif measurement is None:
            self._first_conversations.add(entry)
        else:
            measurement.add(entry, at, is_warm_up)
            if measurement.has_too_many_errors and self._generator.is_sending:
                measurement.note_early_stop()
                self._generator.stop()

    def _on_scraped(self, entry: Entry) -> None:
        self._outputs.emit(entry)
        if isinstance(entry, Sample):
            self._energy_before.add(entry, None)
            if self._measurement:
                self._measurement.add_sample(entry)

    async def _report_progress(self, observer: Observer) -> None:
        length = replace(self._length, requests=self._requests)
        while True:
            await asyncio.sleep(PROGRESS_EVERY)
            measurement = self._measurement
            progress = Progress(
                stage=self._stage if self._generator.is_sending else "finishing",
                length=length,
                elapsed=max(0.0, measurement.elapsed) if measurement else 0.0,
                in_flight=self._generator.in_flight,
                summary=measurement.summary if measurement else None,
            )
            observer.show(progress)

    def _start_task(self, work: Coroutine[None, None, None]) -> None:
        self._cleanup.callback(self._tasks.create_task(work).cancel)

    def _call_later(self, seconds: float, act: Callable[[], None]) -> None:
        self._cleanup.callback(asyncio.get_running_loop().call_later(seconds, act).cancel)


def _failed_like(calibration: Failure, entry: Entry) -> bool:
    """Whether both met the same wrong path or refused credentials, as all requests will."""
    if not (isinstance(entry, Record) and entry.status == calibration.status):
        return False
    not_a_stream = entry.error == calibration.message == NOT_A_STREAM
    return entry.status in _WRONG_URL_OR_CREDENTIALS or not_a_stream
