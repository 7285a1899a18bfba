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
            unconfirmed = self._source.unconfirmed if isinstance(self._source, Files) else set()
            self._unconfirmed, self._dropped = unconfirmed, self._dropped & unconfirmed
            for name in lost_before - unconfirmed:
                self._lost.pop(name, None)
            self.found = [each for each in found if each.name not in self._dropped]
            _, invalid_target = _make_targets(self.config, found)
            problem = problem or invalid_target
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
        targets, _ = _make_targets(template or self.config, self.found)
        return targets


def _make_targets(
    template: GroupConfig, found: list[DiscoveredTarget]
) -> tuple[list[TargetConfig], str | None]:
    """Also returns why an address was left out. It is never quoted: it may hold a password."""
    targets, problem = [], None
    for each in found:
        try:
            targets.append(template.target(each))
        except ValueError as error:
            problem = f"a target is left out: its {error}"
    return targets, problem
