"""The current status of every probe, for the status page, the metrics and the admin API."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from benchd.alarm.detector import RegressionDetector
from benchd.alarm.status import SignalStatus, signal_statuses
from benchd.config.probe import ProbeConfig
from benchd.config.target import TargetConfig
from benchd.core.signals import AlarmSignalName
from benchd.daemon.fleet import Fleet
from benchd.daemon.pauses import ProbePause
from benchd.daemon.probe_state import STATES, ProbeState, Problem
from benchd.export.alarm_metrics import regression_families
from benchd.export.families import Family, Lazy, Point

_STATE_HELP = "1 for the probe's current state, as on the status page, and 0 for other states."
_OBJECTIVE_HELP = "The share of the probe's requests that should be good. Absent during a pause."


class ProbeStatus(NamedTuple):
    """One probe at one moment."""

    target: TargetConfig
    probe: ProbeConfig
    state: ProbeState
    reason: str  # a sentence that says why it has that state; it may quote the server
    since: float  # the Unix time at which the state, or the trouble behind it, began
    problems: tuple[Problem, ...]  # the worst first, which is the one that gives the state
    pause: ProbePause | None
    backing_off: bool
    signals: dict[AlarmSignalName, SignalStatus]
    notes: tuple[str, ...]
    last_failed: bool  # whether its last request did
    seconds_since_success: float = math.inf
    is_settled: bool = True  # whether it has had enough requests to judge their shares


def probe_statuses(fleet: Fleet, detector: RegressionDetector) -> Iterator[ProbeStatus]:
    """The caller may let the fleet change between two statuses."""
    for target, probe in fleet.probes():
        if (health := fleet.health_of(target.name, probe.name)) is None:
            continue
        pause, settings = fleet.pause_of(target.name, probe.name), fleet.alarm_settings
        signals = signal_statuses(detector, target.name, probe, settings, pause is not None)
        shortening = detector.shortening(target.name, probe.name)
        assessment, since, recent = health.assess(signals, pause, settings, shortening)
        yield ProbeStatus(
            target=target,
            probe=probe,
            state=assessment.state,
            reason=assessment.reason,
            since=since,
            problems=assessment.problems,
            pause=pause,
            backing_off=recent.backing_off and not pause,
            signals=signals,
            notes=recent.notes,
            last_failed=any(recent.failed[-1:]),
            seconds_since_success=recent.seconds_since_success,
            is_settled=recent.is_settled,
        )


def status_families(statuses: Iterable[ProbeStatus]) -> list[Family]:
    """Read their points in this order."""
    # A paused probe has no objective to meet, and has the series of its pause's expiry instead.
    labelled = Lazy(
        (
            {**each.target.series_labels, "probe": each.probe.name},
            each.state,
            None if each.pause else each.probe.objective,
            each.signals,
        )
        for each in statuses
    )
    states = (
        Point({**labels, "state": name}, int(name == state))
        for labels, state, _, _ in labelled
        for name in STATES
    )
    objectives = (Point(labels, value) for labels, _, value, _ in labelled if value is not None)
    signals = (
        ({**labels, "signal": name}, signal)
        for labels, _, _, by_name in labelled.draining()
        for name, signal in by_name.items()
    )
    return [
        Family("benchd_probe_state", "gauge", _STATE_HELP, states),
        Family("benchd_objective_ratio", "gauge", _OBJECTIVE_HELP, objectives),
        *regression_families(signals),
    ]
