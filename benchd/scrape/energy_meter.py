"""Turns one GPU's readings into an energy total that never falls or jumps. No I/O.

The total follows the GPU's energy counter, which may update far less often than it is read (every
30 s in dcgm-exporter). Each change of the counter is a step. A step's duration is known only if
both of its ends were seen as they happened. Such a step gives the mean power; any other only adds
to the total. A fall of the counter, or a rise that implies more than MAX_WATTS, is a reset and adds
nothing.

The counter has stopped if it stays unchanged for twice the longest of its last INTERVALS_KEPT
update intervals (SLOWEST_UPDATE seconds if none is known), plus STALE_MARGIN seconds.

A GPU without a counter has its power integrated by the trapezoidal rule. More than OUTAGE_AFTER
seconds between readings is an outage, and power is not integrated across it.

Idle power is the median of the last IDLE_SAMPLES_KEPT steps in which the GPU had no known work and
a utilization below BUSY_UTILIZATION.
"""

import statistics
from collections import deque
from typing import Any, NamedTuple

from benchd.core.samples import GpuState
from benchd.scrape.gpu_metrics import GpuReading, throttles

MAX_WATTS = 10_000  # more than any GPU draws
SLOWEST_UPDATE, STALE_MARGIN, OUTAGE_AFTER = 60.0, 3.0, 5.0
TIMING_SLACK = 1.0  # seconds by which even a known duration of a step may be off
SLOW_SOURCE_INTERVAL = 5.0  # seconds between updates
INTERVALS_KEPT, IDLE_SAMPLES_KEPT = 5, 61
BUSY_UTILIZATION = 0.1


class _Step(NamedTuple):
    joules: float
    seconds: float


class EnergyMeter:
    """The energy total, mean power and idle power of one GPU."""

    def __init__(self, uuid: str) -> None:
        self._uuid = uuid
        self._total = 0.0
        self._idle_watts: deque[float] = deque(maxlen=IDLE_SAMPLES_KEPT)
        self.forget_source()

    def forget_source(self) -> None:
        """Call it when the GPU is read from another source, whose counter differs."""
        self._counter: float | None = None
        self._changed_at = 0.0
        self._change_was_seen = False  # whether `_changed_at` is the time of a real update
        self._update_intervals: deque[float] = deque(maxlen=INTERVALS_KEPT)
        self._last_power: tuple[float, float] | None = None  # a time, and watts
        self._mean_watts: float | None = None
        self._read_at = 0.0

    def read(self, reading: GpuReading, at: float, active_at: float) -> GpuState:
        """`active_at` is when the GPU was last known to have work."""
        gauges: dict[str, Any] = dict(reading.figures)
        counter, watts = gauges.pop("counter_joules", None), gauges.get("power_watts")
        step, after_outage = None, at - self._read_at > OUTAGE_AFTER
        self._read_at = at
        if counter is not None:
            step = self._counter_step(counter, at, after_outage)
            if at - self._changed_at > self._stale_after():
                problem = "the GPU's energy counter has stopped; check the exporter and the driver"
                return GpuState(uuid=self._uuid, problem=problem)
        elif watts is not None and self._counter is None:
            step = self._integrate(watts, at)
        if step:
            self._total += step.joules
            self._mean_watts = step.joules / step.seconds
            self._learn_idle(watts, gauges.get("utilization_ratio"), at - step.seconds > active_at)
        known = counter is not None or (watts is not None and self._counter is None)
        gauges.setdefault("power_watts", self._mean_watts if known else None)
        if (bits := gauges.pop("throttle_bits", None)) is not None:
            gauges["throttled"] = throttles(bits)
        return GpuState(
            uuid=self._uuid,
            energy_joules=self._total if known else None,
            step_joules=step.joules if step else None,
            step_seconds=step.seconds if step else None,
            idle_watts=statistics.median(self._idle_watts) if self._idle_watts else None,
            problem=None if known else "the GPU's energy counter is missing from the metrics",
            **gauges,
        )

    def _counter_step(self, counter: float, at: float, after_outage: bool) -> _Step | None:
        """The counter's step since its last change, if its joules and duration are both known."""
        before, self._counter = self._counter, counter
        if before == counter:
            return None
        seconds, self._changed_at = at - self._changed_at, at
        timed = self._change_was_seen and 0 < seconds <= self._stale_after() and not after_outage
        # After an outage, the value read may be of any age.
        self._change_was_seen = before is not None and not after_outage
        max_joules = MAX_WATTS * (seconds + (TIMING_SLACK if timed else SLOWEST_UPDATE))
        if before is None or not 0 < counter - before < max_joules:
            return None  # a reset: what the GPU used in this interval is not known
        if not timed:
            self._total += counter - before
            self._update_intervals.clear()
            return None
        self._update_intervals.append(seconds)
        return _Step(counter - before, seconds)

    def _stale_after(self) -> float:
        """The seconds without a change after which the counter counts as stopped."""
        return 2 * max(self._update_intervals, default=SLOWEST_UPDATE / 2) + STALE_MARGIN

    def _integrate(self, watts: float, at: float) -> _Step | None:
        previous, self._last_power = self._last_power, (at, watts)
        if previous is None:
            return None
        previous_at, previous_watts = previous
        seconds = at - previous_at
        if not 0 < seconds <= OUTAGE_AFTER:
            return None
        return _Step((previous_watts + watts) / 2 * seconds, seconds)

    def _learn_idle(self, watts: float | None, utilization: float | None, no_work: bool) -> None:
        if no_work and (utilization or 0) < BUSY_UTILIZATION and self._mean_watts is not None:
            self._idle_watts.append(self._mean_watts)
        elif (
            utilization == 0
            and watts is not None
            and max(self._update_intervals, default=0) > SLOW_SOURCE_INTERVAL
        ):
            # Under a steady probe, a slow source never has a whole step without work. Its power
            # and utilization gauges are read at the same moment, so use those instead.
            self._idle_watts.append(watts)
