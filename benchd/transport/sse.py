"""Parses server-sent events (SSE): bytes in, each event's data out. No I/O.

An event is a group of `field: value` lines that ends with a blank line. The bytes may be split
anywhere, even between the CR and LF of one line ending, so the parser keeps the unfinished line and
the unfinished event between calls. Nearly every chunk is whole events of one `data:` line each, and
a fast path returns those without touching any state.

Comments and keep-alive events are dropped. An `error` event is rewritten as `{"error": ...}`, so
that every decoder sees errors in one form.

An unfinished event is limited to MAX_EVENT_BYTES, and a stream to MAX_IDLE_LINES lines in a row
without an event.
"""

import msgspec

from benchd.core.record import Outcome
from benchd.transport.failure import Failure

MAX_EVENT_BYTES = 4 << 20
MAX_IDLE_LINES = 100_000  # half a day of two-line keep-alives at one per second
_LF, _CR = b"\n\r"
_KEEP_ALIVES = (b"ping", b"keepalive", b"keep-alive", b"heartbeat")
_DATA_FIELDS = (b"data", b"\xef\xbb\xbfdata")  # a stream may open with a byte-order mark


class EventParser:
    """The incremental parser of one stream."""

    __slots__ = ("_after_cr", "_between_events", "_data", "_event_name", "_idle_lines", "_line")

    def __init__(self) -> None:
        self._line = bytearray()  # the start of a line that has not ended yet
        self._data = bytearray()  # the open event's data lines, each with a newline
        self._event_name = b""
        self._idle_lines = 0  # lines since the last event
        self._after_cr = False
        self._between_events = True

    def feed(self, chunk: bytes) -> list[bytes]:
        """Returns the data of each event that the chunk completes."""
        # The fast path: no event has a line ending inside it.
        if self._between_events and chunk[:6] == b"data: " and chunk[-2:] == b"\n\n":
            plain = chunk[6:-2].split(b"\n\ndata: ")
            if _LF not in b"".join(plain) and _CR not in chunk:
                plain = list(map(bytes.strip, plain))
                if all(plain):
                    return plain
        if self._after_cr and chunk.startswith(b"\n"):
            self._after_cr = False
            return self.feed(chunk[1:])
        if not chunk:
            return []
        lines = chunk.splitlines()
        self._after_cr = chunk.endswith(b"\r")
        rest = b"" if chunk.endswith((b"\n", b"\r")) else lines.pop()
        if lines and self._line:
            lines[0] = bytes(self._line) + lines[0]
            self._line.clear()
        self._line += rest
        events = []
        for line in lines:
            self._idle_lines += 1
            if event := self._parse_line(line):
                events.append(event)
                self._idle_lines = 0
            elif self._idle_lines > MAX_IDLE_LINES:
                message = f"the stream is over the limit of {MAX_IDLE_LINES:,} lines with no event"
                raise Failure(Outcome.BAD_STREAM, message)
        self._between_events = not (self._line or self._idle_lines or self._after_cr)
        if len(self._line) + len(self._data) > MAX_EVENT_BYTES:
            message = f"an event is over the limit of {MAX_EVENT_BYTES >> 20} MiB"
            raise Failure(Outcome.BAD_STREAM, message)
        return events

    def finish(self) -> list[bytes]:
        """The last event, if the body ended without the blank line after it."""
        self._after_cr = False
        return [] if self._between_events else self.feed(b"\n\n")

    def _parse_line(self, line: bytes) -> bytes | None:
        """Returns the event's data if this line ends an event."""
        if not line:
            event, name = bytes(self._data).strip(), self._event_name
            self._data.clear()
            self._event_name = b""
            if name == b"error" and event:
                return b'{"error":%s}' % (event if event.startswith(b"{") else _json_string(event))
            return None if name in _KEEP_ALIVES else event
        field, _, value = line.partition(b":")
        if field in _DATA_FIELDS or field == b"error":  # older llama.cpp has an `error:` field
            self._data += value + b"\n"
        if field in (b"event", b"error"):
            self._event_name = value.strip() if field == b"event" else field
        return None


def _json_string(text: bytes) -> bytes:
    return msgspec.json.encode(text.decode(errors="replace"))
