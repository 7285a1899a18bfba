"""What happens when blocks of a probe close.

1. Each gets its controls, and its signal's detector learns from it or judges it.
2. An alarm is explained, and made critical if that is due.
3. If the probe has no alarm, its baselines learn from earlier blocks and follow improvements.
"""

from collections.abc import Mapping

from benchd.alarm import alarm_events, improvement
from benchd.alarm.alarm_events import Place, snapshot
from benchd.alarm.attribution import change_before, explain
from benchd.alarm.probe_detector import ClosedBlocks, ProbeDetector
from benchd.alarm.signal_detector import SignalDetector
from benchd.alarm.target_context import TargetContext
from benchd.alarm.thresholds import LONGEST_SPAN, SUSTAINED_SPAN
from benchd.alarm.workload_baselines import WorkloadBaselines
from benchd.core.events import AlarmEvent
from benchd.core.signals import AlarmSignalName

Targets = Mapping[str, TargetContext]
Workloads = Mapping[str, WorkloadBaselines]


def judge_closed_blocks(
    targets: Targets,
    workloads: Workloads,
    target_name: str,
    probe_name: str,
    closed: ClosedBlocks,
    now: float,
) -> list[AlarmEvent]:
    """Returns an event for each alarm that they raise, change or clear."""
    target = targets[target_name]
    probe, block_seconds = target.probes[probe_name], target.settings.block
    workload, had_alarm, events = workloads[probe.workload_key], probe.has_alarm, []
    for signal, block in closed.items():
        if block.sizes:
            closed[signal] = workload.without_size_costs(signal, block)
    probe.note_closed(closed, now)
    _close_evidence(target, probe, workload, closed, now)
    predecessor = workloads.get(workload.predecessor or "")
    for signal, block in closed.items():
        detector, peers = probe.signals[signal], None
        before = snapshot(detector.alarm)
        if workload.shared:
            own = probe.last_closed[signal]
            peers = workload.exchange_with_peers(signal, target_name, own, block_seconds)
        controls = probe.controls(signal, peers, now, block_seconds)
        workload.add_block(signal, detector, block, controls, target.settings, now, predecessor)
        if (alarm := detector.alarm) and (baseline := workload.baselines.get(signal)):
            is_due = not alarm.is_explained and (
                detector.is_still_slow() or detector.is_slow_after_hang(baseline)
            )
            if is_due or not before:
                explain(signal, target, probe, workload, now, _measures_prefill(target, workloads))
            if signal != "uncached":  # if that slows requests, their own alarm pages
                detector.escalate(baseline, now, block_seconds)
        if before or alarm:
            place = Place(target_name, probe_name, signal)
            events += alarm_events.change(place, before, alarm, now)
    if had_alarm or probe.has_alarm:
        probe.discard_pending(evidence_too=not probe.has_alarm)
        return events
    for signal in closed:
        if baseline := workload.baselines.get(signal):
            probe.signals[signal].feed(baseline, block_seconds)
    for signal in closed:
        if probe.signals[signal].has_shift():
            _follow_improvements(targets, target, probe, workload, signal, now)
    return events


def _measures_prefill(target: TargetContext, workloads: Workloads) -> bool:
    """One probe has the signal `prefill`, but its rounds are evidence for all of them."""
    return any(workloads[probe.workload_key].long_prompt_words for probe in target.probes.values())


def _close_evidence(
    target: TargetContext,
    probe: ProbeDetector,
    workload: WorkloadBaselines,
    closed: ClosedBlocks,
    now: float,
) -> None:
    """The block of evidence closes with that of a main signal."""
    # First and later turns each close a block for the same time, which has one of evidence.
    block_seconds = target.settings.block
    if probe.converses and now // block_seconds == probe.evidence.opened_at // block_seconds:
        return
    if closed.keys().isdisjoint(main := probe.main_signals):
        return
    teaches = is_healthy = not probe.has_alarm
    for name in main if is_healthy else ():
        detector = probe.signals[name]
        teaches = teaches and not detector.is_unusual()
        # A replica proves healthy by teaching the baseline, or by passing the longest window.
        if detector.learning_blocks or detector.judged_blocks >= LONGEST_SPAN:
            workload.mark_healthy(target.identity)
    probe.evidence.close_block(now, workload.healthy_evidence if teaches else None)


def _follow_improvements(
    targets: Targets,
    target: TargetContext,
    probe: ProbeDetector,
    workload: WorkloadBaselines,
    signal: AlarmSignalName,
    now: float,
) -> None:
    if (baseline := workload.baselines.get(signal)) is None:
        return
    own = probe.signals[signal]
    for statistic, detector in list(own.statistics.items()):
        if detector.shift is None:
            continue
        change = change_before(detector.shift.onset, own, target.changes, target)
        is_shared = probe.is_partner_faster(signal)
        if improvement.is_due(detector, baseline, now, is_shared, after_change=bool(change)):
            replicas = _live_replicas(targets, probe, signal, now) if workload.shared else [own]
            moved = improvement.follow(statistic, detector.shift.direction, baseline, replicas)
            if moved and statistic == "latency":
                workload.relearn_evidence()


def _live_replicas(
    targets: Targets, probe: ProbeDetector, signal: AlarmSignalName, now: float
) -> list[SignalDetector]:
    return [
        each.signals[signal]
        for target in targets.values()
        if now - target.seen_at < SUSTAINED_SPAN * target.settings.block
        for each in target.probes.values()
        if each.workload_key == probe.workload_key and signal in each.signals
    ]
