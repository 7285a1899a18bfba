"""The vocabulary: what is sent, and the stream of entries that every output reads."""

from collections.abc import Callable
from enum import StrEnum
from typing import Literal

from msgspec import Struct

Clock = Literal["kernel", "monotonic"]
TokenSource = Literal["server", "chunks"]


class Outcome(StrEnum):
    OK = "ok"
    TIMEOUT = "timeout"
    UNREACHABLE = "unreachable"
    OVERLOADED = "overloaded"
    REJECTED = "rejected"
    SERVER_ERROR = "server_error"
    BAD_STREAM = "bad_stream"
    WRONG_OUTPUT = "wrong_output"
    CANCELLED = "cancelled"

    @property
    def failed(self) -> bool:
        return self not in (Outcome.OK, Outcome.CANCELLED)

    @property
    def timed(self) -> bool:
        """Whether it enters latency figures. A quick failure must not improve a percentile."""
        return self in (Outcome.OK, Outcome.TIMEOUT)


class SkipReason(StrEnum):
    IN_FLIGHT_CAP = "in_flight_cap"
    LATE = "late"
    RESOURCES = "resources"

    @property
    def counts_against_server(self) -> bool:
        return self is SkipReason.IN_FLIGHT_CAP


class Request(Struct, frozen=True):
    prompt: str
    output_tokens: int
    force_length: bool = True


class Trace(Struct, frozen=True):
    """The hexadecimal IDs of a sampled request."""

    trace_id: str
    span_id: str


class Detail(Struct, frozen=True, kw_only=True):
    """What live outputs need of a request beyond the fields that are stored."""

    backend: str
    model: str
    operation: str
    request: Request
    chunk_gaps: list[float]
    first_chunk_seconds: float | None
    response_id: str | None
    span_id: str | None
    # Seconds since the attempt began, to lay out its spans.
    sent_after: float | None
    output_after: float | None
    ended_after: float


class Record(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One attempt at a request. A figure that is not known is None."""

    time: float
    target: str
    probe: str
    outcome: Outcome
    ttft_seconds: float | None = None
    tpot_seconds: float | None = None
    duration_seconds: float | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    token_source: TokenSource | None = None
    lag_seconds: float | None = None
    connect_seconds: float | None = None
    in_flight: int | None = None
    good: bool | None = None
    late: bool | None = None
    clock: Clock | None = None
    workload: str | None = None
    finish_reason: str | None = None
    status: int | None = None
    error: str | None = None
    trace_id: str | None = None
    detail: Detail | None = None


class Event(Struct, frozen=True, kw_only=True, omit_defaults=True, tag_field="kind", tag="event"):
    """Something other than a request that a reader of the records needs to know."""

    time: float
    target: str
    event: Literal["detected", "skipped"]
    probe: str | None = None
    reason: SkipReason | None = None
    count: int | None = None
    backend: str | None = None
    model: str | None = None
    version: str | None = None


Entry = Record | Event
Emit = Callable[[Entry], None]


class UserError(Exception):
    """A mistake in flags, configuration or an input file. The message says what to fix."""
