"""Refuses JSON that would take too much stack or memory, before it is decoded. Pure."""

from itertools import accumulate

import msgspec

MAX_DEPTH = 256
MAX_VALUES, MAX_FILE_VALUES = 2_000_000, 50_000_000  # three bytes can cost seventy once decoded
SURELY_WITHIN = 2 * MAX_DEPTH  # bytes: valid JSON that is no longer needs no check
TOO_DEEP = f"is nested too deeply: the limit is {MAX_DEPTH} levels"

_BLOCK = 256 << 10
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # as signed bytes
_NOT_MARKS = bytes(set(range(256)) - set(b'[{]},"'))


class OverLimit(ValueError):
    """Its message goes on from the name of what was read."""


def check_json(text: str | bytes | bytearray, most_values: int = MAX_VALUES) -> None:
    """Takes any text, also JSON that is cut short. A comma or an opening bracket is a value."""
    if len(text) <= most_values and _openings(text) <= MAX_DEPTH:
        return
    depth = values = in_string = 0
    escape = b""
    for start in range(0, len(text), _BLOCK):
        part = text[start : start + _BLOCK]
        block = escape + (part.encode(errors="replace") if isinstance(part, str) else part)
        block = block.replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if block.endswith(b"\\") else b""
        pieces = block.translate(_STEPS, _NOT_MARKS).split(b'"')
        marks = b"".join(pieces[in_string::2])
        in_string = (in_string + len(pieces) - 1) % 2
        steps = marks.replace(b",", b"")
        if max(accumulate(memoryview(steps).cast("b"), initial=depth)) > MAX_DEPTH:
            raise OverLimit(TOO_DEEP)
        closings = steps.count(b"\xff")
        depth += len(steps) - 2 * closings
        values += len(marks) - closings
        if values > most_values:
            raise OverLimit(f"is over the limit of {most_values:,} values")


def _openings(text: str | bytes | bytearray) -> int:
    if isinstance(text, str):
        return text.count("[") + text.count("{")
    return text.count(b"[") + text.count(b"{")


DECODE_ERRORS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
