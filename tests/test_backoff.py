"""The daemon leaves an overloaded server alone. A benchmark does not."""

import asyncio
import random
from collections import Counter
from itertools import pairwise

import pytest
from pytest import approx

from benchd.config.probe import ProbeConfig
from benchd.load.backoff import Backoff
from benchd.load.probe import Probe
from benchd.load.runner import Runner
from benchd.results.summary import Summary
from benchd.transport.failure import retry_after
from tests.daemons import probed
from tests.helpers import bench, in_virtual_time
from tests.scripted import Answer
from tests.simulated import SimulatedTarget, no_stalls


def overloaded(seconds, since, until, headers=None, **probe):
    """When requests reached a server that refused them for a while, and their summary."""
    arrived, summary = [], Summary()

    class Refusing(SimulatedTarget):
        async def transmit(self, path, body, sent_headers, reply, timing):
            arrived.append(now := self.clock.monotonic())
            if not since <= now < until:
                return await super().transmit(path, body, sent_headers, reply, timing)
            await asyncio.sleep(0.001)
            return reply.head(429, headers or {})

    async def scenario():
        loop, target = asyncio.get_running_loop(), Refusing(slots=1000, noise=0)

        def emit(entry):
            summary.add(entry, loop.time())

        await target.detect()
        load = Probe(target, ProbeConfig(**probe), no_stalls(), unattended=True)
        runner = Runner(load, lambda: emit, random.Random(1))
        loop.call_later(seconds, runner.stop)
        await runner.run()

    in_virtual_time(scenario())
    return [at for at in arrived if at >= since], summary


@pytest.mark.parametrize("load", [{"rate": 20, "arrival": "steady"}, {"concurrency": 1}])
def test_it_waits_ever_longer_up_to_a_minute_and_comes_back(load):
    arrived, _ = overloaded(700, 10, 600, **load)
    gaps = [b - a for a, b in pairwise(arrived)]
    assert gaps[0] < 0.35 and gaps[1:8] == sorted(gaps[1:8])
    assert 45 <= min(gaps[9:16]) <= max(gaps) <= 60.1 and gaps[-1] < 0.3


@pytest.mark.parametrize(("asked", "waited"), [(b"7", 7), (b"86400", 60), (b"0", 0.25)])
def test_retry_after_is_honoured_for_up_to_a_minute(asked, waited):
    arrived, _ = overloaded(300, 10, 300, {b"retry-after": asked}, rate=20, arrival="steady")
    assert all(waited <= b - a <= waited + 0.06 for a, b in pairwise(arrived)) and len(arrived) > 3


@pytest.mark.parametrize(
    "load", [{"rate": 5, "arrival": "steady"}, {"interval": 2}, {"concurrency": 4}]
)
def test_what_is_withheld_counts_as_not_good(load):
    _, summary = overloaded(400, 200, 400, {b"retry-after": b"30"}, **load)
    assert summary.measured(400)["good_fraction"] == approx(0.5, abs=0.02)
    assert summary.skipped["backoff"] > 10 * summary.requests["overloaded"]


def test_requests_under_way_neither_double_the_wait_nor_stretch_it_past_a_minute():
    backoff = Backoff()
    for moment in range(50):
        backoff.refused(started=99, now=100 + moment / 1000, asked=None)
    backoff.served(started=99)
    assert 100.18 < backoff.until <= 100.25
    backoff.refused(started=99, now=130, asked=60)
    assert backoff.until == 160


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({b"retry-after": b" 12 "}, 12),
        ({b"retry-after": b"0.5"}, 0.5),
        (
            {
                b"retry-after": b"Fri, 01 Jan 2021 00:00:30 GMT",
                b"date": b"Fri, 01 Jan 2021 00:00:00 GMT",
            },
            30,
        ),
        ({b"retry-after": b"Fri, 01 Jan 2021 00:00:30 GMT"}, 0),
        *(({b"retry-after": text}, None) for text in (b"-1", b"nan", b"soon", b"\xff")),
        ({}, None),
    ],
)
def test_retry_after(headers, seconds):
    assert retry_after(headers) == seconds


async def test_the_header_holds_back_every_probe_of_that_target_alone(daemon, server):
    target = probed("t", server.url)
    target["probes"].append({"name": "b", "rate": 50})
    async with daemon(
        tuning={"longest_backoff": 3600},
        targets=[target, probed("u", server.url) | {"headers": {"X-U": "1"}}],
    ) as live:
        await live.sees("ok", target="t")
        serve, refusal = server.answer, Answer(b"{}", 429, headers={"Retry-After": "3000"})
        server.answer = lambda request: serve(request) if "x-u" in request.headers else refusal
        await live.rises("skipped_requests_total", 5, reason="backoff", probe="default")
        await live.reaches(0, "in_flight_requests", target="t")
        sent = await live.value("requests_total", target="t")
        await live.rises("skipped_requests_total", 30, reason="backoff", probe="b")
        await live.sees("ok", target="u")
        assert await live.value("requests_total", target="t") == sent
        probes = (await live.status())["probes"]
        assert Counter(probe["backing_off"] for probe in probes) == {True: 2, False: 1}


async def test_a_benchmark_sends_what_it_was_asked_to(server):
    server.answer = Answer(b"{}", 429, headers={"Retry-After": "60"})
    run, _ = await bench(server.url, requests=20, rate=500)
    assert run.requests["overloaded"] == 20 and run.skipped["backoff"] == 0
