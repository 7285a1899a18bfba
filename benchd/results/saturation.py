"""Whether a run at a rate asked for more than the server can give. Pure."""

from collections.abc import Sequence

from benchd.results.schema import Latency, Saturation, Window

LEAST_REQUESTS = 10
SHORTFALL = 0.85


def saturation(
    *,
    offered: float,
    served: float,
    served_at_most: float,
    turned_away: float,
    windows: Sequence[Window],
    least_ttft: float,
    ttft: Latency | None,
) -> Saturation | None:
    """`served_at_most` counts errors too, and leaves out the time of one request."""
    timed = [window for window in windows if window.ttft_seconds]
    if (
        ttft is None
        or sum(w.requests for w in windows) < LEAST_REQUESTS
        or served_at_most > SHORTFALL * offered
    ):
        return None
    first, last = timed[0], timed[-1]
    assert first.ttft_seconds and last.ttft_seconds
    paces = [window.tpot_seconds.p50 for window in windows if window.tpot_seconds]
    # Under saturation the wait, or the pace, keeps growing.
    queueing = last.ttft_seconds.p50 > 1.5 * first.ttft_seconds.p50 or ttft.p50 > 4 * least_ttft
    if queueing:
        return Saturation("queueing", offered, served, ttft.mean - least_ttft)
    if paces and max(paces) > 1.5 * paces[0]:
        return Saturation("slower_decode", offered, served, None)
    return Saturation("refusing", offered, served, None) if turned_away > 1 - SHORTFALL else None
