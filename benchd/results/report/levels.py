"""Many runs side by side."""

from collections.abc import Callable, Sequence

import msgspec

from benchd.config.probe import describe_load
from benchd.core.record import Outcome
from benchd.core.units import number, percent
from benchd.results.report.formats import Table
from benchd.results.report.notes import notes_on
from benchd.results.schema import Results, Run, Search
from benchd.results.thresholds import FIGURES

_COLUMNS = {
    "Req/s": "requests_per_second",
    "In tok/s": "input_tokens_per_second",
    "Out tok/s": "output_tokens_per_second",
    "TTFT p50": "ttft.p50",
    "TTFT p95": "ttft.p95",
    "TPOT p50": "tpot.p50",
    "TPOT p95": "tpot.p95",
    "Good": "good_fraction",
    "J/token": "joules_per_output_token",
    "J/request": "joules_per_request",
}


def label(run: Run) -> str:
    own = run.row.label if run.row else describe_load(run.rate, run.concurrency) or run.target
    return f"{run.source}: {own}" if run.source else own


def cheapest(runs: Sequence[Run]) -> Run | None:
    """The quickest of the runs that served their load well and cost the least, to within 3%."""
    cost, lasts = FIGURES["joules_per_output_token"].read, FIGURES["duration.p95"].read
    well = [run for run in runs if (run.good_fraction or 0) >= 0.95 and not run.saturation]
    costs = [(joules, run) for run in well if (joules := cost(run))]
    if len(runs) < 2 or not costs:
        return None
    least = min(joules for joules, _ in costs)
    return min(
        (run for joules, run in costs if joules <= 1.03 * least), key=lambda run: lasts(run) or 0
    )


def marks(run: Run, best: Run | None = None) -> list[str]:
    failed = sum(count for outcome, count in run.requests.items() if outcome.failed)
    flags = {
        "knee": run.scaling and run.scaling.knee,
        "saturated": run.saturation or (run.scaling and run.scaling.saturated),
        "unstable": run.stable is False,
        "cheapest": run is best,
        "interrupted": run.interrupted,
        f"{failed:,} failed": failed,
        "benchd late": run.late_requests > 0.05 * sum(run.requests.values()),
    }
    return [mark for mark, holds in flags.items() if holds]


def levels_table(results: Results) -> Table:
    runs, best = results.runs, cheapest(results.runs)
    columns: dict[str, Callable[[Run], str]] = {
        name: lambda run, f=FIGURES[figure]: f.show(f.read(run))  # type: ignore[misc]
        for name, figure in _COLUMNS.items()
    }
    columns["Ideal"] = lambda run: number(
        getattr(run.scaling, "ideal_output_tokens_per_second", None)
    )
    columns["Of ideal"] = lambda run: (
        f"{run.scaling.measured_over_ideal:.0%}" if run.scaling else "-"
    )
    cells = {name: [show(run) for run in runs] for name, show in columns.items()}
    cells = {name: column for name, column in cells.items() if set(column) - {"-"}}
    rows = [
        [label(run), *(column[n] for column in cells.values()), ", ".join(marks(run, best))]
        for n, run in enumerate(runs)
    ]
    return Table(["Run", *cells, "Notes"], rows, _notes(results))


def _notes(results: Results) -> list[str]:
    runs, by_note = results.runs, dict[str, list[str]]()
    for run in runs:
        for note in notes_on(run, brief=True):
            by_note.setdefault(note, []).append(label(run))
    notes = [
        note if len(names) == len(runs) else f"{', '.join(names)}: {note}"
        for note, names in by_note.items()
    ]
    if (
        len(runs) > 1
        and any(run.scaling for run in runs)
        and not any(run.scaling and run.scaling.knee for run in runs)
    ):
        notes.append("No knee: throughput was still outgrowing latency at the highest level.")
    for failed in results.failed_rows:
        notes += [
            f"{failed.row.label} failed: {failed.error}",
            *(f"> {line}" for line in failed.log),
        ]
    return notes + ([_found(results.search)] if results.search else [])


def _found(search: Search) -> str:
    goal = f"{percent(search.good_fraction)} of requests within the SLO"
    if search.rate is None:
        return f"No rate that was tried kept {goal}."
    low = (
        f"{search.surely_met:g} surely does"
        if search.surely_met
        else "the levels were too short to be sure of any"
    )
    high = (
        f"{search.surely_missed:g} surely does not"
        if search.surely_missed
        else "none surely failed"
    )
    return f"The highest rate with {goal} is {search.rate:g} requests a second: {low}, and {high}."


def csv_row(run: Run, best: Run | None) -> dict[str, object]:
    """Numbers as they are, in seconds and joules."""
    facts = {name: getattr(run, name) for name in ("target", "model", "rate", "concurrency")}
    if run.row:
        facts |= {f"setting {name}": value for name, value in run.row.settings.items()}
        facts["power_limit_watts"] = run.row.power_limit_watts
    figures = {
        name.replace(".", "_seconds_").replace("elapsed", "elapsed_seconds"): figure.read(run)
        for name, figure in FIGURES.items()
        if name != "requests"
    }
    counts = {f"requests_{outcome}": run.requests.get(outcome, 0) for outcome in Outcome}
    scaling = msgspec.structs.asdict(run.scaling) if run.scaling else {}
    basis = {"energy_basis": run.energy.basis} if run.energy else {}
    return {
        "run": label(run),
        **facts,
        **figures,
        **basis,
        **counts,
        **scaling,
        "notes": ", ".join(marks(run, best)),
    }
