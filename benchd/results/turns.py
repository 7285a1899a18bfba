"""Counts what a run's conversations did: how they ended, and their first and later turns."""

import math
from collections import Counter
from typing import Any, get_args

from benchd.core.events import ConversationEnded, ConversationEnding
from benchd.core.record import Record
from benchd.core.signals import TURN_KINDS, TURN_SIGNALS, TurnKind
from benchd.results.request_batch import Totals
from benchd.results.schema import Latency, Run, TurnFigures


class InputTokens:
    """A total of input tokens and of cached ones. Each is None until a server reports it."""

    def __init__(self) -> None:
        self.total: int | None = None
        self.cached: int | None = None

    def add(self, counted: Record | Totals | Run | TurnFigures) -> None:
        if counted.input_tokens is not None:
            self.total = (self.total or 0) + counted.input_tokens
        if counted.cached_tokens is not None:
            self.cached = (self.cached or 0) + counted.cached_tokens

    @property
    def cached_fraction(self) -> float | None:
        """Some servers leave out a count of zero, so a response without one adds none."""
        return (
            min(self.cached / self.total, 1.0) if self.total and self.cached is not None else None
        )

    def measured(self) -> dict[str, Any]:
        counts = {"input_tokens": self.total, "cached_tokens": self.cached}
        return counts | {"cached_fraction": self.cached_fraction}


class ConversationCounts:
    """It stays empty for a run that has no conversations."""

    def __init__(self) -> None:
        self._endings: Counter[str] = Counter()
        self._ended_turns = self._first_turns = self._turns = 0
        self._first_start, self._last_start = math.inf, 0.0  # of first turns
        self._ok: dict[TurnKind, int] = {}
        self._tokens = {kind: InputTokens() for kind in TURN_KINDS}

    def add_start(self, started: float) -> None:
        """Of a first turn."""
        if started < self._first_start:
            self._first_start = started
        if started > self._last_start:
            self._last_start = started

    def add_turns(self, kind: TurnKind, totals: Totals) -> None:
        self._turns += totals.requests
        self._first_turns += totals.requests if kind == "first" else 0
        self._add_figures(kind, totals)

    def _add_figures(self, kind: TurnKind, figures: Totals | TurnFigures) -> None:
        self._ok[kind] = self._ok.get(kind, 0) + figures.ok_requests
        self._tokens[kind].add(figures)

    def add_ending(self, event: ConversationEnded) -> None:
        self._endings[event.ending] += 1
        self._ended_turns += event.turns if event.ending != "cancelled" else 0

    @property
    def has_turns(self) -> bool:
        """False of a merge, which has only its shards' figures."""
        return self._turns > 0

    def offered(self, skipped: int) -> float | None:
        """The requests per second that the arrivals of conversations amount to."""
        if (span := round(self._last_start, 6) - round(self._first_start, 6)) <= 0:
            return None
        ended = self._endings.total() - self._endings["cancelled"]
        turns = self._ended_turns / ended if ended else self._turns / self._first_turns
        return (self._first_turns + skipped - 1) / span * turns

    def add_run(self, run: Run) -> None:
        self._endings.update(run.conversations)
        for kind in TURN_KINDS:
            if figures := run.turns(kind):
                self._add_figures(kind, figures)

    def measured(self, latencies: dict[str, Latency]) -> dict[str, Any]:
        """The fields of a Run. `latencies` are by the key of each signal."""
        if not self._ok:
            return {}
        endings = {ending: self._endings[ending] for ending in get_args(ConversationEnding)}
        turns = {f"{kind}_turns": self._figures(kind, latencies) for kind in TURN_KINDS}
        return {"conversations": endings, **turns}

    def _figures(self, kind: TurnKind, latencies: dict[str, Latency]) -> TurnFigures:
        own: dict[str, Any] = {
            each.field: latencies.get(each.key) for each in TURN_SIGNALS if each.turns == kind
        }
        return TurnFigures(ok_requests=self._ok.get(kind, 0), **self._tokens[kind].measured() | own)
