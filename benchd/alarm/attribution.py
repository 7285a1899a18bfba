"""Explains an alarm: its likely cause, and the change of the server that it followed.

A restart, a new version or a new model is named if it came between the last healthy block and the
onset, give or take CHANGE_WITHIN_BLOCKS. A replica that joins a group counts as such a change.
"""

from benchd.alarm.active_alarm import Alarm
from benchd.alarm.diagnosis import diagnose
from benchd.alarm.probe_detector import ProbeDetector
from benchd.alarm.server_changes import RESTART, identity_change, most_specific
from benchd.alarm.target_context import TargetContext
from benchd.alarm.workload_baselines import WorkloadBaselines
from benchd.core.signals import SignalName

CHANGE_WITHIN_BLOCKS = 4


def explain(
    alarm: Alarm,
    signal: SignalName,
    target: TargetContext,
    probe: ProbeDetector,
    workload: WorkloadBaselines,
) -> None:
    """Gives the alarm its cause, its evidence and the change that it followed."""
    cause, evidence = diagnose(signal, workload.healthy_evidence.values(), probe.evidence.values())
    changes = list(target.changes)
    if probe.joined_at is not None:
        difference = identity_change(workload.healthy_identity, target.identity)
        changes.append((probe.joined_at, difference or RESTART))
    margin = CHANGE_WITHIN_BLOCKS * target.settings.block
    # The server may have been down for a while between its last healthy block and the onset.
    earliest = probe.signals[signal].last_block_before(alarm.onset) - margin
    latest = alarm.onset + margin
    nearby = [change for time, change in changes if earliest <= time <= latest]
    alarm.explain(cause, evidence, most_specific(nearby))
