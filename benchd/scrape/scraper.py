"""Polls the servers' metrics pages and the GPUs, and emits the readings as samples.

Each round of POLL_EVERY seconds groups the targets by source, so a source that several targets
share is read once. A source that has not answered the last poll is not polled again.

Parsing a thousand pages a second would take a whole core. So beyond PAGES_PER_ROUND, the servers'
pages take turns, at most MOST_ROUNDS_BETWEEN rounds apart. Energy needs its tokens counted at the
same time, so whatever is read for a target with an energy source is still read in every round.

A server need not have a metrics page. If none was configured and no usual one has ever given known
metrics, that is not an error. For a kind of server that can have metrics, one sample says so, after
the search has gone on for long enough that the server has had a request.
"""

import asyncio
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

from benchd.backends.dialect import Server
from benchd.config.target import TargetConfig
from benchd.core.clock import SYSTEM_CLOCK, Clock
from benchd.core.events import Emit, Restart
from benchd.core.samples import Sample, ServerState
from benchd.core.time_slices import complete, in_slices
from benchd.core.tracebacks import without_traceback
from benchd.scrape import sources
from benchd.scrape.endpoints import ScrapeEndpoints, scrape_endpoints
from benchd.scrape.gpus import GpuSelection, GpuTracker, GpuUse
from benchd.scrape.page_search import PageSearch
from benchd.scrape.server_metrics import RestartDetector, server_state
from benchd.scrape.server_pages import pages_of
from benchd.scrape.sources import PollResult, Source
from benchd.transport.endpoint import Endpoint
from benchd.transport.failure import Failure

POLL_EVERY = 1.0
REPORT_NO_METRICS_AFTER = 60.0
PAGES_PER_ROUND, MOST_ROUNDS_BETWEEN = 100, 15


class ScrapedTarget(Protocol):
    """What the scraper needs from a target."""

    config: TargetConfig
    endpoint: Endpoint
    server: Server | None
    paused: bool

    @property
    def active_at(self) -> float: ...

    def suspect_change(self) -> None: ...


class _TargetScrape:
    """What the scraper remembers about one target."""

    def __init__(self, target: ScrapedTarget, endpoints: ScrapeEndpoints) -> None:
        self.target, self.name = target, target.config.name
        self.endpoints = endpoints
        energy = target.config.energy
        self.selection = GpuSelection(energy.gpus, energy.pod) if energy else GpuSelection(())
        self.restarts = RestartDetector()
        self._last_state: ServerState | None = None
        self._busy_at = 0.0
        self.search = PageSearch()
        self.turn = 0  # the last round in which its page had its turn
        self._pages: tuple[Server | None, list[Endpoint]] = None, []  # and the server they are for
        self._reported_no_metrics = False

    @property
    def idle_watts(self) -> float | None:
        """The idle power that the target configures for each of its GPUs."""
        energy = self.target.config.energy
        return energy.idle_watts if energy else None

    @property
    def expects_metrics(self) -> bool:
        """Whether its metrics page was configured or has worked, so that a failure is an error."""
        return self.search.found or self.endpoints.metrics_configured

    @property
    def active_at(self) -> float:
        """When the server last had work, from benchd or from any other client."""
        return max(self._busy_at, self.target.active_at)

    def use_endpoints(self, endpoints: ScrapeEndpoints) -> None:
        self.endpoints, self._pages = endpoints, (None, [])

    def note_state(self, state: ServerState, now: float) -> None:
        self.search.note_success()
        last, self._last_state = self._last_state, state
        if state.running or (last and last.output_tokens != state.output_tokens):
            self._busy_at = now

    def note_no_metrics(self, problem: str, now: float, report_after: float) -> str | None:
        """Returns what to tell the user, at most once."""
        server = self.target.server
        assert server is not None
        first = self.search.note_failure(problem, len(self._pages_of(server)), now)
        advice = pages_of(server).advice
        is_due = self.search.seconds_searched(now) >= report_after and not self._reported_no_metrics
        if not (first and advice and is_due):
            return None
        self._reported_no_metrics = True
        return f"{first}. To get them, {advice}, or set metrics (--metrics) to their URL"

    def metrics_page(self, now: float) -> Endpoint | None:
        server = self.target.server
        return self.search.page(self._pages_of(server), now) if server else None

    def _pages_of(self, server: Server) -> list[Endpoint]:
        if self._pages[0] is not server:
            self._pages = server, self.endpoints.metrics_pages(server)
        return self._pages[1]


class _Job:
    """One source to poll, and the targets that need its server metrics or its GPUs."""

    def __init__(self, page: Endpoint | None) -> None:
        self.page = page
        self.for_server: list[_TargetScrape] = []
        self.for_energy: list[_TargetScrape] = []
        self.takes_turns = True  # none of its targets has an energy source


class Scraper:
    """Reads the server metrics and the GPU metrics of a changing set of targets."""

    def __init__(
        self,
        targets: Iterable[ScrapedTarget],
        emit: Emit,
        clock: Clock = SYSTEM_CLOCK,
        poll_every: float = POLL_EVERY,
        open_source: Callable[[Endpoint | None], Source] = sources.open_source,
        report_no_metrics_after: float = REPORT_NO_METRICS_AFTER,
    ) -> None:
        self._report_no_metrics_after = report_no_metrics_after
        self._clock, self._poll_every, self._open_source = clock, poll_every, open_source
        self._scrapes: dict[str, _TargetScrape] = {}
        self._with_energy: dict[str, _TargetScrape] = {}
        for each in targets:
            self.add_target(each, scrape_endpoints(each.config, each.endpoint))
        self._round = 0
        self._emit = emit
        self._gpus = GpuTracker()
        self._users: dict[str, list[_TargetScrape]] = {}  # by GPU; some may have left it since
        self._sources: dict[object, Source] = {}
        self._polling: dict[object, asyncio.Task[None]] = {}

    def add_target(self, target: ScrapedTarget, endpoints: ScrapeEndpoints) -> None:
        """Adds a target, or updates a known one whose credentials or exporter have changed."""
        known = self._scrapes.get(target.config.name)
        if known and known.target is target:
            known.use_endpoints(endpoints)
        else:
            known = self._scrapes[target.config.name] = _TargetScrape(target, endpoints)
        if target.config.energy:
            self._with_energy[known.name] = known
        else:
            self._with_energy.pop(known.name, None)

    def remove_target(self, name: str) -> None:
        del self._scrapes[name]
        self._with_energy.pop(name, None)

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        try:
            while True:
                began = loop.time()
                jobs: dict[object, _Job] = {}
                await complete(self._add_jobs(jobs))
                await complete(self._release_unused(jobs))
                due = await self._due(jobs)
                await complete(jobs.popitem() for _ in range(len(jobs)))  # which frees the others
                # Spread over the round: parsing many pages at once would delay reading replies.
                for number, (key, job) in enumerate(due, 1):
                    self._start(key, job)
                    await asyncio.sleep(began + self._poll_every * number / len(due) - loop.time())
                await asyncio.sleep(began + self._poll_every - loop.time())
        finally:
            for task in self._polling.values():
                task.cancel()

    async def poll(self) -> None:
        """Reads every source afresh, and returns when all have answered or failed."""
        await asyncio.gather(*self._polling.values(), return_exceptions=True)
        scrapes = self._active(self._scrapes.values())
        for scrape in scrapes:
            scrape.search.stop_waiting()
        jobs = self._jobs()
        while jobs:
            await asyncio.gather(*(self._start(key, job) for key, job in jobs.items()))
            jobs = {
                key: job
                for key, job in self._jobs().items()
                if any(scrape.search.amid_pass for scrape in job.for_server)
            }

    def _release_unused(self, jobs: dict[object, _Job]) -> Iterator[None]:
        for key in list(self._sources):
            if key not in jobs:
                del self._sources[key]
                self._polling.pop(key).cancel()
            yield
        for uuid in self._gpus.uuids():
            if released := self._gpus.release(self._use_of, [uuid]):
                time = self._clock.wall()
                self._emit(Sample(time=time, source="energy", targets=(), gpus=released))
            yield

    def _active(self, scrapes: Iterable[_TargetScrape]) -> list[_TargetScrape]:
        """Leaves out the targets that were removed, replaced or paused."""
        return [
            each
            for each in scrapes
            if self._scrapes.get(each.name) is each and not each.target.paused
        ]

    def _jobs(self) -> dict[object, _Job]:
        jobs: dict[object, _Job] = {}
        list(self._add_jobs(jobs))
        return jobs

    def _add_jobs(self, jobs: dict[object, _Job]) -> Iterator[None]:
        """Yields after each target, so that the caller can pause."""

        def job(page: Endpoint | None, scrape: _TargetScrape) -> _Job:
            key = page and (page.address, page.security, tuple(page.headers.items()))
            found = jobs.setdefault(key, _Job(page))
            found.takes_turns &= not scrape.target.config.energy
            return found

        for scrape in self._active(self._with_energy.values()):
            job(scrape.endpoints.energy, scrape).for_energy.append(scrape)
            yield
        for scrape in list(self._scrapes.values()):
            if not scrape.target.paused and (page := scrape.metrics_page(self._clock.monotonic())):
                job(page, scrape).for_server.append(scrape)
            yield

    async def _due(self, jobs: dict[object, _Job]) -> list[tuple[object, _Job]]:
        """Of the jobs that take turns, those that have waited longest."""
        items = list(jobs.items())
        last_turns = {
            number: job.for_server[0].turn
            async for number, (_, job) in in_slices(enumerate(items))
            if job.takes_turns
        }
        count = max(PAGES_PER_ROUND, math.ceil(len(last_turns) / MOST_ROUNDS_BETWEEN))
        longest_waiting = sorted(last_turns, key=last_turns.__getitem__)
        self._round += 1
        for number in longest_waiting[:count]:
            items[number][1].for_server[0].turn = self._round
        left_out = set(longest_waiting[count:])
        return [item for number, item in enumerate(items) if number not in left_out]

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
        if not self._active([*job.for_server, *job.for_energy]):
            return
        try:
            polled, problem = await source.poll(), None
        except Failure as failure:
            polled, problem = PollResult([]), without_traceback(failure)
        by_model = defaultdict(list)
        for scrape in self._active(job.for_server):
            # The search for its page may have moved on since the job was made.
            page = scrape.metrics_page(self._clock.monotonic())
            if scrape.target.server and page and job.page and page.address == job.page.address:
                by_model[scrape.target.server.model].append(scrape)
        for scrapes in by_model.values():
            self._read_server(source, scrapes, polled, problem)
        if scrapes := self._active(job.for_energy):
            self._read_energy(source, scrapes, polled, problem)

    def _read_server(
        self,
        source: Source,
        scrapes: list[_TargetScrape],
        polled: PollResult,
        failure: Failure | None,
    ) -> None:
        server, now = scrapes[0].target.server, self._clock.monotonic()
        assert server is not None
        state = server_state(polled.series, server)
        problem = None
        if failure:
            problem = failure.message
        elif not state:
            problem = "the page has no server metrics that benchd knows for this model"
        for scrape in scrapes:
            if state:
                problem = self._track_server(scrape, state, now) or problem
            elif not scrape.expects_metrics:
                self._go_on_searching(scrape, source.printable(f"{source.name}: {problem}"), now)
            elif failure and failure.status == 404:
                scrape.search.note_page_gone()
        if names := tuple(scrape.name for scrape in scrapes if scrape.expects_metrics):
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

    def _go_on_searching(self, scrape: _TargetScrape, problem: str, now: float) -> None:
        if reason := scrape.note_no_metrics(problem, now, self._report_no_metrics_after):
            time, names = self._clock.wall(), (scrape.name,)
            self._emit(Sample(time=time, source="server", targets=names, unavailable=reason))

    def _track_server(self, scrape: _TargetScrape, state: ServerState, now: float) -> str | None:
        """Notes the state and emits a restart. Returns a problem if the state is unusable."""
        scrape.note_state(state, now)
        restarted = scrape.restarts.restarted(state, now)
        if scrape.restarts.several_replicas(now):
            return (
                "several replicas answer in turn at this address; "
                "set metrics to the metrics page of a single replica"
            )
        if restarted:
            scrape.target.suspect_change()
            self._emit(Restart(time=self._clock.wall(), target=scrape.name))
        return None

    def _read_energy(
        self,
        source: Source,
        scrapes: list[_TargetScrape],
        polled: PollResult,
        failure: Failure | None,
    ) -> None:
        problems = {
            scrape: failure.message if failure else scrape.selection.update(polled.gpus)
            for scrape in scrapes
        }
        for scrape in scrapes:
            for uuid in scrape.selection.uuids:
                if scrape not in (users := self._users.setdefault(uuid, [])):
                    users.append(scrape)
        states = self._gpus.states(source.name, polled.gpus, self._use_of, self._clock.monotonic())
        gpu_problems = {gpu.uuid: f"{gpu.uuid}: {gpu.problem}" for gpu in states if gpu.problem}
        by_problem = defaultdict(list)
        for scrape, problem in problems.items():
            selected_problems = (
                gpu_problems[uuid] for uuid in scrape.selection.uuids if uuid in gpu_problems
            )
            by_problem[problem or next(selected_problems, None)].append(scrape.name)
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
            states = ()  # only the first sample carries them, so that energy counts once

    def _use_of(self, uuid: str) -> GpuUse | None:
        known = self._active(self._users.pop(uuid, ()))
        if not (users := [each for each in known if uuid in each.selection.uuids]):
            return None
        self._users[uuid] = users
        return GpuUse(
            tuple(each.name for each in users),
            max(each.active_at for each in users),
            next(filter(None, (each.idle_watts for each in users)), None),
            frozenset(filter(None, (each.selection.pod for each in users))),
        )
