"""Converts between the daemon's live state and the JSON that `state_format` declares.

The alarm's own structs have the same field names as the stored ones today, so msgspec converts
between the two. If one is renamed, the conversion fails in the tests, and must then map the name.
"""

import base64
import sys
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from benchd.alarm.detector import RegressionDetector
from benchd.alarm.floats import Floats, floats
from benchd.alarm.target_context import TargetContext
from benchd.alarm.workload_baselines import WorkloadBaselines
from benchd.daemon import state_format as schema
from benchd.daemon.pauses import Pause
from benchd.daemon.probe_memory import ProbeMemories
from benchd.daemon.state_format_1 import StoredPause
from benchd.notify.incidents import IncidentsByReceiver, TimersByReceiver


class _DetectorOutline(Struct):
    targets: dict[str, msgspec.Raw]
    workloads: dict[str, msgspec.Raw]


class _Outline(schema.StoredState):
    """With the large parts left encoded, to be decoded one at a time in little memory."""

    detector: _DetectorOutline  # type: ignore[assignment]


T = TypeVar("T")

_convert = partial(msgspec.convert, from_attributes=True)


def _from_floats(values: Floats) -> list[float] | bytes:
    """As decimals, numbers in single precision would take three times the space."""
    if values.typecode == "d":
        return values.tolist()
    return _little_endian(values).tobytes()


def _to_floats(_: type, stored: list[float] | str) -> Floats:
    if isinstance(stored, list):
        return floats(stored)
    return _little_endian(Floats("f", base64.b64decode(stored)))


def _little_endian(values: Floats) -> Floats:
    """A copy, which also has no spare capacity. Applied twice, it changes nothing."""
    copy = values[:]
    if sys.byteorder == "big":
        copy.byteswap()
    return copy


_encode = msgspec.json.Encoder(enc_hook=_from_floats).encode


def to_json(
    detector: RegressionDetector,
    pauses: list[Pause],
    probes: ProbeMemories,
    incidents: IncidentsByReceiver,
    timers: TimersByReceiver,
) -> Iterator[bytes]:
    """The JSON of a `StoredState`, in pieces that each take well under a millisecond.

    The state may change between two pieces, but no workload may be dropped. The workloads come
    after the targets, so that each probe's is there. A baseline may then be a block ahead of its
    probe, as a group's is of each replica.
    """
    yield b'{"detector":{"targets":'
    yield from _object(detector.targets, schema.Target)
    yield b',"workloads":'
    yield from _object(detector.workloads, schema.Workload)
    yield b'},"pauses":%s,"probes":' % _encode(_convert(pauses, list[StoredPause]))
    yield from _object(probes, dict[str, schema.ProbeMemory])
    yield b',"incidents":'
    yield from _object(incidents, schema.Incident, depth=2)
    yield b',"timers":'
    yield from _object(timers, dict[str, schema.Pair], depth=2)
    yield b"}"


def _object(items: Mapping[str, Any], stored: Any, depth: int = 1) -> Iterator[bytes]:
    """A JSON object whose values, under `depth` keys, are converted to the type `stored`."""
    yield b"{"
    separator = b""
    for key in list(items):
        if (value := items.get(key)) is not None:
            head, separator = separator + _encode(key) + b":", b","
            if depth == 1:
                yield head + _encode(_convert(value, stored))
            else:
                yield head
                yield from _object(value, stored, depth - 1)
    yield b"}"


def from_json(
    encoded: bytes | msgspec.Raw,
) -> tuple[RegressionDetector, list[Pause], ProbeMemories, IncidentsByReceiver, TimersByReceiver]:
    stored = msgspec.json.decode(encoded, type=_Outline)
    detector = RegressionDetector(
        _decode_each(stored.detector.targets, schema.Target, TargetContext),
        _decode_each(stored.detector.workloads, schema.Workload, WorkloadBaselines),
    )
    return (
        detector,
        _convert(stored.pauses, list[Pause]),
        _convert(stored.probes, ProbeMemories),
        _convert(stored.incidents, IncidentsByReceiver),
        stored.timers,
    )


def _decode_each(encoded: Mapping[str, msgspec.Raw], stored: type, live: type[T]) -> dict[str, T]:
    decoder: Any = msgspec.json.Decoder(stored, dec_hook=_to_floats)
    return {key: _convert(decoder.decode(each), live) for key, each in encoded.items()}
