"""The admin API: what a holder of the admin token can ask a running daemon to do."""

from typing import Any

from benchd.alarm.detector import RegressionDetector
from benchd.config.probe import ProbeConfig
from benchd.config.target import TargetConfig
from benchd.core.clock import Clock
from benchd.core.errors import UserError
from benchd.core.events import BaselineAccepted, Emit
from benchd.core.time_slices import in_slices
from benchd.daemon.fleet import Fleet
from benchd.daemon.pauses import DEFAULT_PAUSE, LONGEST_PAUSE, Pauses, Scope
from benchd.daemon.probe_status import ProbeStatus, probe_statuses
from benchd.daemon.reconciler import Reconciler
from benchd.daemon.saver import StateSaver

MAX_LISTED_PROBES = 20  # in an error message

_Probes = list[tuple[TargetConfig, ProbeConfig]]


class PauseRequest(Scope, frozen=True):
    """The body of `POST /api/pause`."""

    seconds: float = DEFAULT_PAUSE


class AdminApi:
    """Carries out admin requests. Each change is saved before it is answered, or the answer's
    `not_stored` says why it is not."""

    def __init__(
        self,
        fleet: Fleet,
        reconciler: Reconciler,
        pauses: Pauses,
        detector: RegressionDetector,
        saver: StateSaver,
        emit: Emit,
        clock: Clock,
    ) -> None:
        self._fleet, self._reconciler, self._pauses = fleet, reconciler, pauses
        self._detector, self._saver, self._emit, self._clock = detector, saver, emit, clock

    async def accept(self, scope: Scope) -> dict[str, Any]:
        """Makes the current latency the baseline. With no target, only for probes in alarm."""
        self._require_known(scope)
        accepted: list[ProbeStatus] = []
        failing: list[ProbeStatus] = []  # their latency is a timeout, or is not known
        async for status in in_slices(probe_statuses(self._fleet, self._detector)):
            has_baseline = any(not signal.learning for signal in status.signals.values())
            qualifies = _has_alarm(status) or (scope.target and has_baseline)
            if qualifies and scope.covers(status.target, status.probe):
                (failing if status.last_failed else accepted).append(status)
        # Replicas share a baseline, and the last one accepted sets it: that must be a slow one.
        async for status in in_slices(sorted(accepted, key=_has_alarm)):
            target, probe = status.target.name, status.probe.name
            if self._fleet.health_of(target, probe):  # it may have been removed meanwhile
                self._emit(BaselineAccepted(time=self._clock.wall(), target=target, probe=probe))
        return await self._save_and_answer(accepted=_names(accepted), failing=_names(failing))

    async def pause(self, request: PauseRequest) -> dict[str, Any]:
        if not 0 < request.seconds <= LONGEST_PAUSE:
            days = LONGEST_PAUSE / 86_400
            raise UserError(f"a pause must last more than 0 seconds, and up to {days:g} days")
        scope = Scope(request.target, request.probe)
        self._require_known(scope)
        self._pauses.add(scope, request.seconds)
        return await self._apply_pauses(scope)

    async def resume(self, scope: Scope) -> dict[str, Any]:
        if not self._pauses.has(scope):  # the pause of a pod that has gone can be ended too
            self._require_known(scope)
        self._pauses.end(scope, {target.name for target, _ in self._covered_by(scope)})
        return await self._apply_pauses(scope)

    async def _apply_pauses(self, scope: Scope) -> dict[str, Any]:
        await self._fleet.apply_pauses()
        paused = {}
        async for target, probe in in_slices(self._covered_by(scope)):
            pause = self._fleet.pause_of(target.name, probe.name)
            paused[f"{target.name}/{probe.name}"] = {"until": pause.until} if pause else None
        return await self._save_and_answer(paused=paused)

    def _covered_by(self, scope: Scope) -> _Probes:
        probes = self._fleet.probes()
        return [(target, probe) for target, probe in probes if scope.covers(target, probe)]

    def _require_known(self, scope: Scope) -> None:
        if scope == Scope() or self._covered_by(scope):
            return
        group = self._reconciler.groups().get(scope.target or "")  # it may be empty just now
        if group and scope.probe in (None, *(probe.name for probe in group.config.probes)):
            return
        known = [f"{target.name} {probe.name}" for target, probe in self._fleet.probes()]
        if not known:
            raise UserError("no such target or probe; the daemon has no targets")
        listed = ", ".join(known[:MAX_LISTED_PROBES])
        if len(known) > MAX_LISTED_PROBES:
            listed += f" and {len(known) - MAX_LISTED_PROBES} more"
        raise UserError(f"no such target or probe; the daemon has {listed} (as TARGET PROBE)")

    async def _save_and_answer(self, **answer: Any) -> dict[str, Any]:
        await self._saver.save()
        return answer | {"not_stored": self._saver.problem}


def _has_alarm(status: ProbeStatus) -> bool:
    return any(signal.alarm for signal in status.signals.values())


def _names(statuses: list[ProbeStatus]) -> list[str]:
    return [f"{status.target.name}/{status.probe.name}" for status in statuses]
