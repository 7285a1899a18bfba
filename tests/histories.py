"""A model of a healthy server's TTFT at one request a second, and ways to spoil it.

Log-normal around 200 ms, neighbours correlated, a daily swing of 4%, one request in a hundred
several times slower, and about one short burst an hour.
"""

import math
import random

from benchd.core.record import Outcome, Record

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
