"""How often `compare` fails, by seeded trials: python -m benchmarks.gate."""

import itertools

from benchd.results.comparison import compare_runs
from benchmarks.harness import table
from tests.runs import run

TRIALS = 300
seeds = itertools.count(10_000)


def failures(requests: int, noise: tuple[float, float], ttft: float = 1, tpot: float = 1) -> str:
    def fails() -> bool:
        base = run(requests, next(seeds), sigma=noise[0], correlation=noise[1])
        new = run(requests, next(seeds), ttft, tpot, sigma=noise[0], correlation=noise[1])
        return any(verdict.result == "FAIL" for verdict in compare_runs(base, new, 0.1))

    return f"{sum(fails() for _ in range(TRIALS)) / TRIALS:.1%}"


if __name__ == "__main__":
    cases = itertools.product(((0.1, 0.6), (0.3, 0.0), (0.3, 0.6), (0.6, 0.9)), (100, 300, 1000))
    rows = [
        [
            f"{s}, {c}",
            f"{n:,}",
            *(failures(n, (s, c), *slower) for slower in ((), (1.3, 1.3), (1.3,))),
        ]
        for (s, c), n in cases
    ]
    print(
        table(
            [
                "Noise, correlation",
                "Requests per run",
                "False failure rate",
                "Detection rate, TTFT and TPOT 30% slower",
                "Detection rate, only TTFT 30% slower",
            ],
            rows,
        )
    )
