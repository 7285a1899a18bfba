"""Runs one level after another against a server, with the same outputs."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterable
from pathlib import Path
from typing import Protocol

from msgspec.structs import replace

from benchd.config.probe import ProbeConfig
from benchd.config.run_length import ALONE, Part, RunLength
from benchd.config.target import TargetConfig
from benchd.experiment.bench import Bench, Progress
from benchd.export.outputs import Outputs
from benchd.load.target import Target
from benchd.results import search
from benchd.results.scaling import with_scaling
from benchd.results.schema import Results, Run


class Display(Protocol):
    def start(self, label: str) -> None: ...

    def show(self, progress: Progress) -> None: ...

    def finish(self, outcome: Run | str) -> None: ...


class Series:
    def __init__(self, outputs: Outputs, stop: asyncio.Event, display: Display) -> None:
        self.stop, self.display = stop, display
        self.reached_a_server = self.misdirected = False
        self._outputs = outputs
        self._idle_watts: float | None = None

    @property
    def over(self) -> bool:
        return self.stop.is_set() or self.misdirected

    async def measure(
        self, config: TargetConfig, probe: ProbeConfig, extent: RunLength, part: Part = ALONE
    ) -> Run:
        if config.energy and self._idle_watts:  # a GPU that has just worked is not idle yet
            config = replace(config, energy=replace(config.energy, idle_watts=self._idle_watts))
        target = Target(config)
        try:
            bench = Bench(target, probe, extent, self._outputs, part)
            run = await bench.run(self.stop, self.display.show)
        finally:
            await target.close()
        self.reached_a_server |= target.server is not None
        self.misdirected = bench.misdirected
        if run.energy and run.energy.idle_watts:
            self._idle_watts = run.energy.idle_watts / len(run.energy.gpus)
        return run


@contextlib.asynccontextmanager
async def series(
    records: Path | None, stop: asyncio.Event, display: Display, append: bool = False
) -> AsyncIterator[Series]:
    outputs = Outputs(records, append)
    opened = Series(outputs, stop, display)
    try:
        yield opened
    finally:
        # A wrong URL is reported at once, without waiting for a collector.
        await outputs.close(flush_otlp=opened.reached_a_server)


async def sweep(
    levels: Series, target: TargetConfig, probes: Iterable[ProbeConfig], extent: RunLength
) -> Results:
    remaining = iter(probes)
    return Results(runs=await _each(levels, target, lambda _: next(remaining, None), extent))


async def search_rate(
    levels: Series, target: TargetConfig, extent: RunLength, good: float
) -> Results:
    first = target.probes[0]

    def next_probe(runs: list[Run]) -> ProbeConfig | None:
        rate = search.next_rate(runs, first.rate or 1, good)
        return first.at(rate, None) if rate else None

    runs = sorted(await _each(levels, target, next_probe, extent), key=lambda run: run.rate or 0)
    return Results(runs=runs, search=search.conclusion(runs, good))


async def _each(
    levels: Series,
    target: TargetConfig,
    next_probe: Callable[[list[Run]], ProbeConfig | None],
    extent: RunLength,
) -> list[Run]:
    runs: list[Run] = []
    while not levels.over and (probe := next_probe(runs)):
        levels.display.start(probe.name)
        runs.append(await levels.measure(target, probe, extent))
        levels.display.finish(runs[-1])
    return with_scaling(runs)
