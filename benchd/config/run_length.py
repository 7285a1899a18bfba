"""When a measured run starts and stops, and how many processes send it."""

from typing import Annotated

from msgspec.structs import replace

from benchd.config.keys import Fraction, Key, Seconds
from benchd.config.probe import ProbeConfig
from benchd.config.section import Section
from benchd.core.process_setup import MAX_WORKERS
from benchd.core.runs import AGREEING_WINDOWS

DEFAULT_DURATION = DEFAULT_WINDOW = Seconds(10.0)
DEFAULT_WINDOWS = 10


class RunLength(Section, frozen=True):
    """The limits of one run. It stops sending at whichever comes first."""

    duration: Annotated[
        Seconds | None,
        Key(
            "How long to send requests, such as 30s or 5m. Default: 10s, or the whole of a trace "
            "or of the stages, or ten windows with `stable`.",
            flag="--duration",
        ),
    ] = None
    requests: Annotated[int | None, Key("How many requests to send.", flag="--requests")] = None
    warmup: Annotated[
        Seconds,
        Key("How long to send unrecorded load before measuring.", flag="--warmup"),
    ] = Seconds(0.0)
    stable: Annotated[
        Fraction | None,
        Key(
            "Run until three windows in a row agree in mean latency within this share, such as 5%.",
            flag="--stable",
        ),
    ] = None
    window: Annotated[
        Seconds | None,
        Key(
            "The length of each window for `stable`. A bare number is seconds. Default: 10s.",
            flag="--window",
        ),
    ] = None
    wait: Annotated[
        Seconds | None,
        Key("The longest to wait for a server that is still starting, such as 10m.", flag="--wait"),
    ] = None
    max_error_rate: Annotated[
        Fraction | None,
        Key(
            "Fail if more than this share of the requests fails, such as 20%, and stop as soon as "
            "that is certain.",
            flag="--max-error-rate",
        ),
    ] = None
    workers: Annotated[
        int | None,
        Key(
            "How many processes send the load, for more than one core can send. Default: 1.",
            flag="--workers",
        ),
    ] = None

    def __post_init__(self) -> None:
        self.require_positive("duration", "requests", "window")
        self.require_positive("workers", at_most=MAX_WORKERS)
        self.require((self.max_error_rate or 0) < 1, "max_error_rate", "must be under 100%")
        self.require_at_most_one("stable", "requests")
        self.require(
            self.stable is not None or not self.window, "window", "applies only with stable"
        )
        if self.stable is not None and self.duration:
            enough = self.duration >= AGREEING_WINDOWS * (self.window or DEFAULT_WINDOW) - 1e-6
            self.require(enough, "duration", "must be three windows or more")

    def for_probe(self, probe: ProbeConfig) -> "RunLength":
        """With the defaults filled in. A trace or a list of stages needs none, since it ends."""
        if self.stable is not None:
            window = self.window or DEFAULT_WINDOW
            return replace(self, window=window, duration=self.duration or DEFAULT_WINDOWS * window)
        if self.duration or self.requests or probe.speed or probe.stages:
            return self
        return replace(self, duration=DEFAULT_DURATION)
