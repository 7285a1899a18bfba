"""Saturation is told from long replies, on queues whose capacity is known."""

import heapq
import random

import pytest

from benchd.results.summary import Summary
from tests.helpers import record

SEEDS = range(3)


def arrivals(rate, seconds, rng):
    time = 0.0
    while time < seconds:
        yield time
        time += rng.expovariate(rate)


def cause(requests):
    """Each request is its start, its TTFT, its duration and its tokens."""
    summary = Summary()
    for start, ttft, duration, tokens in sorted(requests, key=lambda each: each[0] + each[2]):
        tpot = (duration - ttft) / (tokens - 1)
        figures = {"ttft_seconds": ttft, "tpot_seconds": tpot, "duration_seconds": duration}
        summary.add_record(record(output_tokens=tokens, **figures), start + duration, duration)
    found = summary.saturation(summary.busy_seconds)
    return found and found.cause


def unlimited(starts, rng, tokens=100, stalled=0.0, pace=0.0, lengths=0.0, ttfts=0.3):
    """A server with no queue. `pace`, `lengths` and `ttfts` are the sigmas of log-normal noise."""
    for start in starts:
        count = max(2, round(tokens * rng.lognormvariate(0, lengths)))
        ttft, tpot = 0.05 * rng.lognormvariate(0, ttfts), 0.01 * rng.lognormvariate(0, pace)
        yield start, ttft, ttft + (count - 1) * tpot + 5 * (rng.random() < stalled), count


def queued(starts):
    """Ten slots, and a second for each request."""
    free_at = [0.0] * 10
    for start in starts:
        begun = max(start, free_at[0])
        heapq.heapreplace(free_at, begun + 1)
        yield start, begun - start + 0.05, begun - start + 1, 96


def batched(starts):
    """A second for each request, and proportionally longer while more than ten are open."""
    waiting, running, now, work = list(starts)[::-1], [], 0.0, 0.0
    while waiting or running:
        speed = min(1, 10 / max(len(running), 1))
        next_end = now + (running[0][0] - work) / speed if running else float("inf")
        if waiting and waiting[-1] < next_end:
            work, now = work + (waiting[-1] - now) * speed, waiting.pop()
            running.append((work + 1, now))
        else:
            (work, start), now = running.pop(0), next_end
            yield start, 0.05, now - start + 0.05, 101


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("rate", "seconds", "replies"),
    [
        (50, 7, {"stalled": 0.05}),
        (50, 7, {"stalled": 0.2}),
        (50, 5, {"tokens": 400, "pace": 0.2}),
        (10, 20, {"tokens": 200, "lengths": 0.8, "ttfts": 1}),
    ],
)
def test_long_replies_that_prolong_a_run_are_not_saturation(rate, seconds, replies, seed):
    rng = random.Random(seed)
    assert cause(unlimited(arrivals(rate, seconds, rng), rng, **replies)) is None


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("server", "symptom"), [(queued, "queueing"), (batched, "slower_decode")])
@pytest.mark.parametrize(("rate", "seconds"), [(7, 30), (13, 60), (15, 10), (50, 5)])
def test_a_server_is_saturated_only_above_its_capacity(server, symptom, rate, seconds, seed):
    found = cause(server(arrivals(rate, seconds, random.Random(seed))))
    assert found == (symptom if rate > 10 else None)
