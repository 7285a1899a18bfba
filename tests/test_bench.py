"""A run's length, on a made-up clock."""

import asyncio

import pytest
from msgspec.structs import replace
from pytest import approx

from benchd.config.probe import ProbeConfig
from benchd.config.run_length import RunLength
from benchd.experiment.sweep import RunSequence
from benchd.results.report.notes import notes_on
from tests.simulated import simulated_runs


def measured(length, slots=100, base_ms=1000, decode_ms=100, server=None, **probe):
    """Against a server that takes 2 s per request."""
    config = ProbeConfig(**{"output_tokens": 11, "timeout": 3600, **probe})
    settings = {"slots": slots, "base_ms": base_ms, "decode_ms": decode_ms, **(server or {})}
    return simulated_runs(RunSequence.measure, config, length, probe=config, **settings)


@pytest.mark.parametrize("warmup", [0, 0.2, 3.9])
def test_warm_up_does_not_lower_the_throughput_of_users(warmup):
    run = measured(RunLength(duration=5, warmup=warmup), concurrency=4)
    assert (run.requests_per_second, run.ttft_seconds.p99) == approx((2, 1))


def test_nor_does_its_queue_lower_that_of_a_saturated_server():
    run = measured(RunLength(duration=10, warmup=10), slots=1, rate=7)
    assert run.requests_per_second == approx(0.5)


@pytest.mark.parametrize("load", [{"rate": 0.1, "arrival": "steady"}, {"interval": 10}])
def test_a_counted_run_serves_no_more_than_was_offered(load):
    assert measured(RunLength(requests=3), **load).requests_per_second == approx(0.1, rel=0.07)


def overloaded(length, **probe):
    """Three slots and 3.75 s a request: 0.8 requests a second."""
    return measured(length, slots=3, base_ms=150, decode_ms=360, **probe)


@pytest.mark.parametrize("length", [RunLength(requests=100), RunLength(duration=5)])
def test_a_saturated_server_is_called_so_with_the_rate_that_it_can_sustain(length):
    run = overloaded(length, rate=7)
    assert (run.saturation.cause, run.tpot_seconds.p99) == ("queueing", approx(0.36))
    assert run.saturation.sustained_per_second == approx(0.8, rel=0.1)
    assert run.saturation.queue_seconds == approx(run.ttft_seconds.mean - 0.15)
    assert "saturated" in notes_on(run)[0] and "spent queueing" in notes_on(run)[0]


def test_it_is_still_saturated_once_a_cap_has_made_its_waits_stable():
    run = overloaded(RunLength(stable=0.05, window=30), rate=3, arrival="steady", max_in_flight=12)
    assert run.stable and run.saturation.cause == "queueing"
    assert run.saturation.queue_seconds == approx(run.ttft_seconds.mean - 0.15)
    assert run.requests_per_second == run.sustained_rate == approx(0.8, rel=0.02)
    assert "grows" not in notes_on(run)[0]


def test_a_backlog_that_grows_steadily_is_never_stable():
    run = overloaded(RunLength(stable=0.5, window=10), rate=1.2, arrival="steady")
    assert run.stable is False and run.sustained_rate == approx(0.8, rel=0.05)


def test_a_server_that_slowed_down_under_load_but_keeps_up_is_not_saturated():
    def slow_down(engine):
        asyncio.get_running_loop().call_later(10, lambda: engine.change(decode_ms=1000))

    length, server = RunLength(stable=0.05, window=10), {"during": slow_down}
    run = measured(length, decode_ms=100, server=server, rate=2, arrival="steady")
    assert run.stable and run.tpot_seconds.p50 == approx(1) and run.saturation is None
    assert run.requests_per_second == approx(2, rel=0.02)  # though each takes a whole window


def test_timeouts_hide_the_rate_that_it_can_sustain():
    run = overloaded(RunLength(duration=60), rate=3, timeout=10)
    assert run.saturation.sustained_per_second < 0.4 and run.sustained_rate is None
    assert "It may sustain more" in notes_on(run)[0] and "can sustain" not in notes_on(run)[0]


def test_a_queue_that_is_full_does_not_grow():
    run = overloaded(RunLength(duration=5), rate=7)
    assert "grows with the length of the run" in notes_on(run)[0]
    note = notes_on(replace(run, requests=run.requests | {"overloaded": 20}))[0]
    assert "turned away" in note and "grows" not in note


def test_a_run_of_only_timeouts_says_what_to_try():
    run = overloaded(RunLength(requests=20), rate=3, timeout=1)
    assert notes_on(run)[0].startswith("Every request timed out.")


@pytest.mark.parametrize(
    "load", [{"rate": 0.4}, {"rate": 0.7, "arrival": "steady"}, {"concurrency": 3}]
)
def test_one_that_keeps_up_is_not(load):
    assert overloaded(RunLength(requests=100), **load).saturation is None


def test_a_few_hung_requests_are_neither_low_throughput_nor_saturation():
    hanging = {"fault": "hang", "fault_rate": 0.05}
    run = measured(RunLength(duration=30), server=hanging, rate=5, arrival="steady")
    assert run.requests["timeout"] and run.saturation is None
    assert run.requests_per_second == approx(4.5, rel=0.07)
