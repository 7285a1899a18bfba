"""When requests are due. Pure: times go in and come out."""

import random
from collections.abc import Iterator

from benchd.config.schema import Arrival

# Arrivals overdue by less than this are sent at once. More is a stall, and they are skipped.
CATCH_UP_LIMIT = 0.05
JITTER = 0.1
FIRST_FAILURE_WAIT, MAX_FAILURE_WAIT = 0.05, 1.0


def arrivals(start: float, rate: float, arrival: Arrival, rng: random.Random) -> Iterator[float]:
    while True:
        yield start
        start += 1 / rate if arrival == "steady" else rng.expovariate(rate)


def next_arrival(times: Iterator[float], planned: float, now: float) -> tuple[float, int]:
    """The arrival to wait for after sending the one `planned`, and how many were skipped."""
    following, skipped = next(times), 0
    if now - planned > CATCH_UP_LIMIT:
        while following <= now:
            following, skipped = next(times), skipped + 1
    return following, skipped


def next_turn(
    started: float, ended: float, pace: float, failures_in_a_row: int, rng: random.Random
) -> float:
    """When a closed-loop user starts again."""
    wait = FIRST_FAILURE_WAIT * 2 ** min(failures_in_a_row - 1, 10) if failures_in_a_row else 0.0
    paced = started + pace * rng.uniform(1 - JITTER, 1 + JITTER)
    return max(paced, ended + min(wait, MAX_FAILURE_WAIT))
