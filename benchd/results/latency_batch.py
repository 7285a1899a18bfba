"""The latencies of requests that wait to be counted, since histograms take them faster together."""

from collections.abc import Mapping, Sequence

from benchd.core.signals import SIGNALS, TURN_KINDS, TURN_SIGNALS, TurnKind
from benchd.results.histogram import Histogram

# More would hold the event loop of a live run for too long at once.
BATCH_REQUESTS = 128

SIGNAL_FIELDS = tuple(signal.field for signal in SIGNALS.values())
_TURN_KEYS = {
    kind: [signal.key for signal in TURN_SIGNALS if signal.turns == kind] for kind in TURN_KINDS
}

Row = tuple[float | None, ...]  # the latencies of one request


class LatencyBatch:
    """Each row has the SIGNAL_FIELDS. That of a conversation's turn is also in `turn_rows`."""

    __slots__ = ("rows", "turn_rows")

    def __init__(self) -> None:
        self.rows: list[Row] = []
        self.turn_rows: dict[TurnKind, list[Row]] = {}

    def add(self, row: Row, turns: TurnKind | None) -> None:
        self.rows.append(row)
        if turns:
            self.turn_rows.setdefault(turns, []).append(row)

    def extend(self, other: "LatencyBatch") -> None:
        self.rows += other.rows
        for turns, rows in other.turn_rows.items():
            self.turn_rows.setdefault(turns, []).extend(rows)

    def count_in(self, histograms: Mapping[str, Histogram]) -> None:
        count_columns(self.rows, SIGNAL_FIELDS, histograms)
        for turns, rows in self.turn_rows.items():
            count_columns(rows, _TURN_KEYS[turns], histograms)

    def move_to(self, histograms: Mapping[str, Histogram]) -> None:
        if self.rows:
            self.count_in(histograms)
            self.rows, self.turn_rows = [], {}


def count_columns(
    rows: list[Row], keys: Sequence[str], histograms: Mapping[str, Histogram]
) -> None:
    """Counts each column in the histogram with its key."""
    for key, values in zip(keys, zip(*rows, strict=True), strict=False):
        histograms[key].add_all(values)
