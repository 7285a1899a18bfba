"""benchd's figures under disturbance, beside the truth: python -m benchmarks.disturbed.

Either the metronome or benchd itself is frozen again and again, or benchd has costly requests to
build. The metronome's log says what the figures should have been.
"""

import json
import os
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks import harness
from benchmarks.harness import BENCHD, CLIENT_CORE, started

SECONDS, TOKENS = 20, 128
FROZEN, RUNNING = 1.4, 2.0
MOST_ERROR, MOST_LATE = 0.03, 0.01
WORK = Path(tempfile.mkdtemp(prefix="benchd-benchmark-"))


def bench(flags: list[str], frozen: str | None = None) -> tuple[dict, list[harness.Served]]:
    """`frozen` is the name of the process to freeze."""
    folder = Path(tempfile.mkdtemp(dir=WORK))
    with harness.metronome(folder) as url:
        [server] = psutil.Process().children()
        load = f"--duration={SECONDS}s", f"--output-tokens={TOKENS}", "--json=result.json"
        with started([BENCHD, "bench", url, *load, *flags], CLIENT_CORE, folder / "log") as client:
            victim = {"server": server, "benchd": client}.get(frozen or "")
            while client.poll() is None:
                time.sleep(RUNNING)
                if victim and client.poll() is None:
                    victim.send_signal(signal.SIGSTOP)
                    time.sleep(FROZEN)
                    victim.send_signal(signal.SIGCONT)
    [run] = json.loads((folder / "result.json").read_text())["runs"]
    return run, harness.truth(folder, TOKENS)


def freezes() -> bool:
    rows, is_met = [], True
    for frozen, rate in (("server", 20), ("server", 100), ("benchd", 100)):
        run, served = bench([f"--rate={rate}"], frozen)
        true = [request.ttft for request in served]
        truths = {f"p{rank}": harness.percentile(true, rank) for rank in (50, 90, 99)}
        cells = []
        for name, truth in ({"mean": statistics.fmean(true)} | truths).items():
            reported = run["ttft_seconds"][name]
            is_met &= abs(reported / truth - 1) <= MOST_ERROR
            cells.append(f"{reported * 1e3:,.1f} ({truth * 1e3:,.1f})")
        left_out = 1 - sum(run["histograms"]["ttft_seconds"]["counts"]) / len(true)
        rows.append([frozen.replace("server", "The server"), str(rate), *cells, f"{left_out:.1%}"])
    head = ["Frozen", "Rate, req/s", "Mean", "p50", "p90", "p99", "Left out"]
    print(harness.table(head, rows), flush=True)
    return is_met


def costly_requests() -> bool:
    dataset = WORK / "rows.jsonl"
    row = {"messages": [{"role": "user", "content": "Say more about this. " * 40}]}
    dataset.write_text(f"{json.dumps(row)}\n" * 15_000)
    workloads = {
        "The default prompt, 100 req/s": ["--rate=100"],
        "128,000-token prompts, 20 req/s": ["--rate=20", "--input-tokens=128000"],
        "3000×3000 images, 4 req/s": ["--rate=4", "--images=3000x3000"],
        "Passes through 15,000 rows, 1,000 req/s": [
            *("--rate=1000", f"--dataset={dataset}", "--output-tokens=2", "--duration=40s")
        ],
    }
    rows, is_met = [], True
    for name, flags in workloads.items():
        run, _ = bench(flags)
        skipped = run["skipped"]["late"]
        late = (run["late_requests"] + skipped) / (sum(run["requests"].values()) + skipped)
        is_met &= late <= MOST_LATE
        lag = run["lag_seconds"]
        rows.append(
            [name, f"{late:.1%}", f"{lag['p50'] * 1e3:.1f} ms", f"{lag['max'] * 1e3:.1f} ms"]
        )
    print(harness.table(["Workload", "Late or skipped", "Median lag", "Longest lag"], rows))
    return is_met


if __name__ == "__main__":
    os.sched_setaffinity(0, {harness.SERVER_CORE})
    sys.exit(0 if all([freezes(), costly_requests()]) else 1)
