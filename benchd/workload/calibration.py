"""Finds how many words make a prompt of the asked length, from the server's own counts."""

from msgspec import Struct

from benchd.workload.synthetic import UNIQUE_WORDS

MAX_TRIALS = 4


class Fit(Struct, frozen=True):
    """So many words make so many tokens."""

    tokens: int
    words: int
    tokens_per_word: float = 1.0

    def words_for(self, tokens: int) -> int:
        return max(UNIQUE_WORDS, self.words + round((tokens - self.tokens) / self.tokens_per_word))


def fit(tokens: int, counts: dict[int, int]) -> Fit:
    """The best guess, given the tokens that the server counted in prompts of so many words.

    The first guess is a word a token. A server whose counts make no sense can move it by a
    factor of 2 at most; only a measured chat template takes off more.
    """
    if not counts:
        return Fit(tokens, tokens)
    (words, counted), *earlier = reversed(counts.items())
    slope = (counted - earlier[0][1]) / (words - earlier[0][0]) if earlier else 1.0
    if slope < 0.25:
        return Fit(tokens, tokens)
    least = UNIQUE_WORDS if earlier and slope <= 2 else max(tokens // 2, UNIQUE_WORDS)
    return Fit(
        tokens, max(least, min(round(words + (tokens - counted) / slope), 2 * tokens)), slope
    )


def next_trial(tokens: int, counts: dict[int, int]) -> int | None:
    """The length in words to have counted next, or None when the fit is settled."""
    if not counts:
        # Half: with a template on top, a full guess could overflow the server's context.
        return max(tokens // 2, UNIQUE_WORDS)
    words, counted = next(reversed(counts.items()))
    if len(counts) == 1:
        # Two lengths tell the template from the cost of a word, and expose a constant count.
        step = tokens - counted or -1
        second = max(UNIQUE_WORDS, min(words + step, 2 * tokens))
        return second if second != words else words + UNIQUE_WORDS
    best = fit(tokens, counts).words
    settled = abs(counted - tokens) <= 0.01 * tokens or best in counts
    return None if settled or len(counts) >= MAX_TRIALS else best
