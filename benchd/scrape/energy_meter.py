"""Turns one GPU's readings into a total that never falls or jumps. Pure."""

import statistics
from collections import deque
from typing import Any

from benchd.core.samples import GpuState
from benchd.scrape.gpu_metrics import Reading, throttles

MAX_WATTS = 10_000  # more than any GPU draws: such a step is a fault of the counter
SLOWEST_UPDATE = 60.0  # assumed until the counter has shown its own pace
LONGEST_INTEGRATION = 5.0
BUSY_UTILIZATION = 0.1


class EnergyMeter:
    def __init__(self, uuid: str) -> None:
        self._uuid = uuid
        self._total = 0.0
        self._idle: deque[float] = deque(maxlen=61)
        self.forget_source()

    def forget_source(self) -> None:
        """Another source has another counter. The total carries on."""
        self._counter: float | None = None
        self._moved_at = 0.0
        self._seen_to_move = False  # so that `_moved_at` is also when the value was true
        self._paces: deque[float] = deque(maxlen=5)
        self._power: tuple[float, float] | None = None
        self._mean_watts: float | None = None
        self._read_at = 0.0

    def read(self, reading: Reading, at: float, active_at: float) -> GpuState:
        """`active_at` is when the GPU was last known to have work."""
        gauges: dict[str, Any] = dict(reading.figures)
        counter, watts = gauges.pop("counter_joules", None), gauges.get("power_watts")
        step, after_outage = None, at - self._read_at > LONGEST_INTEGRATION
        self._read_at = at
        if counter is not None:
            step = self._count(counter, at, after_outage)
            if at - self._moved_at > self._patience():
                return GpuState(uuid=self._uuid, problem="its energy counter has stopped")
        elif watts is not None and self._counter is None:
            step = self._integrate(watts, at)
        if step:
            self._total += step[0]
            self._mean_watts = step[0] / step[1]
            self._learn_idle(watts, gauges.get("utilization_ratio"), at - step[1] > active_at)
        known = counter is not None or (watts is not None and self._counter is None)
        gauges.setdefault("power_watts", self._mean_watts if known else None)
        if (bits := gauges.pop("throttle_bits", None)) is not None:
            gauges["throttled"] = throttles(bits)
        return GpuState(
            uuid=self._uuid,
            energy_joules=self._total if known else None,
            step_joules=step[0] if step else None,
            step_seconds=step[1] if step else None,
            idle_watts=statistics.median(self._idle) if self._idle else None,
            problem=None if known else "it reports no energy",
            **gauges,
        )

    def _count(self, counter: float, at: float, after_outage: bool) -> tuple[float, float] | None:
        """The joules since the counter last moved and their seconds, if both are known."""
        before, self._counter = self._counter, counter
        if before == counter:
            return None
        seconds, self._moved_at = at - self._moved_at, at
        timed = self._seen_to_move and 0 < seconds <= self._patience() and not after_outage
        # After an outage, the value read may be of any age.
        self._seen_to_move = before is not None and not after_outage
        most = MAX_WATTS * (seconds + (1 if timed else SLOWEST_UPDATE))
        if before is None or not 0 < counter - before < most:
            return None  # a reset: what the GPU used in this interval is not known
        if not timed:
            self._total += counter - before
            self._paces.clear()
            return None
        self._paces.append(seconds)
        return counter - before, seconds

    def _patience(self) -> float:
        return 2 * max(self._paces, default=SLOWEST_UPDATE / 2) + 3

    def _integrate(self, watts: float, at: float) -> tuple[float, float] | None:
        before, self._power = self._power, (at, watts)
        if before is None or not 0 < at - before[0] <= LONGEST_INTEGRATION:
            return None
        return (before[1] + watts) / 2 * (at - before[0]), at - before[0]

    def _learn_idle(self, watts: float | None, utilization: float | None, quiet: bool) -> None:
        if quiet and (utilization or 0) < BUSY_UTILIZATION and self._mean_watts is not None:
            self._idle.append(self._mean_watts)
        elif utilization == 0 and watts is not None and max(self._paces, default=0) > 5:
            # A slow source never sees a whole quiet interval under a canary. Its gauges agree.
            self._idle.append(watts)
