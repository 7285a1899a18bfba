"""Runs a plan's rows."""

import asyncio
import contextlib
import itertools
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from benchd.config.plan import Plan, RowConfig
from benchd.config.target import EnergyConfig, TargetConfig
from benchd.core.errors import UserError
from benchd.core.runs import PlanRow
from benchd.core.tasks import in_thread, run_until
from benchd.experiment.plans import power
from benchd.experiment.plans.docker_engine import DockerEngine, ServerFailed
from benchd.experiment.plans.presets import container_for
from benchd.experiment.plans.server import ManagedServer
from benchd.experiment.plans.state import PlanState, row_key, with_same_files
from benchd.experiment.progress import describe_sending_time
from benchd.experiment.sweep import RunSequence
from benchd.results.scaling import with_scaling
from benchd.results.schema import FailedRow, Results, Run
from benchd.workload.resolve import as_its_file_says
from benchd.workload.source import RequestSource

SHOWN_PORT = 8000


def label(plan: Plan, row: RowConfig) -> str:
    limit = [f"{row.power_limit:g} W"] if row.power_limit else []
    return " ".join(
        [*(f"{k}={v}" for k, v in row.settings.items()), *limit, plan.probe_for(row).name]
    )


def open_workload(plan: Plan) -> RequestSource:
    """Opens the probe's dataset and other files. Raises UserError."""
    return RequestSource(as_its_file_says(plan.probe_for(plan.expanded()[0])))


def describe_time(plan: Plan, rows: Sequence[RowConfig]) -> str | None:
    """How long these rows may take, if there are any."""
    if not rows:
        return None
    sending = describe_sending_time([plan.probe_for(row) for row in rows], plan.level, parts="rows")
    starts = len(list(itertools.groupby(row.settings for row in rows)))
    times = "" if starts == 1 else f" {starts:,} times"
    return f"{sending} Starting the server{times} takes more time."


def _check(plan: Plan) -> list[str]:
    """Refuses whatever is known to be wrong before anything starts. Returns the GPUs' UUIDs."""
    gpus = power.gpu_uuids(plan.server.gpus) if plan.server.gpus else []
    if plan.power_limits:
        power.check_range(gpus, plan.power_limits)
    for row in plan.expanded():
        for mount in container_for(plan.server, row.settings, gpus, SHOWN_PORT).mounts:
            if not (mount.writable or mount.source.exists()):
                raise UserError(f"{mount.source} does not exist")
            try:
                if not mount.source.exists():
                    mount.source.mkdir(parents=True)
            except OSError as error:
                raise UserError(f"cannot make {mount.source}: {error.strerror}") from None
    return gpus


class PlanRun:
    """One pass over a plan. It skips the rows that an earlier, interrupted pass finished."""

    def __init__(self, plan: Plan, path: Path, state: PlanState) -> None:
        self._plan, self._path, self._state = plan, path, state
        self._gpus, source = _check(plan), open_workload(plan)
        self._engine = DockerEngine(state.owner)
        self._server = ManagedServer(plan.server, self._gpus, self._engine)
        self._limits = power.PowerLimits(state.saved_power_limits)
        # A tag such as :latest may have been built again.
        image, earlier = self._engine.image_id(plan.server.image), state.finished(path)
        same_image = {k: r for k, r in earlier.items() if r.row and r.row.image_id == image}
        self._finished = with_same_files(same_image, source)
        self.resumes = bool(self._finished)
        self._failed: list[FailedRow] = []

    def describe_time(self) -> str | None:
        """A sentence on how long the rows that are left may take."""
        plan = self._plan
        rows = [row for row in plan.expanded() if row_key(plan, row) not in self._finished]
        return describe_time(plan, rows)

    def results(self) -> Results:
        keys = (row_key(self._plan, row) for row in self._plan.expanded())
        runs = [self._finished[key] for key in keys if key in self._finished]
        return Results(runs=with_scaling(runs), failed_rows=self._failed)

    async def run(self, sequence: RunSequence) -> None:
        try:
            await run_until(sequence.stop, self._rows(sequence))
        finally:
            try:
                self._limits.restore()
            finally:
                try:
                    await self._server.remove()
                except ServerFailed as error:
                    raise UserError(f"{error}; the next plan removes them") from None

    async def _rows(self, sequence: RunSequence) -> None:
        plan, rows = self._plan, self._plan.expanded()
        failed_settings: dict[
            str, FailedRow
        ] = {}  # by the settings that the server would not start with
        for number, row in enumerate(rows, 1):
            described = PlanRow(
                plan.server.image,
                row.settings,
                row.power_limit,
                plan.curve_of(row),
                label(plan, row),
            )
            sequence.report_start(f"{number}/{len(rows)} {described.label}")
            if row_key(plan, row) in self._finished:
                sequence.report_finish("finished earlier")
                continue
            self._limits.set(self._gpus, row.power_limit)
            outcome = failed_settings.get(repr(row.settings)) or await self._row(
                sequence, row, described, failed_settings
            )
            sequence.check_workers()
            if isinstance(outcome, FailedRow):
                self._failed.append(replace(outcome, row=described))
                sequence.report_finish(outcome.error)
            elif not outcome.interrupted:
                self._finished[row_key(plan, row)] = outcome
                self._state.save_finished(self._path, self._finished)
                sequence.report_finish(outcome)

    async def _row(
        self,
        sequence: RunSequence,
        row: RowConfig,
        described: PlanRow,
        failed_settings: dict[str, FailedRow],
    ) -> Run | FailedRow:
        started = False
        try:
            address = await self._server.ready_with(row.settings)
            started = True
            image = await in_thread(lambda: self._engine.image_id(described.image))
            described_run = replace(described, image_id=image)
            return await self._measure(sequence, row, described_run, str(address))
        except ServerFailed as error:
            failed = FailedRow(
                described, self._server.printable(str(error)), await self._server.log()
            )
        if not started:
            failed_settings[repr(row.settings)] = failed
        with contextlib.suppress(ServerFailed):
            await self._server.remove()
        return failed

    async def _measure(
        self, sequence: RunSequence, row: RowConfig, described: PlanRow, url: str
    ) -> Run:
        plan = self._plan
        energy = plan.energy or (
            EnergyConfig(source="nvml", gpus=tuple(self._gpus)) if self._gpus else None
        )
        probe = replace(plan.probe_for(row), name=label(plan, row))
        target = TargetConfig(
            url=url, name=plan.server.preset, model=plan.model, energy=energy, probes=(probe,)
        )
        measuring = asyncio.create_task(sequence.measure(target, probe, plan.level, row=described))
        tasks = [measuring, watching := asyncio.create_task(self._server.raise_when_dead())]
        try:
            done, _ = await asyncio.wait(
                tasks, timeout=plan.row_timeout, return_when=asyncio.FIRST_COMPLETED
            )
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        if watching in done:
            watching.result()
        if not done:
            raise ServerFailed(f"the row took longer than its limit of {plan.row_timeout:g} s")
        await self._server.check_alive()
        run = measuring.result()
        if not (run.ok_requests or run.interrupted):
            raise ServerFailed(f"no request succeeded: {next(iter(run.errors), 'none was sent')}")
        return run
