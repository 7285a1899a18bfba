"""Checks every probe's state periodically, whether or not anyone looks, and notifies."""

import asyncio
import logging

from benchd.alarm.detector import RegressionDetector
from benchd.core.clock import Clock
from benchd.core.time_slices import collect, complete, draining, in_slices
from benchd.daemon.fleet import Fleet
from benchd.daemon.probe_status import ProbeStatus, probe_statuses
from benchd.daemon.self_metrics import SelfMetrics
from benchd.daemon.subjects import subjects_of
from benchd.daemon.transitions import TransitionLogger
from benchd.notify.notifier import Notifier

log = logging.getLogger(__name__)


async def keep_checking(
    fleet: Fleet,
    detector: RegressionDetector,
    self_metrics: SelfMetrics,
    transitions: TransitionLogger,
    notifier: Notifier,
    base_url: str,
    clock: Clock,
    every: float,
) -> None:
    """Runs until cancelled. A check also dates each state, so it runs without receivers too."""
    checked_at = clock.monotonic()
    while True:
        await asyncio.sleep(every)
        statuses: list[ProbeStatus] = []
        is_wanted = bool(notifier.receivers)
        async for status in in_slices(probe_statuses(fleet, detector)):
            for warning in transitions.warnings_about(status, clock.monotonic()):
                log.warning("%s", warning)
            if is_wanted:
                statuses.append(status)
        # Time in which benchd was frozen shows nothing about the servers.
        elapsed = min(clock.monotonic() - checked_at, 2 * every)
        checked_at = clock.monotonic()
        if is_wanted:
            groups, problems = self_metrics.group_health(), list(self_metrics.problems())
            found = subjects_of(draining(statuses), groups, problems, clock.wall())
            subjects = await collect(found)
            await notifier.update(dict(subjects), elapsed, base_url)
            await complete(draining(subjects))
