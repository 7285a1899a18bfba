"""Decoders that read and check an ordinary line of a records file in one pass. No I/O.

Checking each decoded figure in Python costs ten times as much as decoding it. So each common kind
of entry has a subclass here whose annotations hold the rules of plausibility.py, which msgspec
applies as it decodes. The subclass also refuses other versions, other kinds and unknown fields,
and so any deep nesting.

These decoders may refuse a good line, but accept no bad one. A line that they refuse goes to the
reader's general path, which alone decides what is wrong with a line, and words it.
"""

from collections.abc import Callable
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import astuple, fields

from benchd.core.diagnostic import Diagnostic
from benchd.core.events import RECORDS_VERSION, ConversationEnded, Entry, Skipped
from benchd.core.record import Detail, Record
from benchd.core.samples import Sample
from benchd.core.signals import SIGNALS
from benchd.results.plausibility import LEAST, greatest

# Every float from 1e-9 up is a multiple of this, and no float between 0 and plausibility.LEAST is.
_STEP = 2.0**-82
# That test is slow, so the common figures that are hardly ever 0 have a lower bound instead.
_RARELY_ZERO = ("time", "started_at", "connect_seconds", *(each.field for each in SIGNALS.values()))


def _bounded(kind: Any, name: str) -> Any:
    """The type of the field `name`, narrowed to plausible values."""
    origin, parts = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return Union[tuple(_bounded(part, name) for part in parts if part is not Detail)]  # noqa: UP007
    if origin is tuple:
        return tuple[_bounded(parts[0], name), ...]  # type: ignore[misc]
    if origin is Annotated:
        own = parts[1]
        return _number(parts[0], name, least=own.ge)
    if kind in (int, float):
        return _number(kind, name, least=0)
    return _checked(kind) if isinstance(kind, type) and issubclass(kind, Struct) else kind


def _number(kind: type, name: str, least: int) -> Any:
    if kind is int:
        return Annotated[int, Meta(ge=least, lt=int(greatest(name)))]
    if name in _RARELY_ZERO:
        return Annotated[float, Meta(ge=max(least, LEAST), lt=greatest(name))]
    return Annotated[float, Meta(ge=least, lt=greatest(name), multiple_of=_STEP)]


def _checked(base: type[Struct], **header: object) -> Any:
    """A subclass of `base`. Its JSON may also have the `header`'s keys, with just those values."""
    own: list[Any] = [
        (each.name, _bounded(each.type, each.name), *(() if each.required else (each.default,)))
        for each in fields(base)
    ]
    own += [(name, Literal[value], value) for name, value in header.items()]
    count = len(base.__struct_fields__)

    def equals(self: Struct, other: object) -> bool:
        return isinstance(other, base) and astuple(self)[:count] == astuple(other)[:count]

    return msgspec.defstruct(
        base.__name__,
        own,
        bases=(base,),
        namespace={"__eq__": equals, "__ne__": lambda self, other: not equals(self, other)},
        tag=base.__struct_config__.tag,
        kw_only=True,
        forbid_unknown_fields=True,
        gc=False,
    )


def _decoder(kind: Any) -> Callable[[bytes], Entry]:
    return msgspec.json.Decoder(kind).decode


def _prefix(kind: bytes) -> bytes:
    return (b'{"v":%d,"kind":"%s' % (RECORDS_VERSION, kind))[:PREFIX_BYTES]


class _AnySample(Struct, gc=False):
    v: Literal[RECORDS_VERSION]  # type: ignore[valid-type]
    kind: Literal["sample"]


# Only makes sure that the line is JSON and a sample. The line must be too short to nest deeply.
skim_sample = msgspec.json.Decoder(_AnySample).decode

_EVENT = {"v": RECORDS_VERSION, "kind": "event"}
PREFIX_BYTES = len('{"v":1,"kind":"e')
# Comparing an entry's type with these takes a fraction of the time that `isinstance` takes.
CheckedRecord: type[Record] = _checked(Record, v=RECORDS_VERSION)
CheckedSample: type[Sample] = _checked(Sample, v=RECORDS_VERSION)
decode_request = _decoder(CheckedRecord)
# By how benchd begins their lines. Any other line is most likely a request's.
DECODERS = {
    _prefix(b"sample"): _decoder(CheckedSample),
    _prefix(b"diagnostic"): _decoder(_checked(Diagnostic, v=RECORDS_VERSION)),
    _prefix(b"event"): _decoder(
        _checked(Skipped, **_EVENT) | _checked(ConversationEnded, **_EVENT)
    ),
}
SAMPLE_PREFIX = _prefix(b"sample")
