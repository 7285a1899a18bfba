"""Measures start-up time and memory with large input files: python -m benchmarks.datasets.

Arguments pick the files whose names start with them.
"""

import contextlib
import json
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import psutil

from benchd.workload.dataset import Dataset
from benchmarks import harness
from benchmarks.harness import BENCHD, CLIENT_CORE, MIB, Usage, started

TRACE_ROWS, SHAREGPT_BYTES = 5_000_000, 700_000_000
ROWS, PROMPT = 200_000, "some words, " * 85  # about 200 MB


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


def write_lines(row: Callable[[int], object], path: Path) -> None:
    with path.open("w") as file:
        file.writelines(json.dumps(row(n)) + "\n" for n in range(ROWS))


def batch_line(n: int) -> object:
    body = {"model": "m", "messages": [{"role": "user", "content": PROMPT}], "max_tokens": 16}
    return {"custom_id": str(n), "method": "POST", "url": "/v1/chat/completions", "body": body}


def session_line(n: int) -> object:
    """Ten turns for each session, of which a hundred are mixed."""
    return {"session_id": f"{n // 1000}-{n % 100}", "text": PROMPT, "delay": 1}


def write_table(path: Path) -> None:
    with path.open("w") as file:
        file.write("id,prompt,output_tokens\n")
        file.writelines(f'{n},"{PROMPT}",16\n' for n in range(ROWS))


def write_token_ids(path: Path) -> None:
    with path.open("w") as file:
        file.writelines([",".join(map(str, range(1000, 1200))) + "\n"] * ROWS)


def write_parquet(path: Path, rows: int = ROWS) -> None:
    """One row group, which is the worst case for a reader that streams."""
    import pyarrow.parquet

    table = pyarrow.table({"id": range(rows), "prompt": [f"{n} {PROMPT}" for n in range(rows)]})
    pyarrow.parquet.write_table(table, path, row_group_size=rows)


def first_request(path: Path, has_token_ids: bool) -> list[str]:
    """The time until `benchd bench` sends its first request, and its peak memory."""
    folder, usage = Path(tempfile.mkdtemp(dir=path.parent)), Usage()
    with harness.metronome(folder) as url:
        command = [BENCHD, "bench", url, "--dataset", path, "--output-tokens=16", "--duration=4"]
        command += ["--api=completions"] if has_token_ids else []
        with started(command, CLIENT_CORE, folder / "log") as process:
            usage.watch(process, 60)
    first = harness.truth(folder, 16)[0].arrived
    memory = usage.during(usage.began, time.time())[3]
    return [f"{first - usage.began:.1f} s", f"{memory:.0f} MiB"]


def whole_pass(path: Path) -> list[str]:
    """The time to read every row, and the peak growth of memory, with that of a child process."""
    process = psutil.Process()

    def resident() -> int:
        total = process.memory_info().rss
        for child in process.children():
            with contextlib.suppress(psutil.Error):
                total += child.memory_info().rss
        return total

    before, began = resident(), time.monotonic()
    highest = max(resident() for n, _ in enumerate(Dataset(path).rows()) if n % 9999 == 0)
    return [f"{time.monotonic() - began:.1f} s", f"{max(0, highest - before) / MIB:.0f} MiB"]


FILES = {
    "ShareGPT, 700 MB": write_sharegpt,
    "A trace of five million rows": write_trace,
    "A batch file": partial(write_lines, batch_line),
    "Rows with sessions": partial(write_lines, session_line),
    "CSV": write_table,
    "CSV of token IDs": write_token_ids,
    "Parquet": write_parquet,
}

if __name__ == "__main__":
    rows = []
    for name, write in FILES.items():
        if sys.argv[1:] and not name.startswith(tuple(sys.argv[1:])):
            continue
        with tempfile.TemporaryDirectory() as folder:
            write(path := Path(folder) / "dataset")
            rows.append([name, *first_request(path, write is write_token_ids), *whole_pass(path)])
    headings = ["File", "Time to first request", "Peak memory"]
    headings += ["Time to read all rows", "Memory growth while reading them"]
    print(harness.table(headings, rows))
