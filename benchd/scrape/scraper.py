"""Polls each source once a second, however many targets share it, and emits what it says."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Protocol

from benchd.backends.dialect import Server
from benchd.config.target import TargetConfig
from benchd.core.clock import SYSTEM_CLOCK, Clock
from benchd.core.events import Emit, Restart
from benchd.core.samples import Sample, ServerState
from benchd.scrape import sources
from benchd.scrape.endpoints import ScrapeEndpoints, scrape_endpoints
from benchd.scrape.gpus import GpuSelection, GpuTracker, GpuUse
from benchd.scrape.server_metrics import RestartDetector, server_state
from benchd.scrape.sources import Polled, Source
from benchd.transport.endpoint import Endpoint
from benchd.transport.failure import Failure

POLL_EVERY = 1.0
LOOK_AGAIN_AFTER = 60.0  # for a page that nobody named, and that the server may not have


class ScrapedTarget(Protocol):
    config: TargetConfig
    endpoint: Endpoint
    server: Server | None
    paused: bool

    @property
    def active_at(self) -> float: ...

    def suspect_change(self) -> None: ...


class _TargetScrape:
    """What is remembered about one target."""

    def __init__(self, target: ScrapedTarget, places: ScrapeEndpoints) -> None:
        self.target, self.name, energy = target, target.config.name, target.config.energy
        self.places = places
        self.selection = GpuSelection(energy.gpus if energy else ())
        self.restarts = RestartDetector()
        self.state: ServerState | None = None  # the last one seen
        self.busy_at = 0.0
        self.look_at = 0.0

    def metrics_page(self, now: float) -> Endpoint | None:
        server = self.target.server
        if server is None or now < self.look_at:
            return None
        return self.places.triton_metrics if server.backend == "triton" else self.places.metrics


class _Job:
    """One source, and the targets that want its server figures and its GPUs."""

    def __init__(self, page: Endpoint | None) -> None:
        self.page = page
        self.for_server: list[_TargetScrape] = []
        self.for_energy: list[_TargetScrape] = []


class Scraper:
    def __init__(
        self,
        targets: Iterable[ScrapedTarget],
        emit: Emit,
        clock: Clock = SYSTEM_CLOCK,
        poll_every: float = POLL_EVERY,
        open_source: Callable[[Endpoint | None], Source] = sources.open_source,
    ) -> None:
        self._clock, self._poll_every, self._open_source = clock, poll_every, open_source
        self._watches = {
            each.config.name: _TargetScrape(each, scrape_endpoints(each.config, each.endpoint))
            for each in targets
        }
        self._emit = emit
        self._gpus = GpuTracker()
        self._sources: dict[object, Source] = {}
        self._polling: dict[object, asyncio.Task[None]] = {}

    def watch(self, target: ScrapedTarget, places: ScrapeEndpoints) -> None:
        """A new target, or a known one whose credentials may have changed."""
        known = self._watches.get(target.config.name)
        if known and known.target is target:
            known.places = places
        else:
            self._watches[target.config.name] = _TargetScrape(target, places)

    def drop(self, name: str) -> None:
        del self._watches[name]

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        try:
            while True:
                began, jobs = loop.time(), self._jobs()
                self._let_go(jobs)
                # Spread over the second, or many pages at once would hold up the replies.
                for place, (key, job) in enumerate(jobs.items(), 1):
                    self._start(key, job)
                    await asyncio.sleep(began + self._poll_every * place / len(jobs) - loop.time())
                await asyncio.sleep(began + self._poll_every - loop.time())
        finally:
            for task in self._polling.values():
                task.cancel()

    async def poll(self) -> None:
        """Reads every source afresh, and returns when all have answered or failed."""
        await asyncio.gather(*self._polling.values(), return_exceptions=True)
        await asyncio.gather(*(self._start(key, job) for key, job in self._jobs().items()))

    def _let_go(self, jobs: dict[object, _Job]) -> None:
        for key in self._sources.keys() - jobs.keys():
            del self._sources[key]
            self._polling.pop(key).cancel()
        if released := self._gpus.release(self._uses()):
            self._emit(Sample(time=self._clock.wall(), source="energy", targets=(), gpus=released))

    def _awake(self, watches: Iterable[_TargetScrape]) -> list[_TargetScrape]:
        return [w for w in watches if self._watches.get(w.name) is w and not w.target.paused]

    def _jobs(self) -> dict[object, _Job]:
        jobs: dict[object, _Job] = {}

        def job(page: Endpoint | None) -> _Job:
            key = page and (page.address, page.security, tuple(page.headers.items()))
            return jobs.setdefault(key, _Job(page))

        watches = self._awake(self._watches.values())
        for watch in watches:
            if watch.target.config.energy:
                job(watch.places.energy).for_energy.append(watch)
        for watch in watches:
            if page := watch.metrics_page(self._clock.monotonic()):
                job(page).for_server.append(watch)
        return jobs

    def _start(self, key: object, job: _Job) -> asyncio.Task[None]:
        if key not in self._sources:
            self._sources[key] = self._open_source(job.page)
        task = self._polling.get(key)
        if task is None or task.done():
            if task and not task.cancelled():
                task.result()
            task = self._polling[key] = asyncio.create_task(self._poll(self._sources[key], job))
        return task

    async def _poll(self, source: Source, job: _Job) -> None:
        # A target may go or pause before its turn in the round, and again while it is read.
        if not self._awake([*job.for_server, *job.for_energy]):
            return
        try:
            polled, problem = await source.poll(), None
        except Failure as failure:
            polled, problem = Polled([]), failure
        by_model = defaultdict(list)
        for watch in self._awake(job.for_server):
            if watch.target.server:
                by_model[watch.target.server.model].append(watch)
        for watches in by_model.values():
            self._read_server(source, watches, polled, problem)
        if watches := self._awake(job.for_energy):
            self._read_energy(source, watches, polled, problem)

    def _read_server(
        self,
        source: Source,
        watches: list[_TargetScrape],
        polled: Polled,
        failure: Failure | None,
    ) -> None:
        server, now = watches[0].target.server, self._clock.monotonic()
        assert server is not None
        state = server_state(polled.series, server)
        problem = failure.message if failure else None if state else "it has no known series"
        for watch in watches:
            if state:
                problem = self._follow(watch, state, now) or problem
            elif watch.state is None and not watch.target.config.metrics:
                watch.look_at = now + LOOK_AGAIN_AFTER
        if names := tuple(w.name for w in watches if w.state or w.target.config.metrics):
            error = problem and source.printable(f"{source.name}: {problem}")
            state = None if error else state
            self._emit(
                Sample(
                    time=self._clock.wall(),
                    source="server",
                    targets=names,
                    server=state,
                    error=error,
                )
            )

    def _follow(self, watch: _TargetScrape, state: ServerState, now: float) -> str | None:
        if state.running or (watch.state and watch.state.output_tokens != state.output_tokens):
            watch.busy_at = now
        watch.state = state
        restarted = watch.restarts.restarted(state, now)
        if watch.restarts.several_replicas(now):
            return "several replicas answer in turn; set metrics to the page of one"
        if restarted:
            watch.target.suspect_change()
            self._emit(Restart(time=self._clock.wall(), target=watch.name))
        return None

    def _read_energy(
        self,
        source: Source,
        watches: list[_TargetScrape],
        polled: Polled,
        failure: Failure | None,
    ) -> None:
        problems = {
            watch: failure.message if failure else watch.selection.update(polled.gpus)
            for watch in watches
        }
        states = self._gpus.states(source.name, polled.gpus, self._uses(), self._clock.monotonic())
        ailing = {gpu.uuid: f"{gpu.uuid}: {gpu.problem}" for gpu in states if gpu.problem}
        by_problem = defaultdict(list)
        for watch, problem in problems.items():
            own = (ailing[uuid] for uuid in watch.selection.uuids if uuid in ailing)
            by_problem[problem or next(own, None)].append(watch.name)
        for problem, names in by_problem.items():
            error = problem and source.printable(f"{source.name}: {problem}")
            self._emit(
                Sample(
                    time=self._clock.wall(),
                    source="energy",
                    targets=tuple(names),
                    gpus=states,
                    error=error,
                )
            )
            states = ()

    def _uses(self) -> dict[str, GpuUse]:
        users = defaultdict(list)
        for watch in self._awake(self._watches.values()):
            for uuid in watch.selection.uuids:
                users[uuid].append(watch)
        return {
            uuid: GpuUse(
                tuple(watch.name for watch in watches),
                max(max(watch.busy_at, watch.target.active_at) for watch in watches),
                next((e.idle_watts for w in watches if (e := w.target.config.energy)), None),
            )
            for uuid, watches in users.items()
        }
