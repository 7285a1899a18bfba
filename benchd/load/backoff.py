"""How long to leave alone a server that says it is overloaded. Pure."""

import math
import random

FIRST_WAIT, MAX_WAIT = 0.25, 60.0
JITTER = 0.25  # so that several daemons do not come back together


class Backoff:
    def __init__(self, rng: random.Random | None = None, longest: float = MAX_WAIT) -> None:
        self._longest = longest
        self.until = self._since = -math.inf
        self._wait = 0.0
        self._rng = rng or random.Random()

    def refused(self, started: float, now: float, asked: float | None) -> None:
        """`asked` is its Retry-After. Requests that were already under way double nothing."""
        wait = asked or 0.0
        if started >= self._since:
            self._since, self._wait = now, min(max(2 * self._wait, FIRST_WAIT), self._longest)
            own = self._wait * self._rng.uniform(1 - JITTER, 1)
            wait = own if asked is None else max(asked, FIRST_WAIT)
        self.until = min(max(self.until, now + wait), self._since + self._longest)

    def served(self, started: float) -> None:
        if started >= self._since:
            self._wait = 0.0
