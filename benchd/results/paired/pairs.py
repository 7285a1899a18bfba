"""What the pairs of a live comparison measured, in a few numbers for each pair. No I/O.

A pair is one round of requests on each server, with the same items in the same order. Without a
load, a round is one request. The requests of a round affect each other, so a pair counts as one
observation however many it has.
"""

import math
import statistics
from array import array
from collections import Counter
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

from benchd.core.record import Outcome, Record
from benchd.core.signals import SIGNALS, TPOT, TURN_SIGNALS
from benchd.results.turns import InputTokens

T = TypeVar("T")

MOST_ERROR_KINDS = 10
MOST_TOKENS_PER_CHUNK = 1.25


class Both(NamedTuple, Generic[T]):
    """One thing for each server."""

    old: T
    new: T


SIDE_NAMES = Both("old", "new")


class Round(NamedTuple):
    """One server's half of a pair."""

    records: Sequence[Record]  # in the order of the items
    seconds: float  # from the first request's start to the last one's end
    unmatched_turns: int = 0  # left out, because the other server's conversation had ended
    full_contexts: int = 0  # conversations that ended at the context's limit


class PairedLogs:
    """The logarithm of one figure on both servers, for each pair in which both had it."""

    def __init__(self) -> None:
        self.old = array("d")
        self.differences = array("d")  # new minus old
        # The difference for each item, and the number of its pair.
        self.item_differences, self.item_pairs = array("d"), array("q")
        self.twins = 0  # requests that succeeded on both, and should have had the figure
        self.missing_on_new = 0  # those of them where only old had it

    def add(self, values: Sequence[tuple[float, float]], pair: int) -> None:
        """Takes the old and the new value for each item of one pair."""
        if values:
            differences = [math.log(new / old) for old, new in values]
            self.old.append(statistics.fmean(math.log(old) for old, _ in values))
            self.differences.append(statistics.fmean(differences))
            self.item_differences.extend(differences)
            self.item_pairs.extend([pair] * len(values))

    @property
    def geometric_means(self) -> Both[float]:
        old = statistics.fmean(self.old)
        return Both(math.exp(old), math.exp(old + statistics.fmean(self.differences)))


class PairedCounts:
    """How often something went wrong on each server, and in how many pairs it was the worse one."""

    def __init__(self) -> None:
        self.counts, self.worse_pairs, self.chances = Both(0, 0), Both(0, 0), 0

    def add(self, old: int, new: int, chances: int) -> None:
        counts, worse = self.counts, self.worse_pairs
        self.counts = Both(counts.old + old, counts.new + new)
        self.worse_pairs = Both(worse.old + (old > new), worse.new + (new > old))
        self.chances += chances


class SideCounts:
    """What happened to one server's requests."""

    def __init__(self) -> None:
        self.failed = 0
        self.failed_alone = 0  # requests whose twin on the other server did not fail
        self.worse_pairs = 0  # in which it had more failures than the other server
        self.failed_pairs_in_a_row = 0  # at the end, in which every request failed
        self.errors: Counter[str] = Counter()
        self.notes: dict[str, None] = {}
        # Of the items that succeeded on both servers.
        self.output_tokens = self.input_tokens = 0
        self.first_turns = self.first_output_tokens = 0
        self.first_input_tokens, self.later_input_tokens = InputTokens(), InputTokens()
        self.unmatched_turns = 0

    def add(self, own: Sequence[Record], other: Sequence[Record]) -> None:
        failed = sum(record.outcome.failed for record in own)
        self.failed += failed
        self.worse_pairs += failed > sum(record.outcome.failed for record in other)
        self.failed_pairs_in_a_row = self.failed_pairs_in_a_row + 1 if failed == len(own) else 0
        for record, twin in zip(own, other, strict=True):
            self.failed_alone += record.outcome.failed and not twin.outcome.failed
            self.notes |= dict.fromkeys(record.notes)
            if record.error and (
                record.error in self.errors or len(self.errors) < MOST_ERROR_KINDS
            ):
                self.errors[record.error] += 1
            if record.outcome is twin.outcome is Outcome.OK:
                self.output_tokens += record.output_tokens or 0
                self.input_tokens += record.input_tokens or 0
                self._add_turn(record)

    def _add_turn(self, record: Record) -> None:
        if record.is_later_turn:
            self.later_input_tokens.add(record)
        else:
            self.first_turns += 1
            self.first_output_tokens += record.output_tokens or 0
            self.first_input_tokens.add(record)


class Pairs:
    """Everything that the judgement needs of the pairs so far."""

    def __init__(self, longest_lag: float = math.inf) -> None:
        """A request that starts over `longest_lag` seconds late was not sent as planned."""
        self.count = 0
        self.items = 0  # each is one request to each server
        self.ok_items = 0  # that succeeded on both
        self.delayed_requests = 0
        self.sides = Both(SideCounts(), SideCounts())
        self.latencies = {signal.key: PairedLogs() for signal in (*SIGNALS.values(), *TURN_SIGNALS)}
        self.token_rate, self.request_rate = PairedLogs(), PairedLogs()
        self.incomplete, self.full_contexts = PairedCounts(), PairedCounts()
        self.counts_tokens_alike = True
        self.has_unlike_counts = False  # so that TPOT had to be left out of some pairs
        self._longest_lag = longest_lag

    def add(self, rounds: Both[Round]) -> None:
        old, new = (each.records for each in rounds)
        twins = list(zip(old, new, strict=True))
        ok = [(a, b) for a, b in twins if a.outcome is b.outcome is Outcome.OK]
        self.count += 1
        self.items += len(twins)
        self.ok_items += len(ok)
        self.delayed_requests += sum((r.lag_seconds or 0) > self._longest_lag for r in (*old, *new))
        self.sides.old.add(old, new)
        self.sides.new.add(new, old)
        self.incomplete.add(
            sum(a.incomplete for a, _ in ok), sum(b.incomplete for _, b in ok), len(ok)
        )
        conversations = sum(record.turn == 1 for record in old)
        self.full_contexts.add(rounds.old.full_contexts, rounds.new.full_contexts, conversations)
        # Timeouts count as failures only, or a sick old server would make any new one look fast.
        for signal in TURN_SIGNALS if old[0].turn else SIGNALS.values():
            logs, read = self.latencies[signal.key], signal.read
            if signal.name == TPOT.name and any(_counts_unlike(a, b) for a, b in ok):
                self.has_unlike_counts = True
                continue
            logs.twins += sum(signal.covers(a) for a, _ in ok)
            logs.add([(x, y) for a, b in ok if (x := read(a)) and (y := read(b))], self.count)
            logs.missing_on_new += sum(bool(read(a) and not (read(b) or b.late)) for a, b in ok)
        self.counts_tokens_alike &= all(
            a.output_tokens and a.token_source == b.token_source for a, b in ok
        )
        for side, half in zip(self.sides, rounds, strict=True):
            side.unmatched_turns += half.unmatched_turns
        # A quick failure would raise the rate of the server that had it.
        is_uneven = any(half.unmatched_turns for half in rounds)
        if not (is_uneven or any(record.outcome.failed for record in (*old, *new))):
            self._add_rates(rounds)

    def _add_rates(self, rounds: Both[Round]) -> None:
        for logs, count in ((self.request_rate, len), (self.token_rate, _tokens)):
            old, new = (each.seconds and count(each.records) / each.seconds for each in rounds)
            if old and new:
                logs.add([(old, new)], self.count)


def _counts_unlike(one: Record, other: Record) -> bool:
    """Whether only one counted chunks, and those evidently were not single tokens."""
    if (one.token_source == "chunks") == (other.token_source == "chunks"):
        return False
    fewer, more = sorted((one.output_tokens or 0, other.output_tokens or 0))
    return more > MOST_TOKENS_PER_CHUNK * fewer


def _tokens(records: Sequence[Record]) -> int:
    return sum(record.output_tokens or 0 for record in records)
