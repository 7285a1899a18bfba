"""Schedules, on a loop whose time is made up."""

import asyncio
import random
import statistics
from collections import Counter
from itertools import pairwise
from types import SimpleNamespace

import pytest
from pytest import approx

from benchd.config.probe import ProbeConfig
from benchd.load.exclusive import ExclusiveUse
from benchd.load.probe import AttemptEnd, PreparedRequest
from benchd.load.runner import Runner
from benchd.workload.source import RequestSource
from tests.helpers import in_virtual_time


class FakeProbe:
    unprepared = unattended = False
    withheld = None
    target = SimpleNamespace(exclusive=ExclusiveUse())

    def __init__(self, takes=0.01, ok=lambda now: True, **config):
        self.config, self.takes, self.ok = ProbeConfig(**config), takes, ok
        self.source = RequestSource(self.config)
        self.starts, self.lags, self.skips = [], [], Counter()
        self.open = self.most_open = 0

    async def prepare(self):
        if self.unprepared:
            await asyncio.sleep(3)
            self.unprepared = False

    def build(self, row):
        return PreparedRequest(row)

    def close(self):
        pass

    def skipped(self, reason, count=1):
        self.skips[reason] += count

    async def attempt(self, planned, emit, row):
        loop = asyncio.get_running_loop()
        self.starts.append(loop.time())
        self.lags.append(loop.time() - planned)
        self.open += 1
        self.most_open = max(self.open, self.most_open)
        await asyncio.sleep(self.takes)
        self.open -= 1
        return AttemptEnd(self.ok(loop.time()), loop.time())

    @property
    def gaps(self):
        return [b - a for a, b in pairwise(self.starts)]


def run(probe, seconds=1e6, requests=None, at=None):
    async def scenario():
        loop, runner = (
            asyncio.get_running_loop(),
            Runner(probe, lambda: lambda _: None, random.Random(1)),
        )
        if requests:
            runner.stop_after(requests)
        loop.call_later(seconds, runner.stop)
        for moment, act in (at or {}).items():
            loop.call_later(moment, act, loop)
        await runner.run()
        assert probe.open == 0

    in_virtual_time(scenario())
    return probe


def test_steady_arrivals_do_not_wait_for_replies():
    probe = run(FakeProbe(takes=20, rate=10, arrival="steady"), 29.95)
    assert probe.gaps == approx([0.1] * 299)
    assert probe.most_open >= 200 and not probe.skips


def test_poisson_arrivals_have_the_rate_and_its_spread():
    gaps = run(FakeProbe(rate=50), 200).gaps
    assert statistics.mean(gaps) == approx(0.02, rel=0.03)
    assert statistics.stdev(gaps) == approx(0.02, rel=0.05)


@pytest.mark.parametrize("burstiness", [None, 0.05, 4])
@pytest.mark.parametrize(("rate", "timeout"), [(0.01, 1), (0.2, 5), (20, 5)])
def test_the_default_cap_skips_nothing_while_replies_are_in_time(rate, timeout, burstiness):
    probe = FakeProbe(takes=0.99 * timeout, rate=rate, timeout=timeout, burstiness=burstiness)
    assert len(run(probe, requests=5000).starts) == 5000 and not probe.skips


def test_a_stall_shows_as_lag_and_skips_but_no_burst():
    def stall(loop):
        loop.now += 0.5

    probe = run(FakeProbe(rate=10, arrival="steady"), 2.95, at={1.02: stall})
    assert max(probe.lags) == approx(0.42)
    assert probe.skips == {"late": 4} and len(probe.starts) == 26
    assert min(probe.gaps) == approx(0.08)


def test_what_the_cap_holds_back_is_counted():
    probe = run(FakeProbe(takes=100, rate=10, arrival="steady", max_in_flight=20), 4.95)
    assert len(probe.starts) == 20 and probe.skips == {"in_flight_cap": 30}


def test_users_send_back_to_back():
    probe = run(FakeProbe(takes=1, concurrency=300), 9.5)
    assert probe.most_open == 300 and len(probe.starts) == 3000


def test_the_default_probe_is_paced_and_jittered():
    gaps = run(FakeProbe(takes=0.5), 2000).gaps
    assert 1.8 <= min(gaps) < 1.85 and 2.15 < max(gaps) <= 2.2


def test_a_paced_user_never_queues_behind_itself():
    probe = run(FakeProbe(takes=5), 100)
    assert probe.most_open == 1 and max(probe.lags) == approx(0)


def test_a_failing_user_cannot_spin_and_is_back_within_a_second():
    probe = run(FakeProbe(takes=0.001, ok=lambda now: now > 60, concurrency=1), 62)
    assert max(probe.gaps) == approx(1.001)
    assert sum(start < 60 for start in probe.starts) < 70
    assert probe.gaps[-1] == approx(0.001)


def test_a_count_is_met_exactly():
    assert len(run(FakeProbe(concurrency=64), requests=100).starts) == 100
    assert len(run(FakeProbe(concurrency=64), requests=3).starts) == 3
    assert len(run(FakeProbe(rate=5000), requests=77).starts) == 77


def test_calibrating_again_is_neither_lag_nor_a_burst():
    probe = FakeProbe(rate=10, arrival="steady")
    run(probe, 6, at={1.05: lambda _: setattr(probe, "unprepared", True)})
    assert max(probe.lags) == approx(0, abs=1e-6) and min(probe.gaps) == approx(0.1)
    assert max(probe.gaps) > 3 and not probe.skips


@pytest.mark.parametrize("turns", range(6))
def test_it_can_be_cancelled_just_as_a_user_starts_a_request(turns):
    async def scenario():
        running = asyncio.create_task(
            Runner(FakeProbe(takes=0, concurrency=3), lambda: print).run()
        )
        for _ in range(20 + turns):
            await asyncio.sleep(0)
        running.cancel()
        await asyncio.wait([running])
        assert running.cancelled()

    in_virtual_time(scenario())
