"""Refuses JSON that would take too much stack or memory, before it is decoded. No I/O.

Nesting is limited to MAX_DEPTH levels. The number of values is limited to MAX_VALUES, or to
MAX_FILE_VALUES for a whole file, because three bytes of JSON can take seventy once decoded.

The check does not parse. It scans blocks of _BLOCK_BYTES with bulk byte operations: it removes
escapes, deletes all but brackets, commas and quotes, and drops what lies between quotes. Brackets
are translated to +1 and -1, so their running sum is the depth. Each comma or opening bracket counts
as one value.
"""

from itertools import accumulate

import msgspec

MAX_DEPTH = 256
MAX_VALUES, MAX_FILE_VALUES = 2_000_000, 50_000_000
ALWAYS_SAFE_BYTES = 2 * MAX_DEPTH  # valid JSON of up to this many bytes cannot exceed a limit
TOO_DEEP = f"is nested too deeply: the limit is {MAX_DEPTH} levels"

_BLOCK_BYTES = 256 << 10
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # +1 and -1, as signed bytes
_NOT_STRUCTURAL = bytes(set(range(256)) - set(b'[{]},"'))


class OverLimit(ValueError):
    """JSON is over a limit. The message has no subject: the caller prefixes, say, "an event"."""


def check_json(text: str | bytes | bytearray, max_values: int = MAX_VALUES) -> None:
    """Raises OverLimit. The text need not be valid or complete JSON."""
    if len(text) <= max_values and _openings(text) <= MAX_DEPTH:
        return
    depth = values = in_string = 0
    escape = b""
    for start in range(0, len(text), _BLOCK_BYTES):
        part = text[start : start + _BLOCK_BYTES]
        block = escape + (part.encode(errors="replace") if isinstance(part, str) else part)
        block = block.replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if block.endswith(b"\\") else b""  # continues in the next block
        pieces = block.translate(_DEPTH_STEPS, _NOT_STRUCTURAL).split(b'"')
        structural = b"".join(pieces[in_string::2])  # every other piece is inside a string
        in_string = (in_string + len(pieces) - 1) % 2
        steps = structural.replace(b",", b"")
        if max(accumulate(memoryview(steps).cast("b"), initial=depth)) > MAX_DEPTH:
            raise OverLimit(TOO_DEEP)
        closings = steps.count(b"\xff")
        depth += len(steps) - 2 * closings
        values += len(structural) - closings
        if values > max_values:
            raise OverLimit(f"is over the limit of {max_values:,} values")


def _openings(text: str | bytes | bytearray) -> int:
    if isinstance(text, str):
        return text.count("[") + text.count("{")
    return text.count(b"[") + text.count(b"{")


DECODE_ERRORS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
