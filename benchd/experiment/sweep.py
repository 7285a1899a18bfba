"""Runs one load level after another against a server, with the same outputs and workers."""

import asyncio
import contextlib
import random
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from benchd.config.probe import ProbeConfig
from benchd.config.run_length import RunLength
from benchd.config.shard import WHOLE, Shard
from benchd.config.target import TargetConfig
from benchd.core.errors import UserError
from benchd.core.runs import PlanRow
from benchd.core.tasks import in_thread
from benchd.experiment.bench import Bench
from benchd.experiment.progress import Observer, describe_sending_time
from benchd.experiment.workers.generator import check_readable_by_workers
from benchd.experiment.workers.pool import WorkerPool
from benchd.export.outputs import Outputs
from benchd.load.stalls import StallMonitor
from benchd.load.target import Target
from benchd.results import search
from benchd.results.scaling import with_scaling
from benchd.results.schema import Results, Run
from benchd.workload.resolve import as_its_file_says
from benchd.workload.source import RequestSource


class Environment(NamedTuple):
    """Where runs get their target, with its clock, and their random numbers. Tests replace it."""

    new_target: Callable[[TargetConfig], Target] = Target
    new_stall_monitor: Callable[[], StallMonitor] = StallMonitor
    new_rng: Callable[[], random.Random] = random.Random
    new_worker_pool: Callable[[], WorkerPool] = WorkerPool


REAL_ENVIRONMENT = Environment()


class RunSequence:
    """Measures runs one after another, and carries over what they have in common."""

    def __init__(
        self,
        outputs: Outputs,
        stop: asyncio.Event,
        observer: Observer | None,
        announcement: str | None,
        environment: Environment,
    ) -> None:
        self.stop = stop
        self.reached_a_server = False
        self._outputs, self._observer, self._environment = outputs, observer, environment
        self._announcement = announcement
        self._misconfigured = False
        self._idle_watts: float | None = None
        self._pool = environment.new_worker_pool()
        self._worker_failure: str | None = None

    @property
    def should_stop(self) -> bool:
        return self.stop.is_set() or self._misconfigured or bool(self._worker_failure)

    def check_workers(self) -> None:
        """Raises UserError if a worker has failed, which interrupted the last run."""
        if self._worker_failure:
            raise UserError(f"the run is incomplete: {self._worker_failure}")

    async def close(self) -> None:
        try:
            await self._pool.close()
        finally:
            # A wrong URL is reported at once, without waiting for a collector.
            await self._outputs.close(flush_otlp=self.reached_a_server)

    def check_records(self) -> None:
        """Once the outputs are closed: raises UserError if the records file is incomplete."""
        if lost := self._outputs.dropped_records:
            reason = self._outputs.problem or "the disk was too slow or full for a while"
            raise UserError(f"{lost:,} lines are missing from the records file: {reason}")

    def announce(self) -> None:
        """Says how long the load may last, unless that has been said."""
        if self._observer and self._announcement:
            self._observer.announce(self._announcement)
        self._announcement = None

    def report_start(self, label: str) -> None:
        if self._observer:
            self._observer.start(label)

    def report_finish(self, outcome: Run | str) -> None:
        if self._observer:
            self._observer.finish(outcome)

    async def measure(
        self,
        config: TargetConfig,
        probe: ProbeConfig,
        length: RunLength,
        *,
        source: RequestSource | None = None,
        shard: Shard = WHOLE,
        start_at: float | None = None,
        row: PlanRow | None = None,
        needs_full_load: bool = False,
    ) -> Run:
        """`source` is the probe's, if the caller has opened it already."""
        if config.energy and self._idle_watts:  # a GPU that has just worked is not idle yet
            config = replace(config, energy=replace(config.energy, idle_watts=self._idle_watts))
        if self.reached_a_server and not row:  # a plan starts a new server for each row
            length = replace(length, wait=None)
        if (length.workers or 1) > 1:
            check_readable_by_workers(config)
        source = source or await open_source(probe)
        target = self._environment.new_target(config)
        try:
            bench = Bench(
                target,
                source,
                length,
                self._outputs,
                shard=shard,
                start_at=start_at,
                row=row,
                observer=self._observer,
                on_detected=self.announce,  # so that a wrong URL gets only its error
                stalls=self._environment.new_stall_monitor(),
                rng=self._environment.new_rng(),
                pool=self._pool,
                needs_full_load=needs_full_load,
            )
            run = await bench.run(self.stop)
        finally:
            await target.close()
        self.reached_a_server |= target.server is not None
        self._misconfigured, self._worker_failure = bench.misconfigured, bench.worker_failure
        if run.energy and run.energy.idle_watts:
            self._idle_watts = run.energy.idle_watts / len(run.energy.gpus)
        return run


async def open_source(probe: ProbeConfig) -> RequestSource:
    """Files are read in a thread, because the event loop may belong to a program that uses it."""

    def read() -> RequestSource:
        return RequestSource(as_its_file_says(probe))

    reads_files = probe.dataset or probe.system or probe.tokenizer or probe.images or probe.audio
    return await in_thread(read) if reads_files else read()


@contextlib.asynccontextmanager
async def run_sequence(
    records: Path | None,
    stop: asyncio.Event | None,
    observer: Observer | None = None,
    announcement: str | None = None,
    *,
    append: bool = False,
    environment: Environment = REAL_ENVIRONMENT,
) -> AsyncIterator[RunSequence]:
    """Opens the records file and the exports, and at the end flushes them and ends any workers."""
    outputs = Outputs(records, append, serves_metrics=False)
    sequence = RunSequence(outputs, stop or asyncio.Event(), observer, announcement, environment)
    try:
        yield sequence
    finally:
        await sequence.close()


async def sweep_levels(
    sequence: RunSequence, target: TargetConfig, probes: Sequence[ProbeConfig], length: RunLength
) -> Results:
    remaining = iter(probes)

    def next_probe(runs: list[Run]) -> ProbeConfig | None:
        """A higher level would only have more errors."""
        return None if runs and runs[-1].exceeded_error_rate is not None else next(remaining, None)

    return Results(runs=await _measure_each(sequence, target, next_probe, length))


async def search_rate(
    sequence: RunSequence, target: TargetConfig, length: RunLength, good: float
) -> Results:
    """Finds the highest rate at which the share `good` of the requests meets the probe's SLO."""
    first = target.probes[0]

    def next_probe(runs: list[Run]) -> ProbeConfig | None:
        rate = search.next_rate(runs, first.rate or 1, good)
        return first.at(rate, None) if rate else None

    runs = await _measure_each(sequence, target, next_probe, length, needs_full_load=True)
    runs.sort(key=lambda run: run.rate or 0)
    return Results(runs=runs, search=search.conclusion(runs, good))


def describe_search_time(first: ProbeConfig, length: RunLength) -> str:
    if length.for_probe(first).duration:
        return describe_sending_time([first] * search.MAX_LEVELS, length, may_stop=True)
    one = describe_sending_time([first], length)
    return f"{one} That is the first of up to {search.MAX_LEVELS} levels; lower rates take longer."


async def _measure_each(
    sequence: RunSequence,
    target: TargetConfig,
    next_probe: Callable[[list[Run]], ProbeConfig | None],
    length: RunLength,
    needs_full_load: bool = False,
) -> list[Run]:
    runs: list[Run] = []
    while not sequence.should_stop and (probe := next_probe(runs)):
        sequence.report_start(probe.name)
        runs.append(await sequence.measure(target, probe, length, needs_full_load=needs_full_load))
        sequence.report_finish(runs[-1])
    return with_scaling(runs)
