"""Puts the daemon together, and runs it until told to stop."""

import asyncio
import contextlib
import logging
import signal
import time
from pathlib import Path
from typing import NamedTuple

from benchd import __version__
from benchd.alarm.status import signal_statuses
from benchd.config.shard import WHOLE, Shard
from benchd.core.errors import UserError
from benchd.core.events import Entry
from benchd.core.tasks import run_until
from benchd.daemon.admin import AdminApi
from benchd.daemon.auth import WebAuth
from benchd.daemon.fleet import Fleet
from benchd.daemon.reconciler import Reconciler
from benchd.daemon.reload import ConfigSource, Reloader
from benchd.daemon.saver import StateSaver
from benchd.daemon.self_metrics import SelfMetrics
from benchd.daemon.state import ListenAddress, StateFolder
from benchd.daemon.status import Status
from benchd.daemon.transitions import TransitionLogger
from benchd.daemon.tuning import DaemonTuning
from benchd.daemon.web import application
from benchd.export.alarm_metrics import regression_families
from benchd.export.families import Family
from benchd.export.outputs import Outputs
from benchd.transport.listener import serving

DRAIN_TIMEOUT, SAVE_TIMEOUT = 3.0, 1.5
FOLLOW_PAUSES_EVERY = 1.0
_LOCAL = {"0.0.0.0": "127.0.0.1", "::": "::1"}

log = logging.getLogger(__name__)


class Options(NamedTuple):
    listen: tuple[str, int]
    guard: WebAuth | None = None
    folder: StateFolder | None = None
    records: Path | None = None
    records_limit: int | None = None
    shard: Shard = WHOLE
    tuning: DaemonTuning = DaemonTuning()


async def run_daemon(origin: ConfigSource, options: Options, stop: asyncio.Event) -> None:
    keeper = StateSaver(options.folder)
    outputs = Outputs(options.records, append=True, limit=options.records_limit)
    try:
        # A task that fails ends the daemon, since one that is half dead could look healthy.
        async with asyncio.TaskGroup() as tasks:
            await _Daemon(tasks, origin, options, keeper, outputs).run(stop)
    except* UserError as refused:
        raise refused.exceptions[0] from None
    finally:
        await outputs.close()


class _Daemon:
    def __init__(
        self,
        tasks: asyncio.TaskGroup,
        origin: ConfigSource,
        options: Options,
        keeper: StateSaver,
        outputs: Outputs,
    ) -> None:
        self._tasks, self._options, self._keeper, self._outputs = tasks, options, keeper, outputs
        self._guard, self._news = options.guard or WebAuth(), TransitionLogger()
        self._fleet = Fleet(tasks, outputs, self._emit, keeper.state, options.tuning)
        self._roster = Reconciler(tasks, self._fleet, options.shard)
        self._reloader = Reloader(origin, self._roster, self._guard)
        self._upkeep = SelfMetrics(self._reloader, self._roster, keeper, outputs, self._fleet)
        self._status = Status(self._fleet, keeper.state.watch, outputs.metrics, self._upkeep)
        outputs.metrics.more = lambda: [*self._alarm_families(), *self._upkeep.families()]

    async def run(self, stop: asyncio.Event) -> None:
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, self._reloader.ask)
        await run_until(stop, self._serve())
        self._roster.close()
        await self._fleet.drain(DRAIN_TIMEOUT)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(SAVE_TIMEOUT):
                await self._keeper.save()

    async def _serve(self) -> None:
        guard, folder = self._guard, self._options.folder
        orders = AdminApi(self._fleet, self._roster, self._keeper, self._emit)
        app = application(guard, self._outputs.metrics, self._status, orders, self._reloader)
        await self._reloader.start()
        async with serving(app, *self._options.listen, guard.context) as address:
            if folder:
                host, guard.token = _LOCAL.get(address.host, address.host), folder.read_token()
                guard.on_reread = lambda: folder.note_door(
                    ListenAddress(host, address.port, guard.certificate)
                )
                guard.on_reread()
            log.info("benchd %s serves its status page at %s/, and /metrics", __version__, address)
            async with asyncio.TaskGroup() as chores:
                chores.create_task(self._fleet.monitor.run())
                chores.create_task(self._reloader.run())
                chores.create_task(self._keeper.run(self._probed))
                while True:
                    await asyncio.sleep(FOLLOW_PAUSES_EVERY)
                    self._fleet.follow_pauses()

    def _probed(self) -> set[tuple[str, str]]:
        return {(target.name, probe.name) for target, probe in self._fleet.probes()}

    def _alarm_families(self) -> list[Family]:
        watch, fleet = self._keeper.state.watch, self._fleet
        return regression_families(
            ({**target.series_labels, "probe": probe.name, "signal": name}, own)
            for target, probe in fleet.probes()
            for paused in [(target.name, probe.name) in fleet.rests]
            for name, own in signal_statuses(
                watch, target.name, probe, fleet.settings, paused
            ).items()
        )

    def _emit(self, entry: Entry) -> None:
        for each in (entry, *self._keeper.state.watch.add(entry)):
            self._outputs.emit(each)
            self._status.add(each)
            for level, line in self._news.lines(each, time.monotonic()):
                log.log(level, "%s", line)
