"""Keeps every probe of every target running until told to stop."""

import asyncio
import contextlib
import logging
import time
from pathlib import Path

from benchd import __version__
from benchd.config.schema import DEFAULT_INTERVAL, Config
from benchd.daemon.news import News
from benchd.daemon.web import application
from benchd.export.outputs import Outputs
from benchd.load.probe import Probe
from benchd.load.runner import Runner
from benchd.load.stalls import StallWatch
from benchd.load.target import Target
from benchd.record import Entry
from benchd.serving import serving
from benchd.telemetry.monitor import Monitor

DRAIN_TIMEOUT = 3.0

log = logging.getLogger(__name__)


async def run_daemon(
    config: Config, listen: tuple[str, int], records: Path | None, stop: asyncio.Event
) -> None:
    targets = [Target(target) for target in config.targets]
    async with contextlib.AsyncExitStack() as stack:
        outputs = Outputs(records, append=True)
        stack.push_async_callback(outputs.close)
        daemon = _Daemon(targets, outputs)
        address = await stack.enter_async_context(serving(application(outputs.metrics), *listen))
        log.info("benchd %s serves %s/metrics", __version__, address)
        await daemon.run(stop)


class _Daemon:
    def __init__(self, targets: list[Target], outputs: Outputs) -> None:
        self._outputs = outputs
        self._news = News()
        self._monitor = Monitor(targets, self._emit)
        watch = StallWatch()
        self._runners = {
            target: [self._runner(Probe(target, p, watch, True)) for p in target.config.probes]
            for target in targets
        }

    def _runner(self, probe: Probe) -> Runner:
        target = probe.target.config
        probe.sample = self._outputs.add_probe(target, probe.config, lambda: probe.in_flight)
        return Runner(probe, self._emit)

    async def run(self, stop: asyncio.Event) -> None:
        async with asyncio.TaskGroup() as group:
            # Spread out, so that targets neither start nor stay in step.
            step = DEFAULT_INTERVAL / len(self._runners)
            tasks = [
                group.create_task(self._run_target(target, place * step))
                for place, target in enumerate(self._runners)
            ]
            monitoring = group.create_task(self._monitor.run())
            await stop.wait()
            monitoring.cancel()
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
        self._outputs.emit(entry)
        for level, line in self._news.lines(entry, time.monotonic()):
            log.log(level, "%s", line)
