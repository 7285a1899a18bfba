"""Modelled situations that a canary meets in staging, each with a check of the right answer.

A scenario takes a random generator, which draws the noise and the situation's sizes and times. It
returns the record stream, and a function that says whether a list of alarms is right for it.
"""

import math
import random

from benchd.alarm.replay import replay
from benchd.core.events import Restart
from benchd.core.record import Outcome, Record

MINUTE, HOUR, DAY = 60, 3600, 86_400
MONDAY = 1_800_230_400  # 00:00 UTC


def usual(t):
    return 1


def paced(
    rng,
    end,
    ttft=usual,
    tpot=usual,
    *,
    start=0,
    every=2,
    noise=0.15,
    drift=0.0,
    restarts=(),
    stream=True,
    target="t",
    **fields,
):
    """One paced user. `ttft(t)` and `tpot(t)` multiply 100 and 20 ms.

    `drift` is the spread of the host's speed, which moves both.
    """
    t, own, host, restarts = start, 0.0, 0.0, sorted(restarts)
    kept, held = 0.6 ** (every / 2), math.exp(-every / (5 * MINUTE))
    while t < end:
        if restarts and restarts[0] <= t:
            yield Restart(time=MONDAY + restarts.pop(0), target=target)
        own = kept * own + math.sqrt(1 - kept**2) * rng.gauss(0, noise)
        host = held * host + math.sqrt(1 - held**2) * rng.gauss(0, drift)
        first = 0.1 * ttft(t) * math.exp(own + host) * (3 if rng.random() < 0.005 else 1)
        gap = 0.02 * tpot(t) * math.exp(rng.gauss(0, noise / 3) + host)
        figures = {"outcome": Outcome.OK, "duration_seconds": round(first + 15 * gap, 5)}
        if first >= 60:
            figures = {"outcome": Outcome.TIMEOUT, "ttft_seconds": 60.0, "duration_seconds": 60.0}
        elif stream:
            figures |= {"ttft_seconds": round(first, 5), "tpot_seconds": round(gap, 6)}
        else:
            figures["stream"] = False
        yield Record(time=round(MONDAY + t, 3), target=target, probe="p", **figures, **fields)
        t += max(figures["duration_seconds"], every * rng.uniform(0.9, 1.1))


def step(at, factor, until=math.inf):
    return lambda t: factor if at <= t < until else 1


def pages(alarms):
    return [alarm for alarm in alarms if alarm.severity == "critical"]


def between(alarms, start, end=math.inf):
    return [alarm for alarm in alarms if start <= alarm.raised_at - MONDAY < end]


def caught(alarms, at, within, signal="ttft"):
    """Raised in time, and still active at the end."""
    in_time = between(alarms, at, at + within)
    return any(alarm.signal == signal and alarm.cleared_at is None for alarm in in_time)


def _daily(rng, busy):
    deploy = 9 * DAY + rng.uniform(11, 15) * HOUR
    records = paced(
        rng,
        deploy + HOUR,
        lambda t: busy(t) * (1.5 if t >= deploy else 1),
        lambda t: busy(t) ** 0.4,
        start=rng.uniform(0, 20) * HOUR,
        every=6,
        restarts=[deploy],
    )

    def is_right(alarms):
        return not pages(between(alarms, 3 * DAY, deploy)) and caught(alarms, deploy, 10 * MINUTE)

    return records, is_right


def office_hours(rng):
    """×1.4 to ×2 from 9 to 18 on weekdays: no page after the third day, and a ×1.5 deploy in
    those hours is caught in 10 minutes."""
    size = rng.uniform(1.4, 2)

    def busy(t):
        hour = t % DAY / HOUR
        return 1 + (size - 1) * max(0, min(1, hour - 8.5, 18.5 - hour)) * (t // DAY % 7 < 5)

    return _daily(rng, busy)


def nightly_job(rng):
    """An hour at ×2 each night: no page after the third day, and a ×1.5 deploy by day is caught
    in 10 minutes."""
    starts = [day * DAY + 2 * HOUR + rng.uniform(0, 5 * MINUTE) for day in range(11)]
    return _daily(rng, lambda t: 2 if 0 <= t - starts[int(t // DAY)] < HOUR else 1)


def hang_while_learning(rng):
    """Requests time out for part of the first 40 minutes: ×1.5 at hour 3 is caught in 10
    minutes."""
    since, until = rng.uniform(2, 7) * MINUTE, rng.uniform(18, 40) * MINUTE
    records = paced(rng, 4 * HOUR, lambda t: 1000 if since < t < until else step(3 * HOUR, 1.5)(t))
    return records, lambda alarms: caught(alarms, 3 * HOUR, 10 * MINUTE)


def warm_up_while_learning(rng):
    """×3 for the first 4 to 7 minutes: ×1.5 at hour 2 is caught in 10 minutes."""
    until = rng.uniform(4, 7) * MINUTE
    records = paced(rng, 3 * HOUR, lambda t: 3 if t < until else step(2 * HOUR, 1.5)(t))
    return records, lambda alarms: caught(alarms, 2 * HOUR, 10 * MINUTE)


def slow_again(rng):
    """×3 for all of the learning period, healthy until hour 1, then ×3 again: caught in 10
    minutes."""
    records = paced(rng, 3 * HOUR, lambda t: 3 if t < 15 * MINUTE or t >= HOUR else 1)
    return records, lambda alarms: caught(alarms, HOUR, 10 * MINUTE)


def cold_starts(rng):
    """Four restarts with two minutes at ×5 each, and a fifth that stays at ×2: one page."""
    restarts, length = [hour * HOUR for hour in (2, 4, 6, 8, 10)], rng.uniform(100, 150)

    def slowdown(t):
        if t >= restarts[-1]:
            return 2
        return 5 if any(0 <= t - at < length for at in restarts) else 1

    def is_right(alarms):
        return len(pages(alarms)) == 1 and caught(pages(alarms), restarts[-1], 5 * MINUTE)

    return paced(rng, 10.25 * HOUR, slowdown, restarts=restarts), is_right


def probe_each_minute(rng):
    """One noisy request a minute: ×1.5 at hour 2 is caught in 90 minutes."""
    records = paced(rng, 12 * HOUR, step(2 * HOUR, 1.5), every=60, noise=0.3)
    return records, lambda alarms: caught(alarms, 2 * HOUR, 90 * MINUTE)


def sparse_tail(rng):
    """A request every 30 s, of which a fifth become ×4: one alarm, in 3 hours, which stays."""

    def slowdown(t):
        return 4 if t > 6 * HOUR and rng.random() < 0.2 else 1

    records = paced(rng, 18 * HOUR, slowdown, every=30, noise=0.3)
    return records, lambda alarms: len(alarms) == 1 and caught(alarms, 6 * HOUR, 3 * HOUR)


def slow_recovery(rng):
    """Four hours at ×2, then an hour to recover: one alarm, whose ratio is its peak."""
    records = paced(rng, 9 * HOUR, lambda t: 1 + max(0, min(1, 8 - t / HOUR)) * (t > 3 * HOUR))
    return records, lambda alarms: len(alarms) == 1 and 1.8 < alarms[0].ratio < 2.4


def _on_drifting_host(rng, ttft, tpot):
    at = rng.uniform(1, 2) * HOUR
    slowdowns = step(at, ttft), step(at, tpot)
    return at, paced(rng, at + HOUR, *slowdowns, noise=0.05, drift=0.12, restarts=[at])


def drifting_host(rng):
    """The host's speed wanders by 12%: TTFT alone ×1.25 is caught in 3 minutes, and there is no
    alarm before."""
    at, records = _on_drifting_host(rng, 1.25, 1)
    return records, lambda alarms: not between(alarms, 0, at) and caught(alarms, at, 3 * MINUTE)


def faster_decode(rng):
    """On that host, TPOT becomes ×0.7: no alarm."""
    _, records = _on_drifting_host(rng, 1, 0.7)
    return records, lambda alarms: not alarms


def both_slower(rng):
    """On that host, TTFT and TPOT both become ×2.5: caught in 5 minutes."""
    at, records = _on_drifting_host(rng, 2.5, 2.5)
    return records, lambda alarms: caught(alarms, at, 5 * MINUTE)


def not_streamed(rng):
    """Whole responses become ×1.5: an alarm on `duration` in 5 minutes."""
    slower = step(2 * HOUR, 1.5)
    records = paced(rng, 3 * HOUR, slower, slower, stream=False)
    return records, lambda alarms: caught(alarms, 2 * HOUR, 5 * MINUTE, "duration")


SCENARIOS = [
    office_hours,
    nightly_job,
    hang_while_learning,
    warm_up_while_learning,
    slow_again,
    cold_starts,
    probe_each_minute,
    sparse_tail,
    slow_recovery,
    drifting_host,
    faster_decode,
    both_slower,
    not_streamed,
]


def is_right(scenario, seed):
    records, check = scenario(random.Random(f"{scenario.__name__} {seed}"))
    return check(replay(records))
