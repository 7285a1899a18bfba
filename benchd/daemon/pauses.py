"""Which probes are to send nothing, by an order or by their active hours. Pure."""

from typing import NamedTuple

from msgspec import Struct

from benchd.config.probe import ProbeConfig
from benchd.config.target import TargetConfig
from benchd.core.text import format_time

DEFAULT_PAUSE, LONGEST_PAUSE = 3600.0, 30 * 86_400.0


class Scope(Struct, frozen=True, forbid_unknown_fields=True):
    """What an order is for. A name that is left out means all, those found later too."""

    target: str | None = None  # or a group
    probe: str | None = None

    def covers(self, target: TargetConfig, probe: ProbeConfig) -> bool:
        return self.target in (None, target.name, target.group) and self.probe in (None, probe.name)


class Pause(Struct, frozen=True):
    scope: Scope
    until: float


class Rest(NamedTuple):
    until: float | None  # none outside its active hours


def rest_of(
    target: TargetConfig, probe: ProbeConfig, pauses: list[Pause], now: float
) -> Rest | None:
    ends = [each.until for each in pauses if each.until > now and each.scope.covers(target, probe)]
    if ends:
        return Rest(max(ends))
    return None if probe.is_active(now) else Rest(None)


def without(pauses: list[Pause], scope: Scope, members: set[str], now: float) -> list[Pause]:
    """Those that last beyond an order for `scope`, whose targets are `members`."""
    return [
        each
        for each in pauses
        if each.until > now
        and not (
            (scope.target in (None, each.scope.target) or each.scope.target in members)
            and scope.probe in (None, each.scope.probe)
        )
    ]


def pause_words(until: float | None) -> str:
    return f"until {format_time(until)}" if until else "outside its active hours"
