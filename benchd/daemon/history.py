"""Keeps the daemon's history: samples the probes, writes in a thread, and answers queries.

Nothing here may stop the load or the daemon. While the file cannot be written, the newest
MAX_WAITING rows of each kind wait in memory, and the status page and a metric say so.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from benchd import __version__
from benchd.core.clock import Clock
from benchd.core.events import Entry
from benchd.core.files import FileStamp, file_stamp
from benchd.core.tasks import in_thread
from benchd.core.time_slices import complete, draining, in_slices
from benchd.daemon.probe_status import ProbeStatus
from benchd.daemon.tuning import DaemonTuning
from benchd.export.families import Family, Point
from benchd.history.collector import Collector, Cost, Observation
from benchd.history.errors import DamagedHistory, HistoryError
from benchd.history.period import parse_period
from benchd.history.reader import HistoryReader, open_history
from benchd.history.rows import Batch, ProbeKey
from benchd.history.views import Json, fleet_view, probe_view
from benchd.history.writer import HistoryWriter

SAMPLES_PER_STEP = 12
SAMPLE_SLACK = 2.0  # seconds by which a sample may be late, and still leave no gap
MAX_WAITING = 6000  # more than one interval of the most probes that a daemon may have
NO_ANSWER = "the disk does not answer"

T = TypeVar("T")

log = logging.getLogger(__name__)


class HistoryKeeper:
    """Without a `path`, or while `retention` gives 0 seconds, nothing is kept."""

    def __init__(
        self,
        path: Path | None,
        retention: Callable[[], float],
        statuses: Callable[[], Iterable[ProbeStatus]],
        cost: Cost,
        clock: Clock,
        tuning: DaemonTuning,
    ) -> None:
        self.problem: str | None = None
        self._path, self._retention, self._statuses = path, retention, statuses
        self._clock, self._tuning = clock, tuning
        self._offset_at_start = clock.wall() - clock.monotonic()
        self._sample_every, self._cost = tuning.history_step / SAMPLES_PER_STEP, cost
        self._collector, self._is_collecting = self._new_collector(), True
        self._collector.note(clock.wall(), "daemon_started", f"benchd {__version__} started")
        self._writer = HistoryWriter(path) if path else None
        self._waiting = Batch()
        self._is_new = not (path and file_stamp(path))
        # What a read has found, and in which file, for the next write to act on.
        self._damage: tuple[str, FileStamp] | None = None
        self._writing: asyncio.Future[None] | None = None
        self._written_at = 0.0
        self._reading: asyncio.Future[Any] | None = None
        self._read_lock = asyncio.Lock()

    @property
    def is_kept(self) -> bool:
        return self._path is not None and self._retention() > 0

    def settings(self) -> Json | None:
        if not (self._writer and self.is_kept):
            return None
        return {
            "retention_seconds": self._retention(),
            "step_seconds": self._tuning.history_step,
            "began_at": self._writer.began_at,
        }

    def add(self, entry: Entry) -> None:
        if self._is_collecting:
            self._collector.add(entry)

    async def run(self) -> None:
        while True:
            self._is_collecting = self.is_kept
            if self._is_collecting:
                await self._sample()
                if self._collector.has_news or self.problem:
                    self._start_writing()
                self._check_progress()
            else:
                self._collector, self._waiting, self.problem = self._new_collector(), Batch(), None
            await asyncio.sleep(self._sample_every - self._clock.wall() % self._sample_every)

    async def close(self) -> None:
        if not self._written_at:  # the daemon could not start
            return
        self._collector.note(self._clock.wall(), "daemon_stopped", "benchd stopped")
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._tuning.final_save_timeout):
                await self._write_now(None)
                if self._writer:
                    await in_thread(self._writer.close)

    async def view(self, since: str, until: str | None, key: ProbeKey | None) -> Json:
        """Of one probe up to this moment, or else of all. Raises HistoryError and UserError."""
        period = parse_period(since, until, self._clock.wall())
        step = self._tuning.history_step
        if key is None:
            return await self.read(lambda reader: fleet_view(reader, period, step))
        return await self.read(lambda reader: probe_view(reader, key, period, step), key)

    async def read(self, query: Callable[[HistoryReader], T], key: ProbeKey = ("", "")) -> T:
        """First writes what is waiting, with the open interval of the probe `key`."""
        if (path := self._path) is None or not self.is_kept:
            raise HistoryError("this daemon keeps no history")

        stamp: FileStamp = None

        def run_query() -> T:
            nonlocal stamp
            stamp = file_stamp(path)
            with open_history(path) as reader:
                return query(reader)

        try:
            # One at a time, so that neither many readers nor a hung disk can pile up threads.
            async with asyncio.timeout(self._tuning.save_timeout), self._read_lock:
                if self._reading:
                    await asyncio.wait([self._reading])
                # A slow write must not hold up the view, unless there is nothing to read yet.
                patience = None if self._is_new else self._tuning.history_catch_up
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(patience):
                        await self._write_now(key)
                self._reading = reading = in_thread(run_query)
                return await asyncio.shield(reading)
        except TimeoutError:
            raise HistoryError(NO_ANSWER) from None
        except DamagedHistory as error:
            self._damage = str(error), stamp
            self._start_writing()
            raise

    def families(self) -> Iterator[Family]:
        if self._writer and self.is_kept:
            yield Family(
                "benchd_history_last_write_successful",
                "gauge",
                "1 if the last attempt to write the history succeeded, otherwise 0.",
                [Point({}, int(self.problem is None))],
            )
            yield Family(
                "benchd_history_size_bytes",
                "gauge",
                "The size of the history file, in bytes.",
                [Point({}, self._writer.size)],
            )

    def _new_collector(self) -> Collector:
        step, longest_sample = self._tuning.history_step, self._sample_every + SAMPLE_SLACK
        return Collector(self._clock.wall(), step, longest_sample, self._cost)

    async def _sample(self) -> None:
        now = self._clock.wall()  # one time for all, so that no interval can end in between
        await complete(self._collector.advance(now))
        async for each in in_slices(self._statuses()):
            key = each.target.name, each.probe.name
            self._collector.observe([Observation(key, each.state, each.reason, each.signals)], now)

    async def _write_now(self, only: ProbeKey | None) -> None:
        while self._writing:
            await asyncio.wait([self._writing])
        self._collector.close_early(self._clock.wall(), only)
        if self._collector.has_news:
            self._start_writing()
        if self._writing:
            await asyncio.wait([self._writing])

    def _start_writing(self) -> None:
        batch = self._waiting.followed_by(self._collector.take_batch(), MAX_WAITING)
        if self._writing:
            self._waiting = batch
            return
        self._waiting, self._written_at = Batch(), self._clock.monotonic()
        if self._writer and self.is_kept:
            self._writing = asyncio.ensure_future(self._write(self._writer, batch))

    async def _write(self, writer: HistoryWriter, batch: Batch) -> None:
        # A clock that is set forward by mistake must not make the history look old.
        now = min(self._clock.wall(), self._clock.monotonic() + self._offset_at_start)
        retention, damage, self._damage = self._retention(), self._damage, None

        def write() -> None:
            if damage:
                writer.set_aside_if_same(*damage)
            writer.write(batch, now, retention)

        try:
            await in_thread(write)
            self._is_new = False
            self._set_problem(None)
            await complete(draining(batch.intervals))
        except HistoryError as error:
            self._waiting = batch.followed_by(self._waiting, MAX_WAITING)
            self._set_problem(str(error))
        except Exception as error:  # the batch is dropped, since it may be what is at fault
            self._set_problem(f"benchd hit an unexpected {type(error).__name__}")
        finally:
            self._writing = None

    def _check_progress(self) -> None:
        waited = self._clock.monotonic() - self._written_at
        if self._writing and waited > self._tuning.save_timeout:
            self._set_problem(NO_ANSWER)

    def _set_problem(self, reason: str | None) -> None:
        problem = reason and f"cannot write the history: {reason}"
        if problem and not self.problem:
            log.warning("%s", problem)
        elif self.problem and not problem:
            log.info("writing the history works again")
        self.problem = problem
