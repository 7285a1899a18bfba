"""The run builder: turns the record stream into a `Run`. No I/O.

A live benchmark, a records file and a set of shards all end in `_assemble`, so they cannot
disagree about a figure. The first two also share `RunBuilder`: a benchmark writes to its records
the same RunStarted, WindowStarted and RunEnded events that it gives to its own builder.

Throughput is divided by the time in which the server was busy: from the start of the run to the
last start of a request or the last answer. Waiting for a few hung requests to time out adds none.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

import msgspec
from msgspec.structs import asdict, replace

from benchd import __version__
from benchd.core.errors import UserError
from benchd.core.events import (
    ConversationEnded,
    Entry,
    Event,
    RunEnded,
    RunStarted,
    ServerEvent,
    Skipped,
    Started,
    WindowStarted,
)
from benchd.core.record import Record
from benchd.core.runs import AGREEING_WINDOWS, RunEnding, RunSetup, Split, recorded_settings
from benchd.core.text import printable
from benchd.results.report.recorded_events import RecordedEvents, Silences
from benchd.results.scaling import level, with_scaling
from benchd.results.schema import Run
from benchd.results.summary import Purpose, Summary, seconds_open

_LEVEL_NAME = re.compile(r"(?P<users>[1-9]\d{0,5}) users?|(?P<rate>\d{1,6}(\.\d{1,9})?) req/s")


RunEntry = Record | Skipped | ConversationEnded | WindowStarted
_COUNTED = Record, ConversationEnded, Skipped


class RunBuilder:
    """Folds the entries of one run, in memory that does not grow with the run."""

    def __init__(self, target: str, began: float, summary: Summary | None = None) -> None:
        """`began` is Unix time. All other times are seconds since then."""
        self._target, self._began = target, began
        self._whole = summary or Summary()
        # With --stable, each of these covers the requests that started from its window on.
        self._later: list[tuple[float, Summary]] = []

    def add(self, entry: RunEntry, ended: float | None = None) -> float:
        """Returns when the entry started. `ended` overrides its timestamp, after a clock step."""
        if isinstance(entry, Record):
            lasted = seconds_open(entry)
            started = entry.time - self._began if ended is None else ended - lasted
            self._whole.add_record(entry, started + lasted, lasted)
        else:
            lasted, started = 0.0, entry.time - self._began if ended is None else ended
            if isinstance(entry, WindowStarted):
                self._later = [*self._later, (started, Summary())][-AGREEING_WINDOWS:]
                return started
            self._whole.add(entry, started)
        for opened, summary in self._later:
            if started >= opened:
                summary.add(entry, started + lasted - opened)
        return started

    def summary(self, stable: bool | None = None) -> Summary:
        """Of the whole run or, if it became stable, of the windows that agreed."""
        return self._reported(stable)[1]

    def build(self, setup: RunSetup, ending: RunEnding) -> Run:
        opened, summary = self._reported(ending.stable)
        return _assemble(self._target, self._began + opened, setup, summary, ending, self._whole)

    def build_without_ending(self, setup: RunSetup, interrupted: bool) -> Run:
        """For records that have no RunEnded event."""
        elapsed = self.summary().busy_seconds
        return self.build(setup, RunEnding(elapsed_seconds=elapsed, interrupted=interrupted))

    def _reported(self, stable: bool | None) -> tuple[float, Summary]:
        return (
            self._later[0]
            if stable and len(self._later) == AGREEING_WINDOWS
            else (0.0, self._whole)
        )


class _ProbeBuilder:
    """For entries without a RunStarted event, where the earliest start may come on any line."""

    def __init__(self, began: float, summary: Summary, silences: Silences | None) -> None:
        self._began, self._summary, self._silences = began, summary, silences

    def add(self, entry: Record | ConversationEnded | Skipped) -> None:
        if (time := entry.time) < self._began:
            self._summary.shift_times(self._began - time)
            self._began = time
        if not isinstance(entry, Record):
            self._summary.add(entry, time - self._began)
            return
        lasted = seconds_open(entry)
        self._summary.add_record(entry, time - self._began + lasted, lasted)
        if self._silences:
            self._silences.add(time, time + lasted)

    def build(self, name: str, setup: RunSetup) -> Run:
        builder = RunBuilder(name, self._began, self._summary)
        return builder.build_without_ending(setup, interrupted=False)


def _assemble(
    target: str,
    began: float,
    setup: RunSetup,
    summary: Summary,
    ending: RunEnding,
    whole: Summary | None = None,
) -> Run:
    """`whole` is the summary of the whole run, if `summary` may be that of its stable part."""
    elapsed, open_loop = ending.elapsed_seconds, bool(setup.rate or "arrival" in setup.settings)
    # A trace or a ramp has no single rate to fall behind.
    judge_saturation = setup.rate and not ending.interrupted
    known_at_end = {name: value for name, value in asdict(ending).items() if name != "chunk_gaps"}
    return Run(
        time=began,
        target=target,
        offered_per_second=summary.offered if open_loop else None,
        saturation=summary.saturation(elapsed, whole) if judge_saturation else None,
        energy_joules=ending.energy.joules if ending.energy else None,
        **asdict(setup) | known_at_end | summary.measured(elapsed, ending.chunk_gaps),
    )


def runs_from_records(
    entries: Iterable[Entry], purpose: Purpose = "file", events: RecordedEvents | None = None
) -> list[Run]:
    """One run for each that `bench` or `sweep` recorded, and one for each probe of a daemon.

    It is quicker for a `purpose` that needs less. `events` is told what else the entries say.
    """
    runs: list[Run] = []
    announced: dict[tuple[str, str], tuple[RunBuilder, RunSetup]] = {}
    unannounced: dict[tuple[str, str], _ProbeBuilder] = {}
    servers: dict[str, ServerEvent] = {}
    from_daemon = False
    # The plots of benchmarks, which compare them, read more than those of a probe.
    bench_purpose: Purpose = "table" if purpose == "table" else "file"
    for entry in entries:
        if isinstance(entry, _COUNTED):
            key = entry.target, entry.probe
            if announced and (run := announced.get(key)):
                run[0].add(entry)
                continue
            if (probe := unannounced.get(key)) is None:
                is_level = bool(_LEVEL_NAME.fullmatch(entry.probe))
                own_purpose = bench_purpose if is_level else purpose
                summary = Summary(own_purpose, of_probe=True, judges_saturation=is_level)
                silences = events.watch(*key) if events else None
                probe = unannounced[key] = _ProbeBuilder(entry.time, summary, silences)
            probe.add(entry)
            continue
        if not isinstance(entry, Event):
            continue
        if events:
            events.note(entry)
        if isinstance(entry, ServerEvent):
            servers[entry.target] = entry
        elif isinstance(entry, Started):
            from_daemon = True
        elif isinstance(entry, RunStarted):
            if (key := (entry.target, entry.probe)) in announced:
                builder, setup = announced[key]  # it was killed, and a plan ran the row again
                runs.append(builder.build_without_ending(setup, interrupted=True))
            # Shards are merged by their windows.
            summary = Summary("file" if entry.setup.split else bench_purpose)
            announced[key] = RunBuilder(entry.target, entry.time, summary), entry.setup
        elif isinstance(entry, WindowStarted) and (entry.target, entry.probe) in announced:
            announced[entry.target, entry.probe][0].add(entry)
        elif isinstance(entry, RunEnded) and (entry.target, entry.probe) in announced:
            builder, setup = announced.pop((entry.target, entry.probe))
            runs.append(builder.build(setup, entry.ending))
    runs += [each.build_without_ending(setup, True) for each, setup in announced.values()]
    for key in list(unannounced):
        setup = _inferred_setup(*key, servers.get(key[0]), from_daemon)
        runs.append(unannounced.pop(key).build("/".join(key), setup))  # and its memory is free
    return _as_sweep(runs) if sum(level(run) > 0 for run in runs) > 1 else runs


def _as_sweep(runs: list[Run]) -> list[Run]:
    """The runs in the order, and with the scaling, that the sweep's own result has."""
    if not any(run.row for run in runs):
        return with_scaling(sorted(runs, key=level))  # a search tries its rates in another order
    # A plan that is resumed runs an unfinished row again. Only its last attempt counts.
    last_attempts = list({run.label: run for run in runs}.values())
    finished = [run for run in last_attempts if run.ok_requests and not run.interrupted]
    scaled = {run.label: run for run in with_scaling(finished)}
    return [scaled.get(run.label, run) for run in last_attempts]


def _inferred_setup(
    target: str, probe: str, server: ServerEvent | None, from_daemon: bool
) -> RunSetup:
    """Version 0.1.0 recorded no RunStarted, but its sweeps named each level's probe by its load."""
    load = None if from_daemon else _LEVEL_NAME.fullmatch(probe)
    return RunSetup(
        benchd_version=__version__,
        url=target if load else f"{target}/{probe}",
        backend=server.backend if server else None,
        model=server.model if server else None,
        server_version=server.version if server else None,
        rate=float(load["rate"]) if load and load["rate"] else None,
        concurrency=int(load["users"]) if load and load["users"] else None,
    )


def merge_shards(runs: Iterable[Run], allow_partial: bool = False) -> list[Run]:
    """Makes one run of the shards that shared it. A run that was not split stays as it is.

    A missing shard raises UserError or, with `allow_partial`, leaves the others unmerged.
    """
    groups: dict[object, list[Run]] = defaultdict(list)
    for place, run in enumerate(runs):
        if (split := run.split) and split.shard is not None:
            settings = msgspec.json.encode(recorded_settings(run.settings), order="sorted")
            groups[run.url, settings, split.shards, split.start_at].append(run)
        else:
            groups[place].append(run)
    merged = []
    for group in groups.values():
        split = group[0].split
        if split is None or split.shard is None or (allow_partial and len(group) < split.shards):
            merged += group
        else:
            _check_shards(group, split.shards)
            merged.append(_merged(group, split))
    return merged


def _check_shards(shards: Sequence[Run], count: int) -> None:
    refusal = f"cannot merge the run on {shards[0].url}"
    numbers = [run.split.shard for run in shards if run.split]
    for number in range(count):
        if (given := numbers.count(number)) != 1:
            problem = "is given twice" if given else "is missing, or ran with other settings"
            raise UserError(printable(f"{refusal}: shard {number}/{count} {problem}"))
    if len({run.dataset_digest for run in shards} - {None}) > 1:
        raise UserError(printable(f"{refusal}: its shards read different datasets"))
    servers = {
        f"{run.model} on {run.backend} {run.server_version or ''}".strip()
        for run in shards
        if run.ok_requests
    }
    if len(servers) > 1:
        names = " and ".join(sorted(servers))
        raise UserError(printable(f"{refusal}: its shards measured different servers: {names}"))


def _merged(shards: Sequence[Run], split: Split) -> Run:
    described = max(shards, key=lambda run: run.ok_requests)  # one may have reached no server
    # By the wall clock, so that shards which ran one after another do not add up their rates.
    starts, ends = [run.time for run in shards], [run.time + run.elapsed_seconds for run in shards]
    elapsed = max(ends) - min(starts)
    together = max(0.0, min(ends) - max(starts)) / elapsed if elapsed > 0 else None
    setup = RunSetup(**{name: getattr(described, name) for name in RunSetup.__struct_fields__})
    summary = Summary.of_shards(shards)
    exceeded = {run.exceeded_error_rate for run in shards} - {None}
    return _assemble(
        described.target,
        min(starts),
        replace(setup, split=replace(split, shard=None, together=together)),
        summary,
        RunEnding(
            elapsed_seconds=elapsed,
            interrupted=any(run.interrupted for run in shards),
            dataset_notes=list(dict.fromkeys(n for run in shards for n in run.dataset_notes)),
            dataset_digest=described.dataset_digest,
            chunk_gaps=summary.chunk_gaps(),
            exceeded_error_rate=next(iter(exceeded), None),
            stopped_early=any(run.stopped_early for run in shards),
            dataset_reading=described.dataset_reading,
            calibration_note=described.calibration_note,
        ),
    )
