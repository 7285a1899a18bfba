"""The configuration file as a whole."""

from typing import Annotated

from benchd.config.discovery import GroupConfig
from benchd.config.keys import Key, Seconds
from benchd.config.notify import MAX_RECEIVERS, ReceiverConfig, receiver_names
from benchd.config.section import Section, check_unique
from benchd.config.target import TargetConfig
from benchd.core.events import AlarmSettings

MAX_PROBES = 5000  # of one daemon; each has about 350 series
MAX_HISTORY_DAYS = 400


class AlarmConfig(Section, frozen=True):
    """The regression alarm's settings."""

    block: Annotated[
        Seconds,
        Key(
            "Requests are judged in blocks of this length. Every span of the alarm scales with it."
        ),
    ] = Seconds(15.0)
    learning: Annotated[Seconds, Key("How long a new baseline is learned before it is used.")] = (
        Seconds(600.0)
    )
    min_slowdown: Annotated[
        float, Key("The smallest lasting slowdown that raises an alarm, as a ratio.")
    ] = 1.15

    def __post_init__(self) -> None:
        self.require_positive("block", "learning")
        blocks = self.learning / self.block
        self.require(16 <= blocks <= 6000, "learning", "must be from 16 to 6,000 blocks long")
        self.require(1 < self.min_slowdown < 100, "min_slowdown", "is a ratio, such as 1.15")

    def settings(self) -> AlarmSettings:
        return AlarmSettings(self.block, round(self.learning / self.block), self.min_slowdown)


class Config(Section, frozen=True):
    """The daemon's configuration file."""

    targets: Annotated[tuple[TargetConfig, ...], Key("The servers to probe.")] = ()
    discovery: Annotated[
        tuple[GroupConfig, ...], Key("Groups of servers that are found while benchd runs.")
    ] = ()
    alarm: Annotated[AlarmConfig, Key("The regression alarm's settings.")] = AlarmConfig()
    history: Annotated[
        Seconds, Key("How long the daemon keeps its history. 0 turns the history off.")
    ] = Seconds(30 * 86_400.0)
    notify: Annotated[
        tuple[ReceiverConfig, ...], Key("The webhooks that the daemon tells about incidents.")
    ] = ()

    def __post_init__(self) -> None:
        self.require(
            not self.history or 3600 <= self.history <= MAX_HISTORY_DAYS * 86_400,
            "history",
            f"must be 0, or from 1h to {MAX_HISTORY_DAYS}d",
        )
        self.require(self.targets or self.discovery, "targets", "or discovery is needed")
        check_unique(self, "targets", [target.name for target in self.targets])
        self._check_receivers()
        groups = [each.group for each in self.discovery]
        check_unique(self, "discovery", groups)
        for target in self.targets:
            group, slash, _ = target.name.partition("/")
            self.require(
                not (slash and group in groups),
                "targets",
                f"cannot have a name that starts with {group}/: the discovered ones do",
            )
        for key in ("targets", "discovery"):
            cancels = (probe.cancel for each in getattr(self, key) for probe in each.probes)
            self.require(
                all(cancel is None or cancel.share < 1 for cancel in cancels),
                key,
                "cannot cancel all of a probe's requests: it could not tell that a server is down",
            )
        probes = sum(len(target.probes) for target in self.targets)
        self.require(probes <= MAX_PROBES, "targets", f"have over {MAX_PROBES:,} probes in all")

    def _check_receivers(self) -> None:
        count = len(self.notify)
        self.require(count <= MAX_RECEIVERS, "notify", f"has over {MAX_RECEIVERS} receivers")
        check_unique(self, "notify", receiver_names(self.notify))
        urls = {each.url for each in self.notify}
        self.require(len(urls) == count, "notify", "has one url twice, which would repeat messages")
