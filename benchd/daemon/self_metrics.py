"""How the daemon itself is doing, as series and in words."""

import time
from collections.abc import Iterator
from typing import NamedTuple

from benchd.daemon.fleet import Fleet
from benchd.daemon.pauses import rest_of
from benchd.daemon.reconciler import Reconciler
from benchd.daemon.reload import Reloader
from benchd.daemon.saver import StateSaver
from benchd.discovery.group import Group
from benchd.export.families import Family, Point
from benchd.export.outputs import Outputs


class SelfMetrics(NamedTuple):
    reloader: Reloader
    roster: Reconciler
    keeper: StateSaver
    outputs: Outputs
    fleet: Fleet

    def families(self) -> list[Family]:
        groups, shard = self.roster.groups.items(), self.roster.shard
        sizes: list[Point] = [({"group": n}, len(self.roster.members_of(g))) for n, g in groups]
        up: list[Point] = [({"group": n}, int(not g.problem)) for n, g in groups if g.looked]
        gauges: dict[str, tuple[str, float | list[Point]]] = {
            "config_last_reload_successful": (
                "Whether all of the last reload was taken.",
                int(self.reloader.problem is None),
            ),
            "config_last_reload_success_timestamp_seconds": (
                "When one last was.",
                self.reloader.succeeded_at,
            ),
            "discovered_targets": ("The targets that a group has now.", sizes),
            "group_paused": (
                "Whether all of a group's probes are paused, so that it may have no targets.",
                [({"group": name}, int(self._is_paused(group))) for name, group in groups],
            ),
            "discovery_up": ("Whether all of a group's source could be used the last time.", up),
            "state_last_save_successful": (
                "Whether the baselines and pauses could be stored the last time.",
                int(self.keeper.problem is None),
            ),
            "state_damaged_files": ("Damaged files that lie aside.", len(self.keeper.damaged)),
            "shards": (
                "How many daemons divide the targets.",
                [({"shard": shard.number}, shard.of)],
            ),
        }
        return [
            Family(
                f"benchd_{name}",
                "gauge",
                about,
                value if isinstance(value, list) else [({}, value)],
            )
            for name, (about, value) in gauges.items()
        ]

    def empty_groups(self) -> list[str]:
        groups = self.roster.groups.items()
        return [
            name
            for name, group in groups
            if group.looked and not (self.roster.members_of(group) or self._is_paused(group))
        ]

    def _is_paused(self, group: Group) -> bool:
        """A group that is scaled to zero for the night, or for maintenance, is no outage."""
        any_target, pauses = group.config.example(), self.keeper.state.pauses
        return all(rest_of(any_target, probe, pauses, time.time()) for probe in any_target.probes)

    def problems(self) -> Iterator[str]:
        if self.reloader.problem:
            yield f"the last reload failed: {self.reloader.problem}"
        for name, group in self.roster.groups.items():
            if group.problem:
                yield f"the discovery of {name} fails: {group.problem}"
        for path in self.keeper.damaged:
            yield f"{path.name} in the state folder was damaged; delete it to end this notice"
        yield from self.fleet.troubles()
        yield from filter(None, [self.keeper.problem, self.outputs.problem])
