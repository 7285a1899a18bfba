"""When requests are due. Pure: times go in and come out."""

import itertools
import math
import random
from collections.abc import Iterable, Iterator
from typing import TypeVar

from benchd.config.distributions import Stage, parse_stages
from benchd.config.probe import ProbeConfig
from benchd.config.shard import WHOLE, Shard

T = TypeVar("T")

# Arrivals overdue by less than this are sent at once. More is a stall, and they are skipped.
CATCH_UP_LIMIT = 0.05
JITTER = 0.1
FIRST_FAILURE_WAIT, MAX_FAILURE_WAIT = 0.05, 1.0


def arrivals(
    probe: ProbeConfig, rng: random.Random, again: bool, shard: Shard = WHOLE
) -> Iterator[float]:
    """Seconds from the start. Stages end, unless they are to run `again` and again."""
    if shard == WHOLE:
        return _all_arrivals(probe, rng, again)
    every = _all_arrivals(probe, random.Random(probe.seed), again)  # the same in each shard
    return itertools.compress(every, _turns(probe, shard))


def own_share(items: Iterable[T], shard: Shard) -> Iterator[T]:
    return itertools.islice(items, shard.number, None, shard.of)


def own_requests(probe: ProbeConfig, total: int, shard: Shard) -> int:
    """How many of a run's requests are this shard's, so that all shards end together."""
    if probe.open_loop:
        return total if shard == WHOLE else sum(itertools.islice(_turns(probe, shard), total))
    before = sum(Shard(number, shard.of).share(probe.users) for number in range(shard.number))
    return (
        total * (before + shard.share(probe.users)) // probe.users - total * before // probe.users
    )


def _turns(probe: ProbeConfig, shard: Shard) -> Iterator[bool]:
    """Poisson arrivals are dealt at random, and so stay Poisson if the shards' clocks differ."""
    rng, at_random = (
        random.Random(f"{probe.seed} turns"),
        probe.arrivals == "poisson" and not probe.speed,
    )
    for place in itertools.count():
        owner = rng.randrange(shard.of) if at_random and place >= shard.of else place % shard.of
        yield owner == shard.number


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
    for first, last, seconds in stages:
        slope, area = (last - first) / seconds, (first + last) / 2 * seconds
        while (due := count - area_before) < area:
            rate_then = math.sqrt(max(0.0, first**2 + 2 * slope * due))
            yield start + (2 * due / (first + rate_then) if due else 0.0)
            count = next(counts)
        start, area_before = start + seconds, area_before + area


def next_arrival(
    due: Iterator[tuple[float, T]], planned: float, now: float
) -> tuple[tuple[float, T] | None, int]:
    """The arrival to wait for after sending the one `planned`, and how many were skipped."""
    following, skipped = next(due, None), 0
    if now - planned > CATCH_UP_LIMIT:
        while following and following[0] <= now:
            following, skipped = next(due, None), skipped + 1
    return following, skipped


def next_turn(
    started: float, ended: float, pace: float, failures_in_a_row: int, rng: random.Random
) -> float:
    """When a closed-loop user starts again."""
    wait = FIRST_FAILURE_WAIT * 2 ** min(failures_in_a_row - 1, 10) if failures_in_a_row else 0.0
    paced = started + pace * rng.uniform(1 - JITTER, 1 + JITTER)
    return max(paced, ended + min(wait, MAX_FAILURE_WAIT))


def withheld_until(now: float, took: float | None, hold_ends: float | None) -> float:
    """A request that is withheld counts as lasting as long as its user's last good one took."""
    if hold_ends is None:
        return now + MAX_FAILURE_WAIT
    return max(min(now + (took or MAX_FAILURE_WAIT), hold_ends), now + FIRST_FAILURE_WAIT)
