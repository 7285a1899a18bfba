"""`benchd compare`."""

from pathlib import Path

import click
from msgspec.structs import replace

from benchd.analysis import comparison
from benchd.analysis.result import Run
from benchd.analysis.verdict import Verdict, percent
from benchd.cli import measuring, status
from benchd.cli.options import FILE, FRACTION
from benchd.experiment import files, stored
from benchd.experiment.report.levels import label
from benchd.record import UserError
from benchd.text import printable


@click.command()
@click.argument("base", type=FILE)
@click.argument("new", type=FILE)
@click.option(
    "--tolerance", type=FRACTION, default=0.1, help="How much worse is fine. Default: 10%."
)
@measuring.ci_flags
def compare(
    base: Path, new: Path, tolerance: float, markdown: Path | None, junit: Path | None
) -> int:
    """The deploy gate: fail if NEW is worse than BASE beyond the tolerance and beyond chance."""
    if not 0 < tolerance < 1:
        raise UserError(
            "--tolerance must be above 0 and under 100%, or throughput could fall to zero unnoticed"
        )
    files.check_writable([markdown, junit], read=[base, new])
    pairs = _pairs(base, new)
    fewest = min(comparison.attempts(run) for pair in pairs for run in pair)
    if fewest < comparison.LEAST_REQUESTS:
        needed = {"Fewest": str(fewest), "Needed": str(comparison.LEAST_REQUESTS)}
        note = f"Too little data to judge: run with --requests {comparison.LEAST_REQUESTS} or more."
        measuring.announce(
            "benchd compare", [Verdict("Requests", needed, "FAIL")], [note], markdown, junit
        )
        return status.TOO_LITTLE_DATA
    verdicts = [
        replace(verdict, measure=f"{label(after)}: {verdict.measure}")
        if len(pairs) > 1
        else verdict
        for before, after in pairs
        for verdict in comparison.compare(before, after, tolerance)
    ]
    worse = [verdict.measure for verdict in verdicts if verdict.result == "FAIL"]
    summary = f"Worse by more than {percent(tolerance)}: {', '.join(worse)}."
    notes = [summary if worse else f"Nothing is surely worse by more than {percent(tolerance)}."]
    if any(verdict.result == "not judged" for verdict in verdicts):
        notes.append(
            "A figure is not judged where a run lacks it, or the runs counted it differently."
        )
    passed = measuring.announce("benchd compare", verdicts, notes, markdown, junit)
    return status.FINE if passed else status.SERVER_FAILED


def _pairs(base: Path, new: Path) -> list[tuple[Run, Run]]:
    before, after = stored.read_results(base).runs, stored.read_results(new).runs
    if len(before) != len(after) or not before:
        raise UserError(
            f"{base} has {len(before)} runs and {new} has {len(after)}, which cannot be paired"
        )
    pairs = list(zip(before, after, strict=True))
    for pair in pairs:
        if differences := comparison.differences(*pair):
            raise UserError(printable(f"the workloads differ: {'; '.join(differences)}"))
    return pairs
