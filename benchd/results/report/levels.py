"""The table of many runs side by side, and its rows for CSV."""

from collections.abc import Sequence

import msgspec

from benchd.core.record import Outcome
from benchd.core.signals import SIGNALS, TURN_KINDS, Signal, judged_signals
from benchd.core.units import format_number, format_percent
from benchd.results.report.formats import Table
from benchd.results.report.notes import notes_on
from benchd.results.scaling import exceeded_capacity
from benchd.results.schema import Results, Run, Search
from benchd.results.shortfall import shortfalls
from benchd.results.thresholds import FIGURES, Figure, figure_name

_THROUGHPUT_COLUMNS = {
    "Req/s": "requests_per_second",
    "Inputs/s": "inputs_per_second",
    "In tok/s": "input_tokens_per_second",
    "Out tok/s": "output_tokens_per_second",
}
_OTHER_COLUMNS = {
    "Cached": "cached_fraction",
    "Good": "good_fraction",
    "J/token": "joules_per_output_token",
    "J/input token": "joules_per_input_token",
    "J/request": "joules_per_request",
}


def shown_signals(runs: Sequence[Run]) -> list[Signal]:
    """The signals by which any of the runs is judged."""
    judged = {signal for run in runs for signal in judged_signals(run.streamed)}
    return [signal for signal in SIGNALS.values() if signal in judged]


def signals_by_turn(runs: Sequence[Run]) -> list[Signal]:
    """Conversations have the wait of first and later turns apart. Their TPOT differs little."""
    columns = []
    for signal in shown_signals(runs):
        is_apart = signal.includes_queueing and any(run.converses for run in runs)
        if not (is_apart and all(run.converses for run in runs)):
            columns.append(signal)
        columns += [signal.of_turns(kind) for kind in TURN_KINDS if is_apart]
    return columns


def cheapest(runs: Sequence[Run]) -> Run | None:
    """The quickest of the runs that served their load well and cost the least, to within 3%."""
    lasts = FIGURES["duration.p95"].read
    well = [run for run in runs if (run.good_fraction or 0) >= 0.95 and not run.saturation]
    costs = [(joules, run) for run in well if (joules := run.joules_per_token)]
    if len(runs) < 2 or not costs:
        return None
    least = min(joules for joules, _ in costs)
    return min(
        (run for joules, run in costs if joules <= 1.03 * least), key=lambda run: lasts(run) or 0
    )


def marks(run: Run, best: Run | None = None) -> list[str]:
    failed = run.failed_requests
    flags = {
        "knee": run.scaling and run.scaling.knee,
        "saturated": run.saturation or (run.scaling and run.scaling.saturated),
        "unstable": run.stable is False,
        "cheapest": run is best,
        "interrupted": run.interrupted,
        "stopped early": run.stopped_early,
        f"{failed:,} failed": failed,
        "benchd late": run.late_requests > 0.05 * sum(run.requests.values())
        or any(shortfalls(run)),
        "buffered": run.is_buffered,
    }
    return [mark for mark, holds in flags.items() if holds]


def levels_table(results: Results) -> Table:
    runs, best = results.runs, cheapest(results.runs)
    latency_columns = {
        f"{signal.label} {statistic}": figure_name(signal, statistic)
        for signal in signals_by_turn(runs)
        for statistic in ("p50", "p95")
    }
    columns = _THROUGHPUT_COLUMNS | latency_columns | _OTHER_COLUMNS
    cells = {name: [FIGURES[figure].show(run) for run in runs] for name, figure in columns.items()}
    if not any(run.generates for run in runs):
        del cells["Out tok/s"]
    scalings = [run.scaling for run in runs]
    cells["Ideal"] = [format_number(s.ideal) if s else "-" for s in scalings]
    cells["Of ideal"] = [f"{s.measured_over_ideal:.0%}" if s else "-" for s in scalings]
    cells = {name: column for name, column in cells.items() if set(column) - {"-"}}
    rows = [
        [run.label, *(column[n] for column in cells.values()), ", ".join(marks(run, best))]
        for n, run in enumerate(runs)
    ]
    return Table(["Run", *cells, "Notes"], rows, _notes(results))


def _notes(results: Results) -> list[str]:
    runs, by_note = results.runs, dict[str, list[str]]()
    for run in runs:
        for note in notes_on(run, brief=True):
            by_note.setdefault(note, []).append(run.label)
    notes = [
        note if len(names) == len(runs) else f"{', '.join(names)}: {note}"
        for note, names in by_note.items()
    ]
    if (
        len(runs) > 1
        and any(run.scaling for run in runs)
        and not any(run.interrupted for run in runs)
        and not any(run.scaling and run.scaling.knee for run in runs)
    ):
        notes.append(
            "No knee: at the highest level, throughput was still growing faster than latency."
        )
    for failed in results.failed_rows:
        notes += [
            f"{failed.row.label} failed: {failed.error}",
            *(f"> {line}" for line in failed.log),
        ]
    return notes + ([describe_search(results.search, runs)] if results.search else [])


def rate_unit(runs: Sequence[Run]) -> str:
    return runs[0].rate_unit if runs else "requests per second"


def describe_search(search: Search, runs: Sequence[Run]) -> str:
    goal = f"{format_percent(search.good_fraction)} of requests within the SLO"
    if search.rate is None:
        return f"No rate that was tried kept {goal}."
    passes = "no rate is sure to pass (the levels were too short)"
    if search.surely_met:
        passes = f"{search.surely_met:g} per second passes"
    fails = "no rate that was tried is sure to fail"
    if search.surely_missed:
        fails = f"{search.surely_missed:g} per second fails"
    caution = ""
    if sustained := exceeded_capacity(search.rate, runs):
        caution = (
            f" When saturated, the server sustained only about {sustained:.3g} per second, so "
            f"{search.rate:g} may not last. Search again with longer levels."
        )
    return (
        f"The highest rate with {goal} is {search.rate:g} {rate_unit(runs)}. "
        f"At 95% confidence, {passes}, and {fails}.{caution}"
    )


def _column_name(name: str, figure: Figure) -> str:
    """Such as `ttft_seconds_p95` for `ttft.p95`."""
    if figure.unit == "seconds":
        name = "_seconds_".join(name.rsplit(".", 1)) if "." in name else f"{name}_seconds"
    return name.replace(".", "_")


def csv_row(run: Run, best: Run | None) -> dict[str, object]:
    """Numbers as they are, in seconds and joules."""
    facts = {name: getattr(run, name) for name in ("target", "model", "rate", "concurrency")}
    if run.row:
        facts |= {f"setting {name}": value for name, value in run.row.settings.items()}
        facts["power_limit_watts"] = run.row.power_limit_watts
    figures = {
        _column_name(name, figure): figure.read(run)
        for name, figure in FIGURES.items()
        if name != "requests" and (run.converses or "_turns." not in name)
    }
    counts = {f"requests_{outcome}": run.requests.get(outcome, 0) for outcome in Outcome}
    streams = {"chunk_gap_streams": run.chunk_gap_streams, "streams": run.streams}
    scaling = msgspec.structs.asdict(run.scaling) if run.scaling else {}
    basis = {"energy_basis": run.energy.basis} if run.energy else {}
    return {
        "run": run.label,
        **facts,
        **figures,
        **basis,
        **counts,
        **(streams if run.streams else {}),
        **{f"conversations_{ending}": count for ending, count in run.conversations.items()},
        **scaling,
        "notes": ", ".join(marks(run, best)),
    }
