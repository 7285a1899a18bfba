"""How long a measured run lasts, and how much of it is this process's."""

from typing import NamedTuple

from msgspec.structs import replace

from benchd.config.section import Fraction, Seconds, Section
from benchd.config.shard import WHOLE, Shard

DEFAULT_DURATION = DEFAULT_WINDOW = Seconds(10.0)
LEAST_WINDOWS, DEFAULT_WINDOWS = 3, 10


class Part(NamedTuple):
    """One process's share of a run."""

    shard: Shard = WHOLE
    start_at: float | None = None


ALONE = Part()


class RunLength(Section, frozen=True):
    """It ends at whichever of its limits comes first."""

    duration: Seconds | None = None
    requests: int | None = None
    warmup: Seconds = Seconds(0.0)
    stable: Fraction | None = None
    window: Seconds | None = None

    def __post_init__(self) -> None:
        self.require_positive("duration", "requests", "window")
        self.require_at_most_one("stable", "requests")
        self.require(
            self.stable is not None or not self.window, "window", "applies only with stable"
        )
        if self.stable is not None and self.duration:
            enough = self.duration >= LEAST_WINDOWS * (self.window or DEFAULT_WINDOW) - 1e-6
            self.require(enough, "duration", "must be three windows or more")

    def bounded(self) -> "RunLength":
        """With the defaults filled in."""
        if self.stable is not None:
            window = self.window or DEFAULT_WINDOW
            return replace(self, window=window, duration=self.duration or DEFAULT_WINDOWS * window)
        return self if self.duration or self.requests else replace(self, duration=DEFAULT_DURATION)
