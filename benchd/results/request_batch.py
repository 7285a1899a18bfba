"""Requests that wait to be counted, since sums and histograms take them faster together. No I/O."""

import struct
from array import array
from collections.abc import Sequence
from itertools import compress
from math import isnan, nan
from operator import attrgetter
from typing import Any, NamedTuple

from benchd.core.record import Outcome, Record
from benchd.core.signals import SIGNALS, TURN_KINDS, TURN_SIGNALS, TurnKind
from benchd.core.stored_histogram import StoredHistogram
from benchd.results.bulk_histogram import histogram_of, histogram_view, joined

# More would hold the event loop of a live run for too long at once.
BATCH_REQUESTS = 128

# A field is a latency of a record. A key names a histogram, which may be of one kind of turn.
SIGNAL_FIELDS = tuple(signal.field for signal in SIGNALS.values())
SIGNAL_KEYS = (*SIGNAL_FIELDS, *(signal.key for signal in TURN_SIGNALS))
_OVERHEADS = ("connect_seconds", "lag_seconds")  # counted for failed requests too
FIELDS, KEYS = (*SIGNAL_FIELDS, *_OVERHEADS), (*SIGNAL_KEYS, *_OVERHEADS)
# For each field, the keys of its first and its later turns.
_TURN_KEYS = {field: [s.key for s in TURN_SIGNALS if s.field == field] for field in FIELDS}

_SECONDS_WIDTH = len(FIELDS)
_read_fields, _pack_fields = attrgetter(*FIELDS), struct.Struct(f"{_SECONDS_WIDTH}d").pack
_OUTCOME, _GOOD, _IS_FIRST, _IS_LATER, _INPUT, _CACHED, _OUTPUT, _LAST_END, _FACTS_WIDTH = range(9)
_OK, _CANCELLED = Outcome.OK, Outcome.CANCELLED  # looking up a member of an enum is slow


class Totals(NamedTuple):
    """Of some requests. A count of tokens is None unless a server reported one."""

    requests: int
    ok_requests: int
    input_tokens: int | None
    cached_tokens: int | None


class RequestBatch:
    """A table with a row for each request.

    The rows lie end to end, so a column is a slice, and built-in functions can work through it.
    """

    __slots__ = ("_facts", "_seconds")

    def __init__(self) -> None:
        self._seconds = array("d")  # the FIELDS, with NaN for None
        self._facts: list[Any] = []

    def __len__(self) -> int:
        return len(self._facts) // _FACTS_WIDTH

    def add(self, record: Record, last_end: float) -> None:
        """`last_end` is the latest end in the run so far."""
        seconds: Sequence[float | None] = _read_fields(record)
        if not all(seconds):
            seconds = [nan if each is None else each for each in seconds]
        self._seconds.frombytes(_pack_fields(*seconds))
        turn = record.turn or 0
        self._facts += (
            record.outcome,
            # A record that another program wrote may not say whether it is good.
            record.outcome is _OK if record.good is None else record.good,
            turn == 1,
            turn > 1,
            record.input_tokens,
            record.cached_tokens,
            record.output_tokens or 0,
            last_end,
        )

    def extend(self, other: "RequestBatch") -> None:
        self._seconds += other._seconds
        self._facts += other._facts

    def rows(self, start: int, end: int) -> "RequestBatch":
        part = RequestBatch()
        part._seconds = self._seconds[start * _SECONDS_WIDTH : end * _SECONDS_WIDTH]
        part._facts = self._facts[start * _FACTS_WIDTH : end * _FACTS_WIDTH]
        return part

    def without_cancelled(self) -> "RequestBatch":
        kept, start = RequestBatch(), 0
        for row, outcome in enumerate(self._facts[_OUTCOME::_FACTS_WIDTH]):
            if outcome is _CANCELLED:
                kept.extend(self.rows(start, row))
                start = row + 1
        kept.extend(self.rows(start, len(self)))
        return kept

    @property
    def last_end(self) -> float:
        last_end: float = self._facts[_LAST_END - _FACTS_WIDTH]
        return last_end

    @property
    def ok_requests(self) -> int:
        return self._facts[_OUTCOME::_FACTS_WIDTH].count(_OK)

    @property
    def good_requests(self) -> int:
        return sum(self._facts[_GOOD::_FACTS_WIDTH])

    @property
    def output_tokens(self) -> int:
        return sum(self._facts[_OUTPUT::_FACTS_WIDTH])

    def totals(self) -> dict[TurnKind | None, Totals]:
        """Of all requests, under None, and of each kind of turn that there is."""
        columns = [self._facts[place::_FACTS_WIDTH] for place in (_OUTCOME, _INPUT, _CACHED)]
        found: dict[TurnKind | None, Totals] = {None: _totals(*columns)}
        for kind, is_of_kind in zip(TURN_KINDS, self._turn_columns(), strict=False):
            if any(is_of_kind):
                found[kind] = _totals(*(list(compress(each, is_of_kind)) for each in columns))
        return found

    def _turn_columns(self) -> Sequence[list[bool]]:
        """Whether each row is a first turn, and whether a later one. Empty if none is either."""
        first, later = self._facts[_IS_FIRST::_FACTS_WIDTH], self._facts[_IS_LATER::_FACTS_WIDTH]
        return (first, later) if any(later) or any(first) else ()

    def latencies(self, fields: Sequence[str], by_turn: bool = True) -> dict[str, list[float]]:
        """The known values of those FIELDS, by key. A field's turns come before the field."""
        outcomes, untimed = self._facts[_OUTCOME::_FACTS_WIDTH], []
        if outcomes.count(_OK) < len(outcomes):
            untimed = [n for n, each in enumerate(outcomes) if each is not _OK and not each.timed]
        turn_columns = self._turn_columns() if by_turn else ()
        found = {}
        for field in fields:
            values = self._seconds[FIELDS.index(field) :: _SECONDS_WIDTH].tolist()
            if field in SIGNAL_FIELDS:
                for row in untimed:
                    values[row] = nan
            has_unknown = isnan(sum(values))
            if turn_columns:
                for key, is_of_kind in zip(_TURN_KEYS[field], turn_columns, strict=False):
                    own = list(compress(values, is_of_kind))
                    if own := _known(own) if has_unknown else own:
                        found[key] = own
            if values := _known(values) if has_unknown else values:
                found[field] = values
        return found

    def histograms(self, fields: Sequence[str], ratio: float) -> dict[str, StoredHistogram]:
        """Of each of the `latencies`, in the order of KEYS."""
        latencies = self.latencies(fields)
        found: dict[str, StoredHistogram] = {}
        for key, values in latencies.items():
            first, later = _TURN_KEYS.get(key) or ("", "")
            has_both = first in found and later in found
            if has_both and len(latencies[first]) + len(latencies[later]) == len(values):
                found[key] = joined(found[later], found[first], sum(values))
            else:
                found[key] = histogram_of(values, ratio)
        return {key: found[key] for key in KEYS if key in found}

    def histogram_views(
        self, fields: Sequence[str], ratio: float, by_turn: bool = True
    ) -> dict[str, StoredHistogram]:
        """Of each of the `latencies`."""
        latencies = self.latencies(fields, by_turn)
        return {key: histogram_view(values, ratio) for key, values in latencies.items()}


def _known(values: list[float]) -> list[float]:
    return [value for value in values if not isnan(value)]


def _totals(outcomes: list[Outcome], inputs: list[int | None], cached: list[int | None]) -> Totals:
    return Totals(len(outcomes), outcomes.count(_OK), _sum_of_known(inputs), _sum_of_known(cached))


def _sum_of_known(counts: list[int | None]) -> int | None:
    return sum(filter(None, counts)) or (0 if 0 in counts else None)
