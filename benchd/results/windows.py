"""Cuts a run into windows of requests that ended one after another, in bounded memory. No I/O."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from benchd.core.stored_histogram import StoredHistogram
from benchd.results.histogram import Histogram, latency
from benchd.results.request_batch import BATCH_REQUESTS, SIGNAL_FIELDS, SIGNAL_KEYS, RequestBatch
from benchd.results.schema import Window

# Windows double in size whenever there are this many, so 100 requests or more make 20 to 40.
MAX_WINDOWS, FIRST_WINDOW_REQUESTS = 40, 5
WINDOW_RATIO = 1.005

_new_histogram = functools.partial(Histogram, WINDOW_RATIO)


class OpenWindow:
    """A `Window` that can still be filled, until it has `size` requests, or be merged.

    A small one keeps its latencies as they are. That takes no more memory than its histograms
    would, and makes it quick to merge.
    """

    __slots__ = (
        "end",
        "failed",
        "good",
        "histograms",
        "output_tokens",
        "requests",
        "size",
        "uncounted",
    )

    def __init__(self, size: int) -> None:
        self.size, self.end = size, 0.0
        self.requests = self.good = self.failed = self.output_tokens = 0
        self.histograms = defaultdict[str, Histogram](_new_histogram)
        self.uncounted = RequestBatch()

    @classmethod
    def restored(cls, stored: Window, offset: float) -> "OpenWindow":
        window = cls(stored.requests)
        window.end, window.output_tokens = stored.end_seconds + offset, stored.output_tokens
        window.requests, window.good, window.failed = stored.requests, stored.good, stored.failed
        for name in SIGNAL_KEYS & stored.histograms.keys():
            window.histograms[name].merge(Histogram.restored(stored.histograms[name]))
        return window

    def add(self, requests: RequestBatch) -> None:
        self.end = requests.last_end
        self.requests += len(requests)
        self.good += requests.good_requests
        self.failed += len(requests) - requests.ok_requests
        self.output_tokens += requests.output_tokens
        self.uncounted.extend(requests)
        self._count_if_large()

    def extended(self, later: "OpenWindow") -> "OpenWindow":
        self.end = later.end
        self.requests += later.requests
        self.good += later.good
        self.failed += later.failed
        self.output_tokens += later.output_tokens
        for name, histogram in later.histograms.items():
            self.histograms[name].merge(histogram)
        self.uncounted.extend(later.uncounted)
        self._count_if_large()
        return self

    def _count_if_large(self) -> None:
        if self.requests >= BATCH_REQUESTS:
            for key, values in self.uncounted.latencies(SIGNAL_FIELDS).items():
                self.histograms[key].add_all(values)
            self.uncounted = RequestBatch()

    def stored(self) -> Window:
        if self.uncounted:
            histograms = self.uncounted.histograms(SIGNAL_FIELDS, WINDOW_RATIO)
        else:
            histograms = self._counted(SIGNAL_KEYS)
        return self._window(histograms, kept=histograms)

    def plotted(self, fields: Sequence[str]) -> Window:
        """With the figures of only those SIGNAL_FIELDS, and with no histogram."""
        if self.uncounted:
            histograms = self.uncounted.histogram_views(fields, WINDOW_RATIO, by_turn=False)
        else:
            histograms = self._counted(fields)
        return self._window(histograms, kept={})

    def _counted(self, keys: Sequence[str]) -> dict[str, StoredHistogram]:
        return {key: self.histograms[key].stored() for key in keys if key in self.histograms}

    def _window(
        self, filled: dict[str, StoredHistogram], kept: dict[str, StoredHistogram]
    ) -> Window:
        return Window(
            end_seconds=round(self.end, 6),
            requests=self.requests,
            good=self.good,
            failed=self.failed,
            output_tokens=self.output_tokens,
            histograms=kept,
            **{name: latency(filled[name]) for name in SIGNAL_FIELDS if name in filled},
        )


class Windows:
    """The windows of one run.

    When their size doubles, the existing ones are merged in pairs. Merging all at once would hold
    the event loop of a live run, so one pair is merged for each window that opens.
    """

    def __init__(self) -> None:
        self._windows: list[OpenWindow] = []
        self._size = FIRST_WINDOW_REQUESTS
        self._unmerged = 0  # pairs of half the size, which end the first half once they are merged

    @classmethod
    def of_shards(cls, shards: Iterable[tuple[Sequence[Window], float]]) -> "Windows":
        """Each shard has its windows, and the seconds by which it began after the first shard."""
        parts = [OpenWindow.restored(each, offset) for own, offset in shards for each in own]
        parts.sort(key=lambda window: window.end)
        whole, step = cls(), math.ceil(len(parts) / MAX_WINDOWS) or 1
        whole._windows = [
            functools.reduce(OpenWindow.extended, parts[start : start + step])
            for start in range(0, len(parts), step)
        ]
        return whole

    def add(self, requests: RequestBatch) -> None:
        if not self._windows:
            # Small windows are the same whether they were merged or opened at their final size.
            while self._size < BATCH_REQUESTS and len(requests) > MAX_WINDOWS * self._size:
                self._size *= 2
        taken, count = 0, len(requests)
        while taken < count:
            if not self._windows or self._windows[-1].requests == self._windows[-1].size:
                self._open()
            last = self._windows[-1]
            room = last.size - last.requests
            last.add(requests.rows(taken, taken + room))
            taken += room

    def _open(self) -> None:
        if len(self._windows) == MAX_WINDOWS and not self._unmerged:
            self._size, self._unmerged = 2 * self._size, MAX_WINDOWS // 2
        if self._unmerged:
            self._merge_pair()
        self._windows.append(OpenWindow(self._size))

    def _merge_pair(self) -> None:
        first = MAX_WINDOWS // 2 - self._unmerged
        self._windows[first].extended(self._windows.pop(first + 1))
        self._unmerged -= 1

    def shift_times(self, seconds: float) -> None:
        for window in self._windows:
            window.end += seconds

    def stored(self) -> list[Window]:
        return [window.stored() for window in self._merged()]

    def plotted(self, fields: Sequence[str]) -> list[Window]:
        return [window.plotted(fields) for window in self._merged()]

    def _merged(self) -> list[OpenWindow]:
        while self._unmerged:
            self._merge_pair()
        return self._windows
