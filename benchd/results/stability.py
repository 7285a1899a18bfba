"""Whether a level has settled: its last three windows of time agree. No I/O."""

from benchd.core.record import Record
from benchd.core.runs import AGREEING_WINDOWS
from benchd.core.signals import DURATION


class _Window:
    def __init__(self) -> None:
        self.requests = self.timed = 0
        self.seconds = 0.0

    def add(self, record: Record) -> None:
        self.requests += not record.outcome.failed
        if (seconds := DURATION.read(record)) is not None:
            self.timed += 1
            self.seconds += seconds


class Stability:
    """Compares the mean duration, and the throughput, of consecutive windows of time."""

    def __init__(self, within: float, judge_throughput: bool) -> None:
        """In an open loop, throughput only mirrors the random arrivals, so it is not judged."""
        self._within, self._judge_throughput = within, judge_throughput
        self._windows = [_Window()]

    def add(self, record: Record) -> None:
        self._windows[-1].add(record)

    def close_window(self) -> bool:
        """Returns whether it is stable now."""
        closed = self._windows[-AGREEING_WINDOWS:]
        self._windows = [*closed, _Window()]
        if len(closed) < AGREEING_WINDOWS or not all(w.requests and w.timed for w in closed):
            return False
        figures = [[w.seconds / w.timed for w in closed]]
        if self._judge_throughput:
            figures.append([w.requests for w in closed])
        return all(max(values) <= (1 + self._within) * min(values) for values in figures)
