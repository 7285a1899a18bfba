"""The one function that gives a probe's state, and the page and the gauge that show its answer."""

import itertools
import random
import re
from pathlib import Path

import pytest

from benchd.alarm.active_alarm import Alarm
from benchd.alarm.status import SignalStatus
from benchd.backends.dialect import Server
from benchd.config.probe import ProbeConfig
from benchd.config.probe_sections import Slo
from benchd.core.events import AlarmSettings, Skipped
from benchd.core.record import Outcome, SkipReason
from benchd.core.request import Request
from benchd.daemon.pauses import ProbePause
from benchd.daemon.probe_memory import ProbeMemory
from benchd.daemon.probe_state import STATES, Observed, probe_state
from benchd.daemon.request_history import FailedRequest, RecentRequests, RequestHistory, Share
from benchd.daemon.slow_burn import SlowBurn
from benchd.daemon.usual_wait import UsualWait
from benchd.load.short_output import ShortOutputCheck
from benchd.load.target import NO_ACTIVITY, Activity
from tests.daemons import QUICK, probed
from tests.helpers import eventually, record, total
from tests.scripted import Answer, chat, fine, page, sse, usage

GOOD, SLOW = record(good=True, ttft_seconds=0.1), record(good=False, ttft_seconds=0.75)
ERROR = record(outcome=Outcome.SERVER_ERROR, good=False, error="HTTP 500")
WRONG = record(outcome=Outcome.WRONG_OUTPUT, good=False, error="expected Paris")
TIMEOUT = record(outcome=Outcome.TIMEOUT, good=False, duration_seconds=60.0)
CANCELLED = record(outcome=Outcome.CANCELLED)
LEARNED, LEARNING = SignalStatus(learning=False), SignalStatus(learning=True)
BLIND = SignalStatus(learning=False, blind=True)
IN_ALARM = SignalStatus(learning=False, alarm=Alarm(raised_at=0, onset=0, ratio=2))


def skipped(reason):
    return Skipped(time=0, target="t", probe="p", reason=SkipReason(reason), count=1)


class Timeline:
    """A probe that has a baseline, and has a request due every `interval` seconds."""

    def __init__(self, interval=2.0, **probe):
        self.probe = ProbeConfig(**probe if "stages" in probe else {"interval": interval, **probe})
        self.interval, self.now, self.slow_burn = interval, 0.0, SlowBurn()
        self.history = RequestHistory(self.probe, self.slow_burn, 0.0)

    def assess(self, after=0.0, activity=NO_ACTIVITY):
        recent = self.history.recent(self.now + after, activity)
        return probe_state(self.probe, Observed(recent, {"ttft": LEARNED}, None, self.slow_burn))

    def state(self, after=0.0, activity=NO_ACTIVITY):
        return self.assess(after, activity).state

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
FAILED = RecentRequests(last_failure=FailedRequest(Outcome.TIMEOUT, None))


@pytest.mark.parametrize(
    ("state", "recent", "signals"),
    [
        ("starting", RecentRequests(), [LEARNED]),
        ("learning", OK, [LEARNING, LEARNING]),
        ("ok", OK, [LEARNED, LEARNING]),
        ("ok", OK, []),
        ("down", FAILED._replace(failed=(True,), errors_in_a_row=1), [LEARNING]),
        ("down", FAILED._replace(failed=(False, True, True, True), errors_in_a_row=3), [IN_ALARM]),
        ("regressed", OK._replace(misses=Share(9, 9, True)), [LEARNED, IN_ALARM]),
        ("stalled", OK._replace(expected_wait=1, seconds_unanswered=11), [IN_ALARM]),
        ("starting", RecentRequests(), [IN_ALARM]),
        ("silent", OK, [BLIND]),
        ("silent", OK, [LEARNED, BLIND]),
        ("ok", OK, [LEARNED, LEARNED, BLIND]),
        ("regressed", OK, [LEARNED, LEARNED, IN_ALARM]),
        ("silent", OK._replace(seconds_since_result=75), [IN_ALARM]),
        ("failing", FAILED._replace(failed=(True, True, False)), [LEARNING]),
        ("failing", RecentRequests(backing_off=True), [LEARNING]),
    ],
)
def test_the_first_state_that_fits(state, recent, signals):
    signals = dict(zip(("ttft", "tpot", "prefill"), signals, strict=False))
    assert probe_state(ProbeConfig(), Observed(recent, signals)).state == state
    assert probe_state(ProbeConfig(), Observed(recent, signals, ProbePause(None))).state == "paused"


@pytest.mark.parametrize("miss", [SLOW, skipped("in_flight_cap"), skipped("backoff")])
@pytest.mark.parametrize("interval", [0.1, 2, 30])
def test_a_good_share_under_the_limit_is_failing(miss, interval):
    states = Timeline(interval).play([*[GOOD] * 4, miss] * 1000)
    assert set(states[60:]) == {"failing"}


@pytest.mark.parametrize("interval", [0.1, 2, 60, 3600])
def test_a_few_percent_of_misses_do_not_flap(interval):
    states = Timeline(interval, objective=0.95).play(at_random(0.03, SLOW, 4000))
    # A probe that sends rarely fails at two misses in a row, which do come by chance.
    assert states.count("ok") >= (4000 if interval <= 60 else 3990)
    states = Timeline(interval).play(at_random(0.03, SLOW, 4000))
    changes = sum(before != after for before, after in itertools.pairwise(states))
    assert changes <= (1 if interval <= 2 else 5)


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


def test_a_hang_is_stalled_long_before_its_timeout_and_until_it_is_down():
    timeline = Timeline()
    timeline.play([GOOD] * 50)
    waiting = Activity(open_since=timeline.now)
    assert timeline.state(9, waiting) == "ok"
    assert timeline.assess(20, waiting)[:2] == (
        "stalled",
        "no reply for 20 s; one was expected within 100 ms",
    )
    timeline.interval = 60
    assert timeline.play([TIMEOUT]) == ["stalled"]
    assert timeline.assess().problems[0].severity is None  # it is a single failure so far
    assert timeline.assess(5, Activity(timeline.now)).reason.startswith("no reply for 1 min 5 s")
    assert timeline.play([TIMEOUT] * 2) == ["stalled", "down"]
    assert timeline.assess().problems[0].seconds == 180
    assert timeline.play([GOOD]) == ["failing"]


def test_what_is_overdue_depends_on_the_probe():
    slow = Timeline(timeout=3600.0)
    slow.play([record(good=True, duration_seconds=100.0)])
    assert [slow.state(s, Activity(slow.now)) for s in (499, 501)] == ["ok", "stalled"]
    new = Timeline(timeout=3600.0)
    assert [new.state(s, Activity(0.0)) for s in (179, 181)] == ["starting", "stalled"]


@pytest.mark.parametrize("open_requests", [1, 20])
def test_one_freeze_does_not_hide_the_next_but_a_slow_server_is_learned(open_requests):
    def late(seconds):
        return record(good=True, ttft_seconds=seconds, duration_seconds=seconds)

    timeline = Timeline(0.1)
    timeline.play([*[GOOD] * 20, *[late(40)] * open_requests, *[GOOD] * 3])
    assert timeline.state(11, Activity(timeline.now)) == "stalled"
    timeline.interval = 41
    timeline.play([late(40)] * 2)
    assert timeline.state(45, Activity(timeline.now)) == "ok"
    timeline.play([TIMEOUT])  # which is sooner than five times the wait
    assert timeline.state(1, Activity(timeline.now)) == "stalled"


def test_a_long_request_of_a_mixed_workload_gets_its_time_and_a_short_one_does_not():
    wait, short, long = UsualWait(), Request("Hi", 10), Request("Hi", 5000)
    wait.add(0.5, short.size(False), 0, 1)
    assert wait.expected(long.size(False)) > 200 > 1 > wait.expected(long.size(True))
    wait.add(240, long.size(False), 1, 241)
    assert wait.expected(short.size(False)) == pytest.approx(0.5)
    first = Timeline(timeout=900.0, stream=False)
    assert first.state(420, Activity(0.0)) == "starting"


def test_errors_are_not_hidden_behind_the_signals_that_they_blind():
    recent = FAILED._replace(failed=(False, True, True), errors_in_a_row=2)
    assert probe_state(ProbeConfig(), Observed(recent, {"ttft": BLIND})).state == "failing"


def test_a_long_reply_is_stalled_only_once_its_output_stops():
    timeline = Timeline(timeout=3600.0)
    timeline.play([GOOD])
    timeline.history.request_due(timeline.now)
    streaming = Activity(timeline.now, last_output_at=timeline.now + 300)
    assert [timeline.state(s, streaming) for s in (301, 311)] == ["ok", "stalled"]


def test_one_lost_request_among_answered_ones_is_no_stall():
    timeline = Timeline()
    timeline.play([GOOD] * 30)
    assert timeline.state(1, Activity(open_since=2.0)) == "ok"


def test_a_missed_slo_is_failing_with_the_bound_and_the_good_share():
    timeline = Timeline(slo=Slo(ttft=0.5))
    assert timeline.play([SLOW] * 3) == ["ok", "ok", "failing"]
    timeline.play([GOOD, *[SLOW] * 6])
    assert timeline.assess().reason == (
        "10.0% of the last 10 requests were good, against an objective of 99%; "
        "the SLO bounds TTFT at 500 ms, and the last miss was 750 ms"
    )


def problem_kinds(timeline, entries):
    for entry in entries:
        timeline.play([entry])
        yield {each.kind: each.severity for each in timeline.assess().problems}


@pytest.mark.parametrize("interval", [0.5, 2, 30])
def test_a_steady_few_percent_of_failures_are_a_warning_within_eight_hours(interval):
    timeline, requests = Timeline(interval), int(8 * 3600 / max(interval, 2))
    warned = ["slow_burn" in k for k in problem_kinds(timeline, at_random(0.045, ERROR, requests))]
    assert all(warned[warned.index(True) :]) and timeline.state() == "failing"
    assert timeline.assess().problems[-1].severity == "warning"
    timeline.play([GOOD] * int(max(3600 / interval, 500)))
    assert timeline.state() == "ok"


@pytest.mark.parametrize(("objective", "share"), [(0.9, 0.045), (0.99, 0.004)])
def test_misses_within_the_objective_are_never_a_warning(objective, share):
    states = Timeline(objective=objective).play(at_random(share, SLOW, 14_400))
    assert set(states) == {"ok"}


def test_a_strict_objective_notices_what_the_default_allows():
    assert Timeline(objective=0.999).play(at_random(0.004, SLOW, 14_400))[-1] == "failing"


def test_a_long_outage_leaves_no_warning_behind():
    timeline = Timeline()
    timeline.play([ERROR] * 5400)
    assert set(timeline.play([GOOD] * 3000)[60:]) == {"ok"}


def test_three_wrong_answers_in_a_quarter_of_an_hour_are_critical():
    timeline = Timeline()
    kinds = list(problem_kinds(timeline, [*[GOOD] * 99, WRONG] * 3))
    assert (kinds[-2], kinds[-1]) == ({}, {"wrong_output": "critical"})
    assert timeline.assess().reason.endswith("in 15 min; the last: expected Paris")
    assert timeline.play([GOOD] * 260)[-1] == "ok"


def test_a_warning_does_not_hide_a_critical_problem():
    timeline = Timeline()
    timeline.play([SLOW] * 20)
    observed = Observed(timeline.history.recent(timeline.now), {"ttft": IN_ALARM})
    problems = probe_state(timeline.probe, observed).problems
    assert [(p.kind, p.severity) for p in problems] == [
        ("regression", "warning"),
        ("slo", "critical"),
    ]


@pytest.mark.parametrize(("interval", "overdue_after"), [(2, 3600), (600, 120 * 600)])
def test_learning_is_overdue_after_six_periods_with_replies(interval, overdue_after):
    memory, settings = ProbeMemory(), AlarmSettings()
    assert not memory.note_learning(True, 1e6, 1e9, settings)  # an outage does not count
    times = range(0, 2 * overdue_after, interval)
    first = next(t for t in times if memory.note_learning(True, 0, 1e9 + t, settings))
    assert first == pytest.approx(overdue_after, rel=0.02)
    observed = Observed(OK, {"ttft": LEARNING}, is_learning_overdue=True)
    state, reason, [problem] = probe_state(ProbeConfig(), observed)
    assert (state, problem.severity) == ("silent", "warning") and "no latency baseline" in reason
    assert not memory.note_learning(False, 0, 2e9, settings)
    assert not memory.note_learning(True, 0, 2e9, settings)


@pytest.mark.parametrize(
    ("backend", "probe", "fields", "wrong"),
    [
        ("vllm", {}, {}, [True] * 3),
        ("llamacpp", {"extra": {"temperature": 0}}, {"output_tokens": 7}, [True] * 3),
        ("llamacpp", {}, {"output_tokens": 8}, [False] * 3),
        ("vllm", {"extra": {"stop": ["."]}}, {}, [False] * 3),
        ("vllm", {"extra": {"ignore_eos": None}}, {}, [False] * 3),
        ("vllm", {}, {"token_source": "chunks"}, [False] * 3),
        ("openai", {}, {}, [False, False, True]),
        ("openai", {}, {"output_tokens": 2}, [False] * 3),
        ("openai", {"prompt": "Yes or no?"}, {}, [False] * 3),
        ("tgi", {}, {}, [False] * 3),
    ],
)
def test_which_short_outputs_are_wrong(backend, probe, fields, wrong):
    check, server = ShortOutputCheck(ProbeConfig(**probe)), Server(backend, "m")
    short = record(**{"output_tokens": 1, "token_source": "server"} | fields)
    assert [bool(check.fault(server, Request("", 16), short, [64])) for _ in wrong] == wrong
    assert not check.fault(server, Request("", 16, force_length=False), short, [64])


def test_without_token_counts_only_a_run_of_tiny_answers_is_wrong():
    check, uncounted = ShortOutputCheck(ProbeConfig()), record()
    answers = [[3], [3], [1, 1], [3], [3], [3], [16]]
    faults = [check.fault(Server("vllm", "m"), Request("", 16), uncounted, a) for a in answers]
    wrong = "the server returned 3 characters where 16 tokens were forced"
    assert faults == [*[None] * 5, wrong, None]


async def test_one_token_where_sixteen_were_forced_is_not_ok(daemon, server):
    server.answer = Answer(sse(chat("a", "stop"), usage(64, 1), "[DONE]"))
    async with daemon(targets=[probed("t", server.url)]) as live:
        await live.sees("wrong_output")
        assert await live.value("probe_state", state="down") == 1
        [failure] = (await live.status())["failures"]
        assert failure["error"] == "the server returned 1 token where 16 were forced"


@pytest.mark.parametrize("before_the_hang", [b"", sse(chat("a"))])
async def test_only_the_probe_that_hangs_is_stalled(daemon, server, before_the_hang, caplog):
    hang = Answer(before_the_hang, then="hang")
    probes = [{"name": f"{n}", "interval": "20ms", "output_tokens": n} for n in (8, 9)]
    targets = [{"name": "t", "url": server.url, "probes": probes}]
    tuning = QUICK._replace(stalled_after=0.5, check_states_every=0.02)
    async with daemon({"tuning": tuning}, targets=targets) as live:
        await live.sees("ok", probe="9")
        server.answer = lambda request: hang if request.body["max_tokens"] == 9 else fine(request)
        await live.reaches(1, "probe_state", probe="9", state="stalled")
        assert await live.value("probe_state", probe="8", state="learning") == 1
        assert await live.value("requests_total", outcome="timeout") == 0
        await eventually(lambda: "t/9 is stalled: no reply for" in caplog.text)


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
        assert await live.value("objective_ratio", target="t") == 0.99
        assert await live.value("objective_ratio", target="strict") is None
        await live.reload(targets=[strict])
        assert await live.value("probe_state", target="t") is None
