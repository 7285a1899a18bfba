"""Long work on the event loop, in slices so short that they delay no measurement."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

SLICE_SECONDS = 0.0003
# A loop that is overloaded has long turns, and must still get a scrape or a save done.
LEAST_SHARE = 0.1  # of the CPU time of the last turn


async def in_slices(items: Iterable[T]) -> AsyncIterator[T]:
    """The items, with a turn of the event loop whenever making and using them has filled a slice.

    Other tasks run meanwhile, so `items` must not be a collection that those may change.
    """
    ends_at = time.monotonic() + SLICE_SECONDS
    for item in items:
        yield item
        if time.monotonic() > ends_at:
            paused_at = time.thread_time()
            await asyncio.sleep(0)
            turn = time.thread_time() - paused_at
            ends_at = time.monotonic() + max(SLICE_SECONDS, LEAST_SHARE * turn)


async def collect(items: Iterable[T]) -> list[T]:
    """Like `list`, for a generator that computes each item."""
    return [item async for item in in_slices(items)]


async def complete(steps: Iterable[object]) -> None:
    """Runs a generator that yields wherever it may be paused."""
    async for _ in in_slices(steps):
        pass


def draining(items: list[T]) -> Iterator[T]:
    """Empties the list from its start, since freeing thousands of items at once is slow too."""
    items.reverse()
    while items:
        yield items.pop()


async def chunks_of(pieces: Iterable[bytes], size: int) -> AsyncIterator[bytes]:
    """Joins the pieces until they have `size` bytes, which suits a file or a socket better."""
    chunk, missing = [], size
    async for piece in in_slices(pieces):
        chunk.append(piece)
        if (missing := missing - len(piece)) <= 0:
            yield b"".join(chunk)
            chunk, missing = [], size
    if chunk:
        yield b"".join(chunk)
