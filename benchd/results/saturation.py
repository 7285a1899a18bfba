"""Whether a run's rate was more than the server could serve. No I/O.

A server is saturated if it served under SHORTFALL of the requests that were offered, and one of
three symptoms confirms it: waits grew, tokens slowed down, or requests were turned away.

A few long replies also prolong a run, and they end last, so its last windows prove nothing. A
symptom is therefore judged by the median request, against the first window. It must also explain
the shortfall: a backlog that grows steadily delays the last request twice as much as the median
one. A queue that built up within the first window shows as a median of LONG_WAIT times the
shortest wait.
"""

from collections.abc import Mapping, Sequence

from benchd.core.signals import Signal
from benchd.results.histogram import Histogram
from benchd.results.schema import Saturation, Window

LEAST_REQUESTS = 10
SHORTFALL = 0.85
GROWTH, LONG_WAIT = 1.5, 4.0


def saturation(
    *,
    offered: float,
    served: float,
    answered: int,
    sending_seconds: float,
    serving_seconds: float,
    turned_away: float,
    mean_tokens: float,
    windows: Sequence[Window],
    signals: Mapping[Signal, Histogram],
) -> Saturation | None:
    """Rates are requests per second, and `turned_away` is a share of the requests.

    `answered` counts errors too. `serving_seconds` leaves out the time that one request takes.
    """

    def falls_short(seconds: float) -> bool:
        return answered <= SHORTFALL * offered * seconds

    if sum(w.requests for w in windows) < LEAST_REQUESTS or not falls_short(serving_seconds):
        return None
    for signal, whole in signals.items():
        parts = (window.histograms.get(signal.key) for window in windows)
        if not (whole.count and (part := next(filter(None, parts), None))):
            continue
        first, median = Histogram.restored(part).percentile(50), whole.percentile(50)
        last_delay = 2 * (median - whole.min)
        if signal.includes_queueing:
            last_wait = first + 2 * (median - first)
            has_grown = last_wait > GROWTH * first or median > LONG_WAIT * whole.min
            if has_grown and falls_short(sending_seconds + last_delay):
                return Saturation("queueing", offered, served, whole.sum / whole.count - whole.min)
        elif median > GROWTH * first and falls_short(sending_seconds + last_delay * mean_tokens):
            return Saturation("slower_decode", offered, served, None)
    return Saturation("refusing", offered, served, None) if turned_away > 1 - SHORTFALL else None
