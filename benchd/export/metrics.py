"""benchd's metrics, kept up to date from the record stream."""

import platform
from collections.abc import Callable, Iterator
from typing import NamedTuple

from benchd import __version__
from benchd.config.probe import ProbeConfig
from benchd.config.target import TargetConfig
from benchd.core.clock import SYSTEM_CLOCK, Clock
from benchd.core.diagnostic import Diagnostic
from benchd.core.events import (
    ConversationEnded,
    Entry,
    Event,
    NewModel,
    NewVersion,
    Paused,
    Removed,
    Restart,
    Resumed,
    ServerEvent,
    Skipped,
)
from benchd.core.record import Record
from benchd.core.samples import Sample
from benchd.export.diagnostic_metrics import DiagnosticMetrics
from benchd.export.families import Family, Point
from benchd.export.probe_metrics import ProbeMetrics, probe_families
from benchd.export.scrape_metrics import ScrapeMetrics
from benchd.scrape.cost import EnergyCosts

_SERVER_CHANGES = ("restart", "new_version", "new_model")


class _Target(NamedTuple):
    config: TargetConfig
    labels: dict[str, str]
    changes: dict[str, int]  # how often each of _SERVER_CHANGES has happened
    start_time: float


class Metrics:
    """The metrics of all targets and probes. A probe must be added before its first entry."""

    def __init__(self, clock: Clock = SYSTEM_CLOCK) -> None:
        self.costs = EnergyCosts()
        self._clock = clock
        self._probes: dict[tuple[str, str], ProbeMetrics] = {}
        self._targets: dict[str, _Target] = {}
        self._detected: dict[str, ServerEvent] = {}
        self._scraped = ScrapeMetrics(self.costs)
        self._diagnostics = DiagnosticMetrics()

    def add_probe(self, target: TargetConfig, probe: str, in_flight: Callable[[], int]) -> None:
        """Starts the probe's series. If a probe of that name exists, its counts continue."""
        self._add_target(target)
        labels = {**target.series_labels, "probe": probe}
        if existing := self._probes.get((target.name, probe)):
            existing.continue_as(labels, in_flight)
        else:
            self._probes[target.name, probe] = ProbeMetrics(labels, in_flight, self._clock.wall())

    def add_workload(self, target: str, probe: ProbeConfig) -> None:
        """Starts the series that an added probe has only for what it sends."""
        self._probes[target, probe.name].workload.configure(probe, self._clock.wall())

    def _add_target(self, config: TargetConfig) -> None:
        known = self._targets.get(config.name)
        if known is None:
            changes, start_time = dict.fromkeys(_SERVER_CHANGES, 0), self._clock.wall()
        else:
            changes, start_time = known.changes, known.start_time
            if _counter_source(known.config) != _counter_source(config):
                self._scraped.restart_server_counters(config.name)
        self._targets[config.name] = _Target(config, config.series_labels, changes, start_time)

    def detected(self, target: str) -> ServerEvent | None:
        """What the target's server last said that it is."""
        return self._detected.get(target)

    def forget_readings(self, target: str) -> None:
        """For a target that is no longer scraped, whose last readings must not look current."""
        self._scraped.forget_readings(target)
        self._diagnostics.forget_readings(target)

    def forget_server(self, target: str) -> None:
        """For a target that was reconfigured, and so may lead to another server."""
        self._detected.pop(target, None)
        self.forget_readings(target)

    def add(self, entry: Entry) -> None:
        self.costs.add(entry)
        if isinstance(entry, Record):
            self._probes[entry.target, entry.probe].add(entry)
        elif isinstance(entry, Sample):
            self._scraped.add(entry)
        elif isinstance(entry, Diagnostic):
            self._diagnostics.add(entry)
        else:
            self._add_event(entry)

    def _add_event(self, event: Event) -> None:
        match event:
            case Skipped():
                self._probes[event.target, event.probe].add_skipped(event.reason, event.count)
            case ConversationEnded():
                self._probes[event.target, event.probe].workload.end_conversation(event.ending)
            case Paused():
                self._probes[event.target, event.probe].pause(event.until)
            case Resumed():
                self._probes[event.target, event.probe].resume()
            case Removed(probe=str(probe)):
                self._probes.pop((event.target, probe), None)  # it may be of an earlier run
            case Removed():
                del self._targets[event.target]
                self.forget_server(event.target)
                self._diagnostics.remove(event.target)
                self._scraped.restart_server_counters(event.target)
            case Restart():
                self._targets[event.target].changes[event.name] += 1
                self._scraped.restart_server_counters(event.target)
            case NewVersion() | NewModel():
                self._targets[event.target].changes[event.name] += 1
        if isinstance(event, ServerEvent):
            self._detected[event.target] = event

    def families(self) -> Iterator[Family]:
        # Callers yield to the event loop between points. The snapshots make all of a probe's
        # series describe the same requests nonetheless.
        yield from probe_families(probe.snapshot() for probe in list(self._probes.values()))
        yield Family(
            "benchd_target_info",
            "gauge",
            "Always 1. The labels give the backend, model and version that the server reports.",
            self._info_points(),
        )
        yield Family(
            "benchd_target_events_total",
            "counter",
            "Restarts, new versions and new models that benchd observed in the server.",
            (
                Point({**target.labels, "event": event}, count, target.start_time)
                for target in list(self._targets.values())
                for event, count in target.changes.items()
            ),
        )
        labels = {name: target.labels for name, target in self._targets.items()}
        yield from self._scraped.families(labels)
        yield from self._diagnostics.families(labels, self._clock.wall())
        yield Family(
            "benchd_build_info",
            "gauge",
            "Always 1. The labels give the versions of benchd and Python.",
            [Point({"version": __version__, "python": platform.python_version()}, 1)],
        )

    def _info_points(self) -> Iterator[Point]:
        targets = self._targets.copy()
        for target, server in self._detected.copy().items():
            facts = {"backend": server.backend, "model": server.model, "version": server.version}
            known_facts = {label: value for label, value in facts.items() if value}
            yield Point({**targets[target].labels, **known_facts}, 1)


def _counter_source(target: TargetConfig) -> tuple[object, ...]:
    """The settings that decide whose counters the `benchd_server_*` series show."""
    return target.url, target.metrics, target.model
