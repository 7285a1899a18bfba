"""How a server's throughput grows with its load. No I/O."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from benchd.results.schema import Run, Scaling

# A level is saturated if it turns less than this share of its added users into throughput.
LEAST_GAIN = 0.2
CAPACITY_MARGIN = 1.05  # the start and the end of a run lower the rate that it sustains


def level(run: Run) -> float:
    """The run's load: its rate or its number of users, or 0 if it has neither."""
    return run.rate or run.concurrency or 0


def curves(runs: Sequence[Run]) -> list[list[Run]]:
    """The runs that differ only in their load, each in order of it. A plan's rows are one curve."""
    found = defaultdict(list)
    for run in runs:
        fixed = {k: v for k, v in run.settings.items() if k not in ("rate", "concurrency")}
        server = (run.row.curve if run.row else run.url), run.model, run.source
        found[repr((server, bool(run.rate), fixed))].append(run)
    return [sorted(curve, key=level) for curve in found.values()]


def with_scaling(runs: Sequence[Run]) -> list[Run]:
    """Gives each level its ideal throughput, and marks the knee and the saturated levels.

    An interrupted level was not measured like the others, and is left out.
    """
    scalings = {}
    for curve in curves([run for run in runs if level(run) and not run.interrupted]):
        first = curve[0]
        if not first.throughput:
            continue
        knee = max(curve, key=_power)
        for before, run in zip([None, *curve], curve, strict=False):
            ideal = first.throughput * _offered(run) / _offered(first)
            scalings[id(run)] = Scaling(
                ideal_output_tokens_per_second=ideal if run.generates else 0.0,
                ideal_inputs_per_second=None if run.generates else ideal,
                measured_over_ideal=run.throughput / ideal,
                knee=run is knee and level(run) < level(curve[-1]),
                saturated=bool(run.saturation) or _gains_little(before, run),
            )
    return [replace(run, scaling=scalings.get(id(run))) for run in runs]


def exceeded_capacity(rate: float, runs: Sequence[Run]) -> float | None:
    """The highest rate that a saturated level sustained, if `rate` is clearly above it."""
    # A rate of conversations cannot be compared with one of requests.
    sustained = [run.sustained_rate or 0 for run in runs if not run.converses]
    capacity = max(sustained, default=0)
    return capacity if 0 < CAPACITY_MARGIN * capacity < rate else None


def _offered(run: Run) -> float:
    return run.offered_per_second or level(run)


def _power(run: Run) -> float:
    """Kleinrock's power: throughput over delay, which peaks where more load mostly adds waiting."""
    if not run.duration_seconds:
        return 0.0
    return run.throughput / run.duration_seconds.mean


def _gains_little(before: Run | None, run: Run) -> bool:
    if before is None or run.rate or not before.throughput or level(run) == level(before):
        return False
    gain = run.throughput / before.throughput - 1
    return gain < LEAST_GAIN * (level(run) / level(before) - 1)
