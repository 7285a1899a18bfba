"""How often, and how soon, `compare` is right about two live servers.

    python -m benchmarks.live_gate trials [--first-seed N]   seeded trials, in virtual time
    python -m benchmarks.live_gate equal [--runs N]          two real llama.cpp, beside a neighbour
    python -m benchmarks.live_gate changes                   real llama.cpp with other settings

The real servers and the neighbour share one core.
"""

import argparse
import contextlib
import itertools
import os
import random
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import benchd
from benchd.core.record import Outcome, Record
from benchd.core.signals import judged_signals
from benchd.results.paired.judgement import Judgement, judge
from benchd.results.paired.pairs import Both, Pairs, Round
from benchmarks.gate import SETTLING
from benchmarks.harness import (
    CLIENT_CORE,
    RIG,
    ROOT,
    SERVE,
    SERVER_CORE,
    free_port,
    server,
    started,
    table,
)
from benchmarks.record import wait_until_ready
from benchmarks.recordings import Recording
from tests.paired import Host

TRIALS, DURATION = 200, 240.0  # seconds: what the default of 5 minutes leaves for the pairs
SLOWDOWNS = {"None": (1.0, 1.0), "TTFT ×1.25": (1.25, 1.0), "TPOT ×1.25": (1.0, 1.25)}
# The name of each change, the flags that make it, and any quantisation that it needs.
CHANGES = {
    "None": "",
    "`-fa off`": "-fa off",
    "16-bit weights": "-m smol-f16.gguf",
    "Q4_K_M weights": "Q4_K_M",
    "Q4_0 weights": "Q4_0",
    "Another chat template": "--no-jinja --chat-template chatml",
}

Requests = Callable[[float], tuple[float, float]]  # the TTFT and TPOT of a request at that time


def modelled(seed: int) -> Requests:
    host = Host(seed)
    return lambda now: (0.2 * host.slowness(now), 0.015 * host.slowness(now))


def recorded(records: Sequence[Record], seed: int) -> Requests:
    """Consecutive requests of a recording, from a random place on."""
    timed = [(r.ttft_seconds, r.tpot_seconds) for r in records if r.ttft_seconds and r.tpot_seconds]
    start = random.Random(seed).randrange(len(timed))
    following = itertools.cycle(timed[start:] + timed[:start])
    return lambda now: next(following)


def trial(requests: Requests, slower: tuple[float, float], seed: int) -> tuple[Judgement, int]:
    rng, pairs, now = random.Random(seed), Pairs(), 0.0
    while True:
        rounds = {}
        for side in rng.sample([0, 1], 2):
            ttft, tpot = (
                x * (f if side else 1) for x, f in zip(requests(now), slower, strict=True)
            )
            seconds = ttft + 15 * tpot
            times = {"ttft_seconds": ttft, "tpot_seconds": tpot, "duration_seconds": seconds}
            record = Record(
                time=0, target="", probe="", outcome=Outcome.OK, output_tokens=16, **times
            )
            rounds[side], now = Round([record], seconds), now + seconds + 0.02
        pairs.add(Both(rounds[0], rounds[1]))
        judgement = judge(pairs, judged_signals(True), True, 0.1)
        if judgement.is_final or now > DURATION:
            return judgement, pairs.count


def trials(first_seed: int, count: int) -> None:
    sources: dict[str, Callable[[int], Requests]] = {"Model": modelled}
    for path in sorted((ROOT / "tests/data/recordings").glob("*.jsonl.gz")):
        each = Recording.read(path)
        healthy = each.requests(each.start + SETTLING, each.start + each.healthy_seconds - SETTLING)
        sources[each.name] = lambda seed, records=healthy: recorded(records, seed)
    rows, seeds = [], itertools.count(first_seed)
    for (name, source), (change, slower) in itertools.product(sources.items(), SLOWDOWNS.items()):
        found = [trial(source(s), slower, s) for s in itertools.islice(seeds, count)]
        results = [judgement.result for judgement, _ in found]
        shares = (f"{results.count(r) / count:.1%}" for r in ("pass", "inconclusive", "FAIL"))
        rows.append([name, change, *shares, f"{statistics.median(n for _, n in found):g}"])
        print(*rows[-1], file=sys.stderr, flush=True)
    print(table(["Noise", "Slowdown", "Pass", "Inconclusive", "FAIL", "Median pairs"], rows))


@contextlib.contextmanager
def llamacpp(folder: Path, flags: str = "") -> Iterator[str]:
    if flags.startswith("Q"):
        weights = folder / f"{flags}.gguf"
        quantize = [RIG / "llamacpp/bin/llama-quantize", RIG / "smol-f16.gguf", weights, flags]
        subprocess.run(quantize, check=True, capture_output=True)
        flags = f"-m {shlex.quote(str(weights))}"
    port = free_port()
    with server([SERVE, "llamacpp", port, *shlex.split(flags)], port, folder / f"{port}.log"):
        wait_until_ready(port)
        yield f"http://127.0.0.1:{port}"


def neighbour(seconds: float) -> None:
    """Takes half of the core for 1 to 20 seconds at a time."""
    rng, end = random.Random(), time.monotonic() + seconds
    while time.monotonic() < end:
        until = time.monotonic() + rng.uniform(1, 20)
        while time.monotonic() < until:
            pass
        time.sleep(rng.uniform(1, 20))


def row(name: str, found: benchd.Comparison) -> list[str]:
    ttft, tpot = (f"{v.ratio:.2f} ({v.interval})" for v in found.verdicts[:2])
    answers = found.answers
    assert answers is not None
    distance = "" if answers.distance is None else f", {answers.distance:.1%}"
    changed = ", ".join(part.part for part in found.parts if part.result in ("slower", "faster"))
    cells = [name, found.result, str(found.pairs), f"{found.elapsed_seconds:.0f} s", ttft, tpot]
    print(*(cells := [*cells, changed or "-", answers.result + distance]), file=sys.stderr)
    return cells


HEAD = "Result", "Pairs", "Time", "TTFT", "TPOT", "Changed", "Answers"


def equal(folder: Path, runs: int) -> None:
    code = f"from benchmarks.live_gate import neighbour; neighbour({runs * 310})"
    with (
        llamacpp(folder) as old,
        llamacpp(folder) as new,
        started(
            [sys.executable, "-c", code],
            SERVER_CORE,
            folder / "neighbour.log",
            {"PYTHONPATH": str(ROOT)},
        ) as busy,
    ):
        rows = [row(str(number + 1), benchd.compare(old, new)) for number in range(runs)]
        assert busy.poll() is None, (folder / "neighbour.log").read_text()
    print(table(["Run", *HEAD], rows))


def changes(folder: Path) -> None:
    rows = []
    with llamacpp(folder) as old:
        for name, flags in CHANGES.items():
            with llamacpp(folder, flags) as new:
                rows.append(row(name, benchd.compare(old, new)))
    print(table(["Change", *HEAD], rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("test", choices=["trials", "equal", "changes"])
    parser.add_argument("--first-seed", type=int, default=50_000)
    parser.add_argument("--runs", type=int)
    options = parser.parse_args()
    os.sched_setaffinity(0, {CLIENT_CORE})
    with tempfile.TemporaryDirectory(prefix="benchd-gate-") as scratch:
        if options.test == "trials":
            trials(options.first_seed, options.runs or TRIALS)
        elif options.test == "equal":
            equal(Path(scratch), options.runs or 20)
        else:
            changes(Path(scratch))
