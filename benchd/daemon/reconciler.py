"""Which targets the daemon should have: those of its shard, configured or discovered."""

import asyncio
import contextlib
import logging
from collections.abc import Collection, Sequence

from benchd.config.root import MAX_PROBES, Config
from benchd.config.shard import Shard
from benchd.config.target import TargetConfig
from benchd.core.errors import UserError
from benchd.core.tasks import read_in_thread
from benchd.daemon.fleet import Fleet, Prepared
from benchd.discovery.group import Group

PREPARE_TIMEOUT = 300.0  # a tokenizer may have to be downloaded

log = logging.getLogger(__name__)


class Reconciler:
    def __init__(self, tasks: asyncio.TaskGroup, fleet: Fleet, shard: Shard) -> None:
        self.shard = shard
        self.groups: dict[str, Group] = {}
        self._tasks, self._fleet = tasks, fleet
        self._following: dict[Group, asyncio.Task[None]] = {}
        self._changing = asyncio.Lock()

    async def configure(self, config: Config) -> None:
        """All of it, or none and a UserError."""
        templates = [each for each in config.discovery if self.shard.owns(each.group)]
        groups = {}
        for template in templates:
            known = self.groups.get(template.group)
            same = known is not None and known.has_source_of(template)
            groups[template.group] = known if known and same else Group(template)
        # What the old source found must not get the new one's credentials.
        await asyncio.gather(
            *(g.look() for name, g in groups.items() if self.groups.get(name, g) is not g)
        )
        async with self._changing:
            targets = [t for t in config.targets if self.shard.owns(t.group or t.name)]
            targets += [t for each in templates for t in groups[each.group].targets(each)]
            await self._prepared([each.example() for each in templates])
            prepared = await self._prepared(targets, beside=())
            for template in templates:
                groups[template.group].config = template
            self._follow_only(groups)
            self._fleet.judge_by(config.alarm.settings())
            await self._change(prepared, among=self._fleet.targets())

    async def reread_secrets(self) -> None:
        """Those that can be read: one that cannot must not keep the others from rotating."""
        async with self._changing:
            prepared = []
            for target in self._fleet.targets():
                with contextlib.suppress(UserError):
                    prepared += await self._prepared([target])
            await self._change(prepared, among=())

    def close(self) -> None:
        self._follow_only({})

    def _follow_only(self, groups: dict[str, Group]) -> None:
        self.groups = groups
        for group in self._following.keys() - groups.values():
            self._following.pop(group).cancel()
        for group in groups.values() - self._following.keys():
            self._following[group] = self._tasks.create_task(self._follow(group))

    async def _follow(self, group: Group) -> None:
        applied, said = None, _Said(group.config.group)
        while True:
            await group.look()
            if group.found != applied:
                try:
                    await self._take_targets(group)
                    applied = group.found
                except UserError as error:
                    group.problem = str(error)
            group.looked = True
            said.update(len(self.members_of(group)), group.problem)
            await asyncio.sleep(group.config.refresh)

    async def _take_targets(self, group: Group) -> None:
        async with self._changing:
            # Those that have gone go first, whether or not the new ones can be started.
            targets = group.targets()
            listed = {target.name for target in targets}
            await self._change(
                [], among=[t for t in self.members_of(group) if t.name not in listed]
            )
            others = [target for target in self._fleet.targets() if not group.has(target)]
            await self._change(await self._prepared(targets, beside=others), among=())

    def members_of(self, group: Group) -> list[TargetConfig]:
        return [target for target in self._fleet.targets() if group.has(target)]

    async def _prepared(
        self, targets: list[TargetConfig], beside: Sequence[TargetConfig] = ()
    ) -> list[Prepared]:
        if sum(len(target.probes) for target in (*targets, *beside)) > MAX_PROBES:
            raise UserError(f"the daemon would have over {MAX_PROBES:,} probes; use more shards")
        return await read_in_thread(
            lambda: [self._fleet.prepare(t) for t in targets], PREPARE_TIMEOUT
        )

    async def _change(self, prepared: list[Prepared], among: Collection[TargetConfig]) -> None:
        """Removes those of `among` that are not prepared."""
        staying = {each.config.name for each in prepared}
        await self._fleet.change(prepared, [t.name for t in among if t.name not in staying])


class _Said:
    """Logs how a group stands, when that changes."""

    def __init__(self, group: str) -> None:
        self._group, self._failing = group, False
        self._count: int | None = None

    def update(self, count: int, problem: str | None) -> None:
        if problem and not self._failing:
            log.warning("the discovery of %s fails: %s", self._group, problem)
        elif self._failing and not problem:
            log.info("the discovery of %s works again", self._group)
        if count != self._count:
            level, plural = logging.INFO if count else logging.WARNING, "s" * (count != 1)
            log.log(level, "%s has %s target%s", self._group, count or "no", plural)
        self._count, self._failing = count, bool(problem)
