"""x"""

from collections.abc import Callable
from typing import Annotated, Literal

from msgspec import Meta, Struct

from benchd.core.record import Record, SkipReason
from benchd.core.samples import Sample
from benchd.core.signals import SignalName


class AlarmSettings(Struct, frozen=True):
    block: Annotated[float, Meta(gt=0)] = 15.0
    learning_blocks: Annotated[int, Meta(gt=0)] = 40
    min_slowdown: Annotated[float, Meta(gt=1)] = 1.15


class Event(Struct, frozen=True, kw_only=True, omit_defaults=True, tag_field="kind", tag="event"):
    """Something other than a request that a reader of the records needs to know."""

    time: float
    target: str
    event: Literal[
        "started",
        "detected",
        "new_version",
        "new_model",
        "restart",
        "skipped",
        "alarm_raised",
        "alarm_cleared",
        "baseline_accepted",
        "paused",
        "resumed",
        "removed",
    ]
    probe: str | None = None
    reason: SkipReason | None = None
    count: int | None = None
    until: float | None = None  # of a pause that was ordered
    backend: str | None = None
    model: str | None = None
    version: str | None = None
    settings: AlarmSettings | None = None
    signal: SignalName | None = None
    onset: float | None = None
    ratio: float | None = None
    cause: str | None = None
    since: str | None = None
    evidence: tuple[str, ...] | None = None


Entry = Record | Event | Sample

Emit = Callable[[Entry], None]
