"""Detects a target's server again and again, and reports each new version or model."""

import asyncio

from benchd.core.events import Emit
from benchd.load.target import Target, TargetTuning

LEAST_GAP = 0.01  # seconds between the periodic detections of any two targets


class DetectionTurns:
    """Spaces out a fleet's detections, which an outage of all targets would bring at once."""

    def __init__(self) -> None:
        self._free_at = 0.0

    async def wait(self) -> None:
        now = asyncio.get_running_loop().time()
        turn = max(now, self._free_at)
        self._free_at = turn + LEAST_GAP
        if turn > now:
            await asyncio.sleep(turn - now)


async def keep_detected(
    target: Target, emit: Emit, tuning: TargetTuning, turns: DetectionTurns, delay: float = 0.0
) -> None:
    """Begins in `delay` seconds, and runs until it is cancelled."""
    await asyncio.sleep(delay)
    announced = None
    slow_attempt: asyncio.Task[None] | None = None
    try:
        while True:
            if not target.paused:
                await target.detect_if_stale()
            if target.server and target.server is not announced:
                if event := target.server_event(announced):
                    emit(event)
                announced = target.server
            await _wait_for_next(target, tuning)
            if _may_detect(target):
                await turns.wait()
            if not _may_detect(target):
                continue
            # One attempt waits for a slow server. Quick ones beside it find one that is back.
            if slow_attempt is None or slow_attempt.done():
                slow_attempt = asyncio.create_task(target.detect(tuning.slow_detection_timeout))
                await asyncio.wait([slow_attempt], timeout=tuning.quick_detection_timeout)
            else:
                await target.detect()
            if slow_attempt.done():
                slow_attempt = None
    finally:
        if slow_attempt:
            slow_attempt.cancel()
            await asyncio.wait([slow_attempt])


def _may_detect(target: Target) -> bool:
    return not (target.paused or target.stale or target.clock.monotonic() < target.backoff.until)


async def _wait_for_next(target: Target, tuning: TargetTuning) -> None:
    retry_after = (target.problem and target.problem.wait) or 0.0
    await asyncio.sleep(max(tuning.retry_detection_after, min(retry_after, tuning.longest_backoff)))
    await target.wait_for_suspicion(tuning.detect_every if target.problem is None else 0.0)
