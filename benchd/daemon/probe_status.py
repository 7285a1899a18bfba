"""The current status of every probe, for the status page, the metrics and the admin API."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from benchd.alarm.detector import RegressionDetector
from benchd.alarm.status import SignalStatus, signal_statuses
from benchd.config.probe import ProbeConfig
from benchd.config.target import TargetConfig
from benchd.core.signals import AlarmSignalName
from benchd.daemon.fleet import Fleet
from benchd.daemon.pauses import ProbePause
from benchd.daemon.probe_state import STATES, ProbeState, probe_state
from benchd.export.alarm_metrics import regression_families
from benchd.export.families import Family, Point


class ProbeStatus(NamedTuple):
    """One probe at one moment."""

    target: TargetConfig
    probe: ProbeConfig
    state: ProbeState
    pause: ProbePause | None
    backing_off: bool
    signals: dict[AlarmSignalName, SignalStatus]
    notes: tuple[str, ...]
    last_failed: bool  # whether its last request did


def probe_statuses(fleet: Fleet, detector: RegressionDetector) -> Iterator[ProbeStatus]:
    for target, probe in fleet.probes():
        pause = fleet.pause_of(target.name, probe.name)
        paused = pause is not None
        recent = fleet.recent_requests(target.name, probe.name)
        signals = signal_statuses(detector, target.name, probe, fleet.alarm_settings, paused)
        state = probe_state(probe, paused, recent, signals)
        backing_off = recent.backing_off and not paused
        failed = any(recent.failed[-1:])
        yield ProbeStatus(target, probe, state, pause, backing_off, signals, recent.notes, failed)


def status_families(statuses: Sequence[ProbeStatus]) -> list[Family]:
    labelled = [({**s.target.series_labels, "probe": s.probe.name}, s) for s in statuses]
    # Made as they are rendered: thousands held at once would set off the garbage collector.
    states = (
        Point({**labels, "state": name}, int(name == status.state))
        for labels, status in labelled
        for name in STATES
    )
    signals = [
        ({**labels, "signal": name}, signal)
        for labels, status in labelled
        for name, signal in status.signals.items()
    ]
    help_text = "1 for the probe's current state, as on the status page, and 0 for other states."
    return [Family("benchd_probe_state", "gauge", help_text, states), *regression_families(signals)]
