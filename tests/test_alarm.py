"""The alarm, on histories short enough for a test. benchmarks/alarm.py has the long ones."""

import itertools
import json
import math
import random

import msgspec
import pytest
from msgspec.structs import replace
from pytest import approx

from benchd.alarm.description import describe
from benchd.alarm.detector import RegressionDetector
from benchd.alarm.floats import floats
from benchd.alarm.replay import replay
from benchd.alarm.shift import find_step
from benchd.alarm.status import signal_statuses
from benchd.alarm.thresholds import Thresholds
from benchd.config.probe import ProbeConfig
from benchd.core.events import AlarmSettings
from benchd.core.record import Outcome
from benchd.daemon.state import State, decode_state, encode_state
from benchd.results.records_file import RecordsReader
from benchmarks.recordings import Recording
from tests import helpers
from tests.histories import HOUR, START, history, merged, slow_fifth, step
from tests.scripted import DATA
from tests.simulated import STAGED, staged


def ttft(detector, target="t"):
    return signal_statuses(detector, target, ProbeConfig(name="p"), AlarmSettings())["ttft"]


def at(second, event, **fields):
    return [helpers.event(event, time=START + second, **fields)]


def test_it_learns_for_ten_minutes_and_then_tightens():
    detector, found = RegressionDetector(), {}
    for record in history(3 * HOUR):
        assert not detector.add(record)
        found.setdefault(int(record.time - START) // 60, None)
        if len(found) in (6, 12, 60, 180) and found[max(found)] is None:
            found[max(found)] = ttft(detector)
    early, young, older, old = filter(None, found.values())
    assert (
        early.learning and early.learned == approx(0.5, abs=0.05) and early.baseline_seconds is None
    )
    assert young.threshold_ratio > 1.7 > 1.3 > older.threshold_ratio >= old.threshold_ratio >= 1.15
    assert old.baseline_seconds == approx(0.2, rel=0.05)


@pytest.mark.parametrize(("factor", "minutes"), [(2, 2), (1.5, 3), (1.25, 10)])
def test_a_slowdown_gives_one_alarm_with_its_size_and_start_and_then_clears(factor, minutes):
    trials = [
        replay(history(4 * HOUR, seed, step(factor, 2 * HOUR, 3 * HOUR))) for seed in range(5)
    ]
    alarms = [alarm for [alarm] in trials]
    assert sorted(alarm.raised_at for alarm in alarms)[2] - START - 2 * HOUR <= 60 * minutes
    for alarm in alarms:
        assert alarm.onset - START == approx(2 * HOUR, abs=180)
        assert alarm.ratio == approx(factor, rel=0.12)
        assert 0 < alarm.cleared_at - START - 3 * HOUR <= 600


def test_a_slow_minority_is_caught():
    [alarm] = replay(history(3 * HOUR, 1, slow_fifth(HOUR, 2 * HOUR)))
    assert alarm.raised_at - START - HOUR < 1800 and 0 < alarm.cleared_at - START - 2 * HOUR <= 600
    assert "take over twice the median" in alarm.evidence[0]


@pytest.mark.parametrize("slowdown", [step(20, HOUR, HOUR + 60), step(1.05, HOUR)])
def test_what_is_brief_or_small_is_no_alarm(slowdown):
    assert replay(history(3 * HOUR, 2, slowdown)) == []


def test_a_regression_is_never_absorbed_until_it_is_accepted():
    def slowdown(t):
        return 1 if t < HOUR else 1.5 if t < 32 * HOUR else 3

    accepted = at(30 * HOUR, "baseline_accepted", probe="p")
    first, second = replay(merged(history(33 * HOUR, 3, slowdown), accepted))
    assert first.cleared_at == START + 30 * HOUR
    assert (second.onset - START, second.ratio) == (approx(32 * HOUR, abs=60), approx(2, rel=0.1))


def test_it_follows_a_lasting_improvement_but_not_a_brief_one():
    [alarm] = replay(history(4 * HOUR, 4, step(0.5, HOUR, 3 * HOUR)))
    assert (alarm.onset - START, alarm.ratio) == (approx(3 * HOUR, abs=60), approx(2, rel=0.1))
    assert replay(history(3 * HOUR, 4, step(0.5, HOUR, HOUR + 600))) == []


def test_a_burst_does_not_tip_a_window_that_chance_has_raised():
    thresholds = Thresholds({8: 0.3}, floats([0.15]))
    for level, is_step in ((0.29, False), (0.5, True)):
        excess = [level] * 3 + [2.0, 0.9] + [level] * 3
        assert bool(find_step(excess, thresholds, True, 0, 1.0)) == is_step


def test_a_new_workload_starts_anew():
    def changed(record):
        return replace(record, workload="b") if record.time > START + 2 * HOUR else record

    detector = RegressionDetector()
    assert not replay(map(changed, history(3 * HOUR, 5, step(3, 2 * HOUR), workload="a")), detector)
    detector.forget(START + 31 * 24 * HOUR, probed={("t", "p")})
    assert len(detector.workloads) == 1
    assert ttft(detector).baseline_seconds == approx(0.6, rel=0.1)


def test_a_new_replica_is_judged_by_its_groups_baseline():
    def pod(name, factor, since):
        records = history(3 * HOUR, hash(factor), step(factor, 0), target=name, group="g")
        return (record for record in records if record.time > START + since)

    [alarm] = replay(merged(pod("old", 1, 0), pod("fast", 0.5, HOUR), pod("slow", 2, 2 * HOUR)))
    assert alarm.target == "slow" and alarm.raised_at - START - 2 * HOUR < 180


def pod_life(name, version, factor, since, until):
    def event(at, what, **more):
        return helpers.event(what, time=START + at, target=name, **more)

    yield event(since, "detected", backend="vllm", model="m", version=version)
    for each in history(until - since, since, step(factor, 0), target=name, group="g"):
        yield msgspec.structs.replace(each, time=each.time + since)
    yield from (event(until, "removed", probe="p"), event(until, "removed"))


@pytest.mark.parametrize(("version", "since"), [("2", "version 2"), ("1", "the restart")])
def test_a_slow_rollout_is_blamed_on_what_is_new_and_leaves_only_the_baseline(version, since):
    lives = [pod_life("a", "1", 1, 0, HOUR), pod_life("b", version, 2, HOUR - 60, HOUR + 600)]
    lives += [pod_life(f"c{n}", "1", 1, HOUR + 600 * n, HOUR + 600 * n + 660) for n in range(1, 20)]
    [alarm] = replay(merged(*lives), detector := RegressionDetector())
    assert (alarm.target, alarm.since, alarm.cleared_at) == ("b", since, START + HOUR + 600)
    assert not detector.targets and len(detector.workloads) == 1


def test_pods_that_each_live_too_briefly_to_learn_still_get_a_baseline():
    lives = [pod_life(f"p{n}", "1", 3 if n == 6 else 1, 400 * n, 400 * n + 399) for n in range(7)]
    assert [alarm.target for alarm in replay(merged(*lives))] == ["p6"]


def test_a_pod_that_joins_a_slow_group_is_not_blamed():
    old = history(2 * HOUR, 1, step(2, HOUR), target="old", group="g")
    alarms = replay(merged(old, pod_life("new", "1", 2, 1.5 * HOUR, 2 * HOUR)))
    assert [(alarm.target, alarm.since) for alarm in alarms] == [("old", None), ("new", None)]


def test_an_edit_that_is_taken_back_does_not_hide_a_regression():
    records = (
        msgspec.structs.replace(
            each, workload="edited" if 0 < each.time - START - 5000 < 10 else "w"
        )
        for each in history(2 * HOUR, 1, step(2, HOUR))
    )
    [alarm] = replay(records)
    assert alarm.cleared_at is None and alarm.ratio == approx(2, rel=0.1)


def test_what_is_no_longer_probed_is_forgotten_in_time():
    own, replica = history(900, target="own"), history(900, target="replica", group="g")
    replay(merged(own, replica, history(900, target="paused")), detector := RegressionDetector())
    left = []
    for days in (0.02, 1, 31):
        detector.forget(START + days * 24 * HOUR, probed={("paused", "p")})
        left.append((sorted(detector.targets), len(detector.workloads)))
    assert left == [(["own", "paused", "replica"], 3), (["own", "paused"], 3), (["paused"], 1)]


@pytest.mark.parametrize(
    ("change", "signals"),
    [
        ({"outcome": Outcome.TIMEOUT, "ttft_seconds": None, "tpot_seconds": None}, ["ttft"]),
        (
            {
                "outcome": Outcome.TIMEOUT,
                "tpot_seconds": None,
                "output_tokens": 3,
                "duration_seconds": 9,
            },
            ["tpot"],
        ),
        ({"tpot_seconds": 0.05}, ["tpot"]),
        ({"ttft_seconds": 5, "late": True}, ["ttft"]),
        ({"ttft_seconds": None, "late": True}, []),
        ({"ttft_seconds": 5, "outcome": Outcome.SERVER_ERROR}, []),
    ],
)
def test_what_counts(change, signals):
    records = history(HOUR + 600, 6, tpot_seconds=0.01)
    alarms = replay(replace(r, **change) if r.time > START + HOUR else r for r in records)
    assert [alarm.signal for alarm in alarms] == signals


@pytest.mark.parametrize(("factor", "alarms"), [(1, 0), (2, 1)])
def test_overlap_with_its_own_requests_is_not_the_servers_doing(factor, alarms):
    rng = random.Random(1)

    def overlapping(record):
        others = 3 if record.time > START + HOUR else rng.choice([0, 0, 0, 1, 2, 3])
        return replace(record, in_flight=others, ttft_seconds=record.ttft_seconds * 1.2**others)

    assert len(replay(map(overlapping, history(2 * HOUR, 7, step(factor, HOUR))))) == alarms


def test_a_step_of_the_clock_neither_raises_nor_blinds_it():
    for jump in (-50 * HOUR, 50 * HOUR):
        records = history(3 * HOUR, 8, step(2, 2 * HOUR))
        [alarm] = replay(replace(r, time=r.time + jump * (r.time > START + HOUR)) for r in records)
        assert 0 < alarm.raised_at - START - jump - 2 * HOUR < 180


def test_stopping_and_storing_it_changes_no_answer():
    records = list(history(3 * HOUR, 9, step(1.5, HOUR, 2 * HOUR), in_flight=1))
    unbroken, stored, events = RegressionDetector(), RegressionDetector(), []
    for number, record in enumerate(records):
        if number % 333 == 0:
            stored = decode_state(b"".join(encode_state(State(stored)))).detector
        events += (expected := unbroken.add(record))
        assert stored.add(record) == expected
    assert [events[0].name, events[-1].name] == ["alarm_raised", "alarm_cleared"]


def test_its_state_levels_off():
    detector, sizes = RegressionDetector(), []
    for record in history(8 * HOUR, 10):
        detector.add(record)
        if record.time - START > 2 * HOUR * (len(sizes) + 1):
            sizes.append(len(b"".join(encode_state(State(detector)))))
    assert sizes[-1] < 1.1 * sizes[0] < 50_000


def test_a_bad_deploy_on_a_real_llamacpp():
    deployed, rolled_back = 1798741700.5, 1798742064.1
    [alarm] = replay(RecordsReader(DATA / "recordings/bad-deploy.jsonl.gz"))
    assert alarm.signal == "ttft" and 0 < alarm.raised_at - deployed <= 180
    assert 0 < alarm.cleared_at - rolled_back <= 600 and alarm.ratio == approx(2, rel=0.15)


def test_queueing_on_a_real_llamacpp_whose_host_drifts():
    stages = json.loads((DATA / "recordings/staged.stages.json").read_text())
    alarms = replay(RecordsReader(DATA / "recordings/staged.jsonl.gz"))
    during = [[cause for start, cause in stages if start <= a.raised_at][-1] for a in alarms]
    assert during == [alarm.cause for alarm in alarms] and "queueing" in during
    assert all(alarm.cleared_at for alarm in alarms)


@pytest.mark.parametrize("name", ["bad-deploy", "llamacpp", "vllm"])
def test_a_quarter_more_ttft_is_caught_on_a_real_server(name):
    recording = Recording.read(DATA / f"recordings/{name}.jsonl.gz")
    assert not replay(recording.injected("ttft_seconds", 1, 0, recording.healthy_seconds))
    [alarm] = replay(recording.injected("ttft_seconds", 1.25, 900, 900 + 180))
    assert alarm.signal == "ttft" and alarm.raised_at > recording.start + 900


@pytest.mark.parametrize("with_metrics", [True, False])
@pytest.mark.parametrize(
    ("name", "faults"), [("llamacpp", 5), ("llamacpp-long-prefix", 1), ("vllm", 6)]
)
def test_each_fault_of_a_real_server_is_caught_and_named(name, faults, with_metrics):
    """`faults` is the number of stages that slowed a signal by a quarter, or emptied the cache."""
    recording = Recording.read(DATA / f"recordings/{name}.jsonl.gz")
    alarms = replay(recording.entries if with_metrics else recording.without_metrics())
    first = {}
    for alarm in alarms:
        start, fault = [each for each in recording.stages if each[0] <= alarm.raised_at][-1]
        assert fault and fault.partition("=")[0] == alarm.cause
        first.setdefault(start, alarm.raised_at - recording.requests(start, math.inf)[0].time)
    assert len(first) == faults and max(first.values()) <= 180


@pytest.mark.parametrize("cause", STAGED)
def test_each_staged_cause_is_named(cause):
    first, *_ = staged(cause, healthy=700, slow=150)
    assert (first.cause, first.since) == (cause, None) and first.evidence
    assert math.isclose(first.onset, 700, abs_tol=20)


def test_an_alarm_says_what_it_followed():
    alarms = staged("slower_prefill", healthy=700, slow=150, changes={"restart": True})
    assert {(a.signal, a.since) for a in alarms} == {
        ("ttft", "the restart"),
        ("prefill", "the restart"),
    }
    versions = at(0, "detected", model="m", version="1") + at(
        HOUR, "detected", model="m", version="2"
    )
    for since, named in ((HOUR, "version 2"), (HOUR + 900, None)):
        [alarm] = replay(
            merged(history(2 * HOUR, 1, step(2, since)), versions, at(HOUR + 1, "restart"))
        )
        assert (alarm.since, alarm.cause) == (named, "unknown")


def canary(seconds, seed, slowdown, **fields):
    """The default probe: every other request of a quieter history."""
    return itertools.islice(history(seconds, seed, slowdown, sigma=0.1, **fields), 0, None, 2)


def test_a_quiet_spell_leaves_no_alarm_behind():
    assert replay(history(8 * HOUR, 2, step(0.75, 3 * HOUR, 6 * HOUR))) == []
    [alarm] = replay(
        history(6 * HOUR, 2, lambda t: 1 if t < 3 * HOUR else 0.75 if t < 5 * HOUR else 2)
    )
    assert alarm.onset - START == approx(5 * HOUR, abs=60)


@pytest.mark.parametrize(("factor", "minute"), [(1.5, 11), (1.5, 15), (1.25, 30)])
def test_a_young_baseline_does_not_absorb_a_regression(factor, minute):
    [alarm] = replay(canary(2 * HOUR, 3, step(factor, 60 * minute)))
    assert alarm.cleared_at is None and alarm.ratio == approx(factor, rel=0.07)


@pytest.mark.parametrize("kind", ["a fifth", "a tenth", "now and then"])
def test_a_slowdown_that_comes_and_goes_does_not_flap(kind):
    rng = random.Random(1)
    slowdown = {
        "a fifth": slow_fifth(2 * HOUR),
        "a tenth": lambda t: 10 if t > 2 * HOUR and rng.random() < 0.1 else 1,
        "now and then": lambda t: 10 if t > 2 * HOUR and t % 180 < 60 else 1,
    }[kind]
    *earlier, last = replay(canary(4 * HOUR, 1, slowdown))
    assert len(earlier) <= 1 and last.cleared_at is None and last.ratio > 1.1


def test_a_very_slow_server_is_noticed_from_few_requests():
    healthy = list(canary(HOUR, 1, step(1, 0)))
    slow = [replace(healthy[0], time=START + HOUR + 50 * n, ttft_seconds=50) for n in range(9)]
    assert len(replay(healthy + slow)) == 1


def test_a_probe_whose_requests_cannot_be_judged_does_not_look_healthy():
    detector = RegressionDetector()
    lost = {"late": True, "ttft_seconds": None}
    records = history(HOUR + 200)
    replay((replace(r, **lost) if r.time > START + HOUR else r for r in records), detector)
    assert ttft(detector).blind and ttft(detector).ratio is ttft(detector).threshold_ratio is None


def test_a_mild_regression_is_not_cleared_by_chance_again_and_again():
    [alarm] = replay(history(46 * HOUR, 11, step(1.17, 26 * HOUR)))
    assert alarm.cleared_at is None


def test_the_past_tense_leaves_the_name_of_a_change_alone():
    facts = "tpot", 2, "queueing", "model this is it", ["a", "b"]
    assert describe(*facts) == (
        "TPOT is ×2.00 its baseline since model this is it: requests are queueing (a; b)"
    )
    assert describe(*facts, past=True) == (
        "TPOT was ×2.00 its baseline since model this is it: requests were queueing (a; b)"
    )
