"""What has been learned about one workload, on one target or on a group of replicas."""

from msgspec import Struct, field

from benchd.alarm.baseline import Baseline
from benchd.alarm.blocks import RawBlock
from benchd.alarm.evidence import HealthyEvidence
from benchd.alarm.server_changes import ServerIdentity
from benchd.alarm.signal_detector import SignalDetector
from benchd.core.events import AlarmSettings
from benchd.core.signals import SignalName


class WorkloadBaselines(Struct):
    """A workload's baseline for each signal, and the healthy values that diagnosis compares."""

    baselines: dict[SignalName, Baseline] = {}
    healthy_evidence: HealthyEvidence = field(default_factory=HealthyEvidence)
    shared: bool = False  # whether it belongs to a group of replicas
    used_at: float = 0.0  # when a block last closed
    healthy_identity: ServerIdentity | None = None  # of the last replica that proved healthy
    # When a replica last had an alarm that followed no change of its server.
    unattributed_alarm_at: float = 0.0
    unfinished_learning: dict[SignalName, list[RawBlock]] = {}  # from replicas that have left

    def add_block(
        self,
        signal: SignalName,
        detector: SignalDetector,
        block: RawBlock,
        settings: AlarmSettings,
        now: float,
    ) -> None:
        """Has a replica's detector judge its block, or learn from it if there is no baseline."""
        self.used_at = now
        if baseline := self.baselines.get(signal):
            baseline.update_thresholds(settings.min_slowdown)
            detector.judge(block, baseline, now)
            if detector.alarm and not detector.alarm.since:
                self.unattributed_alarm_at = now
            return
        inherited = self.unfinished_learning.pop(signal, [])
        if baseline := detector.learn(block, inherited, settings.learning_blocks):
            baseline.update_thresholds(settings.min_slowdown)
            self.baselines[signal] = baseline

    def keep_unfinished_learning(self, signal: SignalName, blocks: list[RawBlock]) -> None:
        """Keeps a leaving replica's blocks for the next, so that short-lived ones still learn."""
        is_longest = len(blocks) > len(self.unfinished_learning.get(signal, []))
        if is_longest and signal not in self.baselines:
            self.unfinished_learning[signal] = blocks

    def mark_healthy(self, identity: ServerIdentity | None) -> None:
        """Notes the model and version of a healthy replica, to compare new replicas with."""
        self.healthy_identity = identity

    def accept(
        self, detectors: dict[SignalName, SignalDetector], identity: ServerIdentity | None
    ) -> None:
        """Makes one replica's current latency the baseline, and relearns the healthy evidence."""
        has_alarm = any(detector.alarm for detector in detectors.values())
        for signal, baseline in self.baselines.items():
            detector = detectors[signal]
            if has_alarm and not detector.alarm:
                continue  # another signal regressed, and this one's baseline is still good
            if blocks := detector.current_blocks():
                baseline.move_to(blocks)
        self.healthy_evidence = HealthyEvidence()
        self.healthy_identity = identity
