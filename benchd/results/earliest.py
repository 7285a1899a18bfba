"""Keeps the latencies of the requests that started first, though records come as they end."""

import bisect
import math
from operator import itemgetter

from benchd.core.record import Record
from benchd.core.signals import SIGNALS, Signal, SignalName


class EarliestRequests:
    def __init__(self, count: int) -> None:
        self._count = count
        # Not the records themselves, which may each hold a prompt of megabytes.
        self._kept: list[tuple[float, dict[SignalName, float | None]]] = []
        # A request that starts later need not be added.
        self.started_before = math.inf if count else -math.inf

    def add(self, record: Record) -> None:
        if not record.outcome.timed or record.is_later_turn:
            return
        latencies = {name: signal.read(record) for name, signal in SIGNALS.items()}
        bisect.insort(self._kept, (record.time, latencies), key=itemgetter(0))
        if len(self._kept) > self._count:
            self.started_before, _ = self._kept.pop()

    def latencies(self, signal: Signal) -> list[float]:
        """In the order in which the requests started."""
        values = (latencies[signal.name] for _, latencies in self._kept)
        return [value for value in values if value is not None]
