"""The HTML report: which sections it has, given the runs. It has no outside assets or script."""

from collections.abc import Sequence

from msgspec.structs import replace

from benchd.core.signals import SIGNALS
from benchd.core.text import plural
from benchd.results.report.against_load import ABOUT_IDEAL, ABOUT_KNEE, is_knee, load_figures
from benchd.results.report.distributions import cumulative_figure, signal_percentiles
from benchd.results.report.document import (
    collapsible,
    document,
    facts,
    grid,
    notice,
    section,
    table,
    tiles,
)
from benchd.results.report.facts import facts_of, have_same_workload, is_probe
from benchd.results.report.formats import Table
from benchd.results.report.headlines import comparison_headlines, run_headlines
from benchd.results.report.levels import levels_table, marks, shown_signals
from benchd.results.report.over_time import TimeFrame, elapsed_frame, medians_figure
from benchd.results.report.plot import COLOURS
from benchd.results.report.probe_sections import (
    alarms_section,
    clock_frames,
    overview_section,
    probe_headlines,
    worst_first,
)
from benchd.results.report.recorded_events import RecordedEvents
from benchd.results.report.run_sections import about_latency, run_notice, run_sections
from benchd.results.schema import Results, Run

MOST_PLOTTED_RUNS = 100  # the tables have every run
MOST_OPEN_ROWS, MOST_OPENING_NOTES = 12, 5
UNLIKE_WORKLOADS = "The runs have different workloads, so their figures do not compare directly."


def page(results: Results, events: RecordedEvents | None = None) -> str:
    """`events` adds the alarms, restarts and gaps of the records that the runs are from."""
    runs = results.runs
    probes = worst_first([run for run in runs if is_probe(run)], events)
    benchmarks = [run for run in runs if not is_probe(run)]
    if len(runs) == 1 and not (results.failed_rows or results.search):
        parts = _one_run(runs[0], events)
    else:
        parts = []
        if benchmarks or not probes:
            parts += _benchmarks(results, benchmarks)
        if probes:
            about_probes = _probes(probes, events)
            parts += [section("The daemon's probes", *about_probes)] if parts else about_probes
    return document(_title(runs), *parts)


def _title(runs: Sequence[Run]) -> str:
    if runs and all(map(is_probe, runs)):
        return runs[0].label if len(runs) == 1 else plural(len(runs), "probe")
    servers = list(dict.fromkeys(f"{run.model} on {run.backend}" for run in runs if run.model))
    if len(servers) > 2:
        return f"{servers[0]} and {len(servers) - 1:,} others"
    return " and ".join(servers) or (runs[0].target if runs else "No run was measured")


def _opening(run: Run) -> list[str]:
    return [facts(facts_of([run])), tiles(run_headlines(run)), run_notice(run)]


def _one_run(run: Run, events: RecordedEvents | None) -> list[str]:
    [frame] = clock_frames([run], events) if is_probe(run) else [elapsed_frame([run])]
    return [*_opening(run), alarms_section([run], events), *run_sections(run, frame)]


def _benchmarks(results: Results, runs: Sequence[Run]) -> list[str]:
    levels = levels_table(replace(results, runs=list(runs)))
    explained = [ABOUT_KNEE] if any(map(is_knee, runs)) else []
    explained += [ABOUT_IDEAL] if any(run.scaling for run in runs) else []
    unlike = [] if have_same_workload(runs) else [UNLIKE_WORKLOADS]
    parts = [
        facts(facts_of(runs)),
        tiles(comparison_headlines(results, runs)),
        section("Runs", table(levels._replace(notes=()), "numbers and notes")),
        notice([*unlike, *levels.notes], is_bad=bool(results.failed_rows)),
        section(
            "Against load", grid(load_figures(runs), are_large=True), about=" ".join(explained)
        ),
        _percentiles(runs),
    ]
    # Lines can be told apart only while each has its own colour.
    if 0 < len(runs) <= COLOURS:
        curves = (cumulative_figure(runs, signal) for signal in SIGNALS.values())
        medians = (medians_figure(runs, signal) for signal in shown_signals(runs))
        parts += [section("Distributions", grid(curves)), section("Over time", grid(medians))]
    frames = [elapsed_frame([run]) for run in runs[:MOST_PLOTTED_RUNS]]
    return [*parts, _each("run", runs, frames)]


def _probes(probes: Sequence[Run], events: RecordedEvents | None) -> list[str]:
    head, rows, notes = levels_table(Results(runs=list(probes)))
    notes, more = notes[:MOST_OPENING_NOTES], notes[MOST_OPENING_NOTES:]
    if more:
        notes = [*notes, f"The table of figures has {plural(len(more), 'more note')} below it."]
    frames = clock_frames(probes, events)[:MOST_PLOTTED_RUNS]
    return [
        facts(facts_of(probes)),
        tiles(probe_headlines(probes, events)),
        notice(notes),
        overview_section(probes, frames, events),
        alarms_section(probes, events),
        section("Figures", table(Table(["Probe", *head[1:]], rows, more), "numbers and notes")),
        _percentiles(probes),
        _each("probe", probes, frames),
    ]


def _percentiles(runs: Sequence[Run]) -> str:
    tables = (
        collapsible(
            signal.label,
            table(signal_percentiles(runs, signal), "numbers"),
            is_open=len(runs) <= MOST_OPEN_ROWS,
        )
        for signal in SIGNALS.values()
    )
    return section("Percentiles", *tables, about=about_latency(*runs))


def _each(noun: str, runs: Sequence[Run], frames: Sequence[TimeFrame]) -> str:
    """The runs that have a frame, each in full behind its name."""
    reports = (
        collapsible(
            run.label, *_opening(run), *run_sections(run, frame), about=", ".join(marks(run))
        )
        for run, frame in zip(runs, frames, strict=False)
    )
    about = ""
    if len(frames) < len(runs):
        about = f"Only the first {len(frames)} of {plural(len(runs), noun)} are plotted one by one."
    return section(f"Each {noun}", *reports, about=about)
