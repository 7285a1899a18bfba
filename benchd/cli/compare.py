"""`benchd compare`."""

from pathlib import Path

import click
from msgspec.structs import replace

from benchd.cli import exit_status, measuring
from benchd.cli.options import FILE, FRACTION
from benchd.core import files
from benchd.core.errors import UserError
from benchd.core.text import printable
from benchd.core.units import percent
from benchd.results import comparison, result_files
from benchd.results.merge import merged
from benchd.results.report.levels import label
from benchd.results.schema import Run
from benchd.results.verdict import Verdict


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
    pairs, lost = _pairs(base, new)
    fewest = min((comparison.attempts(run) for pair in pairs for run in pair), default=0)
    if fewest < comparison.LEAST_REQUESTS and not lost:
        needed = {"Fewest": str(fewest), "Needed": str(comparison.LEAST_REQUESTS)}
        note = f"Too little data to judge: run with --requests {comparison.LEAST_REQUESTS} or more."
        measuring.announce(
            "benchd compare", [Verdict("Requests", needed, "FAIL")], [note], markdown, junit
        )
        return exit_status.TOO_LITTLE_DATA
    verdicts = lost + [
        replace(verdict, measure=f"{label(after)}: {verdict.measure}")
        if len(pairs) > 1
        else verdict
        for before, after in pairs
        if before.windows and after.windows
        for verdict in comparison.compare(before, after, tolerance)
    ]
    worse = [verdict.measure for verdict in verdicts if verdict.result == "FAIL"]
    summary = f"Worse by more than {percent(tolerance)}: {', '.join(worse)}."
    notes = [summary if worse else f"Nothing is surely worse by more than {percent(tolerance)}."]
    if any("-" in (verdict.cells["Base"], verdict.cells["New"]) for verdict in verdicts):
        notes.append("A figure that BASE lacks is not judged. One that only NEW lacks fails.")
    passed = measuring.announce("benchd compare", verdicts, notes, markdown, junit)
    return exit_status.FINE if passed else exit_status.SERVER_FAILED


def _pairs(base: Path, new: Path) -> tuple[list[tuple[Run, Run]], list[Verdict]]:
    """And a failure for each row of a plan that ran before, but not now."""
    old, fresh = result_files.read_results(base), result_files.read_results(new)
    for path, results in ((base, old), (new, fresh)):
        if any(run.interrupted for run in results.runs):
            raise UserError(f"the run in {path} was interrupted; measure it again")
    before, after = merged(old.runs), merged(fresh.runs)  # which refuses a lone shard
    lost = []
    if before and all(run.row for run in (*before, *after)):
        by_label, failed = (
            {label(run): run for run in after},
            {row.row.label for row in fresh.failed_rows},
        )
        lost = [comparison.lost_row(label(run)) for run in before if label(run) in failed]
        before = [run for run in before if label(run) not in failed]
        if missing := [label(run) for run in before if label(run) not in by_label]:
            raise UserError(printable(f"the plans differ: {new} has no row {missing[0]}"))
        after = [by_label[label(run)] for run in before]
    if len(before) != len(after) or not (before or lost):
        raise UserError(
            f"{base} has {len(before)} runs and {new} has {len(after)}, which cannot be paired"
        )
    pairs = list(zip(before, after, strict=True))
    for pair in pairs:
        if differences := comparison.differences(*pair):
            raise UserError(printable(f"the workloads differ: {'; '.join(differences)}"))
    return pairs, lost
