"""The alarm's state for one target."""

from msgspec import Struct, field

from benchd.alarm.evidence import diagnostic_measurements, gpu_measurements, server_measurements
from benchd.alarm.probe_detector import ProbeDetector
from benchd.alarm.server_changes import OUTAGE, RESTART, ServerIdentity, identity_change
from benchd.core.diagnostic import Diagnostic
from benchd.core.events import AlarmSettings
from benchd.core.samples import GpuState, ServerState

KEPT_CHANGES = 8


class TargetContext(Struct, gc=False):
    """A target's probes, and what they share: the settings and what is known of the server."""

    settings: AlarmSettings = field(default_factory=AlarmSettings)
    probes: dict[str, ProbeDetector] = {}
    last_sample: tuple[float, ServerState] | None = None  # the server's metrics, with their time
    identity: ServerIdentity | None = None
    changes: list[tuple[float, str]] = []  # restarts, new versions and new models, with their times
    seen_at: float = 0.0  # the time of its last entry in the record stream

    def mark_seen(self, now: float) -> None:
        self.seen_at = now

    def start(self, settings: AlarmSettings, now: float) -> None:
        """The daemon has begun to probe the target, or the settings have changed."""
        self.settings = settings
        self.last_sample = None  # counters must not be compared across the gap
        for probe in self.probes.values():
            probe.resume(now)

    def set_probe(self, name: str, probe: ProbeDetector) -> None:
        self.probes[name] = probe

    def remove_probe(self, name: str) -> None:
        del self.probes[name]

    def resume_probe(self, name: str, now: float) -> None:
        if probe := self.probes.get(name):
            probe.resume(now)
            self.last_sample = None  # counters must not be compared across the pause

    def add_server_sample(self, state: ServerState, now: float) -> None:
        """Gives a reading of the server's metrics to each probe as evidence."""
        previous_time, previous = self.last_sample or (now, None)
        measurements = server_measurements(state, previous, now - previous_time)
        self.last_sample = now, state
        for probe in self.probes.values():
            probe.evidence.add(measurements)

    def add_gpu_sample(self, gpu: GpuState) -> None:
        """Gives a reading of a GPU to each probe as evidence."""
        for probe in self.probes.values():
            probe.evidence.add(gpu_measurements(gpu))

    def add_diagnostic(self, diagnostic: Diagnostic) -> None:
        """Gives a round of diagnostic requests to each probe as evidence."""
        for probe in self.probes.values():
            probe.evidence.add(diagnostic_measurements(diagnostic))

    def note_outage(self, now: float) -> None:
        """Only the end of an outage is kept."""
        self.changes = [each for each in self.changes if each[1] != OUTAGE]
        self._note_change(OUTAGE, now)

    def note_restart(self, now: float) -> None:
        self._note_change(RESTART, now)

    def note_identity(self, identity: ServerIdentity, now: float) -> None:
        if change := identity_change(self.identity, identity):
            self._note_change(change, now)
        self.identity = identity

    def _note_change(self, change: str, now: float) -> None:
        self.changes.append((now, change))
        del self.changes[:-KEPT_CHANGES]
