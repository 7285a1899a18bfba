"""What a parent and its workers say to each other, over a socket that only the two of them have.

Orders are few, and are pickled. They hold the configuration with its secrets, which therefore reach
no command line and no file. Reports are many, and are MessagePack with their length in front.
"""

import struct

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from benchd.backends.dialect import Server
from benchd.config.probe import ProbeConfig
from benchd.config.run_length import RunLength
from benchd.config.shard import Shard
from benchd.config.target import TargetConfig
from benchd.core.events import ConversationEnded, Skipped
from benchd.core.record import Record
from benchd.load.calibrate import Calibration

REPORT_LENGTH = struct.Struct("!I")
_EMPTY_REQUEST = msgspec.Raw(msgspec.msgpack.encode({"prompt": "", "output_tokens": 0}))


class Prepare(Struct, frozen=True, kw_only=True):
    """Begins a run. It has all that the parent found out, so that every worker sends the same."""

    target: TargetConfig
    server: Server
    probe: ProbeConfig
    calibration: Calibration
    workload: str  # the fingerprint that the worker must arrive at too
    salt: str
    length: RunLength
    shard: Shard
    is_traced: bool


class Send(Struct, frozen=True):
    """Sends the load from the moment `start` on."""

    start: float
    seconds: float | None


class Resume(Struct, frozen=True):
    """Gets ready to send again, after a warm-up."""

    trace_at: float | None


class Finish(Struct, frozen=True):
    """Ends the run, and cancels the step that is under way."""


class MeasureFrom(Struct, frozen=True):
    moment: float


class Stop(Struct, frozen=True):
    """Starts no more requests."""


Step = Prepare | Send | Resume | Finish  # these take time, during which the worker reports
Order = Step | MeasureFrom | Stop


class Report(Struct, frozen=True, kw_only=True):
    """A worker's state at the moment `until`, and the entries since its last report."""

    until: float = 0.0
    # Each entry comes with the moment at which it was emitted, and whether it is the warm-up's.
    records: list[tuple[Record, float, bool]] = []
    events: list[tuple[Skipped | ConversationEnded, float, bool]] = []
    in_flight: int = 0
    is_sending: bool = True
    next_due: float = 0.0
    next_row_at: float | None = None
    completed: str | None = None  # the name of the step that has just ended
    dataset_notes: list[str] = []
    problem: str | None = None  # why the worker cannot go on


_DECODER = msgspec.msgpack.Decoder(Report)


def name_of(step: Step) -> str:
    return type(step).__name__


def encode_report(report: Report) -> bytes:
    encoded = msgspec.msgpack.encode(report)
    return REPORT_LENGTH.pack(len(encoded)) + encoded


def decode_report(encoded: bytes) -> Report:
    """Takes what follows the length."""
    return _DECODER.decode(encoded)


def for_report(record: Record) -> Record:
    """Without its request, which may take megabytes. Only a span shows any of it."""
    if (detail := record.detail) is None:
        return record
    if not record.trace_id:
        return replace(record, detail=replace(detail, request=_EMPTY_REQUEST))
    history = tuple(replace(message, attachments=()) for message in detail.request.history)
    request = replace(detail.request, history=history, attachments=(), token_ids=(), extra={})
    return replace(record, detail=replace(detail, request=request))
