"""The metrics of diagnostic requests: the parts of TTFT in each target's last round."""

from collections.abc import Iterable, Iterator, Mapping

from benchd.core.diagnostic import Diagnostic, TtftSplit
from benchd.export.families import Family, Labels, Lazy, Point

STALE_SECONDS = 600.0  # after this, a round no longer describes the server

# In the order of the fields of TtftSplit.
_GAUGES = (
    (
        "benchd_diagnostic_network_seconds",
        "Seconds of a round trip to the server that generates nothing.",
    ),
    (
        "benchd_diagnostic_fixed_seconds",
        "The server's fixed cost of a request, including any time in its queue, in seconds.",
    ),
    (
        "benchd_diagnostic_prefill_token_seconds",
        "Seconds of prefill for each token of a long prompt.",
    ),
    (
        "benchd_diagnostic_cache_saving_ratio",
        "The share of a long prompt's prefill that is saved when the prompt is repeated.",
    ),
)


class DiagnosticMetrics:
    """Keeps each target's last round, and the total time of its rounds."""

    def __init__(self) -> None:
        self._last: dict[str, tuple[float, TtftSplit]] = {}
        self._totals: dict[str, tuple[float, float]] = {}  # seconds, and when the count began

    def add(self, diagnostic: Diagnostic) -> None:
        target = diagnostic.target
        if not (diagnostic.was_late and target in self._last):
            self._last[target] = diagnostic.time, diagnostic.split()
        seconds, start_time = self._totals.get(target, (0.0, diagnostic.time))
        self._totals[target] = seconds + diagnostic.server_seconds, start_time

    def forget_readings(self, target: str) -> None:
        self._last.pop(target, None)

    def remove(self, target: str) -> None:
        self._totals.pop(target, None)

    def families(self, labels: Mapping[str, Labels], now: float) -> Iterator[Family]:
        """`labels` has the labels of each target."""
        splits = Lazy(
            (labels[target], split)
            for target, (time, split) in self._last.copy().items()
            if target in labels and now - time < STALE_SECONDS
        )
        for index, (name, help_text) in enumerate(_GAUGES):
            yield Family(name, "gauge", help_text, _points(splits, index))
        totals = self._totals.copy().items()
        yield Family(
            "benchd_diagnostic_server_seconds_total",
            "counter",
            "Seconds for which diagnostic requests have occupied the server.",
            (Point(labels[name], *total) for name, total in totals if name in labels),
        )


def _points(splits: Iterable[tuple[Labels, TtftSplit]], index: int) -> Iterator[Point]:
    for labels, split in splits:
        if (value := split[index]) is not None:
            yield Point(labels, value)
