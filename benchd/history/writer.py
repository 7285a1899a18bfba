"""Writes batches to the history file, and keeps the file within its age and size limits.

Every call blocks. Each batch is one transaction, so a kill leaves all of it or none.
"""

import contextlib
import errno
import logging
import math
import os
import shutil
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import msgspec

from benchd.core.files import FileStamp, file_stamp
from benchd.core.tasks import TurnPacer
from benchd.history.errors import DamagedHistory, HistoryError, as_history_errors
from benchd.history.rows import Batch, Interval, ProbeKey
from benchd.history.schema import (
    BUSY_SECONDS,
    FORMAT_VERSION,
    HOUR,
    LEVELS,
    TABLES,
    Level,
    decode_summary,
    encode_summary,
    limit_memory,
    oldest_start,
    stored_version,
)
from benchd.history.summary import Summary

MAX_BYTES = 480_000_000  # with the write-ahead log, that is under 500 MB
MAX_LOG_BYTES = 4 << 20  # to which the write-ahead log is cut back
MAX_ROWS = {"alarms": 20_000, "events": 100_000, "failures": 20_000}
# The baselines are on the same disk, and matter more. A small disk keeps a share instead.
RESERVED_BYTES, RESERVED_SHARE = 64 << 20, 0.05
KEPT_DAMAGED_FILES = 3
MAX_FREE_SHARE, PAGES_AT_A_TIME = 0.25, 2500

T = TypeVar("T")

log = logging.getLogger(__name__)


class HistoryWriter:
    """One thread at a time may use it. The file is opened, or created, by the first write."""

    def __init__(self, path: Path, max_bytes: int = MAX_BYTES) -> None:
        self.size = 0  # the bytes in use after the last write
        self.began_at: int | None = None  # the start of the oldest summary then
        self._path, self._max_bytes = path, max_bytes
        self._connection: sqlite3.Connection | None = None
        self._inode = 0

    def write(self, batch: Batch, now: float, retention: float) -> None:
        """Raises HistoryError. A damaged file is set aside, and the batch starts a new one."""
        try:
            self._write(batch, now, retention)
        except DamagedHistory as error:
            self._set_aside(str(error))
            self._write(batch, now, retention)

    def set_aside_if_same(self, reason: str, stamp: FileStamp) -> None:
        """For damage that a reader found. A write may have replaced that file already."""
        current = file_stamp(self._path)
        if stamp and current and stamp[0] == current[0]:  # the inode
            self._set_aside(reason)

    def _set_aside(self, reason: str) -> None:
        self.close()
        aside = f"{self._path}.damaged-{time.time_ns()}"
        try:
            self._path.rename(aside)
            self._remove_log()
            damaged = sorted(self._path.parent.glob(f"{self._path.name}.damaged-*"))
            for path in damaged[:-KEPT_DAMAGED_FILES]:
                path.unlink()
        except OSError as error:
            raise HistoryError(f"it is damaged, and cannot be moved: {error.strerror}") from None
        log.warning("%s was damaged (%s) and is set aside as %s", self._path.name, reason, aside)

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            with contextlib.suppress(sqlite3.Error):
                connection.close()

    def _write(self, batch: Batch, now: float, retention: float) -> None:
        with as_history_errors(), contextlib.ExitStack() as on_error:
            on_error.callback(self.close)
            self._check_free_space()
            with self._connect() as connection:
                connection.execute("BEGIN IMMEDIATE")
                _delete_expired(connection, now, retention)
                _add_intervals(connection, batch.intervals)
                _add_lists(connection, batch)
                # `now` lags if the clock was set forward, and the size limit must hold even then.
                latest = max([now, *(interval.start for interval in batch.intervals)])
                _delete_to_fit(connection, latest, self._max_bytes)
                self.size, self.began_at = _used_bytes(connection), _beginning(connection)
            on_error.pop_all()
        self._shrink(connection)

    def _shrink(self, connection: sqlite3.Connection) -> None:
        """Free pages are soon used again, so they are given back only if there are many."""
        with contextlib.suppress(OSError, sqlite3.Error):  # the batch is written already
            if self._path.stat().st_size > min(self._max_bytes, (1 + MAX_FREE_SHARE) * self.size):
                # `execute` would free only one page.
                connection.executescript(f"PRAGMA incremental_vacuum({PAGES_AT_A_TIME})")

    def _check_free_space(self) -> None:
        disk = shutil.disk_usage(self._path.parent)
        if disk.free < min(RESERVED_BYTES, RESERVED_SHARE * disk.total):
            raise OSError(errno.ENOSPC, "the disk is full, or nearly")

    def _connect(self) -> sqlite3.Connection:
        if not self._path.exists():  # also if someone has deleted it since the last write
            self.close()
            self._remove_log()
            os.close(os.open(self._path, os.O_CREAT | os.O_WRONLY, 0o600))
        if self._connection and self._path.stat().st_ino == self._inode:
            return self._connection
        self.close()
        self._inode = self._path.stat().st_ino
        connection = sqlite3.connect(
            self._path, BUSY_SECONDS, isolation_level=None, check_same_thread=False
        )
        with contextlib.ExitStack() as on_error:
            on_error.callback(connection.close)
            _prepare(connection)
            on_error.pop_all()
        self._connection = connection
        return connection

    def _remove_log(self) -> None:
        for suffix in ("-wal", "-shm"):
            Path(f"{self._path}{suffix}").unlink(missing_ok=True)


def _prepare(connection: sqlite3.Connection) -> None:
    is_new = stored_version(connection) == 0
    if is_new:
        connection.execute("PRAGMA auto_vacuum = INCREMENTAL")
    # With a write-ahead log, a reader never holds up the daemon, and a power cut does no damage.
    connection.execute("PRAGMA journal_mode = WAL")
    connection.execute("PRAGMA synchronous = NORMAL")
    connection.execute("PRAGMA secure_delete = OFF")  # or every deleted page is written again
    connection.execute("PRAGMA wal_autocheckpoint = 64")  # pages
    connection.execute(f"PRAGMA journal_size_limit = {MAX_LOG_BYTES}")
    limit_memory(connection)
    if is_new:
        with connection:
            connection.execute("BEGIN IMMEDIATE")
            for statement in TABLES:
                connection.execute(statement)
            connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")


def _paced(rows: list[T], pacer: TurnPacer) -> Iterator[T]:
    for row in rows:
        yield row
        pacer.pause_if_due()


def _add_intervals(connection: sqlite3.Connection, intervals: list[Interval]) -> None:
    for key, start, summary in _paced(intervals, TurnPacer()):
        probe = _probe_id(connection, key, start)
        # The finest level takes the start as it is, since the demo's intervals are shorter.
        _add_summary(connection, LEVELS[0], start, probe, summary)
        for level in LEVELS[1:]:
            _add_summary(connection, level, start - start % level.step, probe, summary)


def _probe_id(connection: sqlite3.Connection, key: ProbeKey, start: int) -> int:
    connection.execute(
        """INSERT INTO probes (target, probe, last_start) VALUES (?, ?, ?)
        ON CONFLICT (target, probe) DO UPDATE SET last_start = max(last_start, ?3)""",
        (*key, start),
    )
    found = connection.execute("SELECT id FROM probes WHERE target = ? AND probe = ?", key)
    for (probe,) in found:
        return msgspec.convert(probe, int)
    raise DamagedHistory("its index of probes is incomplete")


def _add_summary(
    connection: sqlite3.Connection, level: Level, start: int, probe: int, summary: Summary
) -> None:
    stored = connection.execute(
        f"SELECT states, figures FROM {level.table} WHERE start = ? AND probe = ?", (start, probe)
    ).fetchone()
    if stored:
        earlier = decode_summary(*stored)
        earlier.merge(summary)
        summary = earlier
    # A replaced row moves to the table's end. Growing in place would leave pages half empty.
    connection.execute(
        f"REPLACE INTO {level.table} VALUES (?, ?, ?, ?)", (start, probe, *encode_summary(summary))
    )


def _add_lists(connection: sqlite3.Connection, batch: Batch) -> None:
    pacer = TurnPacer()  # an outage of a large fleet brings thousands
    connection.executemany(
        "REPLACE INTO alarms VALUES (?, ?, ?, ?, ?, ?)",
        (
            (a.target, a.probe, a.signal, a.onset, a.seen_at, msgspec.json.encode(a))
            for a in _paced(batch.alarms, pacer)
        ),
    )
    connection.executemany(
        "INSERT INTO events VALUES (?, ?, ?, ?, ?, ?)",
        ((e.target, e.probe, e.time, e.kind, e.state, e.text) for e in _paced(batch.events, pacer)),
    )
    connection.executemany(
        """INSERT INTO failures VALUES (?, ?, ?, ?, ?, ?, ?, ?)
        ON CONFLICT (target, probe, hour, outcome, error)
        DO UPDATE SET first = min(first, ?6), time = max(time, ?7), count = count + ?8""",
        (
            (f.target, f.probe, f.first // HOUR, f.outcome, f.error, f.first, f.last, f.count)
            for f in _paced(batch.failures, pacer)
        ),
    )
    for table, limit in MAX_ROWS.items():
        excess = connection.execute(f"SELECT count(*) FROM {table}").fetchone()[0] - limit
        if excess > 0:
            oldest = f"SELECT rowid FROM {table} ORDER BY time LIMIT ?"
            connection.execute(f"DELETE FROM {table} WHERE rowid IN ({oldest})", (excess,))


def _delete_expired(connection: sqlite3.Connection, now: float, retention: float) -> None:
    """Summaries go in whole hours, which is how a reader knows what a level still covers."""
    for level in LEVELS:
        before = (now - min(level.kept_for, retention)) // HOUR * HOUR
        connection.execute(f"DELETE FROM {level.table} WHERE start < ?", (before,))
    before = (now - retention) // HOUR * HOUR
    connection.execute("DELETE FROM probes WHERE last_start < ?", (before,))
    for table in MAX_ROWS:
        connection.execute(f"DELETE FROM {table} WHERE time < ?", (before,))


def _delete_to_fit(connection: sqlite3.Connection, now: float, max_bytes: int) -> None:
    """Gives up resolution before it gives up time."""
    for level in LEVELS:
        while _used_bytes(connection) > max_bytes:
            oldest = oldest_start(connection, level)
            before = math.inf if oldest is None else oldest // HOUR * HOUR + HOUR
            if before > now - level.kept_at_least:
                break
            for each in LEVELS[: LEVELS.index(level) + 1]:
                connection.execute(f"DELETE FROM {each.table} WHERE start < ?", (before,))


def _beginning(connection: sqlite3.Connection) -> int | None:
    """From the finest level that reaches back as far as the hours do."""
    starts = [s for level in LEVELS if (s := oldest_start(connection, level)) is not None]
    return max((start for start in starts if start < min(starts) + HOUR), default=None)


def _used_bytes(connection: sqlite3.Connection) -> int:
    pages, free, page_size = (
        int(connection.execute(f"PRAGMA {name}").fetchone()[0])
        for name in ("page_count", "freelist_count", "page_size")
    )
    return (pages - free) * page_size
