"""Random generators without their memory: one takes 2.9 kB, and most probes never draw from it."""

import random
from typing import Any, cast

UNSEEDED = random.Random()  # for what need not be repeatable, such as jitter


class _Lazy:
    __slots__ = ("_rng", "_seed")

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._rng: random.Random | None = None

    def __getattr__(self, name: str) -> Any:
        self._rng = self._rng or random.Random(self._seed)
        return getattr(self._rng, name)


def lazy_random(seed: int) -> random.Random:
    """Like `random.Random(seed)`, which is made when it is first used."""
    return cast(random.Random, _Lazy(seed))
