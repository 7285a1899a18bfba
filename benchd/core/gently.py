"""Long computations on the event loop, in pieces so short that they delay no measurement."""

import asyncio
from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")

ITEMS_PER_TURN = 10  # of the event loop


async def collect_gently(items: Iterable[T]) -> list[T]:
    """Like `list`, for a generator that computes each item, but lets other tasks run meanwhile."""
    collected = []
    for item in items:
        collected.append(item)
        if len(collected) % ITEMS_PER_TURN == 0:
            await asyncio.sleep(0)
    return collected
