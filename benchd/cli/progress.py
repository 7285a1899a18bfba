"""One line of progress on standard error. Drawing it must be too cheap to disturb a run."""

import math
import shutil
import sys
import time

from benchd.config.duration import format_duration
from benchd.experiment.bench import Extent, Progress
from benchd.record import Outcome

LOG_EVERY = 5.0  # where there is no terminal to redraw


class ProgressLine:
    def __init__(self, extent: Extent) -> None:
        self._extent = extent
        self._terminal = sys.stderr.isatty()
        self._logged = time.monotonic()

    def show(self, progress: Progress) -> None:
        if self._terminal:
            text = self._text(progress)[: shutil.get_terminal_size().columns - 1]
            print(f"\r{text}\x1b[K", end="", file=sys.stderr, flush=True)
        elif time.monotonic() - self._logged >= LOG_EVERY:
            self._logged = time.monotonic()
            print(self._text(progress), file=sys.stderr, flush=True)

    def clear(self) -> None:
        if self._terminal:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    def _text(self, progress: Progress) -> str:
        stage, elapsed, in_flight, summary = progress
        if not elapsed:
            return f"{stage}..."
        ended, ok = sum(summary.requests.values()), summary.requests[Outcome.OK]
        by_time = elapsed / (self._extent.duration or math.inf)
        done = min(1.0, max(by_time, ended / (self._extent.requests or math.inf)))
        text = f"{stage} {done:4.0%}  {elapsed:.0f} s  {ok:,} ok, {ended - ok:,} failed"
        text += f", {in_flight:,} open"
        if (ttft := summary.histograms["ttft_seconds"]).count:
            text += f"  mean TTFT {format_duration(ttft.sum / ttft.count)}"
        return text
