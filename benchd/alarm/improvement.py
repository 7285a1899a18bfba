"""Decides when a baseline follows a shift that is not a regression.

A server that has become faster sets a new level once the improvement has outlasted the time in
which the old level was learned, by OUTLAST_FACTOR. That corrects a bad start. It takes at least
LEAST_BLOCKS, because a host has quiet periods, and at most MOST_SECONDS, which is longer than a
weekend. A LARGE_IMPROVEMENT takes only LARGE_BLOCKS if the level is still being learned, or if it
followed a change of the server. It must be twice as large if the paired signal is faster too, as it
is when a host's neighbours fall quiet.

An adjusted statistic that rose because its control fell takes a new level after LEAST_BLOCKS.
"""

import math
import statistics
from collections.abc import Sequence

from benchd.alarm.baseline import Baseline
from benchd.alarm.signal_detector import SignalDetector
from benchd.alarm.statistic import Statistic
from benchd.alarm.statistic_detector import StatisticDetector

OUTLAST_FACTOR, LEAST_BLOCKS, MOST_SECONDS = 1.25, 240, 3.5 * 86_400.0
LARGE_IMPROVEMENT, LARGE_BLOCKS = math.log(1.5), 80
LEVEL_BLOCKS = 64  # the new level is taken from this many of the last blocks


def is_due(
    detector: StatisticDetector,
    baseline: Baseline,
    now: float,
    is_shared: bool = False,
    after_change: bool = False,
) -> bool:
    """Whether one replica's shift has lasted long enough to become the level."""
    shift = detector.shift
    if shift is None or shift.is_regression or detector.blocks_without_allowance < LEVEL_BLOCKS:
        return False
    if shift.direction > 0:
        return shift.blocks >= LEAST_BLOCKS
    is_large = shift.size.value > LARGE_IMPROVEMENT * (2 if is_shared else 1)
    if is_large and (after_change or not baseline.latency.is_fixed(now)):
        return shift.blocks >= LARGE_BLOCKS
    has_outlasted = shift.blocks >= max(OUTLAST_FACTOR * baseline.age, LEAST_BLOCKS)
    return has_outlasted or now - shift.onset >= MOST_SECONDS


def follow(
    statistic: Statistic, direction: int, baseline: Baseline, replicas: Sequence[SignalDetector]
) -> bool:
    """Moves the level to the slowest replica's, if all have the shift. Returns whether it did.

    Otherwise one replica on better hardware would put the rest in alarm.
    """
    candidates = []
    for replica in replicas:
        detector = replica.statistics.get(statistic)
        shift = detector and detector.shift
        if not detector or not shift or shift.is_regression or shift.direction != direction:
            return False
        if excess := detector.current_excess(LEVEL_BLOCKS):
            candidates.append((statistics.fmean(excess), replica.recent.last(len(excess))))
    if not candidates:
        return False
    _, blocks = max(candidates, key=lambda candidate: candidate[0])
    baseline.move_level(statistic, blocks)
    for replica in replicas:
        replica.restart_statistic(statistic)
    return True
