"""The alarm in modelled situations: python -m benchmarks.scenarios [FIRST_SEED [SEEDS]]."""

import inspect
import sys

from benchmarks.harness import table
from tests.scenarios import SCENARIOS, is_right

# The alarm was tuned on seeds under 9,000.
FIRST_SEED = int(sys.argv[1]) if len(sys.argv) > 1 else 9000
SEEDS = int(sys.argv[2]) if len(sys.argv) > 2 else 10

if __name__ == "__main__":
    rows = []
    for scenario in SCENARIOS:
        right = sum(is_right(scenario, seed) for seed in range(FIRST_SEED, FIRST_SEED + SEEDS))
        situation, _, answer = " ".join((inspect.getdoc(scenario) or "").split()).partition(": ")
        rows.append([situation, answer[0].upper() + answer[1:-1], f"{right} of {SEEDS}"])
    print(table(["Situation", "Right answer", "Seeds that were right"], rows))
