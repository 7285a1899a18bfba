"""Whether a level has settled: its last three windows of time agree. Pure."""

from benchd.core.record import Record

AGREEING_WINDOWS = 3


class _Window:
    def __init__(self) -> None:
        self.requests = self.timed = 0
        self.seconds = 0.0


class Stability:
    def __init__(self, within: float, judge_throughput: bool) -> None:
        """At a rate, throughput follows the chance of the arrivals, and only latency can tell."""
        self._within, self._judge_throughput = within, judge_throughput
        self._windows = [_Window()]

    def add(self, record: Record) -> None:
        window = self._windows[-1]
        window.requests += not record.outcome.failed
        if record.outcome.timed and record.duration_seconds is not None:
            window.timed += 1
            window.seconds += record.duration_seconds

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
