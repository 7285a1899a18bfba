"""The load generator of a run with several workers: passes orders on, and merges their entries.

Each report says up to which moment it is complete. The entries up to the earliest of those moments
are all known, so they are delivered, in their order. The next report is always read from the worker
that is furthest behind. So few entries wait here, and if a worker fails, what has been delivered is
the whole run up to one moment.
"""

import bisect
import os
from collections.abc import Callable
from operator import itemgetter

from msgspec.structs import replace

from benchd.config.probe import ProbeConfig
from benchd.config.run_length import RunLength
from benchd.config.shard import Shard
from benchd.config.target import TargetConfig
from benchd.core.errors import UserError
from benchd.core.events import Entry
from benchd.experiment.generator import Deliver
from benchd.experiment.workers.messages import (
    Finish,
    MeasureFrom,
    Order,
    Prepare,
    Report,
    Resume,
    Send,
    Step,
    Stop,
    name_of,
)
from benchd.experiment.workers.pool import Worker, WorkerPool
from benchd.load.probe import Probe
from benchd.load.schedule import shard_requests
from benchd.transport.credentials import secret_files

_MOMENT = itemgetter(1)


def useful_workers(probe: ProbeConfig, length: RunLength, shard: Shard) -> tuple[int, str | None]:
    """How many of those asked for have work, and a sentence for the user if that is not all."""
    asked = length.workers or 1
    needs: dict[str, int] = {}
    if not probe.open_loop:
        needs["a user of its own"] = shard.share(probe.users)
    elif probe.max_in_flight:
        needs["a share of --max-in-flight"] = probe.in_flight_cap(shard)
    if length.requests and asked > 1:
        needs["one of the --requests"] = shard_requests(probe, length.requests, shard)
    need, most = min(needs.items(), key=itemgetter(1), default=("", asked))
    if (count := max(1, most)) >= asked:
        return asked, None
    return count, f"Using {count} of the {asked} workers, since each needs {need}."


def check_readable_by_workers(target: TargetConfig) -> None:
    """Raises UserError for a secret that comes from a pipe, which only one process could read."""
    for file in secret_files(target):
        if os.path.exists(file) and not (os.path.isfile(file) or os.path.isdir(file)):
            raise UserError(
                f"with --workers, {file} must be a regular file, since each worker reads it; "
                "save it as one, or use an environment variable"
            )


class WorkerGenerator:
    """Divides one shard of a run among `count` workers. Its coroutines raise WorkerFailure."""

    notice = 0.05

    def __init__(
        self,
        probe: Probe,
        length: RunLength,
        shard: Shard,
        deliver: Deliver,
        *,
        pool: WorkerPool,
        count: int,
        is_traced: bool,
    ) -> None:
        self.probe, self._length, self._shard, self._deliver = probe, length, shard, deliver
        self._pool, self._count, self._is_traced = pool, count, is_traced
        self._now = probe.target.clock.monotonic
        self.delivered_until = 0.0
        self._reports: dict[Worker, Report] = {}  # the last of each
        self._waiting: list[tuple[Entry, float, bool]] = []
        self._timer: tuple[float, Callable[[float], None]] | None = None
        self._measured_from: float | None = None
        self._has_sent = self._is_stopped = self._is_finished = False

    @property
    def in_flight(self) -> int:
        return sum(report.in_flight for report in self._reports.values())

    @property
    def is_sending(self) -> bool:
        sending = [report.is_sending for report in self._reports.values()]
        return not self._is_stopped and (any(sending) or not sending)

    @property
    def next_due(self) -> float:
        return max((report.next_due for report in self._reports.values()), default=0.0)

    @property
    def dataset_notes(self) -> list[str]:
        """Every worker reads all the rows, so each has the same notes as far as it has read."""
        notes = [report.dataset_notes for report in self._reports.values()]
        return max([*notes, self.probe.source.notes], key=len)

    async def prepare(self) -> None:
        self._reports = dict.fromkeys(await self._pool.take(self._count), Report())
        for number, worker in enumerate(self._reports):
            worker.tell(order := self._preparation(number))
        await self._wait_for(order)

    async def run(self, seconds: float | None = None) -> None:
        self._has_sent = True
        self._tell(order := Send(self._measured_from or self._now() + self.notice, seconds))
        await self._wait_for(order)

    async def resume(self) -> None:
        rows = (report.next_row_at for report in self._reports.values())
        self._tell(order := Resume(min((at for at in rows if at is not None), default=None)))
        await self._wait_for(order)

    def measure_from(self, moment: float) -> None:
        self._measured_from = moment
        self._tell(MeasureFrom(moment))

    def stop(self) -> None:
        if not self._is_stopped:
            self._is_stopped = True
            self._tell(Stop())

    def call_at(self, moment: float, act: Callable[[float], None]) -> None:
        self._timer = moment, act

    async def finish(self) -> None:
        if not self._has_sent:  # they may still be starting, and have nothing to deliver
            return
        self._timer = None
        self._tell(order := Finish())
        await self._wait_for(order)
        self._is_finished = True

    def close(self) -> None:
        self.probe.close()
        if not self._is_finished:
            self._pool.kill()

    def _preparation(self, number: int) -> Prepare:
        probe = self.probe
        assert probe.target.server is not None
        return Prepare(
            target=probe.target.config,
            server=probe.target.server,
            probe=probe.config,
            calibration=replace(probe.calibration, failure=None),  # which cannot be pickled
            workload=probe.workload,
            salt=probe.source.salt,
            length=self._length,
            shard=self._shard.of_worker(number, self._count),
            is_traced=self._is_traced,
        )

    def _tell(self, order: Order) -> None:
        for worker in self._reports:
            worker.tell(order)

    async def _wait_for(self, step: Step) -> None:
        """Delivers entries until every worker has completed that step."""
        reports, busy = self._reports, list(self._reports)
        while busy:
            worker = min(busy, key=lambda each: reports[each].until)
            tuning = self._pool.tuning
            patience = tuning.patience_at_end if isinstance(step, Finish) else tuning.patience
            reports[worker] = report = await worker.receive(patience)
            self._waiting += report.records
            self._waiting += report.events
            if not (report.is_sending or self.probe.config.open_loop):
                self.stop()  # it has sent the last request, which paused users need not wait to see
            if report.completed == name_of(step):
                busy.remove(worker)
            latest = max(each.until for each in reports.values())
            self._advance_to(min((reports[each].until for each in busy), default=latest))

    def _advance_to(self, horizon: float) -> None:
        self._waiting.sort(key=_MOMENT)
        while self._timer and self._timer[0] <= horizon:
            (moment, act), self._timer = self._timer, None
            self._deliver_until(moment)
            act(moment)
        self._deliver_until(horizon)

    def _deliver_until(self, moment: float) -> None:
        count = bisect.bisect_right(self._waiting, moment, key=_MOMENT)
        for entry, at, is_warm_up in self._waiting[:count]:
            self._deliver(entry, at, is_warm_up)
        del self._waiting[:count]
        self.delivered_until = max(self.delivered_until, moment)
