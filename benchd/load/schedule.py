"""When requests are due. No I/O and no clock: times in seconds go in and come out.

In an open loop, arrivals are first drawn at a mean rate of one, with steady or gamma-distributed
gaps (a gamma shape of 1 is a Poisson process). They are then scaled by the rate. With stages, an
arrival is due when the integral of the rate reaches its unscaled time. If sending falls behind by
more than CATCH_UP_LIMIT, the overdue arrivals are skipped, because a burst is another workload.

Every shard draws the same arrivals from the probe's seed and keeps its own share of them, so the
shards together send the configured load without communicating.

In a closed loop, a user starts again one interval after its last start, varied by the fraction
JITTER, or when its request ends if that is later. After a failure it also waits FIRST_FAILURE_WAIT,
doubling up to MAX_FAILURE_WAIT, so that a server that fails quickly is not flooded.
"""

import itertools
import math
import random
from collections.abc import Iterable, Iterator
from typing import TypeVar

from benchd.config.distributions import Stage, parse_stages
from benchd.config.probe import ProbeConfig
from benchd.config.shard import WHOLE, Shard

T = TypeVar("T")

CATCH_UP_LIMIT = 0.05
JITTER = 0.1
FIRST_FAILURE_WAIT, MAX_FAILURE_WAIT = 0.05, 1.0
_MAX_DOUBLINGS = 10  # enough to pass MAX_FAILURE_WAIT; keeps the power from overflowing


def arrivals(
    probe: ProbeConfig, rng: random.Random, again: bool, shard: Shard = WHOLE
) -> Iterator[float]:
    """Arrival times, in seconds from the start. Stages run once, or repeat if `again` is set."""
    if shard == WHOLE:
        return _all_arrivals(probe, rng, again)
    every = _all_arrivals(probe, random.Random(probe.seed), again)  # the same in each shard
    return itertools.compress(every, _is_in_shard(probe, shard))


def shard_share(items: Iterable[T], shard: Shard) -> Iterator[T]:
    """The items that fall to this shard when they are dealt round-robin."""
    return itertools.islice(items, shard.number, None, shard.of)


def shard_requests(probe: ProbeConfig, total: int, shard: Shard) -> int:
    """How many of a run's requests are this shard's, so that all shards end together."""
    if probe.open_loop:
        return total if shard == WHOLE else sum(itertools.islice(_is_in_shard(probe, shard), total))
    # In proportion to the users. Rounding running totals makes the shares add up to `total`.
    users_before = sum(Shard(number, shard.of).share(probe.users) for number in range(shard.number))
    users_through = users_before + shard.share(probe.users)
    return total * users_through // probe.users - total * users_before // probe.users


def _is_in_shard(probe: ProbeConfig, shard: Shard) -> Iterator[bool]:
    """For each arrival in turn, whether this shard sends it.

    Poisson arrivals are assigned at random, so they stay Poisson even if the shards' clocks
    differ. Other arrivals, and the first one of each machine, are assigned round-robin. Either way
    the owner is a remainder, so a machine's workers together get exactly the machine's arrivals.
    """
    rng, machines = random.Random(f"{probe.seed} turns"), shard.machine.of
    at_random = probe.arrivals == "poisson" and not probe.speed
    for index in itertools.count():
        drawn = rng.getrandbits(32) if at_random and index >= machines else index
        yield drawn % shard.of == shard.number


def _all_arrivals(probe: ProbeConfig, rng: random.Random, again: bool) -> Iterator[float]:
    shape = probe.burstiness or 1.0  # 1 is Poisson, and less is burstier
    gaps = (
        itertools.repeat(1.0)
        if probe.arrivals == "steady"
        else (rng.gammavariate(shape, 1 / shape) for _ in itertools.count())
    )
    counts = itertools.accumulate(gaps, initial=0.0)
    if probe.stages is None:
        return (count / probe.top_rate for count in counts)
    stages = parse_stages(probe.stages)
    return _staged(counts, itertools.cycle(stages) if again else stages)


def _staged(counts: Iterator[float], stages: Iterable[Stage]) -> Iterator[float]:
    """Each arrival comes when the area under the rate reaches its count."""
    count, start, area_before = next(counts), 0.0, 0.0
    for first_rate, last_rate, seconds in stages:
        slope, area = (last_rate - first_rate) / seconds, (first_rate + last_rate) / 2 * seconds
        while (area_needed := count - area_before) < area:
            rate_at_arrival = math.sqrt(max(0.0, first_rate**2 + 2 * slope * area_needed))
            yield start + (2 * area_needed / (first_rate + rate_at_arrival) if area_needed else 0.0)
            count = next(counts)
        start, area_before = start + seconds, area_before + area


def next_arrival(due: Iterator[float], planned: float, now: float) -> tuple[float | None, int]:
    """The arrival to wait for after sending the one `planned`, and how many were skipped."""
    following, skipped = next(due, None), 0
    if now - planned > CATCH_UP_LIMIT:
        while following is not None and following <= now:
            following, skipped = next(due, None), skipped + 1
    return following, skipped


def next_start(
    started: float, ended: float, pace: float, failures_in_a_row: int, rng: random.Random
) -> float:
    """When a closed-loop user starts again."""
    wait = 0.0
    if failures_in_a_row:
        wait = FIRST_FAILURE_WAIT * 2 ** min(failures_in_a_row - 1, _MAX_DOUBLINGS)
    paced = started + pace * rng.uniform(1 - JITTER, 1 + JITTER)
    return max(paced, ended + min(wait, MAX_FAILURE_WAIT))


def withheld_until(now: float, last_duration: float | None, backoff_ends: float | None) -> float:
    """When a closed-loop user's skipped request counts as having ended.

    During back-off, the user counts one skipped request for each duration of its last successful
    request. `backoff_ends` is None during a pause.
    """
    if backoff_ends is None:
        return now + MAX_FAILURE_WAIT
    return max(
        min(now + (last_duration or MAX_FAILURE_WAIT), backoff_ends), now + FIRST_FAILURE_WAIT
    )
