"""A prefix cache over blocks of tokens, which forgets the least recently used. Pure."""

from collections import OrderedDict
from collections.abc import Sequence

BLOCK_TOKENS = 8


class PrefixCache:
    def __init__(self) -> None:
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def use(self, tokens: Sequence[str], capacity: int) -> int:
        """Keeps the prompt, and returns how many of its first tokens were there already."""
        keys, key = [], 0
        for end in range(BLOCK_TOKENS, len(tokens) + 1, BLOCK_TOKENS):
            keys.append(key := hash((key, *tokens[end - BLOCK_TOKENS : end])))
        self._trim(capacity)
        hits = next((i for i, key in enumerate(keys) if key not in self._blocks), len(keys))
        for key in reversed(keys):  # a prompt's end is forgotten before its start
            self._blocks[key] = None
            self._blocks.move_to_end(key)
        self._trim(capacity)
        return hits * BLOCK_TOKENS

    def _trim(self, capacity: int) -> None:
        while len(self._blocks) * BLOCK_TOKENS > capacity:
            self._blocks.popitem(last=False)
