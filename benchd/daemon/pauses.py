"""Which probes must send nothing, because an operator paused them or by their active hours."""

from collections.abc import Collection
from typing import NamedTuple

from msgspec import Struct

from benchd.config.probe import ProbeConfig
from benchd.config.target import TargetConfig
from benchd.core.clock import Clock
from benchd.core.text import format_time

DEFAULT_PAUSE, LONGEST_PAUSE = 3600.0, 30 * 86_400.0  # seconds


class Scope(Struct, frozen=True, forbid_unknown_fields=True):
    """The probes that an admin request is for. An omitted name means all, present and future."""

    target: str | None = None  # or a group
    probe: str | None = None

    def covers(self, target: TargetConfig, probe: ProbeConfig) -> bool:
        return self.target in (None, target.name, target.group) and self.probe in (None, probe.name)


class Pause(Struct, frozen=True):
    """A pause that an operator asked for, which ends at the Unix time `until`."""

    scope: Scope
    until: float


class ProbePause(NamedTuple):
    """The pause that one probe is in now."""

    until: float | None  # None if the probe is outside its active hours


class Pauses:
    """The operators' pauses. It edits the list in place, since that is part of the saved state."""

    def __init__(self, pauses: list[Pause], clock: Clock) -> None:
        self._pauses, self._clock = pauses, clock

    def of_probe(self, target: TargetConfig, probe: ProbeConfig) -> ProbePause | None:
        ends = [pause.until for pause in self._unexpired() if pause.scope.covers(target, probe)]
        if ends:
            return ProbePause(max(ends))
        return None if probe.is_active(self._clock.wall()) else ProbePause(None)

    def has(self, scope: Scope) -> bool:
        return any(pause.scope == scope for pause in self._pauses)

    def add(self, scope: Scope, seconds: float) -> None:
        """Replaces any earlier pause that has the same scope."""
        others = [pause for pause in self._unexpired() if pause.scope != scope]
        self._pauses[:] = [*others, Pause(scope, self._clock.wall() + seconds)]

    def end(self, scope: Scope, targets: Collection[str]) -> None:
        """Ends the pauses that lie wholly within `scope`, which covers the named `targets`."""

        def is_within(inner: Scope) -> bool:
            target_matches = scope.target in (None, inner.target) or inner.target in targets
            return target_matches and scope.probe in (None, inner.probe)

        self._pauses[:] = [pause for pause in self._unexpired() if not is_within(pause.scope)]

    def _unexpired(self) -> list[Pause]:
        now = self._clock.wall()
        return [pause for pause in self._pauses if pause.until > now]


def describe_pause(until: float | None) -> str:
    return f"paused until {format_time(until)}" if until else "paused outside its active hours"
