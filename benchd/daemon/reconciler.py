"""Keeps the fleet equal to the targets of this shard, whether configured or discovered."""

import asyncio
import contextlib
import logging
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from benchd.config.discovery import DiscoveredTarget, GroupConfig
from benchd.config.root import MAX_PROBES, Config
from benchd.config.shard import Shard
from benchd.config.target import TargetConfig
from benchd.core.errors import UserError
from benchd.core.tasks import TurnPacer, read_in_thread
from benchd.core.text import plural
from benchd.core.time_slices import in_slices
from benchd.daemon.access import SecretValues
from benchd.daemon.fleet import Fleet
from benchd.daemon.preparation import PreparedTarget
from benchd.daemon.secret_rotation import SecretState
from benchd.daemon.tuning import DaemonTuning
from benchd.discovery.group import Group

log = logging.getLogger(__name__)


class GroupStatus(NamedTuple):
    """A discovered group at one moment."""

    config: GroupConfig
    size: int  # how many of its targets are running
    refreshed: bool  # False until the first refresh has ended
    problem: str | None


class _Refresh(NamedTuple):
    """The result of a group's last refresh."""

    size: int
    problem: str | None


class Reconciler:
    """Applies each new configuration, and each change that discovery finds, to the fleet."""

    def __init__(
        self,
        tasks: asyncio.TaskGroup,
        fleet: Fleet,
        shard: Shard,
        service_account: Path,
        tuning: DaemonTuning,
    ) -> None:
        self.shard = shard
        self.config: Config | None = None  # the one in effect
        self._tasks, self._fleet = tasks, fleet
        self._service_account, self._tuning = service_account, tuning
        self._groups: dict[str, Group] = {}
        self._refresh_tasks: dict[Group, asyncio.Task[None]] = {}
        self._last_refresh: dict[Group, _Refresh] = {}
        self._applied: dict[Group, list[DiscoveredTarget]] = {}
        self._group_secrets: dict[str, SecretValues] = {}  # as the last reload read them
        self._changing = asyncio.Lock()

    def groups(self) -> dict[str, GroupStatus]:
        statuses = {}
        for name, group in self._groups.items():
            last = self._last_refresh.get(group)
            problem = last.problem if last else group.problem
            size = self._fleet.size_of(name)
            statuses[name] = GroupStatus(group.config, size, last is not None, problem)
        return statuses

    async def configure(self, config: Config) -> None:
        """Applies all of the configuration, or else none of it and raises UserError."""
        templates = [each for each in config.discovery if self.shard.owns(each.group)]
        groups, with_new_source = {}, []
        for template in templates:
            known = self._groups.get(template.group)
            if known and known.has_source_of(template):
                groups[template.group] = known
            else:
                groups[template.group] = Group(template, self._service_account)
                if known:
                    with_new_source.append(groups[template.group])
        # Targets that the old source found must not get the credentials meant for the new one's.
        await asyncio.gather(*(group.refresh() for group in with_new_source))
        async with self._changing:
            for template in templates:
                await groups[template.group].build_targets(template)
            targets = [
                t async for t in in_slices(config.targets) if self.shard.owns(t.group or t.name)
            ]
            targets += [t for each in templates for t in groups[each.group].targets(each)]
            group_secrets = await self._read_group_secrets(templates)
            prepared = await self._prepare(targets)
            for template in templates:
                groups[template.group].reconfigure(template)
            self.config, self._group_secrets = config, group_secrets
            self._replace_groups(groups)
            await self._fleet.use_alarm_settings(config.alarm.settings())
            await self._change(prepared, replacing=self._fleet.targets())

    async def reread_secrets(self) -> None:
        """Skips a target with an unreadable secret, which must not keep others from rotating."""
        async with self._changing:
            prepared = []
            for target in self._fleet.targets():
                with contextlib.suppress(UserError):
                    prepared += await self._prepare([target])
            for group in self._groups.values():
                with contextlib.suppress(UserError):
                    self._group_secrets |= await self._read_group_secrets([group.config])
            await self._change(prepared)

    def set_rotation_suspended(self, is_suspended: bool) -> None:
        self._fleet.secrets.set_suspended(is_suspended)

    def note_lost(self, target: str, reason: str) -> None:
        """The target's server may have gone. It is dropped unless its source still lists it."""
        if group := self._groups.get(target.partition("/")[0]):
            group.note_lost(target, reason)
            self._drop_lost(group)

    def close(self) -> None:
        self._replace_groups({})

    def _replace_groups(self, groups: dict[str, Group]) -> None:
        self._groups = groups
        for group in self._refresh_tasks.keys() - groups.values():
            self._refresh_tasks.pop(group).cancel()
            self._last_refresh.pop(group, None)
            self._applied.pop(group, None)
        for group in groups.values() - self._refresh_tasks.keys():
            self._refresh_tasks[group] = self._tasks.create_task(self._keep_refreshing(group))

    async def _keep_refreshing(self, group: Group) -> None:
        while True:
            await group.refresh()
            self._drop_lost(group)
            problem = group.problem
            if group.found != self._applied.get(group):
                try:
                    await self._apply_targets(group)
                except UserError as error:
                    problem = str(error)
            refresh = _Refresh(self._fleet.size_of(group.config.group), problem)
            _log_transitions(group.config.group, self._last_refresh.get(group), refresh)
            self._last_refresh[group] = refresh
            await asyncio.sleep(group.config.refresh)

    def _drop_lost(self, group: Group) -> None:
        """The traffic stops at once, since a reload can hold the lock for minutes."""
        for name, reason in group.drop_lost().items():
            log.warning("dropped %s, which discovery cannot confirm: %s", name, reason)
            self._fleet.abandon(name)
            self._tasks.create_task(self._remove(group, name))

    async def _remove(self, group: Group, name: str) -> None:
        async with self._changing:
            self._applied.pop(group, None)  # so that it starts afresh if it is listed again
            await self._change([], [each for each in self._members_of(group) if each.name == name])

    async def _apply_targets(self, group: Group) -> None:
        async with self._changing:
            # If this fails, some targets may be gone already, so any list is a change after it.
            self._applied.pop(group, None)
            found, targets, secrets = group.found, group.targets(), self._secrets_of(group)
            # Targets that have gone are removed first, whether or not the new ones can start.
            listed = {target.name for target in targets}
            gone = [target for target in self._members_of(group) if target.name not in listed]
            await self._change([], replacing=gone)
            others = [target for target in self._fleet.targets() if not group.has(target)]
            await self._change(await self._prepare(targets, others, secrets))
            self._applied[group] = found

    def _secrets_of(self, group: Group) -> SecretState:
        """A new replica gets the others' secrets. Only a reload can tell whom a new one is for."""
        states = filter(None, map(self._fleet.secrets.state_of, self._members_of(group)))
        latest = self._group_secrets[group.config.group]
        return next(states, SecretState(latest, latest))

    async def _read_group_secrets(self, templates: list[GroupConfig]) -> dict[str, SecretValues]:
        """Also checks all else that the groups' targets need, before any is found."""
        examples = await self._prepare([each.example() for each in templates])
        pairs = zip(templates, examples, strict=True)
        return {template.group: example.secrets.latest.secrets for template, example in pairs}

    def _members_of(self, group: Group) -> list[TargetConfig]:
        return [target for target in self._fleet.targets() if group.has(target)]

    async def _prepare(
        self,
        targets: list[TargetConfig],
        others: Sequence[TargetConfig] = (),
        secrets: SecretState | None = None,
    ) -> list[PreparedTarget]:
        """`others` keep running, and count towards the limit on probes."""
        if sum(len(target.probes) for target in (*targets, *others)) > MAX_PROBES:
            raise UserError(
                f"the daemon would have more than {MAX_PROBES:,} probes; "
                "divide the targets among more daemons with --shard"
            )

        def prepare_all() -> list[PreparedTarget]:
            prepared, pacer = [], TurnPacer()
            for target in targets:
                prepared.append(self._fleet.prepare(target, secrets))
                pacer.pause_if_due()
            return prepared

        return await read_in_thread(prepare_all, self._tuning.prepare_timeout)

    async def _change(
        self, prepared: list[PreparedTarget], replacing: Collection[TargetConfig] = ()
    ) -> None:
        """Starts the prepared targets, and removes those of `replacing` that are not among them."""
        staying = {each.config.name for each in prepared}
        await self._fleet.change(prepared, [t.name for t in replacing if t.name not in staying])


def _log_transitions(group: str, before: _Refresh | None, now: _Refresh) -> None:
    was_failing = bool(before and before.problem)
    if now.problem and not was_failing:
        log.warning("discovery for group %s is failing: %s", group, now.problem)
    elif was_failing and not now.problem:
        log.info("discovery for group %s works again", group)
    if before and before.size == now.size:
        return
    if now.size == 0:
        log.warning("group %s has no targets", group)
    else:
        log.info("group %s has %s", group, plural(now.size, "target"))
