"""The one function that gives a probe's state, and the page and the gauge that show its answer."""

import random
import re
from pathlib import Path

import pytest

from benchd.alarm.status import SignalStatus
from benchd.config.probe import ProbeConfig
from benchd.core.events import Skipped
from benchd.core.record import Outcome, SkipReason
from benchd.daemon.probe_state import STATES, RecentRequests, RequestHistory, probe_state
from tests.daemons import probed
from tests.helpers import eventually, record, total
from tests.scripted import page

GOOD, SLOW = record(good=True), record(good=False)
ERROR = record(outcome=Outcome.SERVER_ERROR, good=False)
CANCELLED = record(outcome=Outcome.CANCELLED)
LEARNED, LEARNING = SignalStatus(learning=False), SignalStatus(learning=True)
BLIND, IN_ALARM = SignalStatus(learning=False, blind=True), SignalStatus(learning=False, alarm=True)


def skipped(reason):
    return Skipped(time=0, target="t", probe="p", reason=SkipReason(reason), count=1)


class Timeline:
    """A probe that has a baseline, and has a request due every `interval` seconds."""

    def __init__(self, interval=2.0, **probe):
        self.probe = ProbeConfig(**probe or {"interval": interval})
        self.interval, self.now, self.history = interval, 0.0, RequestHistory(0.0)

    def state(self, after=0.0):
        return probe_state(
            self.probe, False, self.history.recent(self.now + after), {"ttft": LEARNED}
        )

    def play(self, entries):
        """Returns the state after each entry."""
        states = []
        for entry in entries:
            self.now += self.interval
            self.history.request_due(self.now)
            self.history.add(entry, self.now)
            states.append(self.state())
        return states


def at_random(share, bad, count):
    rng = random.Random(1)
    return [bad if rng.random() < share else GOOD for _ in range(count)]


OK = RecentRequests(failed=(False,))


@pytest.mark.parametrize(
    ("state", "recent", "signals"),
    [
        ("starting", RecentRequests(), [LEARNED]),
        ("learning", OK, [LEARNING, LEARNING]),
        ("ok", OK, [LEARNED, LEARNING]),
        ("ok", OK, []),
        ("down", RecentRequests(failed=(True,)), [LEARNING]),
        ("down", RecentRequests(failed=(False, True, True, True)), [IN_ALARM]),
        ("regressed", OK._replace(miss_share=1), [LEARNED, IN_ALARM]),
        ("silent", OK, [BLIND]),
        ("silent", OK, [LEARNED, BLIND]),
        ("ok", OK, [LEARNED, LEARNED, BLIND]),
        ("regressed", OK, [LEARNED, LEARNED, IN_ALARM]),
        ("silent", OK._replace(seconds_since_result=75), [IN_ALARM]),
        ("failing", RecentRequests(failed=(True, True, False)), [LEARNING]),
        ("failing", RecentRequests(backing_off=True), [LEARNING]),
    ],
)
def test_the_first_state_that_fits(state, recent, signals):
    signals = dict(zip(("ttft", "tpot", "prefill"), signals, strict=False))
    assert probe_state(ProbeConfig(), False, recent, signals) == state
    assert probe_state(ProbeConfig(), True, recent, signals) == "paused"


@pytest.mark.parametrize("miss", [SLOW, skipped("in_flight_cap"), skipped("backoff")])
@pytest.mark.parametrize("interval", [0.1, 2, 30])
def test_a_good_share_under_the_limit_is_failing(miss, interval):
    states = Timeline(interval).play([*[GOOD] * 4, miss] * 1000)
    assert set(states[60:]) == {"failing"}


@pytest.mark.parametrize("interval", [0.1, 2, 60, 3600])
def test_a_few_percent_of_misses_do_not_flap(interval):
    states = Timeline(interval).play(at_random(0.03, SLOW, 4000))
    # A probe that sends rarely is judged on 60 requests, in which misses do cluster by chance.
    assert states.count("ok") >= (4000 if interval <= 2 else 3980)


def test_steady_errors_above_five_percent_are_failing_even_if_they_are_far_apart():
    assert set(Timeline().play([ERROR, *[GOOD] * 17] * 100)[1:]) == {"failing"}


def test_bursts_of_misses_are_failing_between_the_bursts_too():
    minute = [SLOW] * 120 + [GOOD] * 480
    assert set(Timeline(0.1).play(minute * 10)[60:]) == {"failing"}


@pytest.mark.parametrize("bad", [SLOW, ERROR])
def test_it_recovers_two_minutes_after_an_outage_and_stays_recovered(bad):
    timeline = Timeline()
    timeline.play([bad] * 900)
    states = timeline.play([GOOD] * 60)
    assert (states[0], states[-1]) == ("failing", "ok")
    assert set(timeline.play([bad, *[GOOD] * 49] * 10)) == {"ok"}


def test_a_probe_that_sends_rarely_fails_at_its_second_miss():
    states = Timeline(3600).play([GOOD, SLOW, SLOW, GOOD])
    assert states == ["ok", "ok", "failing", "ok"]


@pytest.mark.parametrize("entry", [CANCELLED, skipped("late"), skipped("resources")])
def test_what_benchd_itself_drops_is_not_held_against_the_server(entry):
    assert set(Timeline().play([GOOD, entry] * 200)) == {"ok"}


@pytest.mark.parametrize("probe", [{"timeout": 3600.0}, {"stages": "1:1m"}])
def test_three_minutes_without_a_result_are_silent_whatever_the_timeout_or_schedule(probe):
    timeline = Timeline(**probe)
    timeline.play([GOOD])
    assert timeline.state(after=600) == "ok"  # nothing was due
    timeline.history.request_due(timeline.now)
    assert (timeline.state(after=179), timeline.state(after=181)) == ("ok", "silent")


def test_the_recording_rule_maps_every_state():
    rules = (Path(__file__).parents[1] / "deploy/rules/recording.yaml").read_text()
    assert set(re.findall(r'benchd_probe_state{state="(\w+)"}', rules)) == set(STATES)


async def test_the_page_and_the_gauge_agree(daemon, server):
    async def shows(**expected):
        async def is_shown():
            return {p["target"]: p["state"] for p in (await live.status())["probes"]} == expected

        await eventually(is_shown)
        text = await live.page()
        for target, current in expected.items():
            gauge = {s: total(text, "benchd_probe_state", target=target, state=s) for s in STATES}
            assert gauge == {state: int(state == current) for state in STATES}

    strict = probed("strict", server.url, interval="20ms", slo={"ttft": "1us"})
    async with daemon(targets=[probed("t", server.url), strict]) as live:
        await shows(t="learning", strict="failing")
        server.answer = page({}, 500)
        await live.order("/api/pause", target="strict")
        await shows(t="down", strict="paused")
        await live.reload(targets=[strict])
        assert await live.value("probe_state", target="t") is None
