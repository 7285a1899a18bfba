"""Is it fine? The data behind the status page."""

import time
from collections import defaultdict, deque
from typing import Any

import msgspec

from benchd import __version__
from benchd.alarm.description import describe
from benchd.alarm.detector import ALARM_SIGNALS, RegressionDetector
from benchd.alarm.status import SignalStatus, recent_blocks, signal_statuses
from benchd.config.probe import ProbeConfig
from benchd.config.target import TargetConfig
from benchd.core.events import (
    AlarmCleared,
    Entry,
    Event,
    Removed,
    Resumed,
    Skipped,
)
from benchd.core.record import Outcome, Record, SkipReason
from benchd.core.samples import Sample
from benchd.core.signals import SignalName
from benchd.daemon.fleet import Fleet
from benchd.daemon.self_metrics import SelfMetrics
from benchd.export.metrics import Metrics

# The worst first.
STATES = ("down", "silent", "regressed", "failing", "starting", "paused", "learning", "ok")
KEPT_OUTCOMES, KEPT_LINES = 20, 20
DOWN_AFTER, FAILING_FROM = 3, 2


class _Heard:
    def __init__(self) -> None:
        self.at = 0.0
        self.failed: deque[bool] = deque(maxlen=KEPT_OUTCOMES)
        self.backing_off = False


class Status:
    def __init__(
        self, fleet: Fleet, watch: RegressionDetector, metrics: Metrics, upkeep: SelfMetrics
    ) -> None:
        self._fleet, self._watch, self._metrics, self._upkeep = fleet, watch, metrics, upkeep
        self._probes: dict[tuple[str, str | None], _Heard] = defaultdict(_Heard)
        self._failures: deque[dict[str, Any]] = deque(maxlen=KEPT_LINES)
        self._past_alarms: deque[AlarmCleared] = deque(maxlen=KEPT_LINES)
        self._energy_problems: dict[str, str | None] = {}

    def add(self, entry: Entry) -> None:
        if isinstance(entry, Sample):
            if entry.source == "energy":
                self._energy_problems |= dict.fromkeys(entry.targets, entry.error)
        elif isinstance(entry, Event):
            self._add_event(entry)
        elif entry.outcome is not Outcome.CANCELLED:
            heard = self._probes[entry.target, entry.probe]
            heard.failed.append(entry.outcome.failed)
            heard.at, heard.backing_off = time.monotonic(), False
            if entry.outcome.failed:
                self._add_failure(entry)

    def _add_event(self, event: Event) -> None:
        match event:
            case Skipped(reason=SkipReason.BACKOFF):
                heard = self._probes[event.target, event.probe]
                heard.at, heard.backing_off = time.monotonic(), True
            case AlarmCleared():
                self._past_alarms.appendleft(event)
            case Resumed():
                heard = self._probes[event.target, event.probe] = _Heard()
                heard.at = time.monotonic()
            case Removed():
                self._probes.pop((event.target, event.probe), None)
                self._energy_problems.pop(event.target, None)

    def _add_failure(self, record: Record) -> None:
        """Repeats are counted on one line, so that an outage does not push out all else."""
        kind = {name: getattr(record, name) for name in ("target", "probe", "outcome", "error")}
        same = next((line for line in self._failures if kind.items() <= line.items()), None)
        if same:
            self._failures.remove(same)
        self._failures.appendleft(
            kind | {"time": record.time, "count": same["count"] + 1 if same else 1}
        )

    def report(self) -> dict[str, Any]:
        probes = [self._probe(target, probe) for target, probe in self._fleet.probes()]
        probes.sort(key=lambda probe: STATES.index(probe["state"]))
        empty, states = self._upkeep.empty_groups(), [probe["state"] for probe in probes]
        if empty:
            states.append("silent")
        if not all(group.looked for group in self._upkeep.roster.groups.values()):
            states.append("starting")
        return {
            "v": 1,
            "version": __version__,
            "time": time.time(),
            "state": min(states, key=STATES.index, default="idle"),
            "empty_groups": empty,
            "problems": list(self._upkeep.problems()),
            "probes": probes,
            "past_alarms": [_past(event) for event in self._past_alarms],
            "failures": list(self._failures),
        }

    def _probe(self, target: TargetConfig, probe: ProbeConfig) -> dict[str, Any]:
        key, server = (target.name, probe.name), self._metrics.detected.get(target.name)
        rest, heard = self._fleet.rests.get(key), self._probes[key]
        heard.at = max(heard.at, self._fleet.running_since(*key))
        signals = signal_statuses(self._watch, target.name, probe, self._fleet.settings, bool(rest))
        blocks = {signal: recent_blocks(self._watch, *key, signal) for signal in ALARM_SIGNALS}
        return {
            "target": target.name,
            "group": target.group,
            "probe": probe.name,
            "labels": target.labels,
            "state": "paused" if rest else _state(probe, heard, list(signals.values())),
            "paused_until": rest.until if rest else None,
            "backing_off": heard.backing_off and not rest,
            **{fact: getattr(server, fact, None) for fact in ("backend", "model", "version")},
            "signals": {name: _signal(name, own, blocks[name]) for name, own in signals.items()},
            "ttft": blocks["ttft"],
            "energy": self._energy(target) if target.energy else None,
        }

    def _energy(self, target: TargetConfig) -> dict[str, Any]:
        cost = self._metrics.costs.estimate(target.name)
        return {
            "watts": cost.watts if cost else None,
            "joules_per_output_token": cost.joules_per_token if cost else None,
            "basis": cost.basis if cost else None,
            "problem": self._energy_problems.get(target.name),
        }


def _state(probe: ProbeConfig, heard: _Heard, signals: list[SignalStatus]) -> str:
    failed = list(heard.failed)
    gap = 10 / probe.rate if probe.rate else 3600 if probe.open_loop else 2 * probe.pace
    if time.monotonic() - heard.at > probe.timeout + gap + 10:
        return "silent"
    if not failed:
        return "failing" if heard.backing_off else "starting"
    if all(failed[-DOWN_AFTER:]):
        return "down"
    if any(own.alarm for own in signals):
        return "regressed"
    if any(own.blind for own in signals):
        return "silent"
    if heard.backing_off or sum(failed) >= FAILING_FROM:
        return "failing"
    return "learning" if signals and signals[0].learning else "ok"


def _signal(
    signal: SignalName, own: SignalStatus, blocks: list[tuple[float, float]]
) -> dict[str, Any]:
    fields, alarm = msgspec.structs.asdict(own), own.alarm
    fields["last_block_seconds"] = blocks[-1][1] if blocks else None
    if alarm:
        facts = {
            name: getattr(alarm, name)
            for name in ("raised_at", "onset", "ratio", "cause", "since", "evidence")
        }
        fields["alarm"] = facts | {
            "summary": describe(signal, alarm.ratio, alarm.cause, alarm.since)
        }
    return fields


def _past(event: AlarmCleared) -> dict[str, Any]:
    summary = describe(event.signal, event.ratio, event.cause, event.since, past=True)
    facts = {name: getattr(event, name) for name in ("target", "probe", "signal", "onset", "cause")}
    return facts | {"cleared_at": event.time, "summary": summary}
