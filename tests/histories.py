"""A model of a healthy server's TTFT at one request a second, and ways to spoil it.

Log-normal around 200 ms, neighbours correlated, a daily swing of 4%, one request in a hundred
several times slower, and about one short burst an hour.
"""

import heapq
import math
import random

from msgspec.structs import replace

from benchd.core.events import AlarmSettings, Detected, NewVersion, Removed, Restart, Started
from benchd.core.record import Outcome, Record
from benchd.core.samples import Sample, ServerState

START = 1_800_000_000
HOUR, DAY = 3600, 86_400


def history(
    seconds, seed=0, slowdown=lambda t: 1, sigma=0.3, correlation=0.6, target="t", **fields
):
    """`slowdown` gives the factor at each second."""
    rng, noise, burst_until, burst, t = random.Random(seed), 0.0, 0.0, 0.0, 0.0
    fresh = math.sqrt(1 - correlation**2)
    while (t := t + rng.expovariate(1)) < seconds:
        noise = correlation * noise + fresh * rng.gauss(0, 1)
        if rng.random() < 1 / 3600:
            burst_until, burst = t + rng.uniform(5, 20), rng.uniform(1, 2.5)
        level = sigma * noise + 0.04 * math.sin(t * math.tau / DAY)
        level += burst * (t < burst_until) + rng.uniform(1, 3) * (rng.random() < 0.01)
        ttft = 0.2 * math.exp(level) * slowdown(t)
        yield Record(
            time=START + t,
            target=target,
            probe="p",
            outcome=Outcome.OK,
            ttft_seconds=ttft,
            **fields,
        )


def step(factor, since, until=math.inf):
    return lambda t: factor if since <= t < until else 1


def slow_fifth(since, until=math.inf):
    """A fifth of requests four times slower, and the others faster so that the median stays."""
    rng = random.Random(since)
    return lambda t: (4 if rng.random() < 0.2 else 1) / 1.1 if since <= t < until else 1


def creep(a_day=1.02):
    return lambda t: a_day ** (t / DAY)


def merged(*streams):
    return heapq.merge(*streams, key=lambda entry: entry.time)


def eventful_fleet(seconds):
    """A record stream in which, after 3,000 seconds, each target is in another state."""
    settings = AlarmSettings(block=10.0, learning_blocks=16, min_slowdown=1.2)
    rng = random.Random(0)

    def life(target, seed, slowdown=lambda t: 1, since=0, until=seconds, **fields):
        yield Started(time=START + since, target=target, settings=settings)
        yield Detected(time=START + since, target=target, model="m", version="1")
        for record in history(until, seed, slowdown, sigma=0.1, target=target, **fields):
            if record.time > START + since:
                yield replace(record, in_flight=rng.choice([0, 0, 1]))

    def relapse(t):
        return 3 if 2300 <= t < 2500 or 2700 <= t < 3300 else 1

    def server_samples():
        for t in range(2000, seconds, 5):
            counters = dict.fromkeys(ServerState.__struct_fields__, float(t))
            gauges = {"running": 2.0, "waiting": relapse(t), "started_at": float(START)}
            shares = {"kv_cache_usage": 0.5, "prefix_cache_hit_ratio": 0.25}
            server = ServerState(**counters | gauges | shares)
            yield Sample(time=START + t, source="server", targets=("relapsed",), server=server)

    def late_after_a_while(entry):
        is_late = isinstance(entry, Record) and entry.time > START + 2850
        return replace(entry, late=True, ttft_seconds=None) if is_late else entry

    return merged(
        life("improved", 1, step(0.5, 1200, 3200)),
        life("slow-tail", 2, slow_fifth(2400, 3200), since=1700),
        life("relapsed", 3, relapse, since=2000),
        server_samples(),
        [Restart(time=START + 2698, target="relapsed")],
        [NewVersion(time=START + 2700, target="relapsed", model="m", version="2")],
        life("first-replica", 4, since=2700, group="learned"),
        life("joined", 5, step(3, 2960), since=2960, group="learned"),
        life("left", 6, since=2900, until=2940, group="learning"),
        [Removed(time=START + 2940, target="left", probe="p")],
        life("successor", 7, step(3, 3300), since=3050, group="learning"),
        life("still-learning", 8, since=2965, tpot_seconds=0.01),
        map(late_after_a_while, life("late", 9, since=2830)),
    )
