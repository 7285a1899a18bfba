"""Tells from a server's own figures that it has restarted. Pure."""

from collections import deque

from benchd.record import ServerState

_COUNTERS = ("requests", "input_tokens", "output_tokens")
# No server restarts this often: the page's address is shared by replicas.
REPLICA_SWITCHES, REPLICA_SECONDS = 3, 30.0


class Restarts:
    def __init__(self) -> None:
        self._last: ServerState | None = None
        self._recent: deque[float] = deque(maxlen=REPLICA_SWITCHES)

    def restarted(self, state: ServerState, at: float) -> bool:
        last, self._last = self._last, state
        if last is None:
            return False
        pairs = [(getattr(last, name), getattr(state, name)) for name in _COUNTERS]
        fell = any(now < before for before, now in pairs if None not in (before, now))
        moved = (
            last.started_at and state.started_at and abs(last.started_at - state.started_at) > 1.5
        )
        if fell or moved:
            self._recent.append(at)
            return True
        return False

    def several_replicas(self, at: float) -> bool:
        recent = self._recent
        return (
            len(recent) == REPLICA_SWITCHES
            and recent[-1] - recent[0] < REPLICA_SECONDS > at - recent[-1]
        )
