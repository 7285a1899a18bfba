"""How far `--workers` raises the load that one machine can send.

    python -m benchmarks.workers [SECONDS]

Users send one-token requests over kept connections to the metronome, which answers at once. The
figure is the requests for each second of CPU in the busiest process, the parent included. That is
the rate at which the run would top out if every process had a core, so it can be measured on a
machine that has fewer. It errs on the low side there, since processes that share a core also share
its caches. Where a worker must share the server's core, the workers take turns there. Otherwise
the one with a core to itself would do more than its share, only because the machine is small.
"""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks import harness

ROUNDS, SECONDS, TURNS = 5, 2.0, 8
USERS_FOR_EACH_WORKER = 32
GOAL = 1.8  # with two workers, over one process


class Setup(NamedTuple):
    workers: int
    records: bool = False

    @property
    def label(self) -> str:
        return f"{self.workers}, with `--records`" if self.records else str(self.workers)


SETUPS = (ALONE := Setup(1), TWO := Setup(2), Setup(4), Setup(8), Setup(8, records=True))


class Measured(NamedTuple):
    """`parent` and `worker` are seconds of CPU for each request of the whole run."""

    parent: float
    worker: float  # the busiest, or 0 if the parent sends by itself
    requests_per_second: float

    @property
    def top_rate(self) -> float:
        return 1 / max(self.parent, self.worker)


def _take_turns(senders: list[psutil.Process], seconds: float) -> None:
    """Moves each sender from core to core for that long."""
    cores = sorted(os.sched_getaffinity(0))
    if len(senders) < len(cores):
        cores.remove(harness.SERVER_CORE)
    for turn in range(TURNS):
        for place, sender in enumerate(senders):
            sender.cpu_affinity([cores[(place + turn) % len(cores)]])
        time.sleep(seconds / TURNS)


def measure(url: str, folder: Path, setup: Setup, seconds: float) -> Measured:
    """Over a time in the middle of a run, by the server's own count of its requests."""
    served, log = folder / "truth.csv", folder / "benchd.log"
    command = [
        *("taskset", "-c", ",".join(map(str, os.sched_getaffinity(0)))),
        *(sys.executable, "-P", "-m", "benchd", "bench", url, "--duration=2m"),
        *("--output-tokens=1", "--reuse-connections", f"--workers={setup.workers}"),
        f"--concurrency={USERS_FOR_EACH_WORKER * setup.workers}",
        *(["--records=records.jsonl"] if setup.records else []),
    ]
    with harness.started(command, harness.CLIENT_CORE, log) as process:
        while served.read_bytes().count(b"\n") < 2000:
            assert process.poll() is None, log.read_text()
            time.sleep(0.2)
        family = [parent := psutil.Process(process.pid), *parent.children()]
        began, start = time.monotonic(), served.stat().st_size
        before = [harness.cpu_seconds(each) for each in family]
        _take_turns(family[1:] or family, seconds)
        ended, end = time.monotonic(), served.stat().st_size
        after = [harness.cpu_seconds(each) for each in family]
    assert process.returncode == 130, log.read_text()  # it was interrupted, and did not fail
    requests = served.read_bytes().count(b"\n", start, end)
    costs = [(last - first) / requests for first, last in zip(before, after, strict=True)]
    return Measured(costs[0], max(costs[1:], default=0.0), requests / (ended - began))


def main(seconds: float = SECONDS) -> int:
    rounds: dict[Setup, list[Measured]] = {setup: [] for setup in SETUPS}
    with tempfile.TemporaryDirectory() as temporary:
        (folder := Path(temporary) / "run").mkdir()
        for _ in range(ROUNDS):
            for setup in SETUPS:
                with harness.metronome(folder, settings="ttft_ms=0&itl_ms=0") as url:
                    rounds[setup].append(measure(url, folder, setup, seconds))
    medians = {
        setup: Measured(*map(statistics.median, zip(*each, strict=True)))
        for setup, each in rounds.items()
    }
    ratios = {  # within each round, since a machine's speed drifts
        setup: statistics.median(
            own.top_rate / alone.top_rate for own, alone in zip(each, rounds[ALONE], strict=True)
        )
        for setup, each in rounds.items()
    }
    rows = [
        [
            setup.label,
            f"{each.parent * 1e6:.1f} µs",
            f"{each.worker * 1e6:.1f} µs" if each.worker else "",
            f"{each.top_rate:,.0f}",
            f"{ratios[setup]:.2f}" + (f" (goal: {GOAL})" if setup == TWO else ""),
            f"{each.requests_per_second:,.0f}",
        ]
        for setup, each in medians.items()
    ]
    head = [
        *("Workers", "Parent's CPU for each request", "Busiest worker's"),
        *("Requests for each second of the busiest CPU", "Over one process"),
        f"Requests a second on these {len(os.sched_getaffinity(0))} cores",
    ]
    print(harness.table(head, rows))
    return int(ratios[TWO] < GOAL)


if __name__ == "__main__":
    sys.exit(main(*map(float, sys.argv[1:])))
