"""How far `--workers` raises the load that one machine can send.

    python -m benchmarks.workers [SECONDS]

Users send one-token requests over kept connections to the metronome, which answers at once. The
figure is the requests for each second of CPU in the busiest process, the parent included. That is
the rate at which the run would top out if every process had a core, so it can be measured on a
machine that has fewer.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks import harness

WORKERS, ROUNDS, SECONDS = (1, 2, 4, 8), 3, 4.0
USERS_FOR_EACH_WORKER = 32
GOAL = 1.8  # with two workers, over one


class Cost(NamedTuple):
    """Seconds of CPU for each request of the whole run."""

    parent: float
    worker: float  # the busiest, or 0 if the parent sends by itself


def _served(log: Path) -> int:
    return log.read_bytes().count(b"\n")


def measure(url: str, folder: Path, workers: int, seconds: float) -> Cost:
    """Over a time in the middle of a run, by the server's own count of its requests."""
    log, flags = folder / "truth.csv", ["--output-tokens=1", "--reuse-connections", "--duration=2m"]
    load = [f"--workers={workers}", f"--concurrency={USERS_FOR_EACH_WORKER * workers}"]
    command = [sys.executable, "-P", "-m", "benchd", "bench", url, *flags, *load]
    with harness.started(command, harness.CLIENT_CORE, folder / "benchd.log") as process:
        before = _served(log)
        while _served(log) < before + 2000:
            assert process.poll() is None, (folder / "benchd.log").read_text()
            time.sleep(0.2)
        family = [parent := psutil.Process(process.pid), *parent.children()]
        first, size = [harness.cpu_seconds(each) for each in family], log.stat().st_size
        time.sleep(seconds)
        last, end = [harness.cpu_seconds(each) for each in family], log.stat().st_size
    assert process.returncode == 130, (folder / "benchd.log").read_text()
    requests = log.read_bytes().count(b"\n", size, end)
    costs = [(b - a) / requests for a, b in zip(first, last, strict=True)]
    return Cost(costs[0], max(costs[1:], default=0.0))


def main(seconds: float = SECONDS) -> int:
    costs: dict[int, list[Cost]] = {workers: [] for workers in WORKERS}
    with tempfile.TemporaryDirectory() as temporary:
        (folder := Path(temporary) / "run").mkdir()
        for _ in range(ROUNDS):
            for workers in WORKERS:
                with harness.metronome(folder, settings="ttft_ms=0&itl_ms=0") as url:
                    costs[workers].append(measure(url, folder, workers, seconds))
    rates = {n: statistics.median(1 / max(cost) for cost in each) for n, each in costs.items()}
    rows = []
    for workers, each in costs.items():
        parent, worker = (statistics.median(part) * 1e6 for part in zip(*each, strict=True))
        figures = [f"{parent:.1f} µs", f"{worker:.1f} µs" if worker else ""]
        ratio = f"{rates[workers] / rates[1]:.2f}" + (f" (goal: {GOAL})" if workers == 2 else "")
        rows.append([str(workers), *figures, f"{rates[workers]:,.0f}", ratio])
    head = ["Parent's CPU for each request", "Busiest worker's", "Requests for each CPU second"]
    print(harness.table(["Workers", *head, "Over one process"], rows))
    return int(rates[2] < GOAL * rates[1])


if __name__ == "__main__":
    sys.exit(main(*map(float, sys.argv[1:])))
