"""The health of the daemon itself, as metrics and as messages for the status page."""

from collections.abc import Iterator

from benchd.daemon.fleet import Fleet
from benchd.daemon.pauses import Pauses
from benchd.daemon.reconciler import GroupStatus, Reconciler
from benchd.daemon.reload import Reloader
from benchd.daemon.saver import StateSaver
from benchd.daemon.subjects import GroupHealth
from benchd.export.families import Family, Point
from benchd.export.outputs import Outputs
from benchd.notify.notifier import Notifier


class SelfMetrics:
    """Reports on reloads, discovery, storage, notifications and sharding."""

    def __init__(
        self,
        reloader: Reloader,
        reconciler: Reconciler,
        saver: StateSaver,
        outputs: Outputs,
        fleet: Fleet,
        pauses: Pauses,
        notifier: Notifier,
    ) -> None:
        self._reloader, self._reconciler, self._saver = reloader, reconciler, saver
        self._outputs, self._fleet, self._pauses = outputs, fleet, pauses
        self._notifier = notifier

    def families(self) -> list[Family]:
        groups, shard = self._reconciler.groups().items(), self._reconciler.shard
        receivers = [({"receiver": each.webhook.name}, each) for each in self._notifier.receivers]
        return [
            Family(
                "benchd_notifications_sent_total",
                "counter",
                "Messages about incidents that the receiver accepted.",
                [Point(labels, each.sent, each.added_at) for labels, each in receivers],
            ),
            Family(
                "benchd_notification_failures_total",
                "counter",
                "Attempts to send a message to the receiver that failed. Each is retried.",
                [Point(labels, each.failures, each.added_at) for labels, each in receivers],
            ),
            _gauge(
                "benchd_config_last_reload_successful",
                "1 if the last configuration reload succeeded, otherwise 0.",
                [Point({}, int(self._reloader.problem is None))],
            ),
            _gauge(
                "benchd_config_last_reload_success_timestamp_seconds",
                "Unix time of the last successful configuration reload.",
                [Point({}, self._reloader.succeeded_at)],
            ),
            _gauge(
                "benchd_discovered_targets",
                "The number of targets in a discovered group.",
                [Point({"group": name}, group.size) for name, group in groups],
            ),
            _gauge(
                "benchd_group_paused",
                "1 if all probes of a discovered group are paused, otherwise 0.",
                [Point({"group": name}, int(self._is_paused(group))) for name, group in groups],
            ),
            _gauge(
                "benchd_discovery_up",
                "1 if the last read of the group's discovery source fully succeeded, otherwise 0.",
                [
                    Point({"group": name}, int(not group.problem))
                    for name, group in groups
                    if group.refreshed
                ],
            ),
            _gauge(
                "benchd_state_last_save_successful",
                "1 if the last attempt to save the state file succeeded, otherwise 0.",
                [Point({}, int(self._saver.problem is None))],
            ),
            _gauge(
                "benchd_state_damaged_files",
                "The number of damaged files (*.damaged-*) in the state directory.",
                [Point({}, len(self._saver.damaged))],
            ),
            _gauge(
                "benchd_shards",
                "The number of daemons that share the targets. The label is this daemon's index.",
                [Point({"shard": shard.number}, shard.of)],
            ),
        ]

    def is_discovering(self) -> bool:
        """Whether some group has yet to read its source for the first time."""
        return not all(group.refreshed for group in self._reconciler.groups().values())

    def empty_groups(self) -> list[str]:
        """A group that is paused, and so may be scaled to zero on purpose, does not count."""
        return [
            name
            for name, group in self._reconciler.groups().items()
            if group.refreshed and group.size == 0 and not self._is_paused(group)
        ]

    def group_health(self) -> dict[str, GroupHealth]:
        return {
            name: GroupHealth(not group.refreshed or self._is_paused(group), group.problem)
            for name, group in self._reconciler.groups().items()
        }

    def problems(self) -> Iterator[str]:
        if self._reloader.problem:
            yield f"the last configuration reload failed: {self._reloader.problem}"
        for name, group in self._reconciler.groups().items():
            if group.problem:
                yield f"discovery for group {name} is failing: {group.problem}"
        for path in self._saver.damaged:
            yield (
                f"a damaged file in the state directory was renamed to {path.name}; "
                "delete it to clear this warning"
            )
        for receiver in self._notifier.receivers:
            if receiver.problem:
                yield f"cannot notify receiver {receiver.webhook.name}: {receiver.problem}"
        yield from self._fleet.problems()
        if self._saver.problem:
            yield self._saver.problem
        if self._outputs.problem:
            yield self._outputs.problem

    def _is_paused(self, group: GroupStatus) -> bool:
        example = group.config.example()
        return all(self._pauses.of_probe(example, probe) for probe in example.probes)


def _gauge(name: str, help_text: str, points: list[Point]) -> Family:
    return Family(name, "gauge", help_text, points)
