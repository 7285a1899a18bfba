"""Ends requests at their timeout. One timer serves them all, which is cheaper than one for each.

The requests of one client have the same timeout, so the oldest open one is always the next to
expire. Its time is extended by benchd's own stalls: by those before it was sent, and by a moment to
read what has arrived if the timeout itself falls in one.
"""

import asyncio
from collections import OrderedDict
from typing import Any

from benchd.load.stalls import LATE_AFTER, StallMonitor
from benchd.transport.timing import Timing

MOST_TIME_TO_CATCH_UP = 10 * LATE_AFTER  # seconds


class Timeouts:
    """Cancels the task of each request that is still open after `seconds`."""

    def __init__(self, seconds: float, stalls: StallMonitor) -> None:
        self._seconds, self._stalls = seconds, stalls
        self._loop = asyncio.get_running_loop()
        self._running: OrderedDict[Timing, asyncio.Task[Any]] = OrderedDict()  # oldest first
        self._extended: dict[Timing, asyncio.TimerHandle] = {}
        self._cancelled: dict[Timing, asyncio.Task[Any]] = {}
        self._timer: asyncio.TimerHandle | None = None

    def start(self, timing: Timing) -> None:
        """For the request that the current task is about to send."""
        task = asyncio.current_task(self._loop)
        assert task is not None
        self._running[timing] = task
        if self._timer is None:
            self._timer = self._loop.call_at(timing.started + self._seconds, self._expire_due)

    def stop(self, timing: Timing) -> bool:
        """Returns whether its task was cancelled for the timeout, and for no other reason."""
        if self._running.pop(timing, None):
            return False
        if timer := self._extended.pop(timing, None):
            timer.cancel()
        task = self._cancelled.pop(timing, None)
        return task is not None and task.uncancel() == 0

    def due(self, timing: Timing) -> float:
        """When the request timed out, however late that was noticed."""
        sent = timing.sent or timing.started
        before_sending = self._stalls.loop_stalls().stalls.within(timing.started, sent)
        return max(timing.started + self._seconds + before_sending, sent)

    def _expire_due(self) -> None:
        assert self._timer is not None
        now, stalls = self._loop.time(), self._stalls.loop_stalls().stalls
        due, self._timer = max(now, self._timer.when()), None
        while self._running:
            timing = next(iter(self._running))
            if timing.started + self._seconds > due:
                self._timer = self._loop.call_at(timing.started + self._seconds, self._expire_due)
                return
            task = self._running.pop(timing)
            before_sending = stalls.within(timing.started, timing.sent or now)
            limit = now + before_sending + min(stalls.around(now), MOST_TIME_TO_CATCH_UP)
            self._extended[timing] = self._loop.call_at(limit, self._cancel, timing, task)

    def _cancel(self, timing: Timing, task: asyncio.Task[Any]) -> None:
        self._cancelled[timing] = task
        task.cancel()
