"""Makes the first baseline from the healthy blocks of a learning period.

Timeouts never enter those blocks. Two more things are left out here:

- A stretch that is far slower than the fastest stretch, such as a warm-up or an overload. "Far"
  is SLOW_LOG_RATIO or SLOW_SIGMAS standard deviations of a block, whichever is more.
- A burst: a single block that is far from its neighbours.

If less than LEAST_SHARE of the blocks is left, learning goes on, and the oldest block is dropped.
"""

import itertools
import math
import statistics
from collections.abc import Sequence

from benchd.alarm.baseline import LEARNING_CLIP_SIGMAS, MIN_LEARNING_CLIP, Baseline, Windows
from benchd.alarm.blocks import Block, RawBlock, learn_overlap_costs, size_costs_of

NEIGHBOURS = 2  # on each side of a block
FASTEST_STRETCH_BLOCKS = 6
SLOW_LOG_RATIO, SLOW_SIGMAS = math.log(1.5), 5.0
LEAST_SHARE = 0.5
# For normal noise, the median distance between two values is this many standard deviations.
_MEDIAN_DISTANCE_SIGMAS = 0.954


def learn_baseline(
    raw_blocks: Sequence[RawBlock], windows: Windows, predecessor: Baseline | None
) -> tuple[Baseline, list[Block]] | None:
    """The baseline and the summary of every block, or None if learning must go on."""
    sizes = size_costs_of(raw_blocks)
    adjusted = [each.without_size_costs(sizes) for each in raw_blocks]
    healthy = healthy_indices([each.typical() for each in adjusted])
    if not healthy:
        return None
    if len(healthy) < len(raw_blocks):
        sizes = size_costs_of([raw_blocks[index] for index in healthy])
        adjusted = [each.without_size_costs(sizes) for each in raw_blocks]
    overlaps = learn_overlap_costs([adjusted[index] for index in healthy])
    blocks = [each.summary(overlaps, each.controls) for each in adjusted]
    chosen = [blocks[index] for index in healthy]
    return Baseline.from_learning(chosen, overlaps, sizes, windows, predecessor), blocks


def healthy_indices(log_latencies: Sequence[float]) -> list[int]:
    """The indices of the blocks to learn from. An empty list means that learning must go on."""
    count = len(log_latencies)
    distances = [abs(b - a) for a, b in itertools.pairwise(log_latencies)]
    sigma = statistics.median(distances or [0.0]) / _MEDIAN_DISTANCE_SIGMAS
    fastest = min(
        statistics.median(log_latencies[start : start + FASTEST_STRETCH_BLOCKS])
        for start in range(max(1, count - FASTEST_STRETCH_BLOCKS + 1))
    )
    slow_from = fastest + max(SLOW_LOG_RATIO, SLOW_SIGMAS * sigma)
    burst = max(MIN_LEARNING_CLIP, LEARNING_CLIP_SIGMAS * sigma)
    healthy = []
    for index, value in enumerate(log_latencies):
        local = statistics.median(
            log_latencies[max(0, index - NEIGHBOURS) : index + NEIGHBOURS + 1]
        )
        if local < slow_from and abs(value - local) < burst:
            healthy.append(index)
    return healthy if len(healthy) >= LEAST_SHARE * count else []
