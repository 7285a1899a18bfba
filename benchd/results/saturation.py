"""Whether a run's rate was more than the server could serve. No I/O.

A server is saturated if it served under SHORTFALL of the requests that were offered, and one of
three symptoms confirms it: waits grew, tokens slowed down, or requests were turned away.

Long replies also prolong a run, so a symptom is judged by the median request. That is compared with
the requests that started first, since those that ended first are quick on any server. They must be
quicker than chance explains, by a rank-sum test. The symptom must also explain the shortfall: a
backlog that grows steadily delays the last request twice as much as the median one.

A queue may reach the timeout within a few requests, which is too few for that test. Then most
requests time out, after LONG_WAIT times the wait of the first one.
"""

import math
import statistics
from collections.abc import Mapping, Sequence

from benchd.core.signals import Signal
from benchd.results.earliest import EarliestRequests
from benchd.results.histogram import Histogram
from benchd.results.schema import Saturation, SaturationCause

LEAST_REQUESTS = 10
SHORTFALL = 0.85
GROWTH, LONG_WAIT = 1.5, 4.0
# A sudden backlog shows only against the very first requests, and a slow one needs many.
EARLY_COUNTS = 5, 10, 20, 40, 80
RANK_SIGMAS = 3.0
# Few requests cannot reach so many sigmas. This share of the greatest possible lead does too.
CLEAR_LEAD = 0.9


def saturation_cause(
    *,
    offered: float,
    answered: int,
    sending_seconds: float,
    serving_seconds: float,
    turned_away: float,
    timed_out: float,
    mean_tokens: float,
    earliest: EarliestRequests,
    signals: Mapping[Signal, Histogram],
) -> SaturationCause | None:
    """`offered` is requests per second. `turned_away` and `timed_out` are shares of the requests.

    `answered` counts errors too. `serving_seconds` leaves out the time that one request takes.
    """

    def falls_short(seconds: float) -> bool:
        return answered <= SHORTFALL * offered * seconds

    if not falls_short(serving_seconds):
        return None
    for signal, whole in signals.items():
        if not whole.count:
            continue
        median, early = whole.percentile(50), earliest.latencies(signal)
        first = _early_median(early, whole) or median
        last_delay = 2 * (median - whole.min)
        if signal.includes_queueing:
            last_wait = first + 2 * (median - first)
            reaches_timeout = timed_out > 0.5 and bool(early) and median > LONG_WAIT * early[0]
            has_grown = last_wait > GROWTH * first or reaches_timeout
            if has_grown and falls_short(sending_seconds + last_delay):
                return "queueing"
        elif median > GROWTH * first and falls_short(sending_seconds + last_delay * mean_tokens):
            return "slower_decode"
    return "refusing" if turned_away > 1 - SHORTFALL else None


def _early_median(earliest: Sequence[float], whole: Histogram) -> float | None:
    """The median of the fewest early requests that are quicker than the rest, if any are."""
    ranks = [whole.count_up_to(value) for value in earliest[: whole.count // 2]]
    for count in EARLY_COUNTS:
        if count > len(ranks):
            break
        expected = count * (whole.count + 1) / 2
        sigma = math.sqrt(expected * (whole.count - count) / 6)
        lead, greatest_lead = expected - sum(ranks[:count]), count * (whole.count - count) / 2
        if lead > min(RANK_SIGMAS * sigma, CLEAR_LEAD * greatest_lead):
            return statistics.median(earliest[:count])
    return None


def cause_of_shards(found: Sequence[Saturation | None]) -> SaturationCause | None:
    """A result does not say which requests started first, so half of the shards must agree."""
    causes = [each.cause for each in found if each]
    return statistics.mode(causes) if 2 * len(causes) >= len(found) else None
