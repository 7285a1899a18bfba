"""The targets that are under load now. Changes them without disturbing those that stay."""

import asyncio
import logging
import time
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from benchd.config.probe import ProbeConfig
from benchd.config.target import TargetConfig
from benchd.core.events import (
    AlarmSettings,
    Emit,
    Event,
    Paused,
    Removed,
    Resumed,
    Started,
)
from benchd.core.files import file_stamp
from benchd.daemon.pauses import Rest, rest_of
from benchd.daemon.state import State
from benchd.daemon.tuning import DaemonTuning
from benchd.export.outputs import Outputs
from benchd.load.probe import Probe
from benchd.load.runner import Runner
from benchd.load.stalls import StallMonitor
from benchd.load.target import Target
from benchd.scrape.endpoints import ScrapeEndpoints, scrape_endpoints
from benchd.scrape.scraper import Scraper
from benchd.transport.credentials import endpoint_of, header_values
from benchd.transport.endpoint import Endpoint
from benchd.workload.source import RequestSource

log = logging.getLogger(__name__)


class Prepared(NamedTuple):
    """All that a target needs and that can fail. What has not changed is the running object."""

    config: TargetConfig
    target: Target
    endpoint: Endpoint
    places: ScrapeEndpoints
    probes: list[tuple[Probe, dict[str, str]]]  # each with its headers


class _Running(NamedTuple):
    probe: Probe
    runner: Runner
    task: asyncio.Task[None]
    since: float


class _Member(NamedTuple):
    target: Target
    detecting: asyncio.Task[None]
    probes: dict[str, _Running]


class Fleet:
    def __init__(
        self,
        tasks: asyncio.TaskGroup,
        outputs: Outputs,
        emit: Emit,
        state: State,
        tuning: DaemonTuning,
    ) -> None:
        self._tuning = tuning
        self.settings = AlarmSettings()
        self.rests: dict[tuple[str, str], Rest] = {}
        self.monitor = Scraper([], emit, poll_every=tuning.scrape_every)
        self._tasks, self._outputs, self._emit, self._state = tasks, outputs, emit, state
        self._stalls = StallMonitor()
        self._members: dict[str, _Member] = {}
        self._sources = weakref.WeakValueDictionary[object, RequestSource]()

    def targets(self) -> list[TargetConfig]:
        return [member.target.config for member in self._members.values()]

    def probes(self) -> Iterator[tuple[TargetConfig, ProbeConfig]]:
        """As they run: one that follows a trace has its speed."""
        for member in self._members.values():
            for running in member.probes.values():
                yield member.target.config, running.probe.config

    def running_since(self, target: str, probe: str) -> float:
        return self._members[target].probes[probe].since

    def prepare(self, config: TargetConfig) -> Prepared:
        """Changes nothing. It reads files, so it is for a thread, and raises UserError."""
        member, kept = self._members.get(config.name), dict[str, Probe]()
        if member and replace(member.target.config, probes=config.probes) == config:
            target, unchanged = member.target, member.target.config.probes
            for probe in (member.probes[p.name].probe for p in config.probes if p in unchanged):
                dataset = probe.config.dataset
                if not dataset or file_stamp(dataset) == probe.source.stamp:
                    kept[probe.config.name] = probe
        else:
            target = Target(config, tuning=self._tuning.target)
        probes = [
            (kept.get(p.name) or self._new_probe(target, p), header_values(p.headers))
            for p in config.probes
        ]
        endpoint = endpoint_of(config)
        return Prepared(config, target, endpoint, scrape_endpoints(config, endpoint), probes)

    def _new_probe(self, target: Target, config: ProbeConfig) -> Probe:
        """A group's replicas draw from one pool of rows, which can take many megabytes."""
        group, dataset = target.config.group, config.dataset
        key = group and dataset and (group, repr(config), file_stamp(dataset))
        probe = Probe(
            target,
            config,
            self._stalls,
            unattended=True,
            source=self._sources.get(key),
            sampler=self._outputs.new_sampler(),
        )
        if key and not probe.config.speed:  # each gets all of a trace
            self._sources[key] = probe.source
        return probe

    def troubles(self) -> Iterator[str]:
        for name, member in self._members.items():
            for key, (probe, *_) in member.probes.items():
                if probe.source.starved:
                    yield f"{name}/{key} sends nothing: {probe.source.trouble}"

    async def change(self, prepared: Sequence[Prepared], removed: Collection[str]) -> None:
        """What ends is stopped first, so that each open request is counted where it began."""
        staying: set[object] = {each.target for each in prepared}
        staying |= {probe for each in prepared for probe, _ in each.probes}
        names = {*removed, *(each.config.name for each in prepared)}
        members = [member for name, member in self._members.items() if name in names]
        await self._stop(members, staying)
        # Spread out, so that targets neither start nor stay in step.
        for place, each in enumerate(prepared):
            self._start(each, self._tuning.stagger * place / len(prepared))
        for name in removed:
            self._remove_probes(name, list(self._members[name].probes))
            self.monitor.drop(name)
            del self._members[name]
            self._announce(name, Removed)
        self.follow_pauses()

    def judge_by(self, settings: AlarmSettings) -> None:
        if settings != self.settings:
            self.settings = settings
            for name in self._members:
                self._announce(name, Started, settings=settings)

    def follow_pauses(self) -> None:
        now = time.time()
        for name, member in self._members.items():
            for key, (probe, *_) in member.probes.items():
                rest = rest_of(member.target.config, probe.config, self._state.pauses, now)
                probe.set_paused(rest is not None)
                if rest is None and (name, key) in self.rests:
                    del self.rests[name, key]
                    self._announce(name, Resumed, probe=key)
                elif rest and rest != self.rests.get((name, key)):
                    self.rests[name, key] = rest
                    self._announce(name, Paused, probe=key, until=rest.until)
            resting = all(running.probe.paused for running in member.probes.values())
            if resting != member.target.paused:
                member.target.set_paused(resting)
                self._outputs.metrics.forget_readings(name)

    async def drain(self, timeout: float) -> None:
        """Gives the open requests that long, and then ends all."""
        running = [each for member in self._members.values() for each in member.probes.values()]
        for each in running:
            each.runner.stop()
        if running:
            await asyncio.wait([each.task for each in running], timeout=timeout)
        await self._stop(list(self._members.values()), staying=())

    async def _stop(self, members: list[_Member], staying: Collection[object]) -> None:
        leaving = [member for member in members if member.target not in staying]
        tasks = [member.detecting for member in leaving]
        tasks += [r.task for m in members for r in m.probes.values() if r.probe not in staying]
        while tasks:  # a library may swallow one cancellation, and that must not wedge the daemon
            for task in tasks:
                task.cancel()
            tasks = list((await asyncio.wait(tasks, timeout=1))[1])
        for member in leaving:
            await member.target.close()

    def _start(self, prepared: Prepared, delay: float) -> None:
        config, target, name = prepared.config, prepared.target, prepared.config.name
        member = self._members.get(name)
        target.reconfigure(config, prepared.endpoint)
        self.monitor.watch(target, prepared.places)
        if member is None or member.target is not target:
            target.require_detection()
            detecting = self._tasks.create_task(self._detect(target, delay))
            member = self._members[name] = _Member(
                target, detecting, member.probes if member else {}
            )
            self._outputs.metrics.detected.pop(name, None)
            self._outputs.metrics.forget_readings(name)
            # This puts the settings into the records, so that a replay uses the same.
            self._announce(name, Started, settings=self.settings)
        self._remove_probes(name, member.probes.keys() - {probe.name for probe in config.probes})
        for place, (probe, headers) in enumerate(prepared.probes):
            probe.use_headers(headers)
            running = member.probes.get(probe.config.name)
            if running is None or running.probe is not probe:
                later = self._tuning.stagger * place / len(prepared.probes)
                member.probes[probe.config.name] = self._run(probe, delay, later)

    def _run(self, probe: Probe, delay: float, first_request_after: float) -> _Running:
        self._outputs.add_probe(probe.target.config, probe.config, lambda: probe.in_flight)
        for note in probe.source.notes:
            log.warning("%s/%s: %s", probe.target.config.name, probe.config.name, note)
        runner = Runner(probe, lambda: self._emit)

        async def run() -> None:
            await asyncio.sleep(delay)
            if runner.requests_left:
                await runner.run(first_request_after)

        return _Running(probe, runner, self._tasks.create_task(run()), time.monotonic())

    async def _detect(self, target: Target, delay: float) -> None:
        await asyncio.sleep(delay)
        await target.keep_detected(self._emit)

    def _remove_probes(self, target: str, names: Collection[str]) -> None:
        for name in names:
            del self._members[target].probes[name]
            self.rests.pop((target, name), None)
            self._announce(target, Removed, probe=name)

    def _announce(self, target: str, kind: Callable[..., Event], **more: Any) -> None:
        self._emit(kind(time=time.time(), target=target, **more))
