"""The alarm and the probe's state, for conversations and for prompts that should be warm."""

import math
import random
from logging import WARNING

import pytest
from msgspec.structs import replace
from pytest import approx

from benchd.alarm.detector import RegressionDetector
from benchd.alarm.diagnosis import diagnose
from benchd.alarm.floats import floats
from benchd.alarm.replay import replay
from benchd.alarm.shift import find_step
from benchd.alarm.sizes import learn_size_costs
from benchd.alarm.status import signal_statuses
from benchd.alarm.thresholds import Thresholds
from benchd.config.probe import ProbeConfig
from benchd.core.events import AlarmSettings, BaselineAccepted, ConversationEnded
from benchd.core.record import Outcome, Record
from benchd.daemon.probe_state import Observed, probe_state
from benchd.daemon.request_history import RecentRequests
from benchd.daemon.state import State, decode_state, encode_state
from benchd.daemon.transitions import TransitionLogger
from benchd.results.records_file import RecordsReader
from tests.conversing import Server, conversations
from tests.on_call import GOOD, OnCall, target
from tests.scenarios import MONDAY, paced, step
from tests.scripted import DATA
from tests.test_probe_state import ERROR, Timeline

PROBE, AT = ProbeConfig(name="p", turns=4), 1800
LOST_AFFINITY_AT = {"short-turns": 1798891461, "long-turns": 1798891881}
WORKLOADS = [{}, {"spread": 1.0}, {"stream": False}]


def causes(alarms):
    return {alarm.signal: alarm.cause for alarm in alarms}


def without_counts(entries):
    return [replace(e, cached_tokens=None) if isinstance(e, Record) else e for e in entries]


def recorded(name):
    return list(RecordsReader(DATA / f"router/{name}.jsonl.gz"))


def assessed(detector, probe=PROBE):
    signals = signal_statuses(detector, "t", probe, AlarmSettings())
    return probe_state(probe, Observed(RecentRequests(failed=(False,)), signals))


@pytest.mark.parametrize(
    ("name", "signals"),
    [("short-turns", {"uncached"}), ("long-turns", {"uncached", "later_turn_ttft"})],
)
def test_a_real_router_that_lost_affinity(name, signals):
    """This llama.cpp prefills 64 tokens or more so much faster that short turns do not slow."""
    alarms = replay(recorded(name))
    assert causes(alarms) == dict.fromkeys(signals, "cold_cache")
    for alarm in alarms:
        assert 0 < alarm.raised_at - LOST_AFFINITY_AT[name] < 60 and alarm.cleared_at is None
        [share] = [line for line in alarm.evidence if "prefix cache" in line]
        assert share.endswith(("37%, usually 56%", "36%, usually 58%"))


def test_a_real_router_that_lost_affinity_is_known_without_counts():
    [alarm] = replay(without_counts(recorded("long-turns")))
    assert (alarm.signal, alarm.cause) == ("later_turn_ttft", "cold_cache")
    assert alarm.evidence[-1] == "the typical latency of first turns: 307 ms, usually 328 ms"


@pytest.mark.parametrize("has_counts", [True, False])
def test_a_real_busy_host_is_not_a_cold_cache(has_counts):
    entries = recorded("busy-host")
    alarms = replay(entries if has_counts else without_counts(entries))
    assert {alarm.cause for alarm in alarms} == {"contention"}


@pytest.mark.parametrize("workload", WORKLOADS, ids=str)
@pytest.mark.parametrize("counts", [True, False])
@pytest.mark.parametrize("server", [Server(cold_share=0.5), Server(round_robin=True)], ids=range(2))
def test_lost_affinity_is_a_cold_cache(workload, counts, server):
    alarms = replay(conversations(1, AT + 900, server, counts=counts, **workload))
    slowed = "later_turn_ttft" if workload.get("stream", True) else "later_turn_duration"
    assert causes(alarms) == dict.fromkeys([slowed, *["uncached"] * counts], "cold_cache")
    assert all(alarm.raised_at > MONDAY + AT for alarm in alarms)


@pytest.mark.parametrize("workload", WORKLOADS, ids=str)
@pytest.mark.parametrize("counts", [True, False])
@pytest.mark.parametrize("server", [Server(prefill=2), Server(wait=0.2)], ids=range(2))
def test_a_plain_slowdown_is_not_a_cold_cache(workload, counts, server):
    alarms = replay(conversations(2, AT + 900, server, counts=counts, **workload))
    assert alarms and "cold_cache" not in causes(alarms).values()


def test_a_server_that_slows_and_stops_counting_has_no_latency_blamed_on_its_cache():
    entries = list(conversations(2, AT + 900, Server(prefill=2)))
    later = without_counts(each for each in entries if each.time > MONDAY + AT)
    alarms = replay(entries[: -len(later)] + later)
    assert causes(alarms)["later_turn_ttft"] == "unknown"
    [of_counts] = [alarm for alarm in alarms if alarm.signal == "uncached"]
    assert "no longer count cached tokens" in of_counts.evidence[-1]
    assert of_counts.cause == "no_cache_counts"


def test_a_server_that_only_stops_counting_is_not_said_to_be_cold():
    entries = list(conversations(2, AT + 600))
    later = without_counts(each for each in entries if each.time > MONDAY + AT)
    [alarm] = replay(entries[: -len(later)] + later, detector := RegressionDetector())
    assert alarm.cause == "no_cache_counts" and "0%" not in str(alarm.evidence)
    assert assessed(detector).reason.startswith("Uncached input may be ×")


@pytest.mark.parametrize("at", range(AT, AT + 6, 2))
def test_a_cold_caches_ratio_is_that_of_all_turns(at):
    """Turn 2 prefills 436 tokens and turn 3 prefills 670, in place of 202."""
    detector, mean = RegressionDetector(), math.sqrt(436 * 670) / 202
    entries = conversations(1, AT + 1200, Server(cold_share=1), at, turns=(3, 3))
    ratios = []
    for entry in entries:
        detector.add(replace(entry, time=MONDAY + 4 * (entry.time - MONDAY)))  # 3 turns a block
        uncached = detector.signals_of("t", "p").get("uncached")
        if uncached and (alarm := uncached[0].alarm):
            ratios += [alarm.ratio, alarm.peak_ratio]
    assert (min(ratios), max(ratios)) == (approx(mean, rel=0.09), approx(mean, rel=0.09))
    assert ratios[-2:] == approx([mean, mean], rel=0.02)


def test_a_cold_cache_cites_only_what_moved():
    healthy = {"ttft": 0.05, "cached": 0.64, "repeated_share": 1.01, "hit_ratio": 0.5}
    current = {"ttft": 0.09, "cached": 0.31, "repeated_share": 0.99, "hit_ratio": 0.49}
    for signal in ("later_turn_ttft", "uncached"):
        cause, [line] = diagnose(signal, healthy, current, 1.8, after_change=False)
        assert cause == "cold_cache" and line.endswith("31%, usually 64%")


def test_first_turns_of_many_lengths_show_a_slowdown_promptly():
    alarms = replay(conversations(3, AT + 300, Server(prefill=1.4), spread=1.0))
    [alarm] = [each for each in alarms if each.signal == "first_turn_ttft"]
    assert alarm.ratio == approx(1.4, rel=0.1)


@pytest.mark.parametrize(
    ("normal_blocks", "is_found"), [(0, True), (2, True), (4, False), (20, False)]
)
def test_a_slowdown_that_is_over_begins_no_alarm(normal_blocks, is_found):
    thresholds = Thresholds(limits={8: 0.9, 128: 0.3}, sigmas=floats([0.3]))
    excess = [0.5] * (128 - normal_blocks) + [0.0] * normal_blocks
    assert bool(find_step(excess, thresholds, True, 0, 1.0)) == is_found


@pytest.mark.parametrize("workload", [{"spread": 1.0}, {"turns": (200, 400)}], ids=str)
def test_the_mix_of_turns_raises_no_alarm_and_hides_no_change(workload):
    assert replay(conversations(3, 7200, Server(context_turns=3), 3600, **workload)) == []
    slower = Server(context_turns=3, prefill=1.4)
    alarms = replay(conversations(3, AT + 600, slower, **workload))
    [alarm] = [each for each in alarms if each.signal == "later_turn_ttft"]
    assert alarm.ratio == approx(1.4, rel=0.1)


def test_size_costs_extend_to_sizes_that_were_not_learned():
    rng = random.Random(1)

    def seconds(tokens, new):
        return 0.02 + 1e-5 * tokens + 4e-4 * new

    sizes = [(0, rng.randint(300, 6000), rng.randint(20, 300), 0) for _ in range(300)]
    costs = learn_size_costs([(math.log(seconds(*s[1:3])) + rng.gauss(0, 0.1), s) for s in sizes])
    ratio = math.exp(costs.cost((0, 20_000, 900, 0)) - costs.cost((0, 300, 20, 0)))
    assert ratio == approx(seconds(20_000, 900) / seconds(300, 20), rel=0.1)


@pytest.mark.parametrize("warm", [{"warm_system": True}, {"prefix_tokens": 500}], ids=str)
@pytest.mark.parametrize(("cold_share", "slowdown"), [(1, 2), (0.5, 2), (0.5, 1), (0, 1)])
def test_a_warm_prefix_that_goes_cold(warm, cold_share, slowdown):
    rng = random.Random(4)

    def served(record):
        if record.time > MONDAY + AT and rng.random() < cold_share:
            return replace(record, ttft_seconds=slowdown * record.ttft_seconds)
        return replace(record, cached_tokens=496)

    alarms = replay(map(served, paced(rng, AT + 900, input_tokens=1000, **warm)))
    signals = ["uncached"] * (cold_share > 0) + ["ttft"] * (slowdown > 1)
    assert causes(alarms) == dict.fromkeys(signals, "cold_cache")
    assert all(alarm.severity == "warning" for alarm in alarms if alarm.signal == "uncached")


def test_a_warm_prefix_on_a_server_without_counts_is_not_guessed_at():
    records = paced(random.Random(5), AT + 600, step(AT, 2), input_tokens=900, warm_system=True)
    [alarm] = replay(records)
    assert alarm.cause == "unknown" and "cold cache is not ruled out" in alarm.evidence[-1]


@pytest.mark.parametrize("at", [0, AT])
@pytest.mark.parametrize("stream", [True, False])
def test_conversations_that_end_after_one_turn_are_not_healthy(at, stream):
    detector, probe = RegressionDetector(), replace(PROBE, stream=stream)
    replay(conversations(6, AT + 200, Server(context_turns=1), at, stream=stream), detector)
    state, reason, _ = assessed(detector, probe)
    assert state == "silent" and "no later turn" in reason


@pytest.mark.parametrize("workload", [{"think": 600}, {"turns": (150, 150)}], ids=str)
def test_a_rare_kind_of_turn_is_not_blind(workload):
    detector, states = RegressionDetector(), set()
    for entry in conversations(7, 40_000 if "think" in workload else 3000, **workload):
        assert detector.add(entry) == []
        states.add(assessed(detector).state)
    assert states <= {"learning", "ok"}


def test_a_failure_before_the_first_conversation_leaves_no_signal_behind():
    unsent = Record(time=MONDAY, target="t", probe="p", outcome=Outcome.UNREACHABLE)
    replay([unsent, *conversations(8, AT)], detector := RegressionDetector())
    assert list(signal_statuses(detector, "t", PROBE, AlarmSettings())) == [
        *("first_turn_ttft", "first_turn_tpot", "later_turn_ttft", "later_turn_tpot", "uncached")
    ]
    assert assessed(detector).state == "ok"


def test_the_state_is_stored_whole_and_an_alarm_can_be_accepted():
    unbroken, restored = State(), State()
    entries = list(conversations(9, AT + 1500, Server(round_robin=True), spread=0.3))
    entries.insert(-300, BaselineAccepted(time=entries[-300].time, target="t", probe="p"))
    events = []
    for number, entry in enumerate(entries):
        if number % 53 == 0:
            restored = decode_state(b"".join(encode_state(restored)))
            assert restored == unbroken
        events += (expected := unbroken.detector.add(entry))
        assert restored.detector.add(entry) == expected
    endings = {event.signal: event.ending for event in events if event.name == "alarm_cleared"}
    assert endings == {"later_turn_ttft": "accepted", "uncached": "accepted"}
    assert assessed(restored.detector).state == "ok"
    assert restored.detector.targets["t"].probes["p"].last_turns == {}


@pytest.mark.parametrize(
    ("outcome", "apart"), [(Outcome.UNREACHABLE, 300), (Outcome.TIMEOUT, 300), (Outcome.OK, 0)]
)
def test_two_users_turns_without_a_value_do_not_make_the_next_think_time_silent(outcome, apart):
    entries = list(conversations(7, AT))
    first = entries[0]
    lost = replace(first, time=MONDAY + AT + 600, turn=2, outcome=outcome, late=True)
    lost = replace(lost, ttft_seconds=None, tpot_seconds=None)
    entries += [lost, replace(lost, time=lost.time + apart), replace(first, time=lost.time + 310)]
    replay(entries, detector := RegressionDetector())
    assert assessed(detector).state == "ok"


def shortening(entries):
    """The last one, and whether there ever was one."""
    detector, seen = RegressionDetector(), []
    for entry in entries:
        detector.add(entry)
        seen.append(detector.shortening("t", "p"))
    return seen[-1], any(seen)


def test_a_context_that_shrinks_is_a_warning_until_it_is_accepted_or_grows():
    entries = list(conversations(1, AT + 400, Server(context_turns=2), turns=(6, 6)))
    replay(entries, detector := RegressionDetector())
    restored = decode_state(b"".join(encode_state(State(detector)))).detector
    observed = Observed(
        RecentRequests(failed=(False,)), {}, shortening=restored.shortening("t", "p")
    )
    state, reason, [problem] = probe_state(PROBE, observed)
    assert (state, problem.severity) == ("failing", "warning")
    assert "16 of the last 16 conversations" in reason and "within 2 turns, which 0% did" in reason

    def then(server):
        more = conversations(2, 400, server, 0, turns=(6, 6))
        return [replace(each, time=each.time + AT + 420) for each in more]

    accepted = BaselineAccepted(time=entries[-1].time, target="t", probe="p")
    assert shortening([*entries, accepted, *then(Server(context_turns=2))]) == (None, True)
    assert shortening([*entries, *then(Server())]) == (None, True)


@pytest.mark.parametrize("limit", [2, 5, 7])
def test_conversations_that_always_met_the_context_are_healthy_until_it_shrinks(limit):
    entries = list(conversations(limit, 10_000, Server(context_turns=limit), 0))
    assert shortening(entries) == (None, False)
    shorter = conversations(1, 600, Server(context_turns=limit // 2), 0)
    found, _ = shortening(entries + [replace(e, time=e.time + 10_020) for e in shorter])
    assert found.turns == limit // 2


class Logged(OnCall):
    """Keeps the warnings that the daemon would log."""

    def __init__(self):
        super().__init__(replace(target("llm"), probes=(PROBE,)))
        self.transitions, self.warnings = TransitionLogger(), []

    def _request(self, target, probe, health, answer):
        entry = replace(answer(self.now), target=target.name, probe=probe.name)
        super()._request(target, probe, health, entry)
        lines = self.transitions.lines(entry, self.now)
        self.warnings += [line for level, line in lines if level == WARNING]

    async def _check(self):
        self.warnings += self.transitions.warnings_about(*self.statuses(), self.now)


def turn_at(now, record=GOOD):
    return replace(record, session="s", turn=1 + now // 2 % 2)


async def test_later_turns_that_all_fail_are_errors_and_are_logged():
    call = Logged()
    await call.run(15, turn_at)
    await call.run(5, lambda now: turn_at(now, ERROR if now // 2 % 2 else GOOD))
    [status] = call.statuses()
    assert (status.state, status.problems[0].kind) == ("failing", "errors")
    assert "blind" in [problem.kind for problem in status.problems]
    assert all(problem.reason.endswith("HTTP 500") for problem in status.problems)
    assert [line.split(":")[0] for line in call.warnings] == ["llm/p is failing", "llm/p is silent"]


async def test_incomplete_answers_are_logged_once():
    call = Logged()
    await call.run(5, lambda now: turn_at(now, replace(GOOD, good=False, incomplete=True)))
    [warning] = call.warnings
    assert "Raise output_tokens" in warning


async def test_an_outage_is_logged_once():
    call = Logged()
    await call.run(20, lambda now: turn_at(now, ERROR if 700 < now < 900 else GOOD))
    assert call.warnings == ["llm/p is failing (server_error): HTTP 500"]


def test_a_think_time_is_neither_silence_nor_a_stall():
    timeline = Timeline(turns=3, think_time=900.0)
    timeline.play([replace(GOOD, session="s", turn=1)])
    assert (timeline.state(after=950), timeline.state(after=1000)) == ("ok", "silent")
    ended = {"session": "s", "started": 0, "turns": 1, "ending": "context_full"}
    timeline.history.add(ConversationEnded(time=0, target="t", probe="p", **ended), timeline.now)
    assert timeline.state(after=100) == "silent"


@pytest.mark.parametrize(("turns", "state"), [(1, "silent"), (60, "learning")])
async def test_a_baseline_is_overdue_only_if_its_turns_have_come_or_never_do(turns, state):
    call = OnCall(replace(target("llm"), probes=(PROBE,)))
    await call.run(65, lambda *_: replace(GOOD, session="s", turn=1 + call.now // 2 % turns))
    [status] = call.statuses()
    assert status.state == state
    assert ("no conversation has had a second turn" in status.reason) == (turns == 1)
