"""What the holder of the token may tell a running daemon."""

import time
from typing import Any

from benchd.alarm.status import signal_statuses
from benchd.config.probe import ProbeConfig
from benchd.config.target import TargetConfig
from benchd.core.errors import UserError
from benchd.core.events import (
    BaselineAccepted,
    Emit,
)
from benchd.daemon.fleet import Fleet
from benchd.daemon.pauses import DEFAULT_PAUSE, LONGEST_PAUSE, Pause, Scope, without
from benchd.daemon.reconciler import Reconciler
from benchd.daemon.saver import StateSaver


class PauseRequest(Scope, frozen=True):
    seconds: float = DEFAULT_PAUSE


class AdminApi:
    """Each is stored by the time that it is answered, or the answer says that it is not."""

    def __init__(self, fleet: Fleet, roster: Reconciler, keeper: StateSaver, emit: Emit) -> None:
        self._fleet, self._roster, self._keeper, self._emit = fleet, roster, keeper, emit

    async def accept(self, scope: Scope) -> dict[str, Any]:
        """With no name, it is for the probes in alarm."""
        watch, accepted = self._keeper.state.watch, []
        for target, probe in self._named(scope):
            own = signal_statuses(watch, target.name, probe, self._fleet.settings).values()
            if any(each.alarm or (scope.target and not each.learning) for each in own):
                accepted.append((target, probe, any(each.alarm for each in own)))
        # Replicas share a baseline, which the last one sets: that must be a slow one.
        for target, probe, _ in sorted(accepted, key=lambda each: each[2]):
            name, now = probe.name, time.time()
            self._emit(BaselineAccepted(time=now, target=target.name, probe=name))
        return await self._stored(accepted=[f"{t.name}/{p.name}" for t, p, _ in accepted])

    async def pause(self, order: PauseRequest) -> dict[str, Any]:
        if not 0 < order.seconds <= LONGEST_PAUSE:
            raise UserError(f"a pause lasts for up to {LONGEST_PAUSE / 86_400:g} days")
        scope, state, now = Scope(order.target, order.probe), self._keeper.state, time.time()
        named = self._named(scope)
        kept = [each for each in state.pauses if each.until > now and each.scope != scope]
        state.pauses = [*kept, Pause(scope, now + order.seconds)]
        return await self._paused(named)

    async def resume(self, scope: Scope) -> dict[str, Any]:
        state = self._keeper.state
        # The pause of a pod that is away can be ended too.
        is_paused = any(each.scope == scope for each in state.pauses)
        named = self._named(scope, may_be_none=is_paused)
        members = {target.name for target, _ in named}
        state.pauses = without(state.pauses, scope, members, time.time())
        return await self._paused(named)

    async def _paused(self, named: list[tuple[TargetConfig, ProbeConfig]]) -> dict[str, Any]:
        self._fleet.follow_pauses()
        rests = {f"{t.name}/{p.name}": self._fleet.rests.get((t.name, p.name)) for t, p in named}
        return await self._stored(paused={name: r and r._asdict() for name, r in rests.items()})

    def _named(
        self, scope: Scope, may_be_none: bool = False
    ) -> list[tuple[TargetConfig, ProbeConfig]]:
        probes = list(self._fleet.probes())
        named = [(target, probe) for target, probe in probes if scope.covers(target, probe)]
        group = self._roster.groups.get(scope.target or "")  # which may be empty just now
        of_group = group and scope.probe in (None, *(probe.name for probe in group.config.probes))
        if not (named or of_group or may_be_none or scope == Scope()):
            known = ", ".join(f"{target.name} {probe.name}" for target, probe in probes[:20])
            raise UserError(f"no such target or probe; the daemon has {known or 'none'}")
        return named

    async def _stored(self, **answer: Any) -> dict[str, Any]:
        await self._keeper.save()
        return answer | {"not_stored": self._keeper.problem}
