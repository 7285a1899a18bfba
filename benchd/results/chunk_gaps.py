"""Counts the gaps between the chunks of a run's streams. No I/O.

Under heavy load only a random sample of streams has every chunk timed, and the chance of being in
it changes with the load. So each gap counts as many times as there are streams that its own stands
for (Horvitz and Thompson's weighting). Otherwise the lightest part of a run would outweigh the
rest. What was really measured is counted apart, since that is what users are told.
"""

from benchd.core.record import Detail, Record
from benchd.core.runs import ChunkGaps
from benchd.results.histogram import Histogram
from benchd.results.schema import Run
from benchd.results.windows import WINDOW_RATIO

CHUNK_GAP = "chunk_gap_seconds"


class GapCounts:
    def __init__(self) -> None:
        self._histogram = Histogram(WINDOW_RATIO)
        self._gaps = self._timed_streams = self._streams = self._missed = 0

    def add(self, record: Record, detail: Detail) -> None:
        """For a request that had more than one token, and so could have gaps."""
        if not (record.stream and record.outcome.timed):
            return
        self._streams += 1
        self._missed += detail.ended_unread
        if detail.gap_weight:
            self._timed_streams += 1
            self._gaps += len(detail.chunk_gaps)
            self._histogram.add_all(detail.chunk_gaps, detail.gap_weight)

    def add_run(self, run: Run) -> None:
        self._gaps += run.chunk_gap_count
        self._timed_streams += run.chunk_gap_streams
        self._streams += run.streams
        self._missed += run.missed_streams
        if CHUNK_GAP in run.histograms:
            self._histogram.merge(Histogram.restored(run.histograms[CHUNK_GAP]))

    def stored(self) -> ChunkGaps | None:
        histogram = self._histogram.stored() if self._histogram.count else None
        if not (histogram or self._streams):
            return None
        return ChunkGaps(self._timed_streams, histogram, self._gaps, self._streams, self._missed)
