"""What every probe did in one period, for `benchd report --since`."""

from collections import Counter
from typing import NamedTuple

from benchd.history.period import Period
from benchd.history.reader import Grid, HistoryReader
from benchd.history.rows import AlarmRow, EventRow, FailureRow, ProbeKey
from benchd.history.summary import Summary
from benchd.history.writer import MAX_ROWS

POINTS = 144  # ten minutes each, over a day
UNTROUBLED_STATES = ("ok", "learning", "starting", "paused")


class ProbeReview(NamedTuple):
    key: ProbeKey
    total: Summary
    alarms: int

    @property
    def name(self) -> str:
        return "/".join(self.key)


class Review(NamedTuple):
    """The probes are the worst first, and the lists the newest first."""

    period: Period  # widened to whole intervals
    grid: Grid
    probes: list[ProbeReview]
    alarms: list[AlarmRow]
    events: list[EventRow]
    failures: list[FailureRow]


def review(reader: HistoryReader, period: Period) -> Review:
    grid = reader.grid(period, POINTS)
    alarms = reader.alarms(grid.start, grid.end, MAX_ROWS["alarms"])
    alarm_counts = Counter((alarm.target, alarm.probe) for alarm in alarms)
    totals = ((key, reader.total(key, grid)) for key in reader.probes(grid.start))
    probes = [ProbeReview(key, total, alarm_counts[key]) for key, total in totals if total]
    return Review(
        grid.covered(period),
        grid,
        sorted(probes, key=_worst_first),
        alarms,
        reader.events(grid.start, grid.end, MAX_ROWS["events"]),
        reader.failures(grid.start, grid.end, MAX_ROWS["failures"]),
    )


def _worst_first(probe: ProbeReview) -> tuple[float, int, float]:
    states = probe.total.state_seconds
    troubled = sum(seconds for state, seconds in states.items() if state not in UNTROUBLED_STATES)
    good_share = probe.total.good_share
    return -troubled, -probe.alarms, 1.0 if good_share is None else good_share
