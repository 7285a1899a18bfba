"""The speed of `report` and `replay` on records: python -m benchmarks.records [COMMIT]...

Each command runs in this tree and in each COMMIT, which is the release unless any is given. The
table has the MiB of records for each second of the whole command's CPU time, start-up included.
Only `replay --workers` has every core, and its row is by the clock.
`--only` picks the inputs whose names start with it, and `--mib` sets their size.

No input is made up. One is what `bench` writes now, and the others are the recordings in
tests/data. Each is brought to size by copies, at later times or under other targets' names.
"""

import argparse
import gzip
import heapq
import itertools
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from benchmarks import harness
from benchmarks.cost import benchd_in, cost_of
from benchmarks.harness import MIB, RELEASE, ROOT

GOAL = 3
COMMANDS = {
    "report": ["report"],
    "report --json --csv --markdown": [
        "report",
        "--json=out.json",
        "--csv=csv",
        "--markdown=out.md",
    ],
    "report --html": ["report", "--html=out.html"],
    "replay": ["replay", "--json=out.json"],
}
CORES = sorted(os.sched_getaffinity(0))
_TIMES = ("time", "started", "onset")

Line = dict[str, Any]


def recording(name: str) -> list[Line]:
    data = gzip.decompress((ROOT / "tests/data" / f"{name}.jsonl.gz").read_bytes())
    return list(msgspec.json.Decoder().decode_lines(data))


def size_of(lines: Iterable[Line]) -> int:
    return len(msgspec.json.Encoder().encode_lines(lines))


def later(line: Line, seconds: float) -> Line:
    return line | {key: round(line[key] + seconds, 6) for key in _TIMES if key in line}


def lengthened(lines: list[Line], size: int) -> Iterator[Line]:
    """One copy after another."""
    span = max(line["time"] for line in lines) - min(line["time"] for line in lines)
    for copy in range(size // size_of(lines) + 1):
        yield from (later(line, copy * span) for line in lines)


def widened(lines: list[Line], targets: int) -> Iterator[Line]:
    """Copies side by side, each with a target of its own."""

    def copy(number: int) -> Iterator[Line]:
        names = {"target": f"10.0.0.1:{number}", "targets": [f"10.0.0.1:{number}"]}
        for line in lines:
            yield later(line, number / targets) | {key: names[key] for key in names if key in line}

    return heapq.merge(*map(copy, range(targets)), key=lambda line: line["time"])


def fleet(name: str, size: int) -> Iterator[Line]:
    lines = recording(name)
    return widened(lines, size // size_of(lines) + 1)


def young_fleet(size: int) -> Iterator[Line]:
    """Probes of 300 lines each, so that what each costs at its start and its end counts."""
    lines = recording("recordings/llamacpp")[:300]
    return widened(lines, size // size_of(lines) + 1)


def bench(size: int) -> Iterator[Line]:
    with tempfile.TemporaryDirectory() as parent:
        (folder := Path(parent, "bench")).mkdir()
        with harness.metronome(folder) as url:
            load = "--concurrency=200", "--output-tokens=uniform(2,40)", "--duration=5"
            cost_of([*benchd_in(ROOT), "bench", url, *load, "--records=records"], folder)
        lines = msgspec.json.Decoder().decode_lines((folder / "records").read_bytes())
    requests = [line for line in lines if "kind" not in line]
    before = lines[: lines.index(requests[0])]
    ended, copies = lines[-1], size // size_of(requests) + 1
    ended["ending"]["elapsed_seconds"] *= copies
    return itertools.chain(before, lengthened(requests, size), [ended])


INPUTS: dict[str, Callable[[int], Iterable[Line]]] = {
    "bench": bench,
    "Daemon, one probe for days": lambda size: lengthened(recording("recordings/llamacpp"), size),
    "Daemon, tens of probes": lambda size: fleet("recordings/vllm", size),
    "Daemon, hundreds of probes": young_fleet,
    "Conversations": lambda size: fleet("router/busy-host", size // 2),  # they replay slowly
    "Released, gzip": lambda size: lengthened(recording("released/records"), size),
}


def write(lines: Iterable[Line], path: Path, compress: bool) -> int:
    """Returns the size before compression."""
    with gzip.open(path, "wb", compresslevel=4) if compress else path.open("wb") as file:
        return sum(file.write(msgspec.json.encode(line) + b"\n") for line in lines)


class Measured(NamedTuple):
    seconds: float
    peak_mib: float
    outputs: dict[str, Any]  # what it printed, and its files but for the CSV


def measure(tree: Path, command: list[str], path: Path, workers: int = 1) -> Measured:
    whole = [*benchd_in(tree), *command, path]
    if workers > 1:
        whole = ["taskset", "-c", ",".join(map(str, CORES)), *whole, f"--workers={workers}"]
    with tempfile.TemporaryDirectory() as name:
        began, cost = time.monotonic(), cost_of(whole, folder := Path(name), statuses=(0, 1, 3))
        seconds = time.monotonic() - began if workers > 1 else cost.cpu
        outputs = {
            file.name: msgspec.json.decode(file.read_bytes())
            if file.suffix == ".json"
            else file.read_bytes()
            for file in (folder / "log", *folder.glob("out.*"))
        }
    return Measured(seconds, cost.peak_mib, outputs)


def is_same(new: object, old: object) -> bool:
    """But for fields that were added to JSON."""
    if isinstance(new, dict) and isinstance(old, dict):
        return all(key in new and is_same(new[key], old[key]) for key in old)
    if isinstance(new, list) and isinstance(old, list):
        return len(new) == len(old) and all(map(is_same, new, old))
    return new == old


def comparisons(trees: list[Path], path: Path) -> Iterator[tuple[str, Measured, list[Measured]]]:
    """For each command, this tree's figures and those of the other trees."""
    for label, command in COMMANDS.items():
        own, *others = (measure(tree, command, path) for tree in trees)
        yield label, own, others
        if label == "replay" and len(CORES) > 1:
            yield f"replay --workers {len(CORES)}", measure(ROOT, command, path, len(CORES)), others


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commits", nargs="*", default=[RELEASE])
    parser.add_argument("--only", default="")
    parser.add_argument("--mib", type=int, default=100)
    options = parser.parse_args()
    # As the other trees are, since Python may have been told not to write bytecode.
    rows, least_ratio = [], float("inf")
    with tempfile.TemporaryDirectory(prefix="benchd-records-") as folder:
        trees = [ROOT, *(harness.checked_out(commit, Path(folder)) for commit in options.commits)]
        for name in (each for each in INPUTS if each.startswith(options.only)):
            path = Path(folder, "records.jsonl.gz" if "gzip" in name else "records.jsonl")
            mib = write(INPUTS[name](options.mib * MIB), path, "gzip" in name) / MIB
            for label, own, others in comparisons(trees, path):
                row = [name, f"`{label}`", f"{mib / own.seconds:.0f}", f"{own.peak_mib:.0f} MiB"]
                for other in others:
                    same = ", same output" if is_same(own.outputs, other.outputs) else ""
                    row.append(f"×{other.seconds / own.seconds:.1f}{same}")
                    least_ratio = min(least_ratio, other.seconds / own.seconds)
                rows.append(row)
                print(*row, sep="; ", file=sys.stderr)
    head = ["Records", "Command", "MiB a second", "Peak memory"]
    print(harness.table([*head, *(f"Speed over {commit}" for commit in options.commits)], rows))
    return 0 if least_ratio >= GOAL else 1


if __name__ == "__main__":
    sys.exit(main())
