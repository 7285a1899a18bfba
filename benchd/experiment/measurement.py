"""The measured part of a run: its windows, its energy, its length and its result.

With `--stable`, a run is cut into windows of time and ends when the last three agree. Its figures
then cover only those three. Since that is not known in advance, a `MeasurementWindow` is opened at
each boundary, and counts from there to the end of the run.
"""

from typing import cast

import msgspec
from msgspec.structs import asdict, replace

from benchd import __version__
from benchd.config.run_length import RunLength
from benchd.core.events import Emit, Entry, RunEnded, RunStarted, WindowStarted
from benchd.core.record import Outcome, Record
from benchd.core.runs import (
    AGREEING_WINDOWS,
    Energy,
    PlanRow,
    RunEnding,
    RunSetup,
    Split,
    recorded_settings,
    without_keys,
)
from benchd.core.samples import Sample
from benchd.load.figures import CLOCK_STEP
from benchd.load.probe import Probe
from benchd.results.builder import RunBuilder, RunEntry
from benchd.results.energy import RunEnergy
from benchd.results.error_rate import ErrorRate
from benchd.results.schema import Run
from benchd.results.stability import Stability
from benchd.results.summary import Summary

_NOT_SETTINGS = ("wait", "max_error_rate", "workers")  # they shape no figure


def describe_run(
    probe: Probe, length: RunLength, split: Split | None, workers: int, row: PlanRow | None
) -> RunSetup:
    """What is about to run against what."""
    target, server, config = probe.target, probe.target.server, probe.config
    identifier = target.endpoint.identifier
    settings = without_keys(config.workload(probe.source.digest))
    settings |= {name: value for name, value in asdict(length).items() if name not in _NOT_SETTINGS}
    settings |= {"timeout": config.timeout, "slo": msgspec.to_builtins(config.slo)}
    return RunSetup(
        benchd_version=__version__,
        url=str(target.endpoint.address),
        backend=server.backend if server else target.config.backend,
        model=identifier(server.model) if server else target.config.model,
        server_version=identifier(server.version) or None if server else None,
        workload=probe.workload,
        rate=config.rate,
        concurrency=None if config.open_loop else config.users,
        settings=settings,
        split=split,
        workers=workers,
        row=row,
    )


class MeasurementWindow:
    """What is counted from one moment of a run on. Times are seconds since the run began."""

    def __init__(self, opened: float, energy: RunEnergy) -> None:
        self.opened, self.energy = opened, energy
        # The time after the opening that went to requests from before it; for users, their mean.
        self.carried_over = 0.0

    def carry_over(self, now: float, users: int) -> None:
        """Notes that one user's request from before the opening has ended."""
        self.carried_over += (now - self.opened) / users


class Measurement:
    """Collects one run, from the end of its warm-up on, and writes its events to the records."""

    def __init__(
        self,
        probe: Probe,
        setup: RunSetup,
        length: RunLength,
        energy_before: RunEnergy,
        emit: Emit,
        *,
        users: int,
        amid_load: bool,
        delay: float,
    ) -> None:
        """It begins in `delay` seconds. Moments such as `began` and `at` are monotonic times.

        `energy_before` holds the idle power seen so far, and `users` is this shard's share.
        """
        self._probe, self._setup, self._length, self._users = probe, setup, length, users
        self._energy_before, self._emit = energy_before, emit
        self._clock, self._target = probe.target.clock, probe.target.config.name
        self._is_closed_loop, self._pace = not probe.config.open_loop, probe.config.pace
        self.began, self._wall_offset = self._clock.monotonic() + delay, self._clock.wall_offset()
        began_at = round(self.began + self._wall_offset, 6)
        self._builder = RunBuilder(self._target, began_at)
        self._windows = [MeasurementWindow(0.0, energy_before.fork(amid_load))]
        self._stability = None
        if length.stable is not None:
            self._stability = Stability(length.stable, length.window or 0, probe.config.open_loop)
        self._stable = False
        limit = length.max_error_rate
        self._error_rate = None if limit is None else ErrorRate(limit)
        self.has_too_many_errors = self._stopped_early = False
        self._ended: float | None = None
        name, recorded = (
            probe.config.name,
            replace(setup, settings=recorded_settings(setup.settings)),
        )
        emit(RunStarted(time=began_at, target=self._target, probe=name, setup=recorded))

    @property
    def elapsed(self) -> float:
        return self._clock.monotonic() - self.began

    @property
    def summary(self) -> Summary:
        return self._builder.summary(self._stable)

    def add(self, entry: Entry, at: float, is_warm_up: bool) -> None:
        """A request of the warm-up is not counted, but may have kept its user from sending."""
        started = None
        if not is_warm_up:
            self._emit(entry)
            started = self._add_to_builder(entry, at)
            if self._error_rate:
                self._error_rate.add_entry(entry)
                self.has_too_many_errors = self._error_rate.is_surely_over
            if self._stability is None:  # then there is one window, and it began before this
                return
        if isinstance(entry, Record) and at >= self.began:
            self._add_to_windows(entry, started, at - self.began)

    def _add_to_windows(self, record: Record, started: float | None, ended: float) -> None:
        if self._stability:
            self._stability.add(record)
        # A user sends nothing for a new window until its earlier request has ended. Unless the
        # user would have been waiting for its interval anyway, that time is not the server's.
        if self._is_closed_loop and (record.duration_seconds or 0) >= self._pace:
            for window in self._windows:
                if started is None or (window.opened > 0 and started < window.opened):
                    window.carry_over(ended, self._users)

    def note_early_stop(self) -> None:
        self._stopped_early = True

    def add_sample(self, sample: Sample) -> None:
        elapsed = self.elapsed
        for window in self._windows:
            at = elapsed - window.opened if elapsed >= 0 else None
            window.energy.add(sample, at, run_ended=self._ended is not None)

    def close_window(self) -> bool:
        """Returns whether the run is stable now."""
        assert self._stability is not None
        self._stable = self._stability.close_window()
        return self._stable

    def open_window(self, at: float) -> None:
        name, time = self._probe.config.name, round(at + self._clock.wall_offset(), 6)
        event = WindowStarted(time=time, target=self._target, probe=name)
        self._emit(event)
        energy = self._energy_before.fork(amid_load=True)
        self._windows.append(MeasurementWindow(self._add_to_builder(event, at), energy))
        del self._windows[1:-AGREEING_WINDOWS]

    def stop(self, at: float) -> None:
        """The last request has ended. Later samples only complete the server's token count."""
        self._ended = max(0.0, at - self.began)

    def result(
        self,
        next_due: float | None,
        interrupted: bool,
        dataset_digest: str | None,
        dataset_notes: list[str],
        wait_note: str | None,
    ) -> Run:
        """For a run that sent all of `--requests`, `next_due` is when one more was due."""
        assert self._ended is not None
        window = self._windows[-AGREEING_WINDOWS] if self._stable else self._windows[0]
        total = self._ended - window.opened
        if next_due is not None:
            # N requests take N gaps between them, though the last gap is not waited for.
            busy = max(min(total, self.summary.busy_seconds), next_due - self.began)
        else:
            sending = 0.0 if self._stable else self._length.duration or 0.0
            busy = min(total, max(self.summary.busy_seconds, sending))
        if self._stability and self._stable and not self._is_closed_loop:
            serving = self._stability.serving_seconds(sum(self.summary.requests.values()))
            window.carried_over = max(0.0, busy - serving)
        is_over = self._error_rate and self._error_rate.is_over
        ending = RunEnding(
            elapsed_seconds=max(0.0, busy - window.carried_over),
            interrupted=interrupted,
            stable=None if self._length.stable is None else self._stable,
            dataset_notes=dataset_notes,
            dataset_digest=dataset_digest,
            energy=self._energy(window, max(busy, total)),  # a GPU works on hung requests too
            chunk_gaps=self.summary.chunk_gaps(),
            exceeded_error_rate=self._length.max_error_rate if is_over else None,
            stopped_early=self._stopped_early,
            dataset_reading=self._probe.source.reading,
            calibration_note=self._preparation_note(wait_note),
        )
        name, now = self._probe.config.name, round(self._clock.wall(), 6)
        self._emit(RunEnded(time=now, target=self._target, probe=name, ending=ending))
        return self._builder.build(self._setup, ending)

    def _preparation_note(self, wait_note: str | None) -> str | None:
        """What went wrong or was changed before the load began."""
        calibration = self._probe.calibration
        if self.summary.requests[Outcome.OK]:
            notes = [calibration.caveat]
        else:
            notes = [*calibration.hints(self.summary.commonest_error)]
        return "; ".join(filter(None, [wait_note, *notes])) or None

    def _energy(self, window: MeasurementWindow, seconds: float) -> Energy | None:
        if not self._probe.target.config.energy:
            return None
        summary, requests = self.summary, self.summary.requests[Outcome.OK]
        generates = self._probe.config.generates
        tokens = summary.output_tokens if generates else summary.input_tokens.total or 0
        return window.energy.result(seconds - window.carried_over, tokens, requests, seconds)

    def _add_to_builder(self, entry: Entry, at: float) -> float:
        """Timestamps give the same run as the records file will, unless the wall clock stepped."""
        stepped = abs(self._clock.wall_offset() - self._wall_offset) > CLOCK_STEP
        return self._builder.add(cast("RunEntry", entry), at - self.began if stepped else None)
