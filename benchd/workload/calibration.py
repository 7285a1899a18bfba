"""Finds how many words make a prompt of a given number of tokens. No I/O.

A server's token count is close to a straight line in the number of words: a fixed chat template
plus a cost per word. `next_trial` chooses prompt lengths for the server to count, and `fit` draws
the line through the last two counts (the secant method). Calibration ends when a count is within
TOLERANCE of the goal, when a length would repeat, or after MAX_TRIALS trials.

Some servers report nonsense, such as a constant. A slope below MIN_TOKENS_PER_WORD is ignored, and
one word is taken to be one token. Otherwise the result stays within a factor of MAX_CORRECTION of
that guess. It may go lower only if two counts gave a slope of at most MAX_TOKENS_PER_WORD, which
shows that the template really takes up the rest.
"""

from msgspec import Struct

from benchd.workload.synthetic import UNIQUE_WORDS

MAX_TRIALS = 4
TOLERANCE = 0.01  # a fraction of the goal
MIN_TOKENS_PER_WORD, MAX_TOKENS_PER_WORD = 0.25, 2
MAX_CORRECTION = 2


class PromptFit(Struct, frozen=True):
    """A calibration line: `words` words make `tokens` tokens, at a slope of `tokens_per_word`."""

    tokens: int
    words: int
    tokens_per_word: float = 1.0

    def words_for(self, tokens: int) -> int:
        return max(UNIQUE_WORDS, self.words + round((tokens - self.tokens) / self.tokens_per_word))


def fit(tokens: int, counts: dict[int, int]) -> PromptFit:
    """The best line for a goal of `tokens`. `counts` maps words to tokens, oldest trial first."""
    if not counts:
        return PromptFit(tokens, tokens)
    (words, counted), *earlier = reversed(counts.items())
    slope = 1.0
    if earlier:
        previous_words, previous_counted = earlier[0]
        slope = (counted - previous_counted) / (words - previous_words)
    if slope < MIN_TOKENS_PER_WORD:
        return PromptFit(tokens, tokens)
    if earlier and slope <= MAX_TOKENS_PER_WORD:
        fewest_words = UNIQUE_WORDS
    else:
        fewest_words = max(tokens // MAX_CORRECTION, UNIQUE_WORDS)
    estimate = round(words + (tokens - counted) / slope)
    return PromptFit(tokens, max(fewest_words, min(estimate, MAX_CORRECTION * tokens)), slope)


def next_trial(tokens: int, counts: dict[int, int]) -> int | None:
    """The length in words to have counted next, or None when the fit is settled."""
    if not counts:
        # Half: with a template on top, a full guess could overflow the server's context.
        return max(tokens // 2, UNIQUE_WORDS)
    words, counted = next(reversed(counts.items()))
    if len(counts) == 1:
        # Two lengths tell the template from the cost of a word, and expose a constant count.
        step = tokens - counted or -1
        second = max(UNIQUE_WORDS, min(words + step, MAX_CORRECTION * tokens))
        return second if second != words else words + UNIQUE_WORDS
    best = fit(tokens, counts).words
    settled = abs(counted - tokens) <= TOLERANCE * tokens or best in counts
    return None if settled or len(counts) >= MAX_TRIALS else best
