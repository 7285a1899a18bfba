"""What whole commands cost on the largest inputs: python -m benchmarks.limits.

It prints the table under "At the limits" in docs/limits.md. Each figure is the least of three runs.
"""

import gzip
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import msgspec

from benchd.results.schema import Results
from benchmarks.cost import benchd_in, cost_of
from benchmarks.harness import MIB, ROOT, table
from tests import runs

REPEATS = 3
REFUSED, INCONCLUSIVE = 2, 3  # exit statuses
CONFIG = "check", "--offline"
DATASET = *CONFIG, "--target", "host", "--dataset"


class Case(NamedTuple):
    """A command, the file that it gets as its last argument, and how it must end."""

    command: tuple[str, ...]
    file: str
    content: Callable[[], bytes]
    status: int = 0


def config(targets: int, values: int = 0) -> bytes:
    lines = [b"- {name: t%d, url: 'http://host/%d'}\n" % (n, n) for n in range(targets)]
    return b"x-values: [%s]\ntargets:\n%s" % (b"1," * values, b"".join(lines))


def records() -> bytes:
    line = b'{"time":1,"target":"t%d","probe":"p","outcome":"ok","ttft_seconds":1}\n'
    return b"".join(line % number for number in range(50_000))


def results() -> bytes:
    run = runs.run(1000)
    copies = [msgspec.structs.replace(run, concurrency=users) for users in range(1, 1001)]
    return msgspec.json.encode(Results(runs=copies))


def row(**fields: object) -> bytes:
    return json.dumps(fields, separators=(",", ":")).encode()


CASES = {
    "The smallest configuration": Case(CONFIG, "a.yaml", lambda: config(1)),
    "4 MiB of YAML with a million values (refused)": Case(
        CONFIG, "a.yaml", lambda: b"- 1\n" * MIB, REFUSED
    ),
    "YAML with 499,000 values": Case(CONFIG, "a.yaml", lambda: config(1, 499_000)),
    "A configuration with 5,000 targets": Case(CONFIG, "a.yaml", lambda: config(5000)),
    "A gzipped dataset with one line of 4 GiB (refused)": Case(
        DATASET, "a.gz", lambda: gzip.compress(b"a" * MIB) * 4096, REFUSED
    ),
    "A dataset row of 32 MiB": Case(DATASET, "a", lambda: row(prompt="a" * (32 * MIB - 100))),
    "A dataset row with 1,980,000 different keys": Case(
        DATASET, "a", lambda: row(prompt="a", more=dict.fromkeys(range(1_980_000), "bc"))
    ),
    "Records of 50,000 targets, read by `replay`": Case(("replay",), "a", records, INCONCLUSIVE),
    "Records of 50,000 targets, read by `report`": Case(("report",), "a", records),
    "A result file of {mib:.0f} MiB with 1,000 runs, read by `report`": Case(
        ("report",), "a.json", results
    ),
}


def measure(title: str, case: Case) -> list[str]:
    with tempfile.TemporaryDirectory() as name:
        size = (Path(name) / case.file).write_bytes(case.content())
        command = [*benchd_in(ROOT), *case.command, case.file]
        costs = [cost_of(command, Path(name), [case.status]) for _ in range(REPEATS)]
    cpu, peak_mib = map(min, zip(*costs, strict=True))
    return [title.format(mib=size / MIB), f"{cpu:.1f} s", f"{peak_mib:.0f} MiB"]


def main() -> None:
    print(table(["Input", "CPU time", "Peak memory"], [measure(*each) for each in CASES.items()]))


if __name__ == "__main__":
    main()
