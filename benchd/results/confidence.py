"""How far a run's figures could be off by chance, allowing for correlated neighbours. Pure.

Requests are pooled into ten batches in the order that they ended. Batches are long enough to be
nearly independent, so their scatter holds whatever correlation there is within them.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from benchd.results.histogram import Histogram
from benchd.results.schema import Run

BATCHES = 10
WIDTH = 2.1  # standard errors: Student's 95% for two runs of ten batches
LEAST_VALUES = 20


class Interval(NamedTuple):
    value: float
    low: float
    high: float


def ratio_error(pairs: Sequence[tuple[float, float]]) -> float:
    """The standard error of the sum of the first numbers over the sum of the second."""
    count = min(BATCHES, len(pairs))
    edges = [len(pairs) * n // count for n in range(count + 1)] if count else []
    batches = [_sums(pairs[a:b]) for a, b in zip(edges, edges[1:], strict=False)]  # noqa: RUF007
    top, bottom = _sums(batches)
    if count < 2 or not bottom:
        return 0.0
    squares = sum((above - below * top / bottom) ** 2 for above, below in batches)
    return math.sqrt(squares * count / (count - 1)) / bottom


def _sums(pairs: Iterable[tuple[float, float]]) -> tuple[float, float]:
    pairs = list(pairs)
    return sum(pair[0] for pair in pairs), sum(pair[1] for pair in pairs)


def share(pairs: Sequence[tuple[float, float]], width: float = WIDTH) -> Interval:
    """Wilson's interval, for as many independent requests as the batches are worth."""
    hits, count = _sums(pairs)
    value, error = hits / count, ratio_error(pairs)
    worth = min(count, value * (1 - value) / error**2) if error else count
    pull = width**2 / worth
    middle = (value + pull / 2) / (1 + pull)
    reach = width * math.sqrt((value * (1 - value) + pull / 4) / worth) / (1 + pull)
    return Interval(value, max(0.0, middle - reach), min(1.0, middle + reach))


def percentile(run: Run, figure: str, percent: int) -> Interval | None:
    """Woodruff's way: the doubt about the share below a value, read back through the histogram."""
    if figure not in run.histograms:
        return None
    whole = Histogram.restored(run.histograms[figure])
    if whole.count < LEAST_VALUES:
        return None
    value = whole.percentile(percent)
    parts = [
        Histogram.restored(w.histograms[figure]) for w in run.windows if figure in w.histograms
    ]
    error = 100 * ratio_error([(part.count_up_to(value), part.count) for part in parts])
    reach = WIDTH * max(error, math.sqrt(percent * (100 - percent) / whole.count))
    return Interval(value, whole.percentile(percent - reach), whole.percentile(percent + reach))


def throughput(run: Run) -> Interval | None:
    if not run.output_tokens_per_second:
        return None
    return around(run.output_tokens_per_second, throughput_error(run))


def throughput_error(run: Run) -> float:
    """As a share of the throughput."""
    ends = [window.end_seconds for window in run.windows]
    pairs = [
        (w.output_tokens, w.end_seconds - start)
        for w, start in zip(run.windows, [0, *ends], strict=False)
    ]
    return ratio_error(pairs) / run.output_tokens_per_second


def around(value: float, relative_error: float) -> Interval:
    reach = math.exp(min(WIDTH * relative_error, 50))
    return Interval(value, value / reach, value * reach)


def quotient(top: Interval, bottom: Interval) -> Interval:
    """Of two independent figures, each with its own doubt upwards and downwards."""
    value = top.value / bottom.value
    down = math.hypot(math.log(top.value / top.low), math.log(bottom.high / bottom.value))
    up = math.hypot(math.log(top.high / top.value), math.log(bottom.value / bottom.low))
    return Interval(value, value / math.exp(down), value * math.exp(up))
