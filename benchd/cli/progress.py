"""One line of progress on standard error. Drawing it must be too cheap to disturb a run."""

import math
import shutil
import sys
import time

from benchd.core.record import Outcome
from benchd.core.units import duration, number, percent
from benchd.experiment.bench import Progress
from benchd.results.schema import Run

LOG_EVERY = 5.0  # where there is no terminal to redraw


class ProgressLine:
    def __init__(self) -> None:
        self._terminal = sys.stderr.isatty()
        self._logged = time.monotonic()
        self._label = ""

    def __enter__(self) -> "ProgressLine":
        return self

    def __exit__(self, *_: object) -> None:
        self._draw("")

    def start(self, label: str) -> None:
        self._label = f"{label}: "
        self._draw(f"{self._label}starting...")

    def show(self, progress: Progress) -> None:
        self._draw(self._label + _text(progress))
        if not self._terminal and time.monotonic() - self._logged >= LOG_EVERY:
            self._log(_text(progress))

    def finish(self, outcome: Run | str) -> None:
        self._draw("")
        if isinstance(outcome, str):
            self._log(outcome)
        elif outcome.requests[Outcome.OK]:
            speed, ttft = (
                outcome.output_tokens_per_second,
                getattr(outcome.ttft_seconds, "p95", None),
            )
            self._log(
                f"{number(speed)} tokens/s, TTFT p95 {duration(ttft)}, "
                f"{percent(outcome.good_fraction)} good"
            )

    def _draw(self, text: str) -> None:
        if self._terminal:
            print(
                f"\r{text[: shutil.get_terminal_size().columns - 1]}\x1b[K",
                end="",
                file=sys.stderr,
                flush=True,
            )

    def _log(self, text: str) -> None:
        self._logged = time.monotonic()
        print(self._label + text, file=sys.stderr, flush=True)


def _text(progress: Progress) -> str:
    stage, extent, elapsed, in_flight, summary = progress
    if summary is None:
        return f"{stage}..."
    ended, ok = sum(summary.requests.values()), summary.requests[Outcome.OK]
    failed = sum(count for outcome, count in summary.requests.items() if outcome.failed)
    done = max(elapsed / (extent.duration or math.inf), ended / (extent.requests or math.inf))
    share = f" {min(1.0, done):4.0%}" if extent.duration or extent.requests else ""
    text = f"{stage}{share}  {elapsed:.0f} s  {ok:,} ok, {failed:,} failed"
    text += f", {in_flight:,} open"
    if (ttft := summary.histograms["ttft_seconds"]).count:
        text += f"  mean TTFT {duration(ttft.sum / ttft.count)}"
    return text
