"""Under heavy load, leaves the middle of most streams in the kernel, to be read in a few pieces.

TTFT, TPOT and duration need the times of only the first output, the last output and the end. So
after its first output a stream may be *deferred*: its socket is not readable until it holds the
bytes that are expected up to shortly before the end (see deferred_stream.py). Its last tokens are
then read as they come. Since that counts bytes and not time, a stall or a change of pace does no
harm. The bytes are far fewer than a socket holds, and Linux reports a socket as readable anyway
once its buffer is nearly full. So a deferred stream never makes the server wait to write.

The gaps between chunks then come from a random sample of the streams. A stream is drawn when its
first output arrives, before any of its gaps is known, and its weight is one over its chance. The
first `timed_first` streams are all timed, and then the chance falls gradually, so that a short run
does not rest on a few streams of great weight.

A stream that ends early never has those bytes. It is found by the read that each deferred stream
gets every READ_EVERY seconds. The kernel has the time of its end, but not of its last output. So
streams are deferred only while they are trusted to run to the length asked for. Any that does not
withdraws the trust until many in a row have, and more of them each time. So does
a stream that opens with a burst, which only the times of its chunks show. Until the first stream
has ended, each is therefore watched for one before it is left alone.
"""

import asyncio
from collections import deque
from time import monotonic

from benchd.core.randomness import UNSEEDED
from benchd.transport.deferred_stream import DeferredStream, Stream, StreamHabits
from benchd.transport.tuning import TransportTuning

READ_EVERY, TIMER_STEP, LONGEST_TURN = 1.0, 0.05, 0.0005  # seconds
USERS_READ_FACTOR = 4
LEAST_TOKENS = 8  # a shorter stream has no middle to speak of
SAMPLED_AT_ONCE, MOST_WEIGHT = 2, 64
LEAST_SAMPLE = 32  # the nth stream has a chance of at least this many in n
FIRST_TRUST_AFTER, TRUST_FACTOR, LONGEST_TRUST_AFTER = 16, 8, 8192  # streams in a row


class Deferral:
    """Decides which streams of one client are deferred, and reads those now and then."""

    _has_seen_ending = False

    def __init__(
        self, tuning: TransportTuning, timeout: float, trusted: bool, users_wait: bool = False
    ) -> None:
        """`trusted` is for a server that is known to generate as many tokens as are asked for.

        If `users_wait` for a stream's end to send again, noticing it late also lowers the load. So
        trust then takes longer, and streams are read more often.
        """
        self.open_requests = 0  # which the client keeps current
        self._tuning, self._timeout = tuning, timeout
        self._habits = StreamHabits()
        self._streams_seen = 0
        self._read_every = READ_EVERY / (USERS_READ_FACTOR if users_wait else 1)
        self._trust_after = FIRST_TRUST_AFTER * (TRUST_FACTOR if users_wait else 1)
        self._usual_in_a_row = self._trust_after if trusted else 0
        # When each stream is to be read next, soonest first. A light probe never needs it.
        self._reads: deque[tuple[float, DeferredStream]] | None = None
        self._timer: asyncio.TimerHandle | None = None

    @property
    def is_trusted(self) -> bool:
        return self._usual_in_a_row >= self._trust_after

    def take(self, stream: Stream) -> DeferredStream | None:
        """Defers the stream or leaves it alone, and sets the weight of its gaps."""
        self._streams_seen += 1
        if (
            self.open_requests < self._tuning.defer_from_requests
            or self._streams_seen <= self._tuning.timed_first
            or not self.is_trusted
            or not self._habits.unread_bytes(stream.tokens_left() or 0)
        ):
            return None
        one_in = min(self.open_requests // SAMPLED_AT_ONCE, self._streams_seen // LEAST_SAMPLE)
        weight = min(max(one_in, 2), MOST_WEIGHT)
        is_sampled = UNSEEDED.random() * weight < 1
        stream.timing.gap_weight = weight if is_sampled else 0
        if is_sampled:
            return None
        before_timeout = stream.timing.started + self._timeout - 1.5 * self._read_every
        deferred = DeferredStream(stream, self._habits, before_timeout, not self._has_seen_ending)
        if self._reads is None:
            self._reads = deque()
            self._read_after(self._read_every)
        self._reads.append((monotonic() + self._read_every, deferred))
        return deferred

    def note_ending(self, was_usual: bool, tpot: float | None = None) -> None:
        """Takes every stream that could have been deferred, and whether that was safe for it."""
        self._habits.token_seconds = tpot or self._habits.token_seconds
        self._has_seen_ending = True
        if was_usual:
            self._usual_in_a_row += 1
            return
        if self.is_trusted and self._reads:
            self._trust_after = min(self._trust_after * TRUST_FACTOR, LONGEST_TRUST_AFTER)
            # Others may have ended too, and their users are waiting.
            self._reads = deque((0.0, deferred) for _, deferred in self._reads)
            for _, deferred in self._reads:
                deferred.release_at = 0.0
            self._read_after(0)
        self._usual_in_a_row = 0

    def _read_after(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(seconds, self._read_due)

    def _read_due(self) -> None:
        reads, now, self._timer = self._reads, monotonic(), None
        assert reads is not None
        while reads and reads[0][0] <= now and monotonic() < now + LONGEST_TURN:
            _, deferred = reads.popleft()
            if deferred.stream:
                deferred.stream.read()
                reads.append((now + self._read_every, deferred))
        if reads:
            self._read_after(max(reads[0][0] - now, TIMER_STEP) if reads[0][0] > now else 0)
        else:
            self._reads = None
