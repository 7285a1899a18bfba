"""The record of one request, which every output reads, and the ways a request can end."""

from enum import StrEnum
from typing import Annotated, Literal

from msgspec import Meta, Struct

from benchd.core.request import Request

ClockSource = Literal["kernel", "monotonic"]
TokenSource = Literal["server", "tokenizer", "chunks"]

BUFFERED_NOTE = (
    "the stream is buffered: its output came in bursts, so it has no TPOT, and its TTFT is too "
    "high. Unless the server froze, turn off buffering in the proxy (nginx: `proxy_buffering off`)"
)
TRUNCATED_NOTE = (
    "the prompt was truncated: the server counted fewer tokens than were sent. Check its context "
    "length"
)
INCOMPLETE_NOTE = (
    "the answer is incomplete, and so not good: the length limit ended it before its schema or its "
    "required tool call did. Raise output_tokens, or make the schema bound the answer's size"
)


class Outcome(StrEnum):
    """How a request ended."""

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
        """Whether the request enters latency figures. A quick failure must not improve them."""
        return self in (Outcome.OK, Outcome.TIMEOUT)


class SkipReason(StrEnum):
    """Why a request that was due was not sent."""

    IN_FLIGHT_CAP = "in_flight_cap"
    LATE = "late"
    RESOURCES = "resources"
    BACKOFF = "backoff"
    PAUSED = "paused"

    @property
    def counts_against_server(self) -> bool:
        return self in (SkipReason.IN_FLIGHT_CAP, SkipReason.BACKOFF)


class Detail(Struct, frozen=True, kw_only=True):
    """What metrics and traces need to know about a request, beyond the stored fields."""

    backend: str
    model: str
    operation: str
    request: Request
    chunk_gaps: list[float]
    # Under heavy load only a random sample of streams has its chunks timed. This is how many
    # streams this one's gaps stand for: 1 if all were being timed, and 0 outside the sample.
    gap_weight: int = 1
    ended_unread: bool = False  # it was outside the sample, and ended sooner than expected
    first_chunk_seconds: float | None
    response_id: str | None
    span_id: str | None
    parent_span_id: str | None = None
    # Seconds since the attempt began, to lay out its spans.
    sent_after: float | None
    output_after: float | None
    ended_after: float


class Record(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One attempt at a request. A figure that is not known is None."""

    time: Annotated[float, Meta(ge=0, lt=1e11)]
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
    buffered: bool = False  # its output was held back and released in bursts
    truncated: bool = False  # the server counted fewer input tokens than were surely sent
    incomplete: bool = False  # the length limit ended an answer before its grammar did
    inputs: int | None = None  # the texts that it embedded or scored
    session: str | None = None  # the ID of its conversation
    turn: Annotated[int, Meta(ge=1)] | None = None
    clock: ClockSource | None = None
    workload: str | None = None
    dataset: str | None = None  # the digest of a dataset that is longer than `workload` covers
    prefix_tokens: int | None = None
    warm_system: bool = False  # it began with a system prompt that a cache should hold
    group: str | None = None
    model: str | None = None  # only if the probe mixes several models
    stream: bool = True
    finish_reason: str | None = None
    status: int | None = None
    error: str | None = None
    trace_id: str | None = None
    detail: Detail | None = None

    @property
    def notes(self) -> list[str]:
        """What the user must know of a response that is not what it seems."""
        applies = {
            BUFFERED_NOTE: self.buffered,
            TRUNCATED_NOTE: self.truncated,
            INCOMPLETE_NOTE: self.incomplete,
        }
        return [note for note in applies if applies[note]]

    @property
    def is_later_turn(self) -> bool:
        return self.turn is not None and self.turn > 1
