"""Keeps Python's garbage collector from holding the event loop of a daemon with many probes.

A full collection visits every object in one go, which takes about 0.1 ms for each probe. Python
starts one whenever enough objects have grown old, even if as many old ones were freed. Here it runs
only if it is quick, or if the memory in use has grown so much that old garbage may be the reason.

Python also counts young objects less those that were freed, so a steady load can gather tens of
thousands before it collects them. Here they are collected at short intervals.
"""

import asyncio
import gc
import sys
from collections.abc import Callable

FEW_PROBES = 30  # with no more than these, a full collection takes a few milliseconds
GROWTH = 1.25  # of the allocated blocks, which makes a full collection due
CHECK_EVERY, COLLECT_YOUNG_EVERY = 60.0, 0.02  # seconds
_NEVER = (1 << 31) - 1


class FullCollections:
    """Decides when a full collection is due. No I/O."""

    def __init__(self) -> None:
        self._most_probes = self._usual_blocks = 0

    def is_due(self, probes: int, blocks: int) -> bool:
        if probes > self._most_probes:  # which explains any growth
            self._most_probes, self._usual_blocks = probes, blocks
        return probes <= FEW_PROBES or blocks > GROWTH * self._usual_blocks

    def note_collected(self, probes: int, blocks: int) -> None:
        self._most_probes, self._usual_blocks = probes, blocks


def stop_full_collections() -> None:
    """For the whole process. `keep_collecting` must then run."""
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, _NEVER)


async def keep_collecting(count_probes: Callable[[], int]) -> None:
    loop, full = asyncio.get_running_loop(), FullCollections()
    while True:
        check_at = loop.time() + CHECK_EVERY
        while loop.time() < check_at:
            await asyncio.sleep(COLLECT_YOUNG_EVERY if count_probes() > FEW_PROBES else 1.0)
            gc.collect(1)
        if full.is_due(count_probes(), sys.getallocatedblocks()):
            gc.collect()
            full.note_collected(count_probes(), sys.getallocatedblocks())
