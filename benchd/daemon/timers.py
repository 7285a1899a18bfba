"""Keeps asyncio's clean-up of cancelled timers from holding the loop of a daemon with many probes.

asyncio rebuilds its heap of timers, in one go, whenever it believes that half are cancelled. That
takes 7 ms for 2,000 probes. It would do so every few seconds, since its count also keeps the
cancelled timers that have fallen due and left the heap. Nearly all of benchd's are timeouts that
fall due within seconds, so no rebuild is needed unless the heap has outgrown the fleet.

asyncio has no setting for this. With a loop that lacks the two attributes, nothing is changed.
"""

import asyncio
from collections.abc import Callable
from typing import Any

MOST_TIMERS_PER_PROBE = 20  # a probe has about six, with the cancelled ones
CHECK_EVERY = 1.0  # seconds


def postpone_rebuild(loop: Any, probes: int) -> None:
    timers = len(getattr(loop, "_scheduled", ()))
    if timers <= MOST_TIMERS_PER_PROBE * probes and hasattr(loop, "_timer_cancelled_count"):
        loop._timer_cancelled_count = 0


async def keep_postponing_rebuilds(count_probes: Callable[[], int]) -> None:
    while True:
        await asyncio.sleep(CHECK_EVERY)
        postpone_rebuild(asyncio.get_running_loop(), count_probes())
