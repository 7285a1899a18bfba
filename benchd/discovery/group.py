"""The targets of one group, as far as they are known."""

from benchd.config.discovery import DiscoveredTarget, GroupConfig
from benchd.config.target import TargetConfig
from benchd.core.errors import UserError
from benchd.core.text import printable
from benchd.discovery.file_sd import Files
from benchd.discovery.kubernetes import Pods


class Group:
    def __init__(self, config: GroupConfig) -> None:
        self.config = config
        self.found: list[DiscoveredTarget] = []
        self.problem: str | None = None
        self.looked = False  # set by whoever takes its targets, once that is done
        self._source: Pods | Files
        if config.kubernetes:
            self._source = Pods(config.kubernetes)
        else:
            assert config.file_sd is not None
            self._source = Files(config.file_sd)

    def has_source_of(self, other: GroupConfig) -> bool:
        return (self.config.kubernetes, self.config.file_sd) == (other.kubernetes, other.file_sd)

    def has(self, target: TargetConfig) -> bool:
        return target.name.startswith(f"{self.config.group}/")

    async def look(self) -> None:
        """A source that fails leaves the last known targets in place."""
        try:
            listed, problem = await self._source.list()
            found = sorted({each.name: each for each in reversed(listed)}.values())
            if len(found) > self.config.max_targets:
                most = self.config.max_targets
                raise UserError(f"it lists {len(found):,} targets, and max_targets is {most:,}")
            self.found, problem = found, problem or _made(self.config, found)[1]
        except UserError as error:
            problem = str(error)
        self.problem = problem and printable(problem)

    def targets(self, template: GroupConfig | None = None) -> list[TargetConfig]:
        return _made(template or self.config, self.found)[0]


def _made(
    template: GroupConfig, found: list[DiscoveredTarget]
) -> tuple[list[TargetConfig], str | None]:
    """One that is no valid target is left out, and never quoted: it may hold a password."""
    targets, problem = [], None
    for each in found:
        try:
            targets.append(template.target(each))
        except ValueError as error:
            problem = f"a target is left out: its {error}"
    return targets, problem
