"""Prompts of random words, which no cache has seen."""

import os
import random

from benchd.workload.words import WORDS

# Each word is a random byte: with 48 bits, a prompt never meets its twin in a cache.
UNIQUE_WORDS = 6


class Prompts:
    def __init__(self, words: int, prefix_words: int = 0, prefix_seed: str = "") -> None:
        # The prefix is the same after a restart, so a cache that was warm stays warm.
        draw = random.Random(prefix_seed).choice
        self._prefix = [draw(WORDS) for _ in range(min(prefix_words, words - UNIQUE_WORDS))]
        self._unique_words = max(words - len(self._prefix), UNIQUE_WORDS)

    def next(self) -> str:
        return " ".join(self._prefix + [WORDS[byte] for byte in os.urandom(self._unique_words)])
