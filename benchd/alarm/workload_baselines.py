"""What has been learned about one workload, on one target or on a group of replicas."""

import statistics
from collections.abc import Mapping

from msgspec import Struct, field

from benchd.alarm.baseline import Baseline
from benchd.alarm.blocks import Controls, RawBlock
from benchd.alarm.context_endings import UsualEndings
from benchd.alarm.evidence import HealthyEvidence
from benchd.alarm.floats import rounded
from benchd.alarm.server_changes import ServerIdentity
from benchd.alarm.signal_detector import SignalDetector
from benchd.alarm.statistic import ADJUSTED, STATISTICS
from benchd.core.events import AlarmSettings
from benchd.core.signals import ALARM_SIGNALS, AlarmSignalName

# A replica's peers are the last MAX_PEERS others that closed a block within PEER_BLOCKS.
MAX_PEERS, PEER_BLOCKS = 16, 5


class WorkloadBaselines(Struct, gc=False):
    """A workload's baseline for each signal, and the healthy values that diagnosis compares."""

    baselines: dict[AlarmSignalName, Baseline] = {}
    healthy_evidence: HealthyEvidence = field(default_factory=HealthyEvidence)
    shared: bool = False  # whether it belongs to a group of replicas
    used_at: float = 0.0  # when a block last closed
    healthy_identity: ServerIdentity | None = None  # of the last replica that proved healthy
    # When a replica last had an alarm that followed no change of its server.
    unattributed_alarm_at: float = 0.0
    unfinished_learning: dict[AlarmSignalName, list[RawBlock]] = {}  # from replicas that have left
    # For each signal and replica: when its last block closed, and its typical log latency.
    latest: dict[AlarmSignalName, dict[str, tuple[float, float]]] = {}
    long_prompt_words: int | None = None  # with which `prefill` is measured
    predecessor: str | None = None  # the key of the workload that an edit replaced with this one
    dataset: str | None = None  # the digest of the whole file, if the key covers only a part
    usual_endings: UsualEndings = field(default_factory=UsualEndings)

    def exchange_with_peers(
        self, signal: AlarmSignalName, replica: str, own: tuple[float, float], block_seconds: float
    ) -> float | None:
        """Notes a replica's last block, and returns the median log latency of its peers."""
        latest, now = self.latest.setdefault(signal, {}), own[0]
        latest.pop(replica, None)
        within = PEER_BLOCKS * block_seconds
        peers = [value for time, value in latest.values() if abs(now - time) <= within]
        if len(latest) > MAX_PEERS:
            del latest[next(iter(latest))]
        latest[replica] = own
        return rounded(statistics.median(peers)) if peers else None

    def note_dataset(self, digest: str) -> None:
        self.dataset = digest

    def use_long_prompt(self, words: int | None) -> None:
        """Prefill per token depends on the prompt's length, so a new one needs a new baseline."""
        self.long_prompt_words = words
        self.baselines.pop("prefill", None)

    def without_size_costs(self, signal: AlarmSignalName, block: RawBlock) -> RawBlock:
        baseline = self.baselines.get(signal)
        return block.without_size_costs(baseline.size_costs) if baseline and block.sizes else block

    def add_block(
        self,
        signal: AlarmSignalName,
        detector: SignalDetector,
        block: RawBlock,
        controls: Controls,
        settings: AlarmSettings,
        now: float,
        predecessor: "WorkloadBaselines | None",
    ) -> None:
        """Has a replica's detector judge its block, or learn from it if there is no baseline."""
        self.used_at = now
        if baseline := self.baselines.get(signal):
            baseline.update_thresholds(settings.min_slowdown)
            mixes_turns = signal == "uncached" or ALARM_SIGNALS[signal].turns == "later"
            detector.judge(block, controls, baseline, now, settings.block, mixes_turns)
            if detector.alarm and not detector.alarm.since:
                self.unattributed_alarm_at = now
            return
        inherited = self.unfinished_learning.pop(signal, [])
        earlier = predecessor.baselines.get(signal) if predecessor else None
        if baseline := detector.learn(block, controls, inherited, settings, earlier):
            self.baselines[signal] = baseline

    def keep_unfinished_learning(self, signal: AlarmSignalName, blocks: list[RawBlock]) -> None:
        """Keeps a leaving replica's blocks for the next, so that short-lived ones still learn."""
        is_longest = len(blocks) > len(self.unfinished_learning.get(signal, []))
        if is_longest and signal not in self.baselines:
            self.unfinished_learning[signal] = blocks

    def mark_healthy(self, identity: ServerIdentity | None) -> None:
        """Notes the model and version of a healthy replica, to compare new replicas with."""
        self.healthy_identity = identity

    def relearn_evidence(self) -> None:
        self.healthy_evidence = HealthyEvidence()

    def accept(
        self, detectors: Mapping[AlarmSignalName, SignalDetector], identity: ServerIdentity | None
    ) -> None:
        """Makes one replica's current latency the baseline, and relearns the healthy evidence."""
        onset = max((each.alarm.onset for each in detectors.values() if each.alarm), default=None)
        for signal, baseline in self.baselines.items():
            if detector := detectors.get(signal):
                # If only another signal regressed, this one's own level is still good.
                is_unchanged = onset is not None and not detector.alarm
                blocks = detector.current_blocks(onset)
                for statistic in ADJUSTED if is_unchanged else STATISTICS:
                    baseline.move_level(statistic, blocks)
        self.relearn_evidence()
        self.usual_endings = UsualEndings()
        self.healthy_identity = identity
