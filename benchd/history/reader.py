"""Reads the history file, whether or not a daemon is writing to it. Every call blocks."""

import contextlib
import math
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from benchd.core.tasks import Pacer
from benchd.history.errors import DamagedHistory, HistoryError, as_history_errors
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
    stored_version,
)
from benchd.history.summary import Summary

_STEPS = (
    *(5, 10, 30),
    *(n * MINUTE for n in (1, 2, 10, 20)),
    *(n * HOUR for n in (1, 2, 3, 6, 12)),
    DAY,
)


class Grid(NamedTuple):
    """Consecutive intervals of equal length, and the level that they are merged from."""

    start: int
    step: int
    length: int
    level: Level

    @property
    def end(self) -> int:
        return self.start + self.step * self.length


@contextlib.contextmanager
def open_history(path: Path) -> Iterator["HistoryReader"]:
    """All reads see one moment. Raises HistoryError, also for the reads."""
    with as_history_errors():
        # SQLite creates its log's index even to read, unless it is told that nothing will change.
        is_frozen = not (os.access(path.parent, os.W_OK) or Path(f"{path}-wal").exists())
        uri = f"{path.resolve(strict=True).as_uri()}?mode=ro&immutable={is_frozen:d}"
        connection = sqlite3.connect(uri, BUSY_SECONDS, isolation_level=None, uri=True)
        with contextlib.closing(connection):
            connection.execute("PRAGMA cache_size = -512")  # KiB
            connection.execute("BEGIN")
            if not stored_version(connection):
                raise HistoryError("nothing has been written to it yet")
            yield HistoryReader(connection)


class HistoryReader:
    """The lists are the newest first, and are of all probes unless a `key` is given."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def grid(self, since: float, until: float, points: int, finest_step: int = MINUTE) -> Grid:
        """The shortest intervals, still kept, of which about `points` cover the time."""
        kept = next(level for level in LEVELS if self._covers(level, since))
        shortest = max((until - since) / points, finest_step if kept is LEVELS[0] else kept.step)
        steps = (step for step in (finest_step, *_STEPS) if step % finest_step == 0)
        step = next((step for step in steps if step >= shortest), math.ceil(shortest / DAY) * DAY)
        level = next((level for level in reversed(LEVELS) if step % level.step == 0), LEVELS[0])
        start = int(since // step * step)
        return Grid(start, step, max(math.ceil((until - start) / step), 1), level)

    def probes(self, since: float) -> list[ProbeKey]:
        """Those that have a summary from about that time or later."""
        query = "SELECT target, probe FROM probes WHERE last_start >= ? ORDER BY target, probe"
        return self._connection.execute(query, (since,)).fetchall()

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
        merged: dict[int, Summary] = {}
        pacer = Pacer()
        for start, states, figures in rows:
            summary = decode_summary(states, figures)
            if (first := merged.setdefault(_index(grid, start), summary)) is not summary:
                first.merge(summary)
            pacer.pause_if_due()
        return [merged.get(index) or Summary() for index in range(grid.length)]

    def states(self, grid: Grid) -> dict[ProbeKey, list[dict[str, float]]]:
        """For every probe that has any, the seconds in each state in each interval."""
        rows = self._connection.execute(
            f"""SELECT target, probes.probe, start, states
            FROM {grid.level.table} AS summaries CROSS JOIN probes ON id = summaries.probe
            WHERE start >= ? AND start < ?""",
            (grid.start, grid.end),
        )
        found: dict[ProbeKey, list[dict[str, float]]] = {}
        pacer = Pacer()
        for target, probe, start, states in rows:
            if (target, probe) not in found:
                found[target, probe] = [{} for _ in range(grid.length)]
            totals = found[target, probe][_index(grid, start)]
            for state, seconds in decode_states(states).items():
                totals[state] = totals.get(state, 0.0) + seconds
            pacer.pause_if_due()
        return found

    def alarms(
        self, since: float, until: float, limit: int, key: ProbeKey | None = None
    ) -> list[AlarmRow]:
        rows = self._connection.execute(
            f"""SELECT alarm FROM alarms WHERE time >= ? AND onset < ? {_of_probe(key)}
            ORDER BY time DESC LIMIT {limit:d}""",
            (since, until, *(key or ())),
        )
        try:
            return [msgspec.json.decode(alarm, type=AlarmRow) for (alarm,) in rows]
        except (TypeError, msgspec.DecodeError) as error:
            raise DamagedHistory(str(error)) from None

    def events(
        self, since: float, until: float, limit: int, key: ProbeKey | None = None
    ) -> list[EventRow]:
        """A probe's events include its target's and the daemon's.

        Changes of state have a limit of their own, so that a flapping probe hides no restart.
        """
        scope = "AND target IN ('', ?) AND probe IN ('', ?)" if key else ""
        events = [
            EventRow(time=time, target=target, probe=probe, kind=kind, state=state, text=text)
            for comparison in ("=", "!=")
            for target, probe, time, kind, state, text in self._connection.execute(
                f"""SELECT * FROM events WHERE time >= ? AND time < ? {scope}
                AND kind {comparison} 'state' ORDER BY time DESC LIMIT {limit:d}""",
                (since, until, *(key or ())),
            )
        ]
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
        fields = FailureRow.__struct_fields__
        return [FailureRow(**dict(zip(fields, row, strict=True))) for row in rows]

    def _covers(self, level: Level, since: float) -> bool:
        oldest, oldest_of_all = self._oldest(level), self._oldest(LEVELS[-1])
        if oldest is None or oldest_of_all is None:
            return oldest_of_all is None
        return oldest // HOUR * HOUR <= max(since, oldest_of_all)

    def _oldest(self, level: Level) -> int | None:
        found = self._connection.execute(f"SELECT min(start) FROM {level.table}").fetchone()[0]
        return None if found is None else int(found)


def _index(grid: Grid, start: int) -> int:
    if not (isinstance(start, int) and grid.start <= start < grid.end):
        raise DamagedHistory("a summary is not where the index says")
    return (start - grid.start) // grid.step


def _of_probe(key: ProbeKey | None) -> str:
    return "AND target = ? AND probe = ?" if key else ""
