"""A run's length, on a made-up clock."""

import asyncio
import time

import pytest
from pytest import approx

from benchd.config.schema import ProbeConfig
from benchd.experiment.bench import Bench, Extent
from benchd.export.outputs import Outputs
from tests.helpers import in_virtual_time
from tests.simulated import SimulatedTarget


def measured(monkeypatch, extent, slots=100, **probe):
    """Against a server that takes 2 s a request."""

    async def scenario():
        monkeypatch.setattr(time, "monotonic", asyncio.get_running_loop().time)
        config = ProbeConfig(output_tokens=11, timeout=3600, **probe)
        target = SimulatedTarget(slots=slots, base_ms=1000, prefill_ms=0, decode_ms=100, noise=0)
        bench = Bench(target, config, extent, Outputs(None, append=False))
        return await bench.run(asyncio.Event(), lambda _: None)

    return in_virtual_time(scenario())


@pytest.mark.parametrize("warmup", [0, 0.2, 3.9])
def test_warm_up_does_not_lower_the_throughput_of_users(monkeypatch, warmup):
    run = measured(monkeypatch, Extent(duration=5, warmup=warmup), concurrency=4)
    assert (run.requests_per_second, run.ttft_seconds.p99) == approx((2, 1))


def test_nor_does_its_queue_lower_that_of_a_saturated_server(monkeypatch):
    run = measured(monkeypatch, Extent(duration=10, warmup=10), slots=1, rate=7)
    assert run.requests_per_second == approx(0.5)


@pytest.mark.parametrize("load", [{"rate": 0.1, "arrival": "steady"}, {"interval": 10}])
def test_a_counted_run_serves_no_more_than_was_offered(monkeypatch, load):
    assert measured(monkeypatch, Extent(requests=3), **load).requests_per_second == approx(
        0.1, rel=0.07
    )
