"""The search for the highest rate that meets an SLO: which rate to try next, and the answer.

It doubles the rate until a level fails, or halves it up to MOST_HALVINGS times until one passes.
It then bisects until the two are within the ratio PRECISION, or MAX_LEVELS have run. No I/O.
"""

import math
from collections.abc import Sequence

from benchd.config.probe import MAX_LOAD
from benchd.results import confidence
from benchd.results.scaling import exceeded_capacity
from benchd.results.schema import Run, Search
from benchd.results.shortfall import MOST_UNSENT, unsent_share

MAX_LEVELS, MOST_HALVINGS, PRECISION = 16, 5, 1.05


def _meets(run: Run, good: float) -> bool:
    # A short run can stay within its bounds while its queue grows without end.
    return (run.good_fraction or 0) >= good and not run.saturation


def _bracket(runs: Sequence[Run], good: float) -> tuple[float | None, float | None]:
    missed = min((run.rate or 0 for run in runs if not _meets(run, good)), default=None)
    met = (run.rate or 0 for run in runs if _meets(run, good))
    return max((rate for rate in met if missed is None or rate < missed), default=None), missed


def next_rate(runs: Sequence[Run], first: float, good: float) -> float | None:
    """Doubles or halves until the answer lies between two tries, then bisects."""
    met, missed = _bracket(runs, good)
    if len(runs) >= MAX_LEVELS or (runs and _could_not_keep_up(runs[-1]) and missed is None):
        return None
    if met and missed:
        return float(f"{math.sqrt(met * missed):.4g}") if missed / met > PRECISION else None
    if missed:
        return missed / 2 if len(runs) <= MOST_HALVINGS else None
    return first if met is None else met * 2 if met * 2 <= MAX_LOAD else None


def _could_not_keep_up(run: Run) -> bool:
    return unsent_share(run) > MOST_UNSENT


def conclusion(runs: Sequence[Run], good: float) -> Search:
    runs = [run for run in runs if run.windows and not run.interrupted]
    runs = [run for run in runs if not (_could_not_keep_up(run) and _meets(run, good))]
    met, _ = _bracket(runs, good)
    surely_met, surely_missed = [], []
    for run in runs:
        share = confidence.share([(window.good, window.requests) for window in run.windows])
        if _meets(run, good) and share.low >= good and (run.rate or 0) <= (met or 0):
            # Just above its capacity, a server's queue takes longer than a short level to show.
            if not exceeded_capacity(run.rate or 0, runs):
                surely_met.append(run.rate or 0)
        elif not _meets(run, good) and (share.high < good or share.value >= good or run.saturation):
            surely_missed.append(run.rate or 0)
    return Search(good, met, max(surely_met, default=None), min(surely_missed, default=None))
