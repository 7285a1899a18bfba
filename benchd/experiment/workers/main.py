"""A worker process: carries out its parent's orders, for one run after another."""

import asyncio
import contextlib
import os
import sys
import time
import traceback

from benchd.backends.dialect import Server
from benchd.config.target import TargetConfig
from benchd.core.errors import UserError
from benchd.core.events import ConversationEnded, Entry, Skipped
from benchd.core.process_setup import set_up_for_measuring
from benchd.core.record import Record
from benchd.core.tasks import in_thread
from benchd.experiment.generator import LocalGenerator
from benchd.experiment.workers.channel import Channel
from benchd.experiment.workers.counter import SharedCounter
from benchd.experiment.workers.messages import (
    Finish,
    MeasureFrom,
    Prepare,
    Report,
    Resume,
    Send,
    Step,
    Stop,
    for_report,
    name_of,
)
from benchd.load.probe import Sampler
from benchd.load.stalls import StallMonitor
from benchd.load.target import Target
from benchd.transport.failure import Failure, OutOfResources
from benchd.workload.source import RequestSource

REPORT_EVERY = 0.02  # seconds
FIRST_CONTACT_TIMEOUT = 2.0


class _DetectedTarget(Target):
    """A target whose server the parent has detected."""

    def __init__(self, config: TargetConfig, server: Server) -> None:
        super().__init__(config)
        self.server = server


class _Worker:
    def __init__(self, channel: Channel, counter: SharedCounter) -> None:
        self._channel, self._counter = channel, counter
        self._generator: LocalGenerator | None = None
        self._records: list[tuple[Record, float, bool]] = []
        self._events: list[tuple[Skipped | ConversationEnded, float, bool]] = []

    async def serve(self) -> None:
        step: asyncio.Task[None] | None = None
        async with asyncio.TaskGroup() as group:
            while True:
                match order := await self._channel.orders.get():
                    case MeasureFrom(moment):
                        self._prepared.measure_from(moment)
                    case Stop():
                        self._prepared.stop()
                    case _:
                        if step:  # it has ended, unless the run is being interrupted
                            step.cancel()
                            await asyncio.wait([step])
                        step = group.create_task(self._report_during(order))

    @property
    def _prepared(self) -> LocalGenerator:
        assert self._generator is not None
        return self._generator

    async def _report_during(self, step: Step) -> None:
        async with asyncio.TaskGroup() as group:
            reporting = group.create_task(self._keep_reporting())
            await self._carry_out(step)
            reporting.cancel()
        self._report(completed=step)
        if isinstance(step, Finish):
            self._generator = None

    async def _carry_out(self, step: Step) -> None:
        match step:
            case Prepare():
                await self._prepare(step)
            case Send(start, seconds):
                await self._prepared.run(seconds, start)
            case Resume(trace_at):
                await self._prepared.resume(trace_at)
            case Finish():
                await self._prepared.finish()
                await self._prepared.probe.target.close()

    async def _prepare(self, order: Prepare) -> None:
        source = await in_thread(lambda: RequestSource(order.probe, order.salt))
        sampler = (
            await in_thread(lambda: _sampler(order.shard.workers)) if order.is_traced else None
        )
        target = _DetectedTarget(order.target, order.server)
        self._generator = generator = LocalGenerator(
            target,
            source,
            order.length,
            order.shard,
            self._collect,
            stalls=StallMonitor(),
            sampler=sampler,
            calibration=order.calibration,
            count_request=self._counter.increment,
        )
        if generator.probe.workload != order.workload:
            raise UserError(f"{order.probe.dataset} changed while it was being read")
        await generator.probe.prepare()
        # In a single process, detection has by now resolved the name and opened gRPC's channel.
        with contextlib.suppress(Failure, OutOfResources, TimeoutError):
            async with asyncio.timeout(FIRST_CONTACT_TIMEOUT):
                await target.round_trip(generator.probe.headers)
        await generator.prepare()

    def _collect(self, entry: Entry, at: float, is_warm_up: bool) -> None:
        if isinstance(entry, Record):
            self._records.append((for_report(entry), at, is_warm_up))
        else:
            assert isinstance(entry, Skipped | ConversationEnded)
            self._events.append((entry, at, is_warm_up))

    async def _keep_reporting(self) -> None:
        while True:
            await asyncio.sleep(REPORT_EVERY)
            self._report()

    def _report(self, completed: Step | None = None) -> None:
        generator = self._generator
        report = Report(
            until=time.monotonic(),
            records=self._records,
            events=self._events,
            in_flight=generator.in_flight if generator else 0,
            is_sending=generator.is_sending if generator else True,
            next_due=generator.next_due if generator else 0.0,
            next_row_at=generator.next_row_at if generator else None,
            completed=name_of(completed) if completed else None,
            dataset_notes=generator.dataset_notes if generator and completed else [],
        )
        self._records, self._events = [], []
        self._channel.send(report)


def _sampler(workers: int) -> Sampler:
    """Its clock is slowed, so that the default of one trace a second holds for all together."""
    from benchd.export.otlp_traces import sampler  # OpenTelemetry is slow to import

    return sampler(lambda: time.monotonic() / workers)


def _describe(error: BaseException) -> str:
    """Only a UserError's text is shown, since any other may quote a secret."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, UserError):
        return str(error)
    place = traceback.extract_tb(error.__traceback__)[-1]
    file = os.path.basename(place.filename)
    return f"benchd hit an unexpected {type(error).__name__} in {file}, line {place.lineno}"


async def _main(socket_descriptor: int, counter_descriptor: int) -> None:
    channel = Channel(socket_descriptor)
    try:
        await _Worker(channel, SharedCounter(counter_descriptor)).serve()
    except Exception as error:
        channel.send(Report(problem=_describe(error)))
        await asyncio.Event().wait()  # the parent ends this process once it has read that


if __name__ == "__main__":
    set_up_for_measuring()
    asyncio.run(_main(*map(int, sys.argv[1:])))
