"""How long a probe's request should take to get its first output. No I/O and no clock.

The requests of a dataset differ in size by orders of magnitude, so waits are kept per unit of size.
A reply that was itself overdue says nothing of what is usual: after one freeze, the next would go
unnoticed. It counts only if the request after it is overdue too, and the server is thus just slow.
"""

import math

# A reply is far overdue after this many times the expected wait, and never sooner than that.
OVERDUE_WAITS, OVERDUE_SECONDS = 5, 10.0
REQUESTS = 100  # the expected wait is the longest of the last one to two times this many


class UsualWait:
    """Learns from a probe's successful requests."""

    def __init__(self) -> None:
        # Each of these is for the previous requests, and for the latest ones.
        self._waits_per_size = [0.0, 0.0]
        self._smallest_sizes = [math.inf, math.inf]
        self._requests = 0
        self._overdue_at: float | None = None  # when the overdue replies in a row began to come

    def expected(self, size: float) -> float | None:
        """None before the first success. No request is expected to beat the smallest one."""
        if not self._requests:
            return None
        return max(self._waits_per_size) * max(size, min(self._smallest_sizes))

    def add(self, wait: float, size: float, started: float, ended: float) -> None:
        expected = self.expected(size)
        if expected is None or wait <= max(OVERDUE_SECONDS, OVERDUE_WAITS * expected):
            self._overdue_at = None
        elif self._overdue_at is None or started < self._overdue_at:
            self._overdue_at = ended if self._overdue_at is None else self._overdue_at
            return
        self._requests += 1
        waits, sizes = self._waits_per_size, self._smallest_sizes
        if self._requests % REQUESTS == 0:
            waits[:], sizes[:] = (waits[1], 0.0), (sizes[1], math.inf)
        waits[1], sizes[1] = max(waits[1], wait / size), min(sizes[1], size)
