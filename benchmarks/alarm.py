"""The alarm on modelled histories: python -m benchmarks.alarm [FIRST_SEED [DAYS]]."""

import functools
import itertools
import math
import statistics
import sys
from collections import Counter
from collections.abc import Iterable

from benchd.alarm.replay import PastAlarm, replay
from benchmarks.harness import table
from tests.histories import DAY, HOUR, START, creep, history, slow_fifth, step
from tests.simulated import STAGED, monitored, staged

# The alarm was tuned on seeds under 9,000.
FIRST_SEED = int(sys.argv[1]) if len(sys.argv) > 1 else 9000
DAYS = int(sys.argv[2]) if len(sys.argv) > 2 else 90
TRIALS = 15
NOISES = ((0.3, 0.6), (0.1, 0.6), (0.6, 0.6), (0.3, 0.0), (0.3, 0.9), (0.5, 0.9))
BASELINES = {"1 h": HOUR, "6 h": 6 * HOUR, "30 h": 30 * HOUR}
NEED_METRICS = ("full_cache", "gpu_throttling", "power_limit")
seeds = itertools.count(FIRST_SEED)


def false_alarms() -> None:
    rows = []
    for sigma, correlation in NOISES:
        # One long history and many short ones, because a new baseline is the least certain.
        lengths = [DAYS * 2 // 3 * DAY] + [DAY // 4] * (DAYS // 3 * 4)
        count = sum(
            len(replay(history(length, next(seeds), sigma=sigma, correlation=correlation)))
            for length in lengths
        )
        rows.append([f"{sigma}", f"{correlation}", f"{count} in {sum(lengths) / DAY:.0f} days"])
    print(table(["Noise", "Correlation", "False alarms"], rows), flush=True)


def minutes(values: Iterable[float]) -> str:
    values = sorted(value / 60 for value in values)
    return f"{statistics.median(values):.1f} ({values[-1]:.1f})"


def first(alarms: list[PastAlarm], field: str, since: float) -> float:
    time = getattr(alarms[0], field) if alarms else None
    return time - START - since if time else math.inf


def delays() -> None:
    slowdowns = {f"×{factor}": functools.partial(step, factor) for factor in (2, 1.5, 1.25)}
    slowdowns["20% of requests four times slower than the rest"] = slow_fifth
    rows = []
    for name, slowdown in slowdowns.items():
        cells, clearing, extra = [], [], 0
        for since in BASELINES.values():
            trials = [
                replay(history(since + 2 * HOUR, next(seeds), slowdown(since, since + HOUR)))
                for _ in range(TRIALS)
            ]
            cells.append(minutes(first(alarms, "raised_at", since) for alarms in trials))
            clearing += [first(alarms, "cleared_at", since + HOUR) for alarms in trials if alarms]
            extra += sum(len(alarms[1:]) for alarms in trials)
        rows.append([name, *cells, minutes(clearing), str(extra)])
    delay_columns = [f"Delay, {age} baseline" for age in BASELINES]
    head = ["Slowdown", *delay_columns, "Time to clear", "Repeated alarms"]
    print(table(head, rows), flush=True)


def creeps() -> None:
    """A first alarm that clears within minutes does not count as catching it."""
    trials = [replay(history(11 * DAY, next(seeds), creep())) for _ in range(5)]
    lasting = [
        [a for a in each if (a.cleared_at or math.inf) - a.raised_at > HOUR] for each in trials
    ]
    sizes = sorted(creep()(first(alarms, "raised_at", 0)) - 1 for alarms in lasting)
    counts = sorted(map(len, trials))
    print(
        "Gradual slowdown. In five trials, latency rose by 2% per day. The first alarm that lasted "
        f"more than an hour came when latency was {sizes[0]:.0%} to {sizes[-1]:.0%} above its "
        f"starting level. Each trial had {counts[0]} to {counts[-1]} alarms in its first 11 days.\n"
    )


def causes() -> None:
    """On a quiet server, and on one that other users keep half busy."""

    def score(cause: str, metrics: bool) -> str:
        if not metrics and cause in NEED_METRICS:
            return "Needs them"
        named = Counter[str]()
        for other_users in (0, 2) * 3:
            alarms = staged(cause, next(seeds), other_users=other_users, metrics=metrics)
            named[alarms[0].cause if alarms else "no alarm"] += 1
        others = ", ".join(f"{n} {name}" for name, n in named.items() if name != cause)
        right = f"{named[cause]} of {named.total()}"
        return f"{right} (otherwise {others})" if others else right

    rows = [[f"`{cause}`", score(cause, True), score(cause, False)] for cause in STAGED]
    head = ["Injected cause", "Named with the server's and the GPU's metrics", "Named without"]
    print(table(head, rows), flush=True)


def hidden_prefill() -> None:
    """A server on which the default prompt's TTFT is mostly fixed cost."""
    waits = []
    for _ in range(TRIALS):
        stages = [(900, {}), (900, {"prefill_ms": 0.05})]
        alarms = monitored(stages, seed=next(seeds), base_ms=15, prefill_ms=0.02).alarms
        named = [alarm.raised_at - 900 for alarm in alarms if alarm.cause == "slower_prefill"]
        waits.append(named[0] if named and len(named) == len(alarms) else math.inf)
    print(f"Slower prefill behind a fixed cost was caught after {minutes(waits)} minutes.\n")


if __name__ == "__main__":
    delays()
    creeps()
    causes()
    hidden_prefill()
    false_alarms()
