"""Puts the daemon together, and runs it until told to stop."""

import asyncio
import contextlib
import logging
import signal
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from benchd import __version__
from benchd.config.shard import WHOLE, Shard
from benchd.config.url import Address
from benchd.core.clock import SYSTEM_CLOCK, Clock
from benchd.core.errors import UserError
from benchd.core.events import AlarmRaised, Entry
from benchd.core.tasks import run_until
from benchd.daemon import garbage, timers
from benchd.daemon.admin import AdminApi
from benchd.daemon.auth import WebAuth
from benchd.daemon.fleet import Fleet
from benchd.daemon.history import HistoryKeeper
from benchd.daemon.pauses import Pauses
from benchd.daemon.probe_status import probe_statuses, status_families
from benchd.daemon.reconciler import Reconciler
from benchd.daemon.reload import ConfigSource, Reloader
from benchd.daemon.saver import StateSaver
from benchd.daemon.self_metrics import SelfMetrics
from benchd.daemon.state import ListenAddress, StateDirectory
from benchd.daemon.state_checks import keep_checking
from benchd.daemon.status import RecentProblems, StatusReport
from benchd.daemon.transitions import TransitionLogger
from benchd.daemon.tuning import DaemonTuning
from benchd.daemon.web import application
from benchd.discovery.kubernetes import SERVICE_ACCOUNT
from benchd.export.families import Family
from benchd.export.outputs import Outputs
from benchd.notify.notifier import Notifier
from benchd.transport.listener import serving

_LOOPBACK_FOR_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}
SAVE_SECONDS_PER_PROBE = 0.002  # a generous allowance for encoding its state at exit

log = logging.getLogger(__name__)


class Options(NamedTuple):
    """The daemon's settings that are not in its configuration file, and so are never reloaded."""

    listen: tuple[str, int]
    auth: WebAuth | None = None
    folder: StateDirectory | None = (
        None  # without one, nothing is saved and there is no admin token
    )
    records: Path | None = None
    records_limit: int | None = None
    shard: Shard = WHOLE
    tuning: DaemonTuning = DaemonTuning()
    clock: Clock = SYSTEM_CLOCK
    service_account: Path = SERVICE_ACCOUNT  # where Kubernetes mounts the pod's credentials
    history: Path | None = None  # the history's file; without one, no history is kept
    external_url: str | None = None  # of the status page, for the links in notifications
    owns_process: bool = False  # whether it may tune the garbage collector and the event loop


async def run_daemon(source: ConfigSource, options: Options, stop: asyncio.Event) -> None:
    """Runs until `stop` is set. Raises UserError if the daemon cannot start."""
    if options.owns_process:
        garbage.stop_full_collections()
    await _Daemon(source, options).run(stop)


class _Daemon:
    def __init__(self, source: ConfigSource, options: Options) -> None:
        clock, tuning = options.clock, options.tuning
        self._options = options
        self._auth = options.auth or WebAuth()
        self._address: Address | None = None  # once it listens
        self._tasks = asyncio.TaskGroup()
        self._recent, self._transitions = RecentProblems(), TransitionLogger()
        self._saver = saver = StateSaver(options.folder, clock, tuning)
        self._detector = detector = saver.detector
        pauses = Pauses(saver.state.pauses, clock)
        self._outputs = outputs = Outputs(
            options.records,
            append=True,
            limit=options.records_limit,
            clock=clock,
            extra_families=self._families,
            flush_records_every=tuning.flush_records_every,
        )
        self._fleet = fleet = Fleet(
            self._tasks,
            outputs,
            self._emit,
            pauses,
            detector,
            saver.state.probes,
            clock,
            tuning,
            self._catch_up,
            self._note_lost,
        )
        self._reconciler = reconciler = Reconciler(
            self._tasks, fleet, options.shard, options.service_account, tuning
        )
        self._notifier = notifier = Notifier(
            self._tasks, saver.state.incidents, saver.state.timers, saver.save, clock, tuning.notify
        )
        self._reloader = Reloader(
            source, reconciler, notifier, self._auth.files, self._reread_web_files, clock, tuning
        )
        self._self_metrics = SelfMetrics(
            self._reloader, reconciler, saver, outputs, fleet, pauses, notifier
        )
        self._admin = AdminApi(fleet, reconciler, pauses, detector, saver, self._emit, clock)
        self._history = history = HistoryKeeper(
            options.history,
            lambda: (reconciler.config or source.config).history,
            lambda: probe_statuses(fleet, detector),
            outputs.metrics.costs.estimate,
            clock,
            tuning,
        )
        self._status = StatusReport(
            fleet, detector, outputs.metrics, self._self_metrics, self._recent, history, clock
        )

    async def run(self, stop: asyncio.Event) -> None:
        try:
            # A task that fails ends the daemon, since one that is half dead could look healthy.
            async with self._tasks:
                asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, self._reloader.request)
                await run_until(stop, self._serve())
                await self._shut_down()
        except* UserError as errors:
            raise errors.exceptions[0] from None
        finally:
            await asyncio.gather(self._history.close(), self._outputs.close())

    async def _serve(self) -> None:
        folder = self._options.folder
        token = folder.read_token() if folder else None
        app = application(
            self._auth,
            token,
            self._outputs,
            self._status,
            self._history,
            self._admin,
            self._reloader,
        )
        await self._reloader.start()
        async with serving(app, *self._options.listen, self._auth.context) as address:
            self._address = address
            self._publish_address()
            log.info(
                "benchd %s serves its status page at %s/ and its metrics at %s/metrics",
                __version__,
                address,
                address,
            )
            async with asyncio.TaskGroup() as background:
                background.create_task(self._fleet.run())
                background.create_task(self._reloader.run())
                background.create_task(self._history.run())
                background.create_task(self._saver.run(self._fleet.probe_names, self._emit))
                if self._options.owns_process:
                    background.create_task(garbage.keep_collecting(self._fleet.count_probes))
                    background.create_task(
                        timers.keep_postponing_rebuilds(self._fleet.count_probes)
                    )
                background.create_task(self._check_states(address))

    async def _check_states(self, address: Address) -> None:
        options = self._options
        if address.host in _LOOPBACK_FOR_WILDCARD:
            address = replace(address, host=socket.gethostname())
        await keep_checking(
            self._fleet,
            self._detector,
            self._self_metrics,
            self._transitions,
            self._notifier,
            options.external_url or str(address),
            options.clock,
            options.tuning.check_states_every,
        )

    async def _shut_down(self) -> None:
        self._reconciler.close()
        patience = self._options.tuning.drain_timeout
        await asyncio.gather(self._fleet.drain(), self._notifier.close(patience))
        encoding = SAVE_SECONDS_PER_PROBE * self._fleet.count_probes()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._options.tuning.final_save_timeout + encoding):
                await self._saver.save()

    async def _catch_up(self) -> bool:
        return await self._reloader.catch_up()

    def _note_lost(self, target: str, reason: str) -> None:
        self._reconciler.note_lost(target, reason)

    def _reread_web_files(self) -> None:
        self._auth.reread()
        self._publish_address()  # the certificate may be new

    def _publish_address(self) -> None:
        """Tells the admin commands, through the state directory, how to reach this daemon."""
        folder, address = self._options.folder, self._address
        if folder and address:
            host = _LOOPBACK_FOR_WILDCARD.get(address.host, address.host)
            folder.write_address(ListenAddress(host, address.port, self._auth.certificate))

    def _families(self) -> Iterator[Family]:
        yield from status_families(probe_statuses(self._fleet, self._detector))
        yield from self._self_metrics.families()
        yield from self._history.families()

    def _emit(self, entry: Entry) -> None:
        alarm_events = self._detector.add(entry)
        for each in (entry, *alarm_events):
            self._outputs.emit(each)
            self._recent.add(each)
            self._notifier.add(each)
            self._history.add(each)
            if isinstance(each, AlarmRaised):
                self._fleet.diagnose_now(each.target)
            for level, line in self._transitions.lines(each, self._options.clock.monotonic()):
                log.log(level, "%s", line)
