"""A timeout's latencies are the wait that was allowed, however late benchd notices it."""

import asyncio

import pytest
from pytest import approx

from benchd.load.stalls import StallMonitor
from benchd.load.timeouts import Timeouts
from benchd.transport.timing import Timing
from tests.helpers import in_virtual_time, one
from tests.scripted import Answer, chat, sse


@pytest.mark.parametrize("pieces", [[], [sse(chat("a"))]])
async def test_a_timeout_ends_when_it_was_due(server, pieces):
    server.answer = Answer(pieces, then="hang")
    record = await one(server.url, timeout=0.2)
    assert record.outcome == "timeout"
    assert (record.ttft_seconds or 0) <= record.duration_seconds <= 0.2 + 1e-6


def test_a_stall_before_sending_is_not_taken_out_of_a_timeouts_wait():
    async def scenario():
        loop, monitor = asyncio.get_running_loop(), StallMonitor()
        timeouts, timing = Timeouts(2.0, monitor), Timing(loop.time())
        with monitor.monitoring():
            loop.now += 1.5
            timing.sent = loop.time()
            await asyncio.sleep(1)
            return timeouts.due(timing) - timing.sent

    assert in_virtual_time(scenario()) == approx(2.0)
