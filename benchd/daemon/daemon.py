"""Keeps every probe of every target running until told to stop."""

import asyncio
import contextlib
import logging
import time
from pathlib import Path
from typing import Any

from benchd import __version__
from benchd.config.probe import DEFAULT_INTERVAL
from benchd.config.schema import Config
from benchd.daemon.alarms import Alarms
from benchd.daemon.news import News
from benchd.daemon.state import StateFolder
from benchd.daemon.status import Status
from benchd.daemon.web import Order, application
from benchd.export.outputs import Outputs
from benchd.load.probe import Probe
from benchd.load.runner import Runner
from benchd.load.stalls import StallWatch
from benchd.load.target import Target
from benchd.record import Entry
from benchd.serving import serving
from benchd.telemetry.monitor import Monitor

DRAIN_TIMEOUT, SAVE_TIMEOUT = 3.0, 1.5

log = logging.getLogger(__name__)


async def run_daemon(
    config: Config,
    listen: tuple[str, int],
    stop: asyncio.Event,
    records: Path | None = None,
    folder: StateFolder | None = None,
) -> None:
    targets, alarms = [Target(target) for target in config.targets], Alarms(config, folder)
    async with contextlib.AsyncExitStack() as stack:
        outputs = Outputs(records, append=True)
        stack.push_async_callback(outputs.close)
        daemon = _Daemon(targets, alarms, outputs)
        app = application(daemon, folder.read_token() if folder else None)
        address = await stack.enter_async_context(serving(app, *listen))
        if folder:
            folder.note_address(address.host, address.port)
        log.info("benchd %s serves its status page at %s/, and /metrics", __version__, address)
        await daemon.run(stop)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(alarms.save(), SAVE_TIMEOUT)


class _Daemon:
    def __init__(self, targets: list[Target], alarms: Alarms, outputs: Outputs) -> None:
        self._outputs, self._alarms, self.metrics = outputs, alarms, outputs.metrics
        self.metrics.more = alarms.families
        self._news, self._status = News(), Status(alarms, self.metrics)
        self._monitor = Monitor(targets, self._emit)
        watch = StallWatch()
        self._runners = {
            target: [self._runner(Probe(target, p, watch, True)) for p in target.config.probes]
            for target in targets
        }

    def report(self) -> dict[str, Any]:
        return self._status.report()

    async def accept(self, order: Order) -> dict[str, Any]:
        events = self._alarms.acceptances(order.target, order.probe)
        for event in events:
            self._emit(event)
        await self._alarms.save()
        return {"accepted": [f"{event.target}/{event.probe}" for event in events]}

    def _runner(self, probe: Probe) -> Runner:
        target = probe.target.config
        probe.sample = self._outputs.add_probe(target, probe.config, lambda: probe.in_flight)
        for note in probe.source.notes:
            log.warning("%s/%s: %s", target.name, probe.config.name, note)
        return Runner(probe, self._emit)

    async def run(self, stop: asyncio.Event) -> None:
        for event in self._alarms.starting():
            self._emit(event)
        async with asyncio.TaskGroup() as group:
            # Spread out, so that targets neither start nor stay in step.
            step = DEFAULT_INTERVAL / len(self._runners)
            tasks = [
                group.create_task(self._run_target(target, place * step))
                for place, target in enumerate(self._runners)
            ]
            chores = [
                group.create_task(chore())
                for chore in (self._monitor.run, self._alarms.keep_saving)
            ]
            await stop.wait()
            for chore in chores:
                chore.cancel()
            for runners in self._runners.values():
                for runner in runners:
                    runner.stop()
            await asyncio.wait(tasks, timeout=DRAIN_TIMEOUT)
            for task in tasks:
                task.cancel()

    async def _run_target(self, target: Target, delay: float) -> None:
        await asyncio.sleep(delay)
        runners = self._runners[target]
        try:
            await target.detect()
            async with asyncio.TaskGroup() as group:
                detecting = group.create_task(target.keep_detected(self._emit))
                step = DEFAULT_INTERVAL / len(runners)
                await asyncio.gather(*(r.run(place * step) for place, r in enumerate(runners)))
                detecting.cancel()
        finally:
            await target.close()

    def _emit(self, entry: Entry) -> None:
        for each in (entry, *self._alarms.watch.add(entry)):
            self._outputs.emit(each)
            self._status.add(each)
            for level, line in self._news.lines(each, time.monotonic()):
                log.log(level, "%s", line)
