"""How often `compare` is right about two result files: python -m benchmarks.gate [RECORDING...].

Without recordings it takes those in tests/data. `benchmarks.record` makes new ones.
"""

import itertools
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from benchd.results.comparison import compare_results
from benchd.results.schema import Results, Run
from benchmarks.harness import ROOT, table
from benchmarks.recordings import Recording
from tests.runs import run, run_of

TRIALS = 300
REQUESTS, STEP = 100, 50
SETTLING = 10.0  # seconds after a change of the server, and before one, that are left out
seeds = itertools.count(20_000)


def results(pairs: Iterable[tuple[Run, Run]]) -> Counter[str]:
    return Counter(
        compare_results(Results(runs=[base]), Results(runs=[new]), 0.1, ("base", "new")).result
        for base, new in pairs
    )


def shares(counts: Counter[str]) -> str:
    return " / ".join(f"{counts[r] / counts.total():.1%}" for r in ("pass", "inconclusive", "FAIL"))


def healthy_pairs(recording: Recording) -> Iterator[tuple[Run, Run]]:
    """Every two runs that do not overlap, in both orders, from each stage without a fault."""
    for (start, fault), (end, _) in itertools.pairwise(recording.stages):
        records = [] if fault else recording.requests(start + SETTLING, end - SETTLING)
        starts = range(0, len(records) - REQUESTS + 1, STEP)
        runs = {first: run_of(records[first : first + REQUESTS]) for first in starts}
        for one, other in itertools.permutations(runs, 2):
            if abs(one - other) >= REQUESTS:
                yield runs[one], runs[other]


def synthetic_pairs(
    requests: int, sigma: float, correlation: float, *slower: float
) -> Iterator[tuple[Run, Run]]:
    for _ in range(TRIALS):
        yield (
            run(requests, next(seeds), sigma=sigma, correlation=correlation),
            run(requests, next(seeds), *slower, sigma=sigma, correlation=correlation),
        )


def main() -> None:
    paths = sys.argv[1:] or sorted(
        each.with_name(each.name.replace(".stages.json", ".jsonl.gz"))
        for each in (ROOT / "tests/data").glob("*/*.stages.json")
    )
    found = {(each := Recording.read(Path(p))).name: results(healthy_pairs(each)) for p in paths}
    found["all"] = sum(found.values(), Counter())
    rows = [[name, str(counts.total()), shares(counts)] for name, counts in found.items()]
    print(table(["Recording", "Pairs", "Pass / inconclusive / FAIL"], rows), flush=True)
    cases = itertools.product(((0.05, 0.6), (0.1, 0.6), (0.3, 0.6), (0.6, 0.9)), (100, 300, 1000))
    rows = [
        [
            f"{sigma}, {correlation}",
            f"{requests:,}",
            *(
                shares(results(synthetic_pairs(requests, sigma, correlation, *slower)))
                for slower in ((), (1.3, 1.3), (1.3,))
            ),
        ]
        for (sigma, correlation), requests in cases
    ]
    head = "Noise, correlation", "Requests", "No change", "TTFT and TPOT ×1.3", "TTFT ×1.3"
    print(table(head, rows))


if __name__ == "__main__":
    main()
