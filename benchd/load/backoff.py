"""How long to stop sending to a server that reports overload. No I/O.

The wait starts at FIRST_WAIT seconds and doubles with each refusal, up to MAX_WAIT. It is shortened
at random by up to JITTER of its length. If the server sends Retry-After, that is used instead,
within the same bounds. A success resets the doubling.

Requests that were already in flight at the last refusal belong to the same overload. They neither
double the wait nor reset it, but their Retry-After can extend it.
"""

import math
import random

from benchd.core.randomness import UNSEEDED

FIRST_WAIT, MAX_WAIT = 0.25, 60.0
JITTER = 0.25  # so that several daemons do not come back together


class Backoff:
    """The back-off of one target. No request should start before the monotonic time `until`."""

    def __init__(self, rng: random.Random | None = None, longest: float = MAX_WAIT) -> None:
        self._longest = longest
        self.until = self._refused_at = -math.inf
        self._wait = 0.0
        self._rng = rng or UNSEEDED

    def refused(self, started: float, now: float, asked: float | None) -> None:
        """Notes that the request that began at `started` was refused as overload.

        `asked` is the server's Retry-After in seconds, if it sent one.
        """
        wait = asked or 0.0
        if started >= self._refused_at:
            self._refused_at = now
            self._wait = min(max(2 * self._wait, FIRST_WAIT), self._longest)
            jittered = self._wait * self._rng.uniform(1 - JITTER, 1)
            wait = jittered if asked is None else max(asked, FIRST_WAIT)
        self.until = min(max(self.until, now + wait), self._refused_at + self._longest)

    def served(self, started: float) -> None:
        """Notes that the request that began at `started` was served."""
        if started >= self._refused_at:
            self._wait = 0.0
