"""One table in each format. Whatever is in a cell stays text."""

import csv
import html
import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from benchd.core.files import write_output
from benchd.core.text import printable
from benchd.results.verdict import ThresholdVerdict, Verdict


class Table(NamedTuple):
    """Rows of text, with sentences to show below them."""

    head: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()


def verdict_table(verdicts: Sequence[Verdict], notes: Sequence[str] = ()) -> Table:
    rows = [[v.measure, *v.cells.values(), v.result] for v in verdicts]
    return Table(["Measure", *verdicts[0].cells, "Result"], rows, notes)


def as_text(table: Table) -> str:
    """Nothing is cut or wrapped, however narrow the terminal: half a number is a wrong one."""
    lines = [[printable(cell) for cell in line] for line in (table.head, *table.rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    words = {0, len(widths) - 1} if table.head[-1] in ("Result", "Notes") else {0}
    text = [
        "  ".join(
            cell.ljust(w) if n in words else cell.rjust(w)
            for n, (cell, w) in enumerate(zip(line, widths, strict=True))
        ).rstrip()
        for line in lines
    ]
    return "\n".join([*text, *([""] if table.notes else []), *map(printable, table.notes)])


def as_markdown(table: Table) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&!#~@$]|:(?=//))", r"\\\1", printable(text))

    head, *rows = ([escaped(cell) for cell in line] for line in (table.head, *table.rows))
    lines = [
        f"| {' | '.join(line)} |" for line in (head, [":--", *["--:"] * (len(head) - 1)], *rows)
    ]
    return "\n".join([*lines, *(f"\n{escaped(note)}" for note in table.notes)]) + "\n"


def as_html(table: Table) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    body = line("th", table.head) + "".join(line("td", row) for row in table.rows)
    notes = "".join(f"<p>{html.escape(note)}</p>" for note in table.notes)
    return f'<div class="wide"><table>{body}</table></div>{notes}'


def as_csv(rows: Sequence[dict[str, object]]) -> bytes:
    def safe(value: object) -> object:
        if not isinstance(value, str):
            return value
        text = printable(value)
        return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text  # or it is a formula

    names = list(dict.fromkeys(name for row in rows for name in row))
    writer = csv.writer(out := io.StringIO())
    writer.writerows([map(safe, names), *([safe(row.get(name)) for name in names] for row in rows)])
    return out.getvalue().encode("utf-8-sig")  # the mark is how a spreadsheet knows UTF-8


def as_junit(suite: str, verdicts: Sequence[Verdict], passed: bool = False) -> bytes:
    """An inconclusive figure is a failure only where it is why the gate has not `passed`."""
    from xml.etree import ElementTree  # few commands need it

    is_decided = passed or any(verdict.result == "FAIL" for verdict in verdicts)
    tags = {"FAIL": "failure", "not judged": "skipped"}
    tags["inconclusive"] = "skipped" if is_decided else "failure"
    found = [tags.get(verdict.result) for verdict in verdicts]
    counts = {
        "tests": len(found),
        "failures": found.count("failure"),
        "skipped": found.count("skipped"),
    }
    root = ElementTree.Element("testsuites")
    element = ElementTree.SubElement(
        root, "testsuite", {k: str(n) for k, n in counts.items()}, name=suite
    )
    for verdict in verdicts:
        case = ElementTree.SubElement(
            element, "testcase", classname=suite, name=printable(verdict.measure)
        )
        words = printable(", ".join(f"{name}: {cell}" for name, cell in verdict.cells.items()))
        if tag := tags.get(verdict.result):
            ElementTree.SubElement(case, tag, message=f"{verdict.result}: {words}")
        ElementTree.SubElement(case, "system-out").text = words
    return bytes(ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)) + b"\n"


def write_verdicts(
    suite: str,
    verdicts: Sequence[Verdict],
    notes: Sequence[str],
    markdown: Path | None,
    junit: Path | None,
    passed: bool = False,
) -> None:
    """Writes the files that a CI system shows."""
    if markdown:
        write_output(markdown, as_markdown(verdict_table(verdicts, notes)).encode())
    if junit:
        write_output(junit, as_junit(suite, verdicts, passed))


def write_unfinished(suite: str, markdown: Path | None, junit: Path | None) -> None:
    """For a gate that has reached no verdict, so that a CI system shows no earlier one."""
    row = ThresholdVerdict(
        measure="finished runs", result="inconclusive", unit="number", value=0, at_least=1
    )
    write_verdicts(suite, [row], ["Inconclusive: the run did not finish."], markdown, junit)


def withdraw_verdicts(suite: str, markdown: Path | None, junit: Path | None) -> None:
    """Overwrites an earlier run's files as a gate starts, in case it is killed or fails."""
    earlier = [path if path and path.is_file() else None for path in (markdown, junit)]
    write_unfinished(suite, *earlier)
