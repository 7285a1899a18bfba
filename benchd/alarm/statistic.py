"""The statistics by which each signal's blocks are judged.

- `latency` is the typical latency as it is.
- `tail` is the tail share, which shows a slowdown of a minority of the requests.
- `paired`, `load` and `peers` are the typical latency, adjusted for the control of that name.
"""

from typing import Literal, get_args

from benchd.alarm.blocks import Block
from benchd.alarm.noise import Pair

Statistic = Literal["latency", "tail", "paired", "load", "peers"]
STATISTICS: tuple[Statistic, ...] = get_args(Statistic)
ADJUSTED: tuple[Statistic, ...] = ("paired", "load", "peers")


def pair_of(statistic: Statistic, block: Block) -> Pair | None:
    """The block's value and control, or None if it lacks that control."""
    if statistic == "latency":
        return block.log_latency, 0.0
    if statistic == "tail":
        return block.tail_share, 0.0
    control: float | None = getattr(block.controls, statistic)
    return None if control is None else (block.log_latency, control)
