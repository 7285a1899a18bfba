"""Searches an answer for a pattern, without letting a pattern that backtracks hold up benchd.

A search first gets `on_loop` seconds on the event loop, which is enough for nearly all. One that
needs more starts again in the pattern's own thread, without the interpreter lock, and gets up to
`longest` seconds. A pattern that has run out of time earns that time back at the rate `share`, so
a hopeless one takes only that share of a core, however many answers it is given.
"""

import asyncio
import functools
import math
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from benchd.config.pattern import compile_pattern
from benchd.core.clock import SYSTEM_CLOCK, Clock

# `regex` checks its time limit only between steps, and one step can scan the whole text.
MAX_CHARS_ON_LOOP = 8192


class SearchTuning(NamedTuple):
    """The processor time that a search may take, in seconds."""

    on_loop: float = 0.0005  # well below what counts as a stall of the event loop
    longest: float = 1.0
    share: float = 0.05


DEFAULT_SEARCH_TUNING = SearchTuning()


class PatternSearch:
    """The searches for one pattern."""

    def __init__(
        self,
        pattern: str,
        clock: Clock = SYSTEM_CLOCK,
        tuning: SearchTuning = DEFAULT_SEARCH_TUNING,
    ) -> None:
        self._pattern, self._clock, self._tuning = compile_pattern(pattern), clock, tuning
        self._thread = ThreadPoolExecutor(max_workers=1)  # it starts with the first slow search
        self._gave_up_at = -math.inf

    @property
    def allowance(self) -> float:
        """The seconds that a search in the thread would get now."""
        earned = (self._clock.monotonic() - self._gave_up_at) * self._tuning.share
        return min(self._tuning.longest, self._tuning.on_loop + earned)

    async def is_in(self, text: str) -> bool | None:
        """Whether the text holds a match, or None if the search ran out of time."""
        found = None
        if len(text) <= MAX_CHARS_ON_LOOP:
            found = self._search(text, self._tuning.on_loop, concurrent=False)
        if found is None:
            return await asyncio.wrap_future(self._thread.submit(self._search_slowly, text))
        return found

    def _search_slowly(self, text: str) -> bool | None:
        found = self._search(text, self.allowance, concurrent=True)
        if found is None:
            self._gave_up_at = self._clock.monotonic()
        return found

    def _search(self, text: str, seconds: float, concurrent: bool) -> bool | None:
        try:
            return self._pattern.search(text, concurrent=concurrent, timeout=seconds) is not None
        except (TimeoutError, MemoryError):  # `regex` also limits the memory for backtracking
            return None


@functools.lru_cache(maxsize=1024)
def search_for(pattern: str) -> PatternSearch:
    """Probes with one pattern, such as a group's replicas, share its thread and its allowance."""
    return PatternSearch(pattern)
