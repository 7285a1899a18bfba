"""Makes the running probes follow the pauses and their active hours, and reports each change."""

from benchd.core.clock import Clock
from benchd.core.events import Emit, Paused, Resumed
from benchd.daemon.pauses import Pauses, ProbePause
from benchd.daemon.running_probe import RunningProbe


class AppliedPauses:
    """The pause that each probe is in, as of the last call of `apply` for it."""

    def __init__(self, pauses: Pauses, emit: Emit, clock: Clock) -> None:
        self._pauses, self._emit, self._clock = pauses, emit, clock
        self._applied: dict[tuple[str, str], ProbePause] = {}

    def of(self, target: str, probe: str) -> ProbePause | None:
        return self._applied.get((target, probe))

    def apply(self, running: RunningProbe) -> None:
        target, probe = running.probe.target.config, running.probe.config
        key, pause = (target.name, probe.name), self._pauses.of_probe(target, probe)
        running.probe.set_paused(pause is not None)
        if pause == self._applied.get(key):
            return
        now = self._clock.wall()
        if pause is None:
            del self._applied[key]
            running.health.history.clear(self._clock.monotonic())
            self._emit(Resumed(time=now, target=target.name, probe=probe.name))
        else:
            self._applied[key] = pause
            self._emit(Paused(time=now, target=target.name, probe=probe.name, until=pause.until))

    def forget(self, target: str, probe: str) -> None:
        self._applied.pop((target, probe), None)
