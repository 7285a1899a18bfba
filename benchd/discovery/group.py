"""A discovered group: a source of addresses, and the template that makes targets of them.

While the source fails, its last known targets are unconfirmed: an address may pass to another
service, which must not get the group's credentials. So an unconfirmed target is dropped if its
server was lost at any time since the source last confirmed it. Only the source can bring it back.
"""

from pathlib import Path

from benchd.config.discovery import DiscoveredTarget, GroupConfig
from benchd.config.target import TargetConfig
from benchd.core.errors import UserError
from benchd.core.text import printable
from benchd.core.time_slices import complete
from benchd.discovery.file_sd import Files
from benchd.discovery.kubernetes import SERVICE_ACCOUNT, Pods


class Group:
    """The last known targets of one group. `problem` says what went wrong in the last read."""

    def __init__(self, config: GroupConfig, service_account: Path = SERVICE_ACCOUNT) -> None:
        self.config = config
        self.found: list[DiscoveredTarget] = []
        self.problem: str | None = None
        self._unconfirmed: set[str] = set()
        self._lost: dict[str, str] = {}  # the reason, by name
        self._dropped: set[str] = set()
        # By name: what was listed, and its target or the reason why it is left out.
        self._built: dict[str, tuple[DiscoveredTarget, TargetConfig | str]] = {}
        self._built_from = config
        self._source: Pods | Files
        if config.kubernetes:
            self._source = Pods(config.kubernetes, service_account)
        else:
            assert config.file_sd is not None
            self._source = Files(config.file_sd)

    def has_source_of(self, other: GroupConfig) -> bool:
        return (self.config.kubernetes, self.config.file_sd) == (other.kubernetes, other.file_sd)

    def reconfigure(self, config: GroupConfig) -> None:
        """Takes a new template that has the same source, and keeps the addresses found so far."""
        self.config = config

    def has(self, target: TargetConfig) -> bool:
        return target.name.startswith(f"{self.config.group}/")

    async def refresh(self) -> None:
        """Reads the source. A source that fails leaves the last known targets in place."""
        lost_before = set(self._lost)
        try:
            listed, problem = await self._source.list()
            by_name: dict[str, DiscoveredTarget] = {}
            for each in listed:
                by_name.setdefault(each.name, each)  # the first of a name wins
            found = sorted(by_name.values())
            if len(found) > self.config.max_targets:
                most = self.config.max_targets
                raise UserError(
                    f"the source lists {len(found):,} targets, and max_targets is {most:,}"
                )
            await self.build_targets(self.config, found)
            unconfirmed = self._source.unconfirmed if isinstance(self._source, Files) else set()
            self._unconfirmed, self._dropped = unconfirmed, self._dropped & unconfirmed
            for name in lost_before - unconfirmed:
                self._lost.pop(name, None)
            self.found = [each for each in found if each.name not in self._dropped]
            built = [self._target(self.config, each) for each in found]
            self._built = {each.name: self._built[each.name] for each in found}
            problem = problem or next(
                (why for why in reversed(built) if isinstance(why, str)), None
            )
        except UserError as error:
            problem = str(error)
            self._unconfirmed = {each.name for each in self.found}
        self.problem = problem and printable(problem)

    def note_lost(self, target: str, reason: str) -> None:
        """The server of the target with this full name may have gone, or been replaced."""
        self._lost.setdefault(target.partition("/")[2], reason)

    def drop_lost(self) -> dict[str, str]:
        """Drops the targets that are lost and unconfirmed. Returns the reasons by full name."""
        names = (self._lost.keys() & self._unconfirmed) - self._dropped
        if names:
            self._dropped |= names
            self.found = [each for each in self.found if each.name not in names]
        return {f"{self.config.group}/{name}": self._lost[name] for name in sorted(names)}

    def targets(self, template: GroupConfig | None = None) -> list[TargetConfig]:
        built = (self._target(template or self.config, each) for each in self.found)
        return [each for each in built if not isinstance(each, str)]

    async def build_targets(
        self, template: GroupConfig, found: list[DiscoveredTarget] | None = None
    ) -> None:
        """Makes `targets` quick for this template, without holding the event loop."""
        await complete(self._target(template, each) for each in found or self.found)

    def _target(self, template: GroupConfig, listed: DiscoveredTarget) -> TargetConfig | str:
        """Or why the address is left out. That is never quoted: it may hold a password."""
        if template is not self._built_from:
            if template != self._built_from:
                self._built = {}
            self._built_from = template
        known = self._built.get(listed.name)
        if known is None or known[0] != listed:
            try:
                known = listed, template.target(listed)
            except ValueError as error:
                known = listed, f"a target is left out: its {error}"
            self._built[listed.name] = known
        return known[1]
