"""Decides how much of one deferred stream may wait unread, and sets its low-water mark to that.

The mark (SO_RCVLOWAT) must be passed before the last output comes. How close to the end it can lie
depends on whether the server is *steady*, which is to send each token as one uncompressed chunk in
one packet:

- A steady server's chunks are nearly all of a size, so the mark is aimed at the last token but one.
- Any other may put more tokens into its next chunk. Or it may hold its packets back until earlier
  ones are acknowledged (Nagle's algorithm), which takes up to 40 ms longer on a socket that is not
  read. Its mark is half of what is to come, and its last LOOSE_SECONDS are read as they come.

A server counts as steady once many reads in a row have found it so.

A read has only the time of its last packet. So the last output keeps its own time only if it comes
after the stream's release, or if output passed the mark, which makes the read as prompt as any.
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
SMALLEST_LIKELY_TOKEN_BYTES = 16  # of a compressed stream
LONGEST_BURST_GAP = 0.001  # seconds; at least the BURST_GAP of load/pace.py
LONGEST_KERNEL_TICK = 0.01  # seconds
# tcpi_last_data_recv (milliseconds ago) and tcpi_data_segs_in, in Linux's struct tcp_info
_TCP_INFO = struct.Struct("@52xI96xI")


class Stream(Protocol):
    """A reply that is being received, and has had its first output."""

    sock: socket.socket
    timing: Timing
    bytes_read: int

    @property
    def is_compressed(self) -> bool: ...

    def chunks(self) -> int:
        """Of output, so far."""

    def tokens_left(self) -> int | None:
        """Of those that were asked for. None if that cannot be told."""

    def bytes_after_output(self) -> int:
        """At most how many of the bytes that were read came after the last output."""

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

    __slots__ = ("_bytes_at_mark", "_first", "_habits", "_may_burst", "release_at", "stream")

    def __init__(
        self, stream: Stream, habits: StreamHabits, release_at: float, may_burst: bool
    ) -> None:
        """It is released by the first read after the monotonic time `release_at`.

        If it `may_burst`, it gets no mark until the chunks that open it have slowed down.
        """
        self.stream: Stream | None = stream  # None once it is released
        self._habits, self.release_at, self._may_burst = habits, release_at, may_burst
        self._first, self._bytes_at_mark = _progress(stream), 0

    def was_read(self, has_ended: bool = False) -> None:
        """Moves the mark, or releases the stream."""
        stream, habits = self.stream, self._habits
        assert stream is not None
        first_left, first_chunks, first_packets, first_bytes, first_time = self._first
        has_more = stream.bytes_read > first_bytes
        left, chunks, packets, size, time = _progress(stream) if has_more else self._first
        tokens, chunks, packets = first_left - left, chunks - first_chunks, packets - first_packets
        may_wait = not has_ended and stream.timing.kernel and monotonic() < self.release_at
        if self._may_burst:
            if may_wait and time - first_time <= LONGEST_BURST_GAP * chunks:
                return
            self._may_burst = False
        is_steady = packets >= tokens == chunks and not stream.is_compressed
        if tokens > 0:
            habits.note(tokens, size - first_bytes, time - first_time, is_steady)
        share = 1.0 if tokens > 0 else BORROWED_SHARE
        if may_wait and (mark := int(min(share * habits.unread_bytes(left), MOST_UNREAD_BYTES))):
            stream.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, mark)
            self._bytes_at_mark = size + mark
            return
        if packets > tokens:  # what follows the output may have come later, and passed the mark
            size -= stream.bytes_after_output()
        was_prompt = not self._bytes_at_mark or (is_steady and size >= self._bytes_at_mark)
        if has_ended and not was_prompt:
            self._correct_for_close(stream)
        stream.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)
        self.stream = None
        stream.read_every_chunk(0 if was_prompt else stream.chunks())

    def _correct_for_close(self, stream: Stream) -> None:
        """Linux gives the time of a connection's close to the bytes that were waiting then.

        It also knows when the last bytes came, though only to one tick of its clock.
        """
        milliseconds_ago, _ = _tcp_info(stream.sock)
        last_bytes_at = monotonic() - milliseconds_ago / 1000
        if (stream.timing.received or 0.0) > last_bytes_at + LONGEST_KERNEL_TICK:
            *_, first_time = self._first
            stream.timing.received = max(last_bytes_at, first_time)


def _progress(stream: Stream) -> tuple[int, int, int, int, float]:
    """The tokens left; the chunks, packets and bytes so far; and when the last of them came."""
    left, time = stream.tokens_left() or 0, stream.timing.received or 0.0
    return left, stream.chunks(), _tcp_info(stream.sock)[1], stream.bytes_read, time


def _tcp_info(sock: socket.socket) -> tuple[int, ...]:
    info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    return _TCP_INFO.unpack(info.ljust(_TCP_INFO.size, b"\0"))  # an old kernel's is shorter
