"""Whether a level has settled: its last three windows of time agree. No I/O."""

from collections.abc import Sequence

from benchd.core.record import Record
from benchd.core.runs import AGREEING_WINDOWS
from benchd.core.signals import DURATION

# Seconds of duration for each second. Waits grow by this if a tenth of the load is not served.
BACKLOG_GROWTH = 0.1


class _Window:
    def __init__(self) -> None:
        self.ended = self.requests = self.timed = 0
        self.seconds = 0.0

    def add(self, record: Record) -> None:
        self.ended += 1
        self.requests += not record.outcome.failed
        if (seconds := DURATION.read(record)) is not None:
            self.timed += 1
            self.seconds += seconds


class Stability:
    """Compares the mean duration, and the throughput, of consecutive windows of time."""

    def __init__(self, within: float, window_seconds: float, is_open_loop: bool) -> None:
        self._within, self._window_seconds = within, window_seconds
        self._is_open_loop = is_open_loop
        self._windows = [_Window()]

    def add(self, record: Record) -> None:
        self._windows[-1].add(record)

    def close_window(self) -> bool:
        """Returns whether it is stable now."""
        closed = self._windows[-AGREEING_WINDOWS:]
        self._windows = [*closed, _Window()]
        if len(closed) < AGREEING_WINDOWS or not all(w.requests and w.timed for w in closed):
            return False
        durations = [w.seconds / w.timed for w in closed]
        if not self._is_open_loop:
            return self._agree(durations) and self._agree([w.requests for w in closed])
        # Throughput only mirrors the random arrivals. And a backlog that grows steadily would
        # sooner or later agree to within any percentage.
        growth = (durations[-1] - durations[0]) / ((AGREEING_WINDOWS - 1) * self._window_seconds)
        return self._agree(durations) and growth <= BACKLOG_GROWTH

    def _agree(self, values: Sequence[float]) -> bool:
        return max(values) <= (1 + self._within) * min(values)

    def serving_seconds(self, started: int) -> float:
        """How long the server takes, at its pace in the stable windows, for so many requests.

        The wait for the last of them to end is no part of that, however long it is.
        """
        ended = sum(window.ended for window in self._windows[:AGREEING_WINDOWS])
        return AGREEING_WINDOWS * self._window_seconds * max(1.0, started / ended)
