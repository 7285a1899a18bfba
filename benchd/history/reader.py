"""Reads the history file, whether or not a daemon is writing to it. Every call blocks."""

import contextlib
import functools
import math
import os
import sqlite3
from array import array
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec

from benchd.core.json_limits import DECODE_ERRORS
from benchd.core.tasks import TurnPacer
from benchd.history.errors import DamagedHistory, HistoryError, as_history_errors
from benchd.history.period import Period
from benchd.history.rows import AlarmRow, EventRow, FailureRow, ProbeKey
from benchd.history.schema import (
    BUSY_SECONDS,
    DAY,
    HOUR,
    LEVELS,
    MINUTE,
    Level,
    decode_states,
    decode_summary,
    limit_memory,
    oldest_start,
    stored_version,
)
from benchd.history.summary import Summary, merged

_STEPS = (
    *(5, 10, 30),
    *(n * MINUTE for n in (1, 2, 10, 20)),
    *(n * HOUR for n in (1, 2, 3, 6, 12)),
    DAY,
)


T = TypeVar("T")
Row = TypeVar("Row", EventRow, FailureRow)


class Grid(NamedTuple):
    """Consecutive intervals of equal length, and the level that they are merged from."""

    start: int
    step: int
    length: int
    level: Level

    @property
    def end(self) -> int:
        return self.start + self.step * self.length

    def covered(self, period: Period) -> Period:
        """The period, widened to whole intervals, but not into the future."""
        return Period(self.start, min(self.end, period.now), period.now)


@contextlib.contextmanager
def open_history(path: Path) -> Iterator["HistoryReader"]:
    """All reads see one moment. Raises HistoryError, also for the reads."""
    with as_history_errors():
        # SQLite creates its log's index even to read, unless it is told that nothing will change.
        is_frozen = not (os.access(path.parent, os.W_OK) or Path(f"{path}-wal").exists())
        uri = f"{path.resolve(strict=True).as_uri()}?mode=ro&immutable={is_frozen:d}"
        connection = sqlite3.connect(uri, BUSY_SECONDS, isolation_level=None, uri=True)
        with contextlib.closing(connection):
            limit_memory(connection)
            connection.execute("BEGIN")
            if not stored_version(connection):
                raise HistoryError("nothing has been written to it yet")
            yield HistoryReader(connection)


class HistoryReader:
    """The lists are the newest first, and are of all probes unless a `key` is given."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def grid(self, period: Period, points: int, finest_step: int = MINUTE) -> Grid:
        """The shortest intervals, still kept, of which about `points` cover the time."""
        since, until, _ = period
        kept = next((level for level in LEVELS if self._covers(level, since)), LEVELS[-1])
        shortest = max((until - since) / points, finest_step if kept is LEVELS[0] else kept.step)
        steps = (step for step in (finest_step, *_STEPS) if step % finest_step == 0)
        step = next((step for step in steps if step >= shortest), math.ceil(shortest / DAY) * DAY)
        level = next((level for level in reversed(LEVELS) if step % level.step == 0), LEVELS[0])
        start = int(since // step * step)
        return Grid(start, step, max(math.ceil((until - start) / step), 1), level)

    def probes(self, since: float) -> list[ProbeKey]:
        """Those that have a summary from about that time or later."""
        query = "SELECT target, probe FROM probes WHERE last_start >= ? ORDER BY target, probe"
        return msgspec.convert(self._connection.execute(query, (since,)).fetchall(), list[ProbeKey])

    def summaries(self, key: ProbeKey, grid: Grid) -> list[Summary]:
        """One for each interval. It is empty if nothing was recorded."""
        table = grid.level.table
        # Steps through the distinct times, so as not to read the other probes' index entries.
        rows = self._connection.execute(
            f"""WITH RECURSIVE times (at) AS (
                SELECT min(start) FROM {table} WHERE start >= :start
                UNION ALL
                SELECT (SELECT min(start) FROM {table} WHERE start > at) FROM times WHERE at < :end)
            SELECT start, states, figures FROM times CROSS JOIN {table} ON start = at
            WHERE at < :end
                AND probe = (SELECT id FROM probes WHERE target = :target AND probe = :probe)""",
            {"start": grid.start, "end": grid.end, "target": key[0], "probe": key[1]},
        )
        found: dict[int, Summary] = {}
        pacer = TurnPacer()
        for start, states, figures in rows:
            summary = decode_summary(states, figures)
            if (first := found.setdefault(_index(grid, start), summary)) is not summary:
                first.merge(summary)
            pacer.pause_if_due()
        return [found.get(index) or Summary() for index in range(grid.length)]

    def total(self, key: ProbeKey, grid: Grid) -> Summary:
        """Of all the intervals. Whole hours are read from their own rows, which are far fewer."""
        hours = LEVELS[-1]
        oldest = oldest_start(self._connection, hours) or 0
        first, last = max(math.ceil(grid.start / HOUR) * HOUR, oldest), grid.end // HOUR * HOUR
        if first >= last:
            first = last = grid.end
        parts = (grid.start, first, grid.level), (first, last, hours), (last, grid.end, grid.level)
        grids = (Grid(start, end - start, 1, level) for start, end, level in parts if start < end)
        return merged(self.summaries(key, each)[0] for each in grids)

    def states(self, grid: Grid) -> dict[ProbeKey, dict[str, "array[float]"]]:
        """For every probe that has any, and each of its states, the seconds in each interval."""
        rows = self._connection.execute(
            f"""SELECT target, probes.probe, start, states
            FROM {grid.level.table} AS summaries CROSS JOIN probes ON id = summaries.probe
            WHERE start >= ? AND start < ?""",
            (grid.start, grid.end),
        )
        found: dict[ProbeKey, dict[str, array[float]]] = {}
        pacer = TurnPacer()
        for target, probe, start, states in rows:
            if (own := found.get((target, probe))) is None:
                own = found[msgspec.convert((target, probe), ProbeKey)] = {}
            index = _index(grid, start)
            for state, seconds in decode_states(states).items():
                if state not in own:
                    own[state] = array("d", [0.0]) * grid.length
                own[state][index] += seconds
            pacer.pause_if_due()
        return found

    def alarms(
        self, since: float, until: float, limit: int, key: ProbeKey | None = None
    ) -> list[AlarmRow]:
        rows = self._connection.execute(
            f"""SELECT CAST(alarm AS BLOB) FROM alarms
            WHERE time >= ? AND onset < ? {_of_probe(key)} ORDER BY time DESC LIMIT {limit:d}""",
            (since, until, *(key or ())),
        )
        return _readable(lambda row: msgspec.json.decode(row[0] or b"", type=AlarmRow), rows)

    def events(
        self, since: float, until: float, limit: int, key: ProbeKey | None = None
    ) -> list[EventRow]:
        """A probe's events include its target's and the daemon's.

        Routine events have a limit of their own, so that a flapping probe hides no restart. They
        are left out of the events of all probes, which they would swamp.
        """
        scope = "AND target IN ('', ?) AND probe IN ('', ?)" if key else ""
        events: list[EventRow] = []
        for membership in ("NOT IN", "IN") if key else ("NOT IN",):
            rows = self._connection.execute(
                f"""SELECT time, target, probe, kind, state, text
                FROM events WHERE time >= ? AND time < ? {scope}
                AND kind {membership} ('state', 'detected')
                ORDER BY time DESC LIMIT {limit:d}""",
                (since, until, *(key or ())),
            )
            events += _readable(functools.partial(_checked, EventRow), rows)
        return sorted(events, key=lambda event: -event.time)

    def failures(
        self, since: float, until: float, limit: int, key: ProbeKey | None = None
    ) -> list[FailureRow]:
        """They are kept by the hour, so a row may begin before `since` or end after `until`."""
        rows = self._connection.execute(
            f"""SELECT target, probe, outcome, error, min(first), max(time), sum(count)
            FROM failures WHERE time >= ? AND first < ? {_of_probe(key)}
            GROUP BY target, probe, outcome, error ORDER BY max(time) DESC LIMIT {limit:d}""",
            (since, until, *(key or ())),
        )
        return _readable(functools.partial(_checked, FailureRow), rows)

    def _covers(self, level: Level, since: float) -> bool:
        """Whether no hour from `since` on has been deleted from the level."""
        oldest = oldest_start(self._connection, level)
        deleted = self._connection.execute(
            f"SELECT 1 FROM {LEVELS[-1].table} WHERE start > ? AND start < ? LIMIT 1",
            (since - HOUR, math.inf if oldest is None else oldest // HOUR * HOUR),
        )
        return deleted.fetchone() is None


def _readable(read: Callable[[Any], T], rows: Iterable[Any]) -> list[T]:
    """One damaged row of a list is left out, since it must not cost the whole history."""
    found = []
    for row in rows:
        with contextlib.suppress(*DECODE_ERRORS):
            found.append(read(row))
    return found


def _checked(kind: type[Row], values: tuple[object, ...]) -> Row:
    """SQLite has no checksums, and a damaged column can hold a value of any type."""
    return msgspec.convert(dict(zip(kind.__struct_fields__, values, strict=True)), kind)


def _index(grid: Grid, start: int) -> int:
    if not (isinstance(start, int) and grid.start <= start < grid.end):
        raise DamagedHistory("a summary is not where the index says")
    return (start - grid.start) // grid.step


def _of_probe(key: ProbeKey | None) -> str:
    return "AND target = ? AND probe = ?" if key else ""
