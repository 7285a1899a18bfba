"""Routes the record stream to each probe's detectors, and reports alarms that are raised or clear.

Time comes only from the entries, so replaying a records file gives the daemon's own alarms.

Detectors belong to a probe, but baselines belong to a workload: a probe's name, the fingerprint of
its requests and the block length, on one target or one group. So the replicas of a group share
their baselines, and a probe whose workload is edited learns new ones.

A request is usable if it was streamed, benchd sent it on time, and it succeeded or timed out. Each
of its latencies goes into the open block of that signal. When a block closes:

1. The signal's detector learns from the block, or judges it.
2. If it has been faster for IMPROVEMENT_SPAN blocks, and every live replica has been faster for
   SUSTAINED_SPAN, the baseline follows the slowest replica's last IMPROVED_LEVEL_BLOCKS.
3. If the signal is EVIDENCE_SIGNAL, the probe's block of evidence closes too.
4. An alarm whose cause is still unknown is diagnosed.

`forget` drops a probe that is no longer configured after FORGET_AFTER_SECONDS. A replica goes after
FORGET_REPLICA_AFTER_SECONDS, because its baseline lives on in its group.
"""

import math
from collections.abc import Collection, Iterator

from msgspec import Struct
from msgspec.structs import replace

from benchd.alarm.active_alarm import Alarm
from benchd.alarm.attribution import explain
from benchd.alarm.baseline import LONGEST_SPAN, SHORTEST_SPAN, SUSTAINED_SPAN, Baseline
from benchd.alarm.blocks import Block, RawBlock, overlap_class
from benchd.alarm.diagnosis import UNKNOWN_CAUSE
from benchd.alarm.evidence import request_measurements
from benchd.alarm.probe_detector import ProbeDetector
from benchd.alarm.signal_detector import SignalDetector
from benchd.alarm.target_context import TargetContext
from benchd.alarm.workload_baselines import WorkloadBaselines
from benchd.core.events import (
    AlarmCleared,
    AlarmEvent,
    AlarmRaised,
    AlarmSettings,
    BaselineAccepted,
    Entry,
    Event,
    Removed,
    Restart,
    Resumed,
    ServerEvent,
    Started,
)
from benchd.core.record import Outcome, Record
from benchd.core.samples import Sample
from benchd.core.signals import SIGNALS, SignalName, judged_signals

ALARM_SIGNALS = [name for name, signal in SIGNALS.items() if signal.has_alarm]
EVIDENCE_SIGNAL = judged_signals(stream=True)[0].name  # every usable request has this one

IMPROVEMENT_SPAN, IMPROVED_LEVEL_BLOCKS = LONGEST_SPAN, 2 * SUSTAINED_SPAN
FORGET_AFTER_SECONDS, FORGET_REPLICA_AFTER_SECONDS = 30 * 86_400.0, 3600.0
UNKNOWN_TIMEOUT_SECONDS = 3600.0  # the latency of a timeout whose record has no times


class RegressionDetector(Struct):
    """The alarm for all targets. Give it each entry of the record stream, in order."""

    targets: dict[str, TargetContext] = {}
    workloads: dict[str, WorkloadBaselines] = {}

    def add(self, entry: Entry) -> list[AlarmEvent]:
        """Returns an event for each alarm that this entry raises or clears."""
        if isinstance(entry, Record):
            return self._add_request(entry)
        if isinstance(entry, Sample):
            self._add_sample(entry)
            return []
        return self._add_event(entry)

    def lookup(
        self, target: str, probe: str, signal: SignalName
    ) -> tuple[SignalDetector, Baseline | None]:
        """A signal's detector and baseline. A probe with no requests yet has an empty detector."""
        found = self._find_probe(target, probe)
        if found is None:
            return SignalDetector(), None
        return found.signals[signal], self.workloads[found.workload_key].baselines.get(signal)

    def has_no_data(self, target: str, probe: str) -> bool:
        """Whether none of the probe's recent requests was usable."""
        found = self._find_probe(target, probe)
        return found is not None and found.no_data

    def has_any_baseline(self) -> bool:
        return any(workload.baselines for workload in self.workloads.values())

    def forget(self, now: float, probed: Collection[tuple[str, str]]) -> None:
        """Drops what has long been unused, except the (target, probe) pairs in `probed`."""
        probed_targets = {name for name, _ in probed}
        for target_name, target in list(self.targets.items()):
            for probe_name, probe in list(target.probes.items()):
                is_replica = self.workloads[probe.workload_key].shared
                retention = FORGET_REPLICA_AFTER_SECONDS if is_replica else FORGET_AFTER_SECONDS
                is_expired = now - probe.last_usable_at > retention
                if is_expired and (target_name, probe_name) not in probed:
                    target.remove_probe(probe_name)
            if not target.probes and target_name not in probed_targets:
                del self.targets[target_name]
        self._forget_workloads(now)

    def _forget_workloads(self, now: float) -> None:
        in_use = {probe.workload_key for _, probe in self._all_probes()}
        for key, workload in list(self.workloads.items()):
            # An unused baseline is kept, so that reverting an edit does not hide a regression.
            is_worth_keeping = workload.shared or bool(workload.baselines)
            is_expired = now - workload.used_at > FORGET_AFTER_SECONDS
            if key not in in_use and (is_expired or not is_worth_keeping):
                del self.workloads[key]

    def _all_probes(self) -> Iterator[tuple[TargetContext, ProbeDetector]]:
        for target in self.targets.values():
            for probe in target.probes.values():
                yield target, probe

    def _find_probe(self, target: str, probe: str) -> ProbeDetector | None:
        context = self.targets.get(target)
        return context.probes.get(probe) if context else None

    def _see_target(self, name: str, now: float) -> TargetContext:
        """The target that an entry is about, which is created if it is new."""
        if name not in self.targets:
            self.targets[name] = TargetContext()
        target = self.targets[name]
        target.mark_seen(now)
        return target

    def _add_request(self, record: Record) -> list[AlarmEvent]:
        now = record.time + (record.duration_seconds or record.ttft_seconds or 0)  # when it ended
        target = self._see_target(record.target, now)
        block_seconds = target.settings.block
        events: list[AlarmEvent] = []
        key = _workload_key(record, block_seconds)
        probe = target.probes.get(record.probe)
        if probe is None or probe.workload_key != key:
            if probe:  # its workload has changed, so its alarms no longer mean anything
                events += _clear_alarms(record.target, record.probe, probe, now)
            probe = self._start_probe(record, target, key, now)
        if record.late or not record.outcome.timed or not record.stream:
            probe.note_unusable_request(now, block_seconds)
            return events
        probe.note_usable_request(now)
        overlap = overlap_class(record.in_flight or 0)
        for signal, seconds in _latencies(record):
            detector = probe.signals[signal]
            if block := detector.add(now, (math.log(seconds), overlap), block_seconds):
                before = detector.alarm
                self._close_block(target, probe, signal, block, now)
                place = record.target, record.probe, signal
                if before is None and detector.alarm:
                    events.append(_alarm_event(AlarmRaised, *place, detector.alarm, now))
                elif before and detector.alarm is not before:
                    events.append(_alarm_event(AlarmCleared, *place, before, now))
        probe.evidence.add(request_measurements(record))
        return events

    def _start_probe(
        self, record: Record, target: TargetContext, key: str, now: float
    ) -> ProbeDetector:
        """Fresh detectors, for a probe that is new or whose workload has changed."""
        if key not in self.workloads:
            self.workloads[key] = WorkloadBaselines(shared=bool(record.group), used_at=now)
        workload = self.workloads[key]
        # A replica that joins a group which is slow already is not what made it slow.
        was_healthy = now - workload.unattributed_alarm_at > SHORTEST_SPAN * target.settings.block
        is_joining = record.probe not in target.probes and bool(workload.baselines)
        probe = ProbeDetector(
            workload_key=key,
            signals={signal: SignalDetector() for signal in ALARM_SIGNALS},
            last_usable_at=now,
            joined_at=now if is_joining and was_healthy else None,
        )
        target.set_probe(record.probe, probe)
        return probe

    def _close_block(
        self,
        target: TargetContext,
        probe: ProbeDetector,
        signal: SignalName,
        block: RawBlock,
        now: float,
    ) -> None:
        workload, detector = self.workloads[probe.workload_key], probe.signals[signal]
        workload.add_block(signal, detector, block, target.settings, now)
        baseline = workload.baselines.get(signal)
        if baseline and detector.is_faster(baseline, IMPROVEMENT_SPAN):
            self._follow_improvement(probe.workload_key, signal, now)
        if signal == EVIDENCE_SIGNAL:
            is_healthy = not probe.has_alarm
            probe.evidence.close_block(workload.healthy_evidence, is_healthy)
            # A replica proves healthy by teaching the baseline, or by passing the longest window.
            if is_healthy and (baseline is None or detector.eligible_count >= LONGEST_SPAN):
                workload.mark_healthy(target.identity)
        if detector.alarm and detector.alarm.cause == UNKNOWN_CAUSE:
            explain(detector.alarm, signal, target, probe, workload)

    def _follow_improvement(self, key: str, signal: SignalName, now: float) -> None:
        """All live replicas must be faster, or one on better hardware would alarm the rest."""
        baseline = self.workloads[key].baselines[signal]
        live_replicas = [
            probe.signals[signal]
            for target, probe in self._all_probes()
            if probe.workload_key == key
            and now - target.seen_at < SUSTAINED_SPAN * target.settings.block
        ]
        if all(detector.is_faster(baseline, SUSTAINED_SPAN) for detector in live_replicas):
            windows = [each.eligible_blocks(IMPROVED_LEVEL_BLOCKS) for each in live_replicas]
            baseline.follow_improvement(max(windows, key=_mean_log_latency))
            for detector in live_replicas:
                detector.reset()

    def _add_sample(self, sample: Sample) -> None:
        if sample.server:
            for name in sample.targets:
                self._see_target(name, sample.time).add_server_sample(sample.server, sample.time)
        for gpu in sample.gpus:
            for name in gpu.targets:
                self._see_target(name, sample.time).add_gpu_sample(gpu)

    def _add_event(self, event: Event) -> list[AlarmEvent]:
        target = self._see_target(event.target, event.time)
        match event:
            case Started():
                target.start(event.settings or AlarmSettings())
            case Restart():
                target.note_restart(event.time)
            case ServerEvent() if event.model:
                target.note_identity((event.model, event.version or ""), event.time)
            case Resumed():
                target.resume_probe(event.probe, event.time)
            case Removed():
                return self._remove(event, target)
            case BaselineAccepted() if probe := target.probes.get(event.probe):
                self.workloads[probe.workload_key].accept(probe.signals, target.identity)
                return _clear_alarms(event.target, event.probe, probe, event.time)
        return []

    def _remove(self, event: Removed, target: TargetContext) -> list[AlarmEvent]:
        """A probe outside a group stays until `forget`, in case it was removed by mistake."""
        events = []
        name = event.probe or ""
        if probe := target.probes.get(name):
            events = _clear_alarms(event.target, name, probe, event.time)
            workload = self.workloads[probe.workload_key]
            if workload.shared:
                target.remove_probe(name)
                for signal, detector in probe.signals.items():
                    workload.keep_unfinished_learning(signal, detector.learning_blocks)
        if not event.probe and not target.probes:
            del self.targets[event.target]
        return events


def _workload_key(record: Record, block_seconds: float) -> str:
    """The key is stored in the state file, so a change to it would discard every baseline."""
    owner = f"group {record.group}" if record.group else f"target {record.target}"
    return f"{owner}\n{record.probe}\n{record.workload}\n{block_seconds}"


def _latencies(record: Record) -> Iterator[tuple[SignalName, float]]:
    """The request's seconds for each signal that it has."""
    if record.outcome is Outcome.TIMEOUT:
        record = _as_slow_request(record)
    for signal in ALARM_SIGNALS:
        seconds = SIGNALS[signal].read(record)
        if seconds is not None and seconds > 0:
            yield signal, seconds


def _as_slow_request(timeout: Record) -> Record:
    """Charges the time until a timeout to the phase in which the request was stuck."""
    ttft = timeout.ttft_seconds
    waited = timeout.duration_seconds or ttft or UNKNOWN_TIMEOUT_SECONDS
    if not ttft:
        return replace(timeout, ttft_seconds=waited)
    if timeout.output_tokens and waited > ttft:
        return replace(timeout, tpot_seconds=(waited - ttft) / timeout.output_tokens)
    return timeout


def _mean_log_latency(blocks: list[Block]) -> float:
    return sum(block.log_latency for block in blocks) / len(blocks)


def _clear_alarms(target: str, name: str, probe: ProbeDetector, now: float) -> list[AlarmEvent]:
    """Resets the probe's detectors, and returns an event for each alarm that this ends."""
    events = []
    for signal, detector in probe.signals.items():
        if detector.alarm:
            events.append(_alarm_event(AlarmCleared, target, name, signal, detector.alarm, now))
        detector.reset()
    return events


def _alarm_event(
    event_type: type[AlarmEvent],
    target: str,
    probe: str,
    signal: SignalName,
    alarm: Alarm,
    now: float,
) -> AlarmEvent:
    return event_type(
        time=now,
        target=target,
        probe=probe,
        signal=signal,
        onset=alarm.onset,
        ratio=round(alarm.ratio, 3),
        cause=alarm.cause,
        since=alarm.since,
        evidence=tuple(alarm.evidence),
    )
