"""The source of time. Code that needs the time is given a clock, so tests can supply their own."""

import time

_CLOSE_READINGS, _SAME_OFFSET = 10e-6, 1e-6  # seconds


class Clock:
    """The system's clocks. `monotonic` is also the time of the asyncio event loop."""

    _offset = 0.0  # as it was last worked out

    def monotonic(self) -> float:
        """Seconds from an arbitrary origin, for measuring durations."""
        return time.monotonic()

    def wall(self) -> float:
        """Unix time in seconds, for timestamps."""
        return time.time()

    def wall_offset(self) -> float:
        """Unix time minus monotonic time. It changes only if the time is set or the host sleeps."""
        if -_SAME_OFFSET < time.time() - time.monotonic() - self._offset < _SAME_OFFSET:
            return self._offset
        for _ in range(5):  # the process may be descheduled between the readings
            before, wall, after = time.monotonic(), time.time(), time.monotonic()
            if after - before < _CLOSE_READINGS:
                break
        self._offset = offset = wall - (before + after) / 2
        return offset


SYSTEM_CLOCK = Clock()
