"""The targets that are under load now. Changes them without disturbing those that stay.

A change has two halves. `prepare` does all that can fail, and changes nothing. `change` then stops
what is leaving and starts what is new, and cannot fail. Whether a target or probe stays is decided
by identity: `prepare` returns the running object for one whose configuration is unchanged.
"""

import asyncio
import logging
import math
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from benchd.alarm.detector import RegressionDetector
from benchd.config.probe import ProbeConfig
from benchd.config.target import TargetConfig
from benchd.core.clock import Clock
from benchd.core.events import AlarmSettings, Emit, Entry, Event, Removed, Started
from benchd.core.time_slices import in_slices
from benchd.daemon.access import Access
from benchd.daemon.applied_pauses import AppliedPauses
from benchd.daemon.pauses import Pauses, ProbePause
from benchd.daemon.preparation import PreparedTarget, TargetPreparer
from benchd.daemon.probe_health import ProbeHealth
from benchd.daemon.probe_memory import ProbeMemories, ProbeMemory
from benchd.daemon.renewing_source import RenewingSource
from benchd.daemon.running_diagnostics import RunningDiagnostics
from benchd.daemon.running_probe import RunningProbe
from benchd.daemon.secret_rotation import SecretRotation, SecretState
from benchd.daemon.tuning import DaemonTuning
from benchd.export.outputs import Outputs
from benchd.load.probe import Probe
from benchd.load.redetection import DetectionTurns, keep_detected
from benchd.load.server_loss import loss_in_stream
from benchd.load.stalls import StallMonitor
from benchd.load.target import Target
from benchd.scrape.scraper import Scraper
from benchd.scrape.sources import Source, open_source
from benchd.transport.endpoint import Endpoint

TARGETS_PER_STAGGER = 200  # detecting and calibrating more in that time would fill the core
TARGETS_PER_TURN = 3  # of the event loop, since the tasks that they start or end run in the next

log = logging.getLogger(__name__)


class _RunningTarget(NamedTuple):
    target: Target
    detection: asyncio.Task[None]
    probes: dict[str, RunningProbe]


class Fleet:
    """Starts, pauses and stops the load, diagnosis, detection and scraping of the targets.

    `catch_up` is for SecretRotation. `on_lost` is told the name of a target whose server may have
    gone, and the reason.
    """

    def __init__(
        self,
        tasks: asyncio.TaskGroup,
        outputs: Outputs,
        emit: Emit,
        pauses: Pauses,
        detector: RegressionDetector,
        memories: ProbeMemories,
        clock: Clock,
        tuning: DaemonTuning,
        catch_up: Callable[[], Awaitable[bool]],
        on_lost: Callable[[str, str], None],
    ) -> None:
        self.alarm_settings = AlarmSettings()
        self.secrets = SecretRotation(self._use_access, catch_up, clock, tuning.keep_secret_for)
        self._tasks, self._outputs = tasks, outputs
        self._emit_to_outputs, self._on_lost = emit, on_lost
        self._memories, self._clock, self._tuning = memories, clock, tuning
        self._pauses = AppliedPauses(pauses, self._emit, clock)
        stalls = StallMonitor()
        self._preparer = TargetPreparer(outputs, stalls, clock, tuning.target, self)
        self._scraper = Scraper([], self._emit, clock, tuning.scrape_every, self._open_source)
        self._targets: dict[str, _RunningTarget] = {}
        self._diagnostics = RunningDiagnostics(
            tasks, stalls, self._emit, detector, lambda: self.alarm_settings.block
        )
        self._detection_turns = DetectionTurns()
        self._sizes = Counter[str]()  # by the part of the targets' names up to a slash
        self._with_datasets: dict[tuple[str, str], Probe] = {}
        self._names: set[tuple[str, str]] = set()  # of each probe's target, and its own

    def targets(self) -> list[TargetConfig]:
        return [running.target.config for running in self._targets.values()]

    def size_of(self, group: str) -> int:
        """How many of a discovered group's targets are running."""
        return self._sizes[f"{group}/"]

    def probe_names(self) -> Collection[tuple[str, str]]:
        return self._names

    def count_probes(self) -> int:
        return len(self._names)

    def probes(self) -> Iterator[tuple[TargetConfig, ProbeConfig]]:
        """With the settings in effect, which include the speed of a probe that replays a trace.

        The fleet may change between two of them, so one may have been removed by then.
        """
        for running in list(self._targets.values()):
            for each in list(running.probes.values()):
                yield running.target.config, each.probe.config

    def pause_of(self, target: str, probe: str) -> ProbePause | None:
        return self._pauses.of(target, probe)

    def health_of(self, target: str, probe: str) -> ProbeHealth | None:
        """None if the probe has been removed."""
        running = self._targets.get(target)
        return running.probes[probe].health if running and probe in running.probes else None

    def problems(self) -> Iterator[str]:
        for (target, name), probe in self._with_datasets.items():
            if probe.source.has_no_rows:
                yield f"probe {target}/{name} sends no requests: {probe.source.read_error}"

    async def run(self) -> None:
        """Scrapes the targets and keeps their pauses and secrets up to date, until cancelled."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._scraper.run())
            while True:
                await asyncio.sleep(self._tuning.apply_pauses_every)
                await self.apply_pauses()
                self.secrets.end_expired_waits()

    def prepare(self, config: TargetConfig, secrets: SecretState | None = None) -> PreparedTarget:
        """Changes nothing. It reads files, so call it in a thread. Raises UserError.

        The target gets these `secrets`, if any are given, whatever their files hold by now.
        """
        known, before = secrets.latest if secrets else {}, self.secrets.state_of(config) or secrets
        running = self._targets.get(config.name)
        if running is None:
            return self._preparer.prepare(config, None, {}, known, before)
        probes = {name: each.probe for name, each in running.probes.items()}
        prepared = self._preparer.prepare(config, running.target, probes, known, before)
        return prepared._replace(secrets=self.secrets.without_copies(config.name, prepared.secrets))

    async def change(self, prepared: Sequence[PreparedTarget], removed: Collection[str]) -> None:
        """Stops before it starts, so that each open request counts for the probe that sent it."""
        affected = {name for name in removed if name in self._targets}
        staying: set[object] = set()
        still_diagnosed: set[str] = set()
        starting = 0  # the targets that have anything new
        async for each in in_slices(prepared):
            name = each.config.name
            staying |= {each.target, *each.probes}
            if self._diagnostics.can_go_on(name, each.probes):
                still_diagnosed.add(name)
            if name in self._targets:
                affected.add(name)
            starting += self._is_new(each)
        changing = [each for name, each in self._targets.items() if name in affected]
        await self._stop(changing, staying, still_diagnosed)
        # Spread out, so that targets neither start nor stay in step.
        period, started = self._tuning.stagger * math.ceil(starting / TARGETS_PER_STAGGER), 0
        async for each in in_slices(prepared):
            is_new = self._is_new(each)
            share = started / starting if period and is_new else 0.0
            started += is_new
            self._start_target(each, share, period)
        async for name in in_slices(removed):
            self._remove_probes(name, list(self._targets[name].probes))
            self._scraper.remove_target(name)
            self.secrets.remove(name)
            del self._targets[name]
            self._sizes -= Counter([_prefix(name)])
            self._emit_event(Removed, name)

    def _is_new(self, prepared: PreparedTarget) -> bool:
        """Whether the target or any of its probes is not running yet."""
        running = self._targets.get(prepared.config.name)
        return not (running and {e.probe for e in running.probes.values()} >= {*prepared.probes})

    async def refused(self, target: Target) -> None:
        await self.secrets.refused(target)

    def lost(self, target: Target, reason: str) -> None:
        self._on_lost(target.config.name, reason)

    def abandon(self, name: str) -> None:
        """Stops all traffic to a target at once. A `change` must then remove it."""
        if running := self._targets.get(name):
            running.target.abandon()
            running.detection.cancel()
            for each in running.probes.values():
                each.runner.stop()
                each.task.cancel()
            self._diagnostics.cancel(name)

    def diagnose_now(self, target: str) -> None:
        self._diagnostics.hurry(target)

    async def use_alarm_settings(self, settings: AlarmSettings) -> None:
        if settings != self.alarm_settings:
            self.alarm_settings = settings
            async for name in in_slices(list(self._targets)):
                self._emit_event(Started, name, settings=settings)

    async def apply_pauses(self) -> None:
        async for name in in_slices(list(self._targets)):
            if running := self._targets.get(name):
                self._apply_pauses_to(running)

    def _apply_pauses_to(self, running: _RunningTarget) -> None:
        target, all_paused = running.target, True
        for each in running.probes.values():
            self._pauses.apply(each)
            all_paused &= each.probe.paused
        if all_paused != target.paused:
            target.set_paused(all_paused)
            self._outputs.metrics.forget_readings(target.config.name)
            if not all_paused:
                self._on_lost(target.config.name, "it was not watched during its pause")

    async def drain(self) -> None:
        """Gives the open requests a short time to end, and then stops everything."""
        probes = [each for running in self._targets.values() for each in running.probes.values()]
        async for each in in_slices(probes):
            each.runner.stop()
        if probes:
            await asyncio.wait([each.task for each in probes], timeout=self._tuning.drain_timeout)
        await self._stop(list(self._targets.values()), staying=(), still_diagnosed=())

    async def _stop(
        self,
        targets: list[_RunningTarget],
        staying: Collection[object],
        still_diagnosed: Collection[str],
    ) -> None:
        tasks: set[asyncio.Task[None]] = set()
        stopped = 0
        async for running in in_slices(targets):
            own = {each.task for each in running.probes.values() if each.probe not in staying}
            if running.target not in staying:
                own.add(running.detection)
            if (name := running.target.config.name) not in still_diagnosed:
                own.update(self._diagnostics.pop(name))
            for task in own:
                task.cancel()
            tasks |= own
            if own and (stopped := stopped + 1) % TARGETS_PER_TURN == 0:
                await asyncio.sleep(0)
        while tasks := {task for task in tasks if not task.done()}:
            _, tasks = await asyncio.wait(tasks, timeout=1)
            for task in tasks:  # a library may swallow one cancellation, which must wedge nothing
                task.cancel()
        async for running in in_slices(targets):
            if running.target not in staying:
                await running.target.close()

    def _start_target(self, prepared: PreparedTarget, share: float, period: float) -> None:
        """It starts after this `share` of the `period`, in which the others start too."""
        delay = share * period
        config, target, name = prepared.config, prepared.target, prepared.config.name
        running = self._targets.get(name)
        target.reconfigure(config)
        if running is None or running.target is not target:
            if running is None:
                self._sizes[_prefix(name)] += 1
            target.require_detection()
            detection = self._tasks.create_task(
                keep_detected(target, self._emit, self._tuning.target, self._detection_turns, delay)
            )
            running = _RunningTarget(target, detection, running.probes if running else {})
            self._targets[name] = running
            self._outputs.metrics.forget_server(name)
            # This puts the settings into the records, so that a replay uses the same.
            self._emit_event(Started, name, settings=self.alarm_settings)
        self._remove_probes(name, running.probes.keys() - {probe.name for probe in config.probes})
        for index, probe in enumerate(prepared.probes):
            previous = running.probes.get(probe.config.name)
            if previous is None or previous.probe is not probe:
                offset = self._tuning.stagger * index / len(prepared.probes)
                running.probes[probe.config.name] = self._start_probe(
                    probe, previous, delay, offset
                )
        self.secrets.offer(target, prepared.secrets)  # before any of the new tasks can run
        if config.diagnostics is not False:
            self._diagnostics.start(name, prepared.probes, share, period)
        self._apply_pauses_to(running)

    def _use_access(self, target: Target, access: Access) -> None:
        target.use_endpoint(access.endpoint)
        self._scraper.add_target(target, access.scrape_endpoints)
        for name, each in self._targets[target.config.name].probes.items():
            each.probe.use_headers(access.probe_headers[name])

    def _open_source(self, page: Endpoint | None) -> Source:
        return RenewingSource(page, self.secrets.renewed_page) if page else open_source(page)

    def _start_probe(
        self, probe: Probe, previous: RunningProbe | None, delay: float, first_request_after: float
    ) -> RunningProbe:
        self._outputs.add_probe(probe.target.config, probe.config, lambda: probe.in_flight)
        for note in probe.source.notes:
            log.warning("%s/%s: %s", probe.target.config.name, probe.config.name, note)
        # An edit to a failing probe must not make it look healthy, so its history carries over.
        if previous:
            health = previous.health
            health.continue_as(probe)
        else:
            memories = self._memories.setdefault(probe.target.config.name, {})
            memory = memories.setdefault(probe.config.name, ProbeMemory())
            health = ProbeHealth(probe, memory, self._clock, self._tuning)
        key = probe.target.config.name, probe.config.name
        self._names.add(key)
        self._with_datasets.pop(key, None)
        if probe.config.dataset:
            self._with_datasets[key] = probe
        return RunningProbe(
            probe, health, self._emit, self._clock, self._tasks, delay, first_request_after
        )

    def _remove_probes(self, target: str, names: Collection[str]) -> None:
        for name in names:
            del self._targets[target].probes[name]
            self._names.remove((target, name))
            self._pauses.forget(target, name)
            self._with_datasets.pop((target, name), None)
            self._memories.get(target, {}).pop(name, None)
            self._emit_event(Removed, target, probe=name)

    def _emit(self, entry: Entry) -> None:
        self._emit_to_outputs(entry)
        if loss := loss_in_stream(entry):
            self._on_lost(*loss)

    def _emit_event(self, kind: Callable[..., Event], target: str, **fields: Any) -> None:
        self._emit(kind(time=self._clock.wall(), target=target, **fields))


def _prefix(target: str) -> str:
    """A discovered target's name begins with its group's and a slash."""
    return target[: target.find("/") + 1]
