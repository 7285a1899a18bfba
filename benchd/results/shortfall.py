"""Whether benchd itself sent or timed too little of a run for a gate to judge it. No I/O.

A server that got less load than was asked for looks better than it is. Each shortfall is a share of
the run, with a least absolute size, so that one hiccup does not void a short run.
"""

from collections.abc import Iterator

from benchd.core.record import Outcome, SkipReason
from benchd.core.signals import judged_signals
from benchd.results.schema import Run
from benchd.results.verdict import ThresholdVerdict

MOST_UNSENT, MOST_UNTIMED, LEAST_TOGETHER = 0.05, 0.1, 0.9
HICCUP_REQUESTS, HICCUP_SECONDS = 3, 1.0

NOTE = (
    "Inconclusive: benchd itself did not send or time enough of the load. Give it a core of its "
    "own, or several with --workers."
)


def unsent_share(run: Run) -> float:
    """The share of the load that benchd skipped, or for which it kept its users waiting."""
    ended = sum(run.requests.values())
    skipped = run.skipped[SkipReason.LATE] + run.skipped[SkipReason.RESOURCES]
    share = skipped / (ended + skipped + run.withheld_requests) if skipped > HICCUP_REQUESTS else 0
    return max(share, waiting_share(run))


def waiting_share(run: Run) -> float:
    """The share of the time for which a closed loop's users were ready, and benchd was not."""
    if not (run.concurrency and run.lag_seconds and run.elapsed_seconds):
        return 0.0
    waited = run.lag_seconds.mean * sum(run.requests.values()) / run.concurrency
    return min(waited / run.elapsed_seconds, 1.0) if waited > HICCUP_SECONDS else 0.0


def _untimed_share(run: Run) -> float:
    """The share of the requests whose latency was left out, because benchd was late."""
    histogram = run.histograms.get(judged_signals(run.streamed)[0].field)
    timed = sum(run.requests[outcome] for outcome in Outcome if outcome.timed)
    missing = min(timed - (sum(histogram.counts) if histogram else 0), run.late_requests)
    return missing / timed if missing > HICCUP_REQUESTS else 0.0


def _apart_share(run: Run) -> float:
    """The share of a split run's time in which some of its shards were not running."""
    apart = 0.0 if not run.split or run.split.together is None else 1 - run.split.together
    return apart if apart * run.elapsed_seconds > HICCUP_SECONDS else 0.0


def shortfalls(run: Run) -> Iterator[ThresholdVerdict]:
    for measure, share, most in (
        ("load not sent", unsent_share(run), MOST_UNSENT),
        ("latencies left out", _untimed_share(run), MOST_UNTIMED),
        ("time without all shards", _apart_share(run), 1 - LEAST_TOGETHER),
    ):
        if share > most:
            yield ThresholdVerdict(
                measure=measure, result="inconclusive", unit="fraction", value=share, at_most=most
            )
