"""Saturation is told from long replies, on queues whose capacity is known."""

import heapq
import math
import random

import pytest
from msgspec.structs import astuple, replace

from benchd.core.record import Outcome
from benchd.core.runs import Split
from benchd.results.builder import merge_shards
from benchd.results.summary import Summary
from tests.helpers import record
from tests.runs import run_of

SEEDS = range(3)


def arrivals(rate, seconds, rng):
    time = 0.0
    while time < seconds:
        yield time
        time += rng.expovariate(rate)


def summary_of(requests, stream=True, timeout=math.inf):
    """Each request is its start, its TTFT, its duration and its tokens."""
    summary = Summary()
    for start, ttft, duration, tokens in sorted(
        requests, key=lambda each: each[0] + min(each[2], timeout)
    ):
        figures = {"duration_seconds": min(duration, timeout), "output_tokens": tokens}
        if stream:
            figures["ttft_seconds"] = min(ttft, timeout)
        if duration > timeout:
            figures |= {"outcome": Outcome.TIMEOUT, "output_tokens": None}
        elif stream:
            figures["tpot_seconds"] = (duration - ttft) / (tokens - 1)
        lasted = figures["duration_seconds"]
        summary.add_record(record(time=start, stream=stream, **figures), start + lasted, lasted)
    return summary


def cause(requests, **settings):
    summary = summary_of(requests, **settings)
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
@pytest.mark.parametrize(("rate", "seconds"), [(7, 30), (13, 60), (15, 10), (50, 5), (100, 20)])
def test_a_server_is_saturated_only_above_its_capacity(server, symptom, rate, seconds, seed):
    found = cause(server(arrivals(rate, seconds, random.Random(seed))))
    assert found == (symptom if rate > 10 else None)


@pytest.mark.parametrize(
    ("rate", "seconds", "replies", "stream"),
    [
        (50, 2, {"tokens": 400, "pace": 0.3}, True),
        (100, 3, {"tokens": 500, "pace": 0.3}, False),
        (5, 30, {"tokens": 800, "lengths": 0.8}, False),
    ],
)
def test_replies_that_end_first_are_no_measure_of_an_idle_server(rate, seconds, replies, stream):
    """They are the quickest ones, however idle the server is."""
    for seed in range(20):
        rng = random.Random(seed)
        assert cause(unlimited(arrivals(rate, seconds, rng), rng, **replies), stream=stream) is None


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("server", [queued, batched])
def test_a_backlog_shows_without_streaming(server, seed):
    assert cause(server(arrivals(20, 10, random.Random(seed))), stream=False) == "queueing"


@pytest.mark.parametrize("seed", SEEDS)
def test_so_does_a_queue_that_reaches_the_timeout_at_once(seed):
    assert cause(queued(arrivals(200, 10, random.Random(seed))), timeout=2) == "queueing"


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    "replies", [{"stalled": 0.2, "lengths": 0.5}, {"tokens": 200, "lengths": 0.8}]
)
def test_hung_or_long_replies_that_time_out_are_no_queue(replies, seed):
    rng = random.Random(seed)
    requests = unlimited(arrivals(10, 30, rng), rng, **replies)
    assert cause(requests, stream=False, timeout=3) is None


def test_a_queue_shows_if_only_three_requests_end_before_the_timeout():
    requests = [(n / 5, 0.8 * n + 0.05, 0.8 * n + 1, 96) for n in range(100)]
    assert cause(requests, timeout=3) == "queueing"


@pytest.mark.parametrize(("rate", "saturated"), [(7, False), (20, True)])
def test_shards_agree_with_one_process(rate, saturated):
    def run_at_rate(requests):
        summary = summary_of(requests)
        elapsed = summary.busy_seconds
        figures = {"offered_per_second": summary.offered, "saturation": summary.saturation(elapsed)}
        return run_of([], rate=rate, concurrency=None, **summary.measured(elapsed) | figures)

    requests = list(queued(arrivals(rate, 30, random.Random(0))))
    shards = [replace(run_at_rate(requests[n::4]), split=Split(4, n, None)) for n in range(4)]
    [merged], whole = merge_shards(shards), run_at_rate(requests)
    assert bool(merged.saturation) == bool(whole.saturation) == saturated
    if saturated:
        symptom, *figures = astuple(merged.saturation)
        assert symptom == whole.saturation.cause
        assert figures == pytest.approx(astuple(whole.saturation)[1:], rel=0.01)
