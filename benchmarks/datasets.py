"""Measures start-up time and memory with large input files: python -m benchmarks.datasets."""

import json
import tempfile
import time
from pathlib import Path

import psutil

from benchd.workload.dataset import Dataset
from benchmarks import harness
from benchmarks.harness import BENCHD, CLIENT_CORE, MIB, Usage, started

TRACE_ROWS, SHAREGPT_BYTES = 5_000_000, 700_000_000


def write_sharegpt(path: Path) -> None:
    turns = [{"from": who, "value": "some words " * 90} for who in ("human", "gpt") * 3]
    row = json.dumps({"id": "a", "conversations": turns}, indent=2)
    with path.open("w") as file:
        file.write("[\n")
        file.writelines(row + ",\n" for _ in range(SHAREGPT_BYTES // len(row)))
        file.write(row + "\n]\n")


def write_trace(path: Path) -> None:
    with path.open("w") as file:
        file.write("Timestamp,Request tokens,Response tokens\n")
        file.writelines(f"{n / 10},{100 + n % 900},16\n" for n in range(TRACE_ROWS))


def first_request(path: Path) -> list[str]:
    """The time until `benchd bench` sends its first request, and its peak memory."""
    folder, usage = Path(tempfile.mkdtemp(dir=path.parent)), Usage()
    with harness.metronome(folder) as url:
        command = [BENCHD, "bench", url, "--dataset", path, "--output-tokens=16", "--duration=4"]
        with started(command, CLIENT_CORE, folder / "log") as process:
            usage.watch(process, 60)
    first = harness.truth(folder, 16)[0].arrived
    memory = usage.during(usage.began, time.time())[3]
    return [f"{first - usage.began:.1f} s", f"{memory:.0f} MiB"]


def memory_growth(path: Path) -> str:
    """The peak growth of this process's resident memory while it reads every row."""
    process = psutil.Process()
    before = process.memory_info().rss
    highest = max(
        process.memory_info().rss for n, _ in enumerate(Dataset(path).rows()) if n % 999 == 0
    )
    return f"{(highest - before) / MIB:.0f} MiB"


if __name__ == "__main__":
    rows = []
    files = {"ShareGPT, 700 MB": write_sharegpt, "A trace of five million rows": write_trace}
    for name, write in files.items():
        with tempfile.TemporaryDirectory() as folder:
            write(path := Path(folder) / "dataset")
            rows.append([name, *first_request(path), memory_growth(path)])
    headings = [
        "File",
        "Time to first request",
        "Peak memory",
        "Memory growth while reading all rows",
    ]
    print(harness.table(headings, rows))
