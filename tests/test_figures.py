"""What benchd's own lateness does to a request's figures."""

import asyncio
import contextlib
import math
import random

import pytest
from pytest import approx

from benchd.backends.reply import Reply
from benchd.config.probe_sections import Slo
from benchd.core.record import Outcome
from benchd.load.figures import RecentFigures, figures_of
from benchd.load.stalls import LoopStalls, StallMonitor, Stalls
from benchd.transport.timing import Timing
from tests.helpers import in_virtual_time


def figures(
    times,
    *spans,
    kernel=True,
    jump=0.0,
    handed=10.02,
    outcome=Outcome.OK,
    usual_ttft=None,
    recent=None,
    ended=None,
    backlog_from=math.inf,
    **slo,
):
    """A request that began at 10 s and was sent 20 ms later."""
    recent = recent or RecentFigures()
    if usual_ttft:
        recent.settle("ttft", usual_ttft, usual_ttft)
    timing, reply, stalls = Timing(10.0), Reply(), Stalls()
    timing.connected, timing.sent, timing.send_returned, timing.kernel = (
        10.02,
        10.02,
        handed,
        kernel,
    )
    for time in times:
        reply.output(time, "a")
    for span in spans:
        stalls.add(*span)
    timing.backlog_from, ended = backlog_from, ended or (times[-1] if times else 12.0)
    return figures_of(
        outcome,
        timing,
        reply,
        ended,
        loop_stalls=LoopStalls(stalls, stalls),
        clock_jump=jump,
        slo=Slo(**slo),
        recent=recent,
    )


def test_connecting_is_apart_from_ttft_but_counts_against_its_bound():
    found = figures([10.12, 10.13, 10.16], ttft=0.11)
    assert (found.connect, found.ttft, found.tpot) == approx((0.02, 0.1, 0.02))
    assert found.chunk_gaps == approx([0.01, 0.03])
    assert not found.good and not found.late
    assert figures([10.12], ttft=0.121).good


@pytest.mark.parametrize(
    ("slo", "good"),
    [
        ({"tpot": 0.019}, False),
        ({"tpot": 0.021}, True),
        ({"duration": 0.13}, False),
        ({"duration": 0.15}, True),
    ],
)
def test_every_bound_counts(slo, good):
    assert figures([10.12, 10.13, 10.16], **slo).good is good


def test_a_first_token_read_together_with_later_ones_has_no_ttft():
    found = figures([10.6, 10.6, 10.7], (10.1, 10.61), ttft=0.2)
    assert (found.ttft, found.tpot, found.late, found.good) == (None, approx(0.1), True, True)


def test_a_stall_excuses_no_more_than_its_length():
    assert not figures([10.6, 10.6, 10.7], (10.55, 10.61), ttft=0.2).good
    assert not figures([10.6, 10.6, 10.7], (10.55, 10.61), tpot=0.01).good


def test_the_kernels_time_of_a_lone_token_survives_a_stall():
    found = figures([10.12, 10.7], (10.1, 10.61))
    assert found.ttft == approx(0.1) and not found.late


def test_a_monotonic_time_does_not():
    found = figures([10.6, 10.7], (10.1, 10.61), kernel=False)
    assert (found.ttft, found.tpot, found.late) == (None, None, True)
    assert found.duration == approx(0.68)


def test_a_stall_in_mid_stream_only_loses_the_gaps_that_it_touches():
    found = figures([10.1, 10.11, 10.5, 10.5, 10.52, 10.54], (10.2, 10.51))
    assert found.chunk_gaps == approx([0.01, 0.02, 0.09])  # nothing came before the stall began
    assert found.ttft == approx(0.08) and not found.late


def test_a_pause_while_sending_is_not_the_servers():
    found = figures([10.6, 10.7], handed=10.5, ttft=0.2)
    assert (found.ttft, found.duration, found.late, found.good) == (None, None, True, True)


@pytest.mark.parametrize("jump", [-3600, -0.005, 0.005, 3600])
def test_a_step_of_the_wall_clock_gives_no_figure(jump):
    found = figures([10.1, 10.2], jump=jump)
    assert (found.ttft, found.tpot, found.duration, found.late) == (None, None, None, True)


def test_a_timeout_keeps_its_wait_whatever_else_happened():
    found = figures([], (11.0, 12.5), jump=5, outcome=Outcome.TIMEOUT)
    assert found.ttft == approx(1.98) and not found.good


def test_output_that_came_after_a_timeout_was_due_is_not_timed():
    """benchd stalled at 11.9 s, and the timeout was due at 12 s."""
    timed_out = {"outcome": Outcome.TIMEOUT, "ended": 12.0}
    found = figures([11.7, 11.75, 11.88, 12.06], (11.9, 12.05), **timed_out)
    assert found.chunk_gaps == approx([0.05, 0.13]) and found.duration == approx(1.98)
    found = figures([12.03, 12.06], (11.9, 12.05), **timed_out)
    assert found.ttft == found.duration == approx(1.98) and not found.chunk_gaps


@pytest.mark.parametrize("outcome", [Outcome.OK, Outcome.TIMEOUT])
def test_no_stall_makes_a_figure_negative_or_longer_than_the_request(outcome):
    rng, recent = random.Random(0), RecentFigures()
    for _ in range(1000):
        times = sorted(round(rng.uniform(10.03, 10.5), 2) for _ in range(rng.randint(1, 12)))
        edges = sorted(rng.uniform(10, 10.6) for _ in range(2 * rng.randint(0, 3)))
        ended = times[-1] if outcome is Outcome.OK else rng.uniform(10.03, 10.6)
        spans, kernel = zip(edges[::2], edges[1::2], strict=True), rng.random() < 0.5
        found = figures(times, *spans, kernel=kernel, outcome=outcome, ended=ended, recent=recent)
        for figure in (found.ttft, found.tpot, found.duration, *found.chunk_gaps):
            assert figure is None or 0 <= figure <= ended - 10.02


def test_the_monitor_sees_a_stall_before_its_timer_fires_and_rests_when_idle():
    async def scenario():
        loop, monitor = asyncio.get_running_loop(), StallMonitor()
        with monitor.monitoring():
            await asyncio.sleep(1.005)
            assert not monitor.loop_stalls().stalls.within(0, 2)
            loop.now += 0.5
            assert monitor.loop_stalls().stalls.around(1.2) == approx(0.5, abs=0.021)
        await asyncio.sleep(1)
        loop.now += 5
        assert monitor.loop_stalls().stalls.within(0, 10) == approx(0.5, abs=0.021)

    in_virtual_time(scenario())


def test_under_load_the_monitor_sees_a_stall_of_one_token_wherever_it_falls():
    async def scenario(phase):
        loop, monitor = asyncio.get_running_loop(), StallMonitor()
        with contextlib.ExitStack() as stack:
            for _ in range(100):
                stack.enter_context(monitor.monitoring())
            await asyncio.sleep(1 + phase)
            loop.now += 0.005
            stalls, short_stalls = monitor.loop_stalls()
            assert short_stalls.around(loop.now) and not stalls.around(loop.now)

    for step in range(10):
        in_virtual_time(scenario(step / 1000 + 1e-5))


def test_a_figure_is_kept_if_its_uncertainty_is_small_beside_it():
    found = figures([11.42, 11.42, 11.52], (11.4, 11.45))
    assert (found.ttft, found.tpot, found.late) == (approx(1.39), approx(0.1), False)


@pytest.mark.parametrize(("usual", "reported"), [(0.05, 0.28), (0.4, None), (2, 0.58)])
def test_an_uncertain_figure_is_left_out_only_if_it_may_be_typical(usual, reported):
    found = figures([10.6, 10.6, 10.7], (10.3, 10.61), usual_ttft=usual)
    assert (found.ttft, found.late) == (approx(reported), True)


def test_a_surely_slow_figure_is_not_biased_towards_the_typical():
    found = figures([11.02, 11.02, 11.1], (10.82, 11.05), usual_ttft=0.05)
    assert (found.ttft, found.late) == (approx(0.9), True)


def test_a_pause_in_mid_stream_is_kept_although_its_end_made_benchd_busy():
    found = figures([10.1, 10.11, 11.5, 11.5, 11.6], (11.48, 11.55))
    assert found.chunk_gaps == approx([0.01, 1.37, 0.1])


@pytest.mark.parametrize(
    ("spans", "pause"),
    [
        ([(11.0, 11.04)], 4.0),
        ([(10.5 + n / 3, 10.53 + n / 3) for n in range(10)], 4.0),
        ([(10.115, 10.16)], 4.0),
        ([(10.115, 10.16), (14.1, 14.125)], 3.98),
        ([(11.62, 14.125)], 1.5),
    ],
)
def test_a_pause_counts_once_wherever_benchd_stalls_in_it(spans, pause):
    gaps = figures([10.1, 10.11, 10.12, 14.12, 14.13, 14.14], *spans).chunk_gaps
    assert [gap for gap in gaps if gap > 0.011] == approx([pause]) and len(gaps) <= 5


def test_a_stall_adds_no_gap_to_a_steady_stream():
    times = [10.1 + n / 100 for n in range(10)] + [10.3] * 11 + [10.31, 10.319, 10.329]
    assert figures(times, (10.195, 10.315)).chunk_gaps == approx([0.01] * 10)


def test_a_buffered_stream_has_no_gaps():
    assert figures([10.6] * 16).chunk_gaps == []


def test_chunks_that_benchd_itself_left_waiting_are_not_a_buffered_stream():
    assert figures([10.6] * 16).buffered
    assert not figures([10.6] * 16, (10.3, 10.61)).buffered


@pytest.mark.parametrize("tpot", [0.004, 0.008, 0.02])
def test_the_monitor_sees_every_stall_in_which_two_tokens_can_arrive(tpot):
    async def scenario(phase):
        loop, monitor = asyncio.get_running_loop(), StallMonitor()
        for seconds in (0.05, tpot, tpot):
            monitor.note_tpot(seconds)
        for _ in range(100):
            monitor.request_opened()
        await asyncio.sleep(1 + phase)
        loop.now += tpot + 1e-5
        assert monitor.loop_stalls().short_stalls.around(loop.now)

    for step in range(20):
        in_virtual_time(scenario(step / 2000 + 1e-6))


def test_a_first_burst_that_took_several_reads_is_noted_since_deferring_would_hide_it():
    rest = [10.3, 10.4]
    assert figures([10.2, 10.2002, 10.2004, *rest]).began_with_burst
    assert not figures([10.2, 10.2, 10.2, *rest]).began_with_burst
    assert not figures([10.2, 10.25, *rest]).began_with_burst


def test_a_stall_in_which_the_socket_filled_makes_even_the_kernels_time_uncertain():
    assert not figures([10.12, 10.6], (10.3, 10.61)).late
    found = figures([10.12, 10.6], (10.3, 10.61), backlog_from=10.4)
    assert (found.ttft, found.tpot, found.duration, found.late) == (approx(0.1), None, None, True)


def test_a_last_token_read_together_with_the_end_may_be_earlier_by_the_usual_time_between():
    recent, times = RecentFigures(), [10.1, 10.35, 10.6]
    assert figures(times, (10.4, 10.61), recent=recent).tpot == approx(0.25)
    figures(times, ended=10.62, recent=recent)
    assert figures(times, recent=recent).tpot == approx(0.25)
    assert figures(times, (10.4, 10.61), recent=recent).tpot == approx(0.245)
