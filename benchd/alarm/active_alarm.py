"""An alarm, from when it is raised until it clears."""

import math
import statistics

from msgspec import Struct

from benchd.alarm.baseline import SUSTAINED_SPAN
from benchd.alarm.blocks import Block
from benchd.alarm.diagnosis import UNKNOWN_CAUSE
from benchd.alarm.noise import RunningMean

EXCESS_MEMORY_BLOCKS = 240


class Alarm(Struct):
    """An active regression of one signal of one probe."""

    raised_at: float
    onset: float  # the estimated start of the slowdown
    ratio: float  # the latency divided by the baseline
    in_tail: bool  # whether the tail share raised it, because only a minority of requests is slow
    mean_excess: RunningMean  # since the onset: of the tail share if `in_tail`, or of log latency
    intermittent: bool = False  # the slowdown comes and goes, so the alarm must clear slowly
    repeated: bool = False  # another alarm cleared within the day before this one
    cause: str = UNKNOWN_CAUSE
    since: str | None = None  # the change of the server that it followed, such as "version 2"
    evidence: list[str] = []

    def mark_repeated(self, returned_quickly: bool) -> None:
        """An alarm that returns quickly after it cleared is also intermittent."""
        self.repeated = True
        if returned_quickly:
            self.intermittent = True

    def update_ratio(self, recent: list[Block], baseline_log_latency: float) -> None:
        """Measures the ratio over the last blocks since the onset."""
        slow = [block for block in recent[-SUSTAINED_SPAN:] if block.start >= self.onset]
        if not slow:  # the clock was set back
            slow = recent[-1:]
        if self.in_tail or self.intermittent:  # a median would hide the slow part
            log_latency = statistics.fmean(block.mean_log_latency for block in slow)
        else:
            log_latency = statistics.median(block.log_latency for block in slow)
        self.ratio = math.exp(log_latency - baseline_log_latency)

    def add_excess(self, excess: float) -> None:
        """Adds one block's excess over the baseline to `mean_excess`."""
        self.mean_excess.add(excess, EXCESS_MEMORY_BLOCKS)

    def explain(self, cause: str, evidence: list[str], server_change: str | None) -> None:
        """Takes a diagnosis. The first change of the server that is named for it stays."""
        self.cause, self.evidence = cause, evidence
        if self.in_tail:
            points = f"{100 * self.mean_excess.value:.0f} percentage points"
            tail = f"the share of requests that take over twice the median: up by {points}"
            self.evidence = [tail, *evidence]
        self.since = self.since or server_change
