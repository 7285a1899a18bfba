"""Explains an alarm: its likely cause, and the change of the server that it followed.

A restart, a new version or a new model is named if it came between the last healthy block and the
onset, give or take CHANGE_WITHIN_BLOCKS. A replica that joins a group counts as such a change.

An alarm that returns within RETURN_BLOCKS, with the same cause and no such change, is intermittent.
"""

from benchd.alarm.cold_cache import turn_measurements
from benchd.alarm.diagnosis import diagnose
from benchd.alarm.evidence import OF_LONG_PROMPT, of_later_turns
from benchd.alarm.probe_detector import ProbeDetector
from benchd.alarm.server_changes import RESTART, identity_change, most_specific
from benchd.alarm.signal_detector import SignalDetector
from benchd.alarm.target_context import TargetContext
from benchd.alarm.workload_baselines import WorkloadBaselines
from benchd.core.signals import ALARM_SIGNALS, TURN_KINDS, AlarmSignalName

CHANGE_WITHIN_BLOCKS = 4
RETURN_BLOCKS = 32


def change_before(
    onset: float, detector: SignalDetector, changes: list[tuple[float, str]], target: TargetContext
) -> str | None:
    """The one of the target's `changes` that a shift with this onset followed, if any."""
    if not changes:
        return None
    margin = CHANGE_WITHIN_BLOCKS * target.settings.block
    # The server may have been down for a while between its last block and the onset.
    earliest = detector.last_block_before(onset) - margin
    return most_specific([name for at, name in changes if earliest <= at <= onset + margin])


def explain(
    signal: AlarmSignalName,
    target: TargetContext,
    probe: ProbeDetector,
    workload: WorkloadBaselines,
    now: float,
    measures_prefill: bool,
) -> None:
    """Gives the signal's alarm its cause, its evidence and the change that it followed.

    `measures_prefill` says whether the target's long diagnostic prompt takes clearly longer.
    """
    detector, block_seconds = probe.signals[signal], target.settings.block
    alarm = detector.alarm
    assert alarm is not None
    changes = list(target.changes)
    if probe.joined_at is not None:
        difference = identity_change(workload.healthy_identity, target.identity)
        changes.append((probe.joined_at, difference or RESTART))
    change = change_before(alarm.onset, detector, changes, target)

    current, measured_from = probe.evidence.since(alarm.onset)
    healthy = workload.healthy_evidence.values()
    if not measures_prefill:  # its extra time is mere noise on this server
        healthy = {name: value for name, value in healthy.items() if name not in OF_LONG_PROMPT}
        if "long_prefill" in current:
            current["negligible_prefill"] = 1.0
    if ALARM_SIGNALS[signal].turns == "later" or (signal == "uncached" and probe.converses):
        usual, now_measured = _turns_compared(probe, workload, alarm.onset)
        healthy, current = of_later_turns(healthy) | usual, of_later_turns(current) | now_measured
    cause, findings = diagnose(signal, healthy, current, alarm.ratio, bool(alarm.since or change))
    alarm.explain(cause, findings, (measured_from, round(now, 3)), change)

    if detector.last_cleared and not alarm.blocks_since_raised and not change:
        cleared_at, last_cause = detector.last_cleared
        if cause == last_cause and abs(alarm.onset - cleared_at) < RETURN_BLOCKS * block_seconds:
            alarm.mark_intermittent()


def _turns_compared(
    probe: ProbeDetector, workload: WorkloadBaselines, onset: float
) -> tuple[dict[str, float], dict[str, float]]:
    """The healthy and the current measurements. Both are empty while either kind has too few."""
    first, later = (
        probe.signals[name].slowdown_since(onset, workload.baselines[name])
        if name in probe.signals and name in workload.baselines
        else None
        for name in map(probe.main_signal, TURN_KINDS)
    )
    return turn_measurements(first, later) if first and later else ({}, {})
