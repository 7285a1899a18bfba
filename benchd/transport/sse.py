"""Server-sent events: bytes in, each event's data out."""

import msgspec

from benchd.core.record import Outcome
from benchd.transport.failure import Failure

MAX_EVENT_BYTES = 4 << 20
MAX_IDLE_LINES = 100_000  # with no event: half a day of keep-alives, one a second
_LF, _CR = b"\n\r"
_KEEP_ALIVES = (b"ping", b"keepalive", b"keep-alive", b"heartbeat")
_DATA_FIELDS = (b"data", b"\xef\xbb\xbfdata")  # a stream may open with a byte-order mark


class EventParser:
    __slots__ = ("_after_cr", "_between_events", "_data", "_idle", "_line", "_name")

    def __init__(self) -> None:
        self._line = bytearray()  # the start of a line that has not ended yet
        self._data = bytearray()  # the open event's data lines, each with a newline
        self._name = b""
        self._idle = 0  # lines since the last event
        self._after_cr = False
        self._between_events = True

    def feed(self, chunk: bytes) -> list[bytes]:
        # Nearly every chunk is one whole event.
        if self._between_events and chunk.endswith(b"}\n\n") and chunk.startswith(b"data: {"):
            whole = chunk[6:-2]
            if _LF not in whole and _CR not in whole:
                return [whole]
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
            self._idle += 1
            if event := self._take(line):
                events.append(event)
                self._idle = 0
            elif self._idle > MAX_IDLE_LINES:
                message = f"the stream is over the limit of {MAX_IDLE_LINES:,} lines with no event"
                raise Failure(Outcome.BAD_STREAM, message)
        self._between_events = not (self._line or self._idle or self._after_cr)
        if len(self._line) + len(self._data) > MAX_EVENT_BYTES:
            message = f"an event is over the limit of {MAX_EVENT_BYTES >> 20} MiB"
            raise Failure(Outcome.BAD_STREAM, message)
        return events

    def finish(self) -> list[bytes]:
        """The last event, if the body ended without the blank line after it."""
        self._after_cr = False
        return self.feed(b"\n\n")

    def _take(self, line: bytes) -> bytes | None:
        if not line:
            event, name = bytes(self._data).strip(), self._name
            self._data.clear()
            self._name = b""
            if name == b"error" and event:
                return b'{"error":%s}' % (event if event.startswith(b"{") else _quoted(event))
            return None if name in _KEEP_ALIVES else event
        field, _, value = line.partition(b":")
        if field in _DATA_FIELDS or field == b"error":  # older llama.cpp has an `error:` field
            self._data += value + b"\n"
        if field in (b"event", b"error"):
            self._name = value.strip() if field == b"event" else field
        return None


def _quoted(text: bytes) -> bytes:
    return msgspec.json.encode(text.decode(errors="replace"))
