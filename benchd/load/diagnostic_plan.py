"""When diagnostic requests are sent, and how long the long prompt is. No I/O and no clock.

A round is due once per alarm block, or more rarely if it would otherwise take more than
REGULAR_SHARE of the server's time. That leaves a reserve within MAX_SHARE, from which up to
EXTRA_ROUNDS are sent at once when an alarm is raised. Failing rounds are spaced out further.

The long prompt starts at FIRST_EXTRA_WORDS, and grows until its prefill takes half of a round's
budget and stands out from the fixed cost. It stays within half of the server's free context.
Prefill per token depends on the length, so the length is then fixed.
"""

REGULAR_SHARE, MAX_SHARE = 0.03, 0.04
RESERVE_BLOCKS = 0.4  # with MAX_SHARE, that is 5% of any 40 blocks
EXTRA_ROUNDS = 3
MAX_FAILURE_DOUBLINGS = 4

FIRST_EXTRA_WORDS, MAX_EXTRA_WORDS = 32, 4096
MAX_GROWTH = 4  # in one step, since a short prompt says little about a fast server's speed
MAX_PREFILL_SECONDS = 2.0  # probes wait for a round, so a large fixed cost must not stretch it
UNKNOWN_CONTEXT_TOKENS = 4096
REFUSALS_TO_SHRINK = 3  # once the length is fixed, since any request may fail now and then


class RoundSchedule:
    """The times of one target's rounds, in monotonic seconds."""

    def __init__(self, now: float) -> None:
        self._ended_at = now  # of the last round
        self._cost = 0.0  # the seconds for which the last round occupied the server
        self._reserve = 0.0  # the server's seconds that were saved up when it ended
        self._extra_rounds = self._failures = 0

    def hurry(self) -> None:
        """Asks for the extra rounds."""
        self._extra_rounds = EXTRA_ROUNDS

    def next_round(self, block: float) -> float:
        affordable_in = max(0.0, self._cost - self._reserve) / MAX_SHARE
        if self._extra_rounds:
            return self._ended_at + affordable_in
        pace = block * 2.0 ** min(self._failures, MAX_FAILURE_DOUBLINGS)
        wait = max(pace, self._cost / REGULAR_SHARE) - self._cost
        return self._ended_at + max(wait, affordable_in)

    def round_ended(self, now: float, cost: float, failed: bool, block: float) -> None:
        saved = self._reserve + MAX_SHARE * (now - self._ended_at)
        self._reserve = min(saved - cost, RESERVE_BLOCKS * block)
        self._ended_at, self._cost = now, cost
        self._failures = self._failures + 1 if failed else 0
        self._extra_rounds = 0 if failed else max(0, self._extra_rounds - 1)


class LongPrompt:
    """How many words the long prompt has beyond the minimal one."""

    def __init__(self) -> None:
        self.extra_words, self.is_settled = FIRST_EXTRA_WORDS, False
        self._known_words: int | None = None
        self._refusals = 0  # in a row
        self._most_words = UNKNOWN_CONTEXT_TOKENS // 2

    def follow(self, known_words: int | None) -> None:
        """Takes the length with which the prefill baseline was learned, if there is one."""
        if known_words and known_words != self._known_words:
            self.extra_words = self._known_words = known_words
            self.is_settled = True

    def fit_context(self, context_tokens: int | None, minimal_tokens: int) -> None:
        if context_tokens is not None:
            self._most_words = (context_tokens - minimal_tokens) // 2
            while self.extra_words > max(self._most_words, FIRST_EXTRA_WORDS):
                self.extra_words //= 2

    def measured(self, fixed_seconds: float, prefill_seconds: float, block: float) -> None:
        """Takes the time of the minimal prompt, and the extra time of the long one."""
        self._refusals = 0
        if self.is_settled:
            return
        goal = min(max(REGULAR_SHARE * block / 2, 2 * fixed_seconds), MAX_PREFILL_SECONDS)
        most_words, growth = min(self._most_words, MAX_EXTRA_WORDS), MAX_GROWTH
        while growth > 1 and (
            growth * prefill_seconds > goal or growth * self.extra_words > most_words
        ):
            growth //= 2
        self.extra_words *= growth
        self.is_settled = growth == 1

    def refused(self) -> None:
        """The server rejected or failed the long prompt, but not the minimal one."""
        self._refusals += 1
        if self._refusals >= REFUSALS_TO_SHRINK or not self.is_settled:
            self.extra_words = max(self.extra_words // 2, FIRST_EXTRA_WORDS)
            self.is_settled, self._refusals = True, 0
