"""Decides how much of one deferred stream may wait unread, and sets its low-water mark to that.

The mark (SO_RCVLOWAT) must be passed before the last output comes. How close to the end it can lie
depends on whether the server is *steady*, which is to send each token as one chunk in one packet:

- A steady server's chunks are nearly all of a size, so the mark is aimed at the last token but one.
- Any other may put more tokens into its next chunk. Or it may hold its packets back until earlier
  ones are acknowledged (Nagle's algorithm), which takes up to 40 ms longer on a socket that is not
  read. Its mark is half of what is to come, and its last LOOSE_SECONDS are read as they come.

A server counts as steady once many reads in a row have found it so.
"""

import socket
import struct
from time import monotonic
from typing import Protocol

from benchd.transport.timing import Timing

MOST_UNREAD_BYTES = 32 << 10
TIGHT_SHARE, TIGHT_TOKENS, TIGHT_SECONDS = 0.98, 2, 0.003
LOOSE_SHARE, LOOSE_TOKENS, LOOSE_SECONDS = 0.5, 6, 0.2
BORROWED_SHARE = 0.9  # for a stream that has yet to show its own bytes for each token
FIRST_STEADY_AFTER, STEADY_AGAIN_AFTER = 64, 1024  # reads in a row
TELLING_TOKENS = 32  # Linux acknowledges the first packets at once, which hides Nagle's algorithm
SMALLEST_LIKELY_TOKEN_BYTES = 32
_PACKETS_RECEIVED = struct.Struct("@152xI")  # tcpi_data_segs_in, in Linux's struct tcp_info


class Stream(Protocol):
    """A reply that is being received, and has had its first output."""

    sock: socket.socket
    timing: Timing
    bytes_read: int

    def chunks(self) -> int:
        """Of output, so far."""

    def tokens_left(self) -> int | None:
        """Of those that were asked for. None if that cannot be told."""

    def read(self) -> object:
        """Reads what has arrived, and calls `DeferredStream.was_read` if it is deferred."""

    def read_every_chunk(self, untimed_chunks: int) -> None:
        """It is no longer deferred. So many chunks, but the first, may lack their own times."""


class StreamHabits:
    """What the streams of one client have shown of their server."""

    def __init__(self) -> None:
        self.token_bytes: float = SMALLEST_LIKELY_TOKEN_BYTES
        self.token_seconds = 1.0
        self.reads_until_steady = FIRST_STEADY_AFTER

    def note(self, tokens: int, size: int, seconds: float, was_steady: bool) -> None:
        """Takes a stream's progress since its first output."""
        self.token_bytes, self.token_seconds = size / tokens, seconds / tokens
        if not was_steady:
            self.reads_until_steady = STEADY_AGAIN_AFTER
        elif self.reads_until_steady and tokens >= TELLING_TOKENS:
            self.reads_until_steady -= 1

    def unread_bytes(self, tokens_left: int) -> float:
        """How many may wait for a stream with that many tokens to come. 0 if none may."""
        seconds_left = tokens_left * self.token_seconds
        if self.reads_until_steady:
            is_near_end = tokens_left <= LOOSE_TOKENS or seconds_left < LOOSE_SECONDS
            return 0 if is_near_end else LOOSE_SHARE * tokens_left * self.token_bytes
        if tokens_left <= TIGHT_TOKENS or seconds_left < 2 * TIGHT_SECONDS:
            return 0
        spare_tokens = max(1.1, TIGHT_SECONDS / self.token_seconds)
        return TIGHT_SHARE * (tokens_left - spare_tokens) * self.token_bytes


class DeferredStream:
    """A stream from its first output until it is released, to be read chunk by chunk."""

    __slots__ = ("_bytes_at_mark", "_first", "_habits", "release_at", "stream")

    def __init__(self, stream: Stream, habits: StreamHabits, release_at: float) -> None:
        """It is released by the first read after the monotonic time `release_at`."""
        self.stream: Stream | None = stream  # None once it is released
        self._habits, self.release_at = habits, release_at
        self._first, self._bytes_at_mark = _progress(stream), 0

    def was_read(self, has_ended: bool = False) -> None:
        """Moves the mark, or releases the stream."""
        stream, habits = self.stream, self._habits
        assert stream is not None
        first_left, first_chunks, first_packets, first_bytes, first_time = self._first
        left, is_steady, share = first_left, True, BORROWED_SHARE
        if stream.bytes_read > first_bytes:
            left, chunks, packets, size, time = _progress(stream)
            if (tokens := first_left - left) > 0:
                is_steady, share = packets - first_packets >= tokens == chunks - first_chunks, 1.0
                habits.note(tokens, size - first_bytes, time - first_time, is_steady)
        mark = int(min(share * habits.unread_bytes(left), MOST_UNREAD_BYTES))
        if mark and not has_ended and stream.timing.kernel and monotonic() < self.release_at:
            stream.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, mark)
            self._bytes_at_mark = stream.bytes_read + mark
            return
        # If a steady stream's output passed the mark, it was read as promptly as any other.
        was_prompt = is_steady and left <= 0 and stream.bytes_read >= self._bytes_at_mark
        stream.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)
        self.stream = None
        stream.read_every_chunk(stream.chunks() if self._bytes_at_mark and not was_prompt else 0)


def _progress(stream: Stream) -> tuple[int, int, int, int, float]:
    """The tokens left; the chunks, packets and bytes so far; and when the last of them came."""
    size = _PACKETS_RECEIVED.size
    info = stream.sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, size)
    [packets] = _PACKETS_RECEIVED.unpack(info.ljust(size, b"\0"))  # an old kernel's is shorter
    left, time = stream.tokens_left() or 0, stream.timing.received or 0.0
    return left, stream.chunks(), packets, stream.bytes_read, time
