"""Under heavy load, leaves the middle of most streams in the kernel, to be read in a few pieces.

TTFT, TPOT and duration need the times of only the first output, the last output and the end. So
after its first output a stream may be *deferred*: its socket's low-water mark (SO_RCVLOWAT) is set
to the bytes that are expected up to a few tokens before the end. Its last tokens are then read as
they come. Since that counts bytes and not time, a stall or a change of pace does no harm. The mark
is at most MOST_UNREAD_BYTES, far less than a socket holds, and Linux reports a socket as readable
anyway once its buffer is nearly full. So a deferred stream never makes the server wait.

The gaps between chunks then come from a random sample of the streams. A stream is drawn when its
first output arrives, before any of its gaps is known, and its weight is one over its chance. The
first `timed_first` streams are all timed, so that a short run has enough of them.

A stream that ends early never reaches its mark. It is found by the read that each deferred stream
gets every READ_EVERY seconds, and is a *miss*: the kernel has the time of its end, but not of its
last output. So streams are deferred only while they are trusted to run to the length asked for.
Any that does not withdraws the trust until many in a row have, and more of them each time.
"""

import asyncio
import collections
import socket
from time import monotonic
from typing import Protocol

from benchd.core.randomness import UNSEEDED
from benchd.transport.timing import Timing
from benchd.transport.tuning import TransportTuning

READ_EVERY, TIMER_STEP, LONGEST_TURN = 1.0, 0.05, 0.0005  # seconds
MOST_UNREAD_BYTES = 32 << 10
LEAST_TOKENS = 8  # a shorter stream has no middle to speak of
LAST_TOKENS = 2  # a stream with no more than these to come is read chunk by chunk
SAMPLED_AT_ONCE, MOST_WEIGHT = 2, 64
FIRST_TRUST_AFTER, TRUST_FACTOR, LONGEST_TRUST_AFTER = 16, 8, 8192  # streams in a row
# The share of the expected bytes that a stream is woken at. Chunks of one token are nearly all of
# a size. A server that puts several tokens into one may put more into the next. Until a stream has
# shown its own bytes for each token, it goes by the previous stream's.
STEADY_SHARE, UNSTEADY_SHARE, BORROWED_SHARE = 0.98, 0.5, 0.9
SMALLEST_LIKELY_TOKEN_BYTES = 32


class Countable(Protocol):
    def tokens_left(self) -> int | None:
        """Of those that were asked for. None if that cannot be told."""


class Stream(Countable, Protocol):
    """A reply that is being received, and has had its first output."""

    sock: socket.socket
    timing: Timing
    bytes_read: int

    def chunks(self) -> int:
        """Of output, so far."""

    def read(self) -> object:
        """Reads what has arrived, and calls `DeferredStream.was_read` if it is deferred."""

    def read_every_chunk(self) -> None:
        """It is no longer deferred."""


class Deferral:
    """Decides which streams of one client are deferred, and reads those now and then."""

    def __init__(self, tuning: TransportTuning, timeout: float, trusted: bool) -> None:
        """`trusted` is for a server that is known to generate as many tokens as are asked for."""
        self.timeout = timeout
        self.open_requests = 0  # which the client keeps current
        self.token_bytes: float = SMALLEST_LIKELY_TOKEN_BYTES  # that the last stream could rely on
        self._tuning = tuning
        self._streams_seen = 0
        self._trust_after = FIRST_TRUST_AFTER
        self._full_length_in_a_row = FIRST_TRUST_AFTER if trusted else 0
        self._reads: collections.deque[tuple[float, DeferredStream]] | None = None

    @property
    def is_trusted(self) -> bool:
        return self._full_length_in_a_row >= self._trust_after

    def take(self, stream: Stream) -> "DeferredStream | None":
        """Defers the stream or leaves it alone, and sets the weight of its gaps."""
        self._streams_seen += 1
        if (
            self.open_requests < self._tuning.defer_from_requests
            or self._streams_seen <= self._tuning.timed_first
            or not self.is_trusted
            or (left := stream.tokens_left() or 0) < LEAST_TOKENS
        ):
            return None
        weight = min(max(self.open_requests // SAMPLED_AT_ONCE, 2), MOST_WEIGHT)
        is_sampled = UNSEEDED.random() * weight < 1
        stream.timing.gap_weight = weight if is_sampled else 0
        if is_sampled:
            return None
        deferred = DeferredStream(self, stream, left)
        if self._reads is None:
            self._reads = collections.deque()
            asyncio.get_running_loop().call_later(READ_EVERY, self._read_due)
        self._reads.append((monotonic() + READ_EVERY, deferred))
        return deferred

    def note_ending(self, as_expected: bool) -> None:
        """Takes every stream that could have been deferred, whether or not it was."""
        if as_expected:
            self._full_length_in_a_row += 1
            return
        if self.is_trusted and self._reads:
            self._trust_after = min(self._trust_after * TRUST_FACTOR, LONGEST_TRUST_AFTER)
        self._full_length_in_a_row = 0

    def _read_due(self) -> None:
        reads, now = self._reads, monotonic()
        assert reads is not None
        while reads and reads[0][0] <= now and monotonic() < now + LONGEST_TURN:
            _, deferred = reads.popleft()
            if deferred.stream:
                deferred.stream.read()
                reads.append((now + READ_EVERY, deferred))
        if reads:
            wait = max(reads[0][0] - now, TIMER_STEP) if reads[0][0] > now else 0
            asyncio.get_running_loop().call_later(wait, self._read_due)
        else:
            self._reads = None


class DeferredStream:
    """Keeps one socket's low-water mark at the bytes that may be left unread."""

    __slots__ = (
        "_bytes_at_first",
        "_bytes_at_mark",
        "_chunks_at_first",
        "_deferral",
        "_left_at_first",
        "stream",
    )

    def __init__(self, deferral: Deferral, stream: Stream, tokens_left: int) -> None:
        self.stream: Stream | None = stream  # None once it is released
        self._deferral = deferral
        self._bytes_at_first, self._left_at_first = stream.bytes_read, tokens_left
        self._chunks_at_first, self._bytes_at_mark = stream.chunks(), 0

    def was_read(self) -> None:
        """Moves the mark, or releases the stream if its end or its timeout is near."""
        stream, deferral = self.stream, self._deferral
        assert stream is not None
        left, timing = stream.tokens_left() or 0, stream.timing
        seconds_left = timing.started + deferral.timeout - monotonic()
        is_safe = deferral.is_trusted and timing.kernel and seconds_left > 1.5 * READ_EVERY
        if left <= LAST_TOKENS or not is_safe:
            self._release(stream)
            stream.read_every_chunk()
            return
        token_bytes, tokens = BORROWED_SHARE * deferral.token_bytes, self._left_at_first - left
        if tokens > 0:
            is_steady = tokens == stream.chunks() - self._chunks_at_first
            share = STEADY_SHARE if is_steady else UNSTEADY_SHARE
            token_bytes = share * (stream.bytes_read - self._bytes_at_first) / tokens
            deferral.token_bytes = token_bytes
        # The last token but one is to pass the mark.
        mark = int(min((left - 1.1) * token_bytes, MOST_UNREAD_BYTES))
        stream.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, mark)
        self._bytes_at_mark = stream.bytes_read + mark

    def has_ended(self) -> None:
        """If it had its full length and passed its mark, it was read as promptly as any other."""
        if stream := self.stream:
            is_short = stream.bytes_read < self._bytes_at_mark or not is_full_length(stream)
            stream.timing.missed_last_output = is_short
            self._release(stream)

    def _release(self, stream: Stream) -> None:
        stream.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)
        self.stream = None


def is_full_length(reply: Countable) -> bool:
    """The last token may have no text, and so no chunk."""
    left = reply.tokens_left()
    return left is not None and left <= 1
