"""The alarm's state for one probe of one target."""

from msgspec import Struct, field

from benchd.alarm.baseline import SHORTEST_SPAN
from benchd.alarm.evidence import RecentEvidence
from benchd.alarm.signal_detector import SignalDetector
from benchd.core.signals import SignalName


class ProbeDetector(Struct):
    """A probe's detector for each signal, and its recent measurements for diagnosis."""

    workload_key: str  # which of the `WorkloadBaselines` it is judged by
    signals: dict[SignalName, SignalDetector]
    evidence: RecentEvidence = field(default_factory=RecentEvidence)
    last_usable_at: float = 0.0  # the time of the last request that could be judged
    joined_at: float | None = None  # when it took on a baseline that other replicas had learned
    no_data: bool = False  # no request could be judged for as long as the shortest window

    @property
    def has_alarm(self) -> bool:
        return any(detector.alarm for detector in self.signals.values())

    def note_usable_request(self, now: float) -> None:
        self.last_usable_at, self.no_data = now, False

    def note_unusable_request(self, now: float, block_seconds: float) -> None:
        self.no_data = now - self.last_usable_at > SHORTEST_SPAN * block_seconds

    def resume(self, now: float) -> None:
        """A pause does not count as time without usable requests."""
        self.last_usable_at = now
