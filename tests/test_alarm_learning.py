"""What the alarm takes to be normal: the learning period, controls and daily patterns."""

import math
import random

import pytest
from msgspec.structs import replace
from pytest import approx

from benchd.alarm.detector import RegressionDetector
from benchd.alarm.pattern import KEPT_DAYS, ROUGHLY, SLOTS_PER_DAY, Pattern
from benchd.alarm.replay import replay
from benchd.alarm.status import signal_statuses
from benchd.config.probe import ProbeConfig
from benchd.core.events import AlarmCleared, AlarmRaised, AlarmSettings, Restart
from benchd.core.samples import Sample, ServerState
from tests import scenarios
from tests.histories import merged
from tests.scenarios import DAY, HOUR, MINUTE, MONDAY, between, caught, paced, pages, step


def status(detector, signal="ttft", target="t"):
    return signal_statuses(detector, target, ProbeConfig(name="p"), AlarmSettings())[signal]


def after(records, **options):
    replay(records, detector := RegressionDetector())
    return status(detector, **options)


# The two that last ten days have shorter forms below.
@pytest.mark.parametrize("scenario", scenarios.SCENARIOS[2:], ids=lambda each: each.__name__)
def test_each_scenario_is_right(scenario):
    assert scenarios.is_right(scenario, seed=0)


@pytest.mark.parametrize(
    "start",
    [step(2 * MINUTE, 1000, 19 * MINUTE), step(0, 3, 6 * MINUTE), step(3 * MINUTE, 50, 7 * MINUTE)],
    ids=["hang", "warm-up", "overload"],
)
def test_a_bad_start_does_not_enter_the_first_baseline(start):
    detector = RegressionDetector()
    for record in paced(random.Random(1), HOUR, start):
        detector.add(record)
        if not (found := status(detector)).learning:
            break
    assert found.baseline_seconds == approx(0.1, rel=0.08)
    _, baseline = detector.signals_of("t", "p")["ttft"]
    assert baseline.latency.thresholds.sigma(1) == approx(0.09, abs=0.04)  # a healthy block's noise


def test_a_mildly_bad_start_is_corrected_by_the_healthy_time_after_it():
    found = after(paced(random.Random(2), 2 * HOUR, step(0, 1.35, 12 * MINUTE)))
    assert found.baseline_seconds == approx(0.1, rel=0.04)


def test_a_steady_server_has_a_tight_limit_as_soon_as_it_has_learned():
    assert after(paced(random.Random(3), 11 * MINUTE, noise=0.01)).threshold_ratio == approx(1.15)


@pytest.mark.parametrize(("factor", "severity"), [(1.3, "warning"), (2, "critical")])
def test_a_host_that_turns_rough_is_contention_and_a_warning_until_it_is_large(factor, severity):
    rough = step(20 * MINUTE, factor)
    alarms = replay(paced(random.Random(4), 2 * HOUR, rough, rough, noise=0.02))
    assert {(each.cause, each.severity) for each in alarms} == {("contention", severity)}


def test_tpot_is_adjusted_for_the_host_too():
    records = paced(random.Random(5), 2 * HOUR, tpot=step(HOUR, 1.3), noise=0.03, drift=0.12)
    [alarm] = replay(records)
    assert caught([alarm], HOUR, 3 * MINUTE, "tpot") and alarm.cause == "slower_decode"


def test_a_control_that_explains_nothing_gets_no_weight():
    replay(paced(random.Random(6), HOUR), detector := RegressionDetector())
    _, baseline = detector.signals_of("t", "p")["ttft"]
    assert baseline.statistics["paired"].thresholds.control_weight == 0


def test_a_regression_after_faster_decoding_is_still_caught():
    slowdowns = step(3 * HOUR, 1.25), step(HOUR, 0.7)
    [alarm] = replay(paced(random.Random(7), 3.5 * HOUR, *slowdowns, noise=0.05, drift=0.1))
    assert caught([alarm], 3 * HOUR, 3 * MINUTE) and alarm.ratio == approx(1.25, rel=0.1)


def test_a_regression_stays_while_a_faster_host_hides_it():
    quiet_host = step(HOUR, 0.7)

    def ttft(t):
        return quiet_host(t) * step(1.2 * HOUR, 1.4)(t)

    [alarm] = replay(paced(random.Random(7), 5 * HOUR, ttft, quiet_host, noise=0.03, drift=0.03))
    assert caught([alarm], 1.2 * HOUR, 3 * MINUTE) and alarm.ratio == approx(1.4, rel=0.1)


def test_a_host_that_is_much_faster_for_half_an_hour_leaves_no_alarm_behind():
    quiet_host = step(HOUR, 0.6, 1.5 * HOUR)
    assert not replay(paced(random.Random(7), 2 * HOUR, quiet_host, quiet_host, noise=0.03))


def wandering(t):
    """Between ×0.7 and ×1.4, over minutes."""
    return math.exp(0.2 * math.sin(t / 70) + 0.15 * math.sin(t / 190))


def only_ttft(records):
    return (replace(record, tpot_seconds=None) for record in records)


@pytest.mark.parametrize("has_metrics", [True, False])
def test_the_servers_load_is_a_control(has_metrics):
    records = paced(random.Random(8), 1.2 * HOUR, lambda t: wandering(t) * step(HOUR, 1.4)(t))
    samples = [
        Sample(
            time=MONDAY + t,
            source="server",
            targets=("t",),
            server=ServerState(running=8 * wandering(t) - 1, waiting=0),
        )
        for t in range(0, int(1.2 * HOUR) * has_metrics, 3)
    ]
    alarms = replay(merged(only_ttft(records), samples))
    assert caught(alarms, HOUR, 3 * MINUTE) == has_metrics and not between(alarms, 0, HOUR)


@pytest.mark.parametrize(("change", "slow"), [(1.4, ["b"]), (0.7, [])])
def test_the_other_replicas_are_a_control(change, slow):
    def replica(name, factor):
        def slowdown(t):
            return wandering(t) * step(HOUR, factor)(t)

        rng = random.Random(name)
        return only_ttft(paced(rng, 1.3 * HOUR, slowdown, noise=0.05, target=name, group="g"))

    alarms = replay(merged(replica("a", 1), replica("b", change)))
    assert [alarm.target for alarm in between(alarms, HOUR, HOUR + 4 * MINUTE)] == slow
    assert len(alarms) == len(slow)


def test_a_groups_baseline_ages_as_fast_as_one_servers():
    def age(replicas):
        lives = [
            paced(random.Random(n), HOUR, start=n / 3, target=f"r{n}", group="g")
            for n in range(replicas)
        ]
        replay(merged(*lives), detector := RegressionDetector())
        return detector.signals_of("r0", "p")["ttft"][1].age

    assert 200 < age(1) <= age(5) < HOUR / 15


def test_every_alarm_of_a_group_that_improves_ends_with_an_event():
    def replica(name):
        rng = random.Random(name)

        def slowdown(t):
            is_in_tail = name == "b" and t > HOUR and rng.random() < 0.2
            return step(HOUR + 600, 0.5)(t) * (5 if is_in_tail else 1)

        return paced(rng, 2.5 * HOUR, slowdown, target=name, group="g")

    detector = RegressionDetector()
    events = [
        event for entry in merged(replica("a"), replica("b")) for event in detector.add(entry)
    ]
    raised, cleared = (
        sum(isinstance(event, kind) for event in events) for kind in (AlarmRaised, AlarmCleared)
    )
    assert (raised, cleared) == (1, 0) and status(detector, target="b").alarm.ratio >= 1


def daily(first_hour, last_hour, factor, days=range(99)):
    def slowdown(t):
        return factor if t // DAY in days and first_hour <= t % DAY / HOUR < last_hour else 1

    return slowdown


def days_of(end, *slowdowns, seed=9):
    """A request every 30 s, so that days are quick to replay."""

    def slowdown(t):
        return math.prod(each(t) for each in slowdowns)

    return list(only_ttft(paced(random.Random(seed), end, slowdown, every=30, noise=0.05)))


def test_a_slowdown_of_two_earlier_days_is_usual_and_a_regression_on_top_is_caught():
    deploy = 3 * DAY + 12 * HOUR
    records = days_of(deploy + 2 * HOUR, daily(9, 18, 1.6), step(deploy, 1.4, deploy + HOUR))
    first, second, on_top = replay(records)
    assert [(each.onset - MONDAY) // DAY for each in (first, second)] == [0, 1]
    assert on_top.onset - MONDAY == approx(deploy, abs=60) and on_top.cleared_at
    assert on_top.ratio == approx(1.4, rel=0.07) and "usual at this time" in on_top.evidence[0]
    found = after(record for record in records if record.time < MONDAY + deploy)
    assert found.usual_ratio == approx(1.6, rel=0.07) and found.threshold_ratio > 1.6


def test_a_pattern_that_keeps_coming_stays_usual():
    assert not between(replay(days_of(10 * DAY, daily(2, 3, 2))), 2 * DAY)


def test_a_usual_slowdown_that_stays_is_a_regression():
    start = 2 * DAY + 9 * HOUR
    *_, last = replay(days_of(5 * DAY, daily(9, 12, 1.6, days=(0, 1)), step(start, 1.6)))
    assert caught([last], start + 3 * HOUR, 40 * MINUTE) and last.severity == "critical"


def test_a_regression_does_not_clear_on_a_day_when_the_usual_slowdown_stays_away():
    start = 2 * DAY + 2 * HOUR
    *_, last = replay(days_of(3 * DAY, daily(9, 12, 1.6, days=(0, 1)), step(start, 1.6)))
    assert caught([last], start, 10 * MINUTE)


def test_a_rollback_clears_the_alarm_during_the_usual_slowdown():
    start, rollback = 2 * DAY + 6 * HOUR, 2 * DAY + 12 * HOUR
    *_, last = replay(days_of(3 * DAY, daily(9, 18, 1.6), step(start, 1.4, rollback)))
    assert 0 < last.cleared_at - MONDAY - rollback < 20 * MINUTE


def test_a_regression_of_days_leaves_no_pattern():
    bad, again = step(6 * HOUR, 1.6, 2.5 * DAY), step(3.4 * DAY, 1.6)
    assert caught(replay(days_of(3.5 * DAY, bad, again)), 3.4 * DAY, 10 * MINUTE)


def test_the_usual_slowdown_an_hour_early_is_no_page():
    alarms = replay(days_of(3 * DAY, daily(9, 12, 2, days=(0, 1)), daily(8, 11, 2, days=(2,))))
    assert len(pages(alarms)) == 2 and [each.severity for each in alarms[2:]] == ["warning"]


@pytest.mark.parametrize("hour", [0, 6, 12, 18])
@pytest.mark.parametrize("amplitude", [0.15, 0.3])
def test_a_regression_on_a_smooth_daily_cycle_is_caught_at_any_hour(amplitude, hour):
    def cycle(t):
        return math.exp(amplitude * math.sin(t * math.tau / DAY))

    start = 3 * DAY + hour * HOUR
    [alarm] = between(replay(days_of(start + DAY, cycle, step(start, 1.3))), 2 * DAY)
    assert caught([alarm], start, 10 * MINUTE) and alarm.ratio == approx(1.3, rel=0.07)


@pytest.mark.parametrize(
    "quiet", [step(30 * HOUR, 0.6, 31 * HOUR), step(5 * DAY, 0.7, 7 * DAY)], ids=["hour", "weekend"]
)
def test_a_quiet_period_does_not_move_an_established_baseline(quiet):
    assert not replay(days_of(7.2 * DAY, quiet))


def test_a_deploy_that_is_much_faster_moves_an_established_baseline():
    records = days_of(35 * HOUR, step(30 * HOUR, 0.5, 34 * HOUR))
    alarms = replay(merged(records, [Restart(time=MONDAY + 30 * HOUR, target="t")]))
    assert caught(alarms, 34 * HOUR, 10 * MINUTE)


@pytest.mark.parametrize("factor", [1.3, 1.8])
def test_the_end_of_the_usual_hours_is_no_recovery(factor):
    start, end = 3 * DAY + 11 * HOUR, 4 * DAY + 13 * HOUR
    records = days_of(4.9 * DAY, daily(9, 18, 1.8), step(start, factor, end))
    [alarm] = between(replay(records), 2 * DAY)
    assert 0 < alarm.cleared_at - MONDAY - end < 10 * MINUTE


@pytest.mark.parametrize("seed", [7003, 7008])
def test_a_start_while_the_usual_slowdown_comes_or_goes_leaves_no_trace(seed):
    assert scenarios.is_right(scenarios.office_hours, seed)


@pytest.mark.parametrize("seed", [8000, 8002, 8003, 8005])
def test_a_slowdown_that_fades_does_not_come_back_as_it_passes_the_threshold(seed):
    assert scenarios.is_right(scenarios.slow_recovery, seed)


def test_a_nightly_hang_never_becomes_usual():
    alarms = replay(days_of(2.2 * DAY, daily(2, 3, 1000, days=(0, 1)), daily(2, 3, 20, days=(2,))))
    assert len(alarms) == 3


@pytest.mark.parametrize("factor", [1, 1.5])
def test_an_edit_in_the_usual_hours_keeps_the_pattern_and_any_regression(factor):
    start, edit = 3 * DAY + 11 * HOUR, 3 * DAY + 12 * HOUR
    records = [
        replace(record, workload="b") if record.time > MONDAY + edit else record
        for record in days_of(4.9 * DAY, daily(9, 18, 1.8), step(start, factor))
    ]
    alarms = between(replay(records), 2 * DAY)
    assert [alarm.cleared_at for alarm in alarms] == [None] * (factor > 1)
    assert after(records).baseline_seconds == approx(0.1, rel=0.07)


@pytest.mark.parametrize(
    ("days_ago", "allowance"),
    [
        ({1: 0.5}, 0),
        ({1: 0.5, 6: 0.9}, 0.5),
        ({1: 0.5, 8: 0.5}, 0),
        ({7: 0.4, 14: 0.5}, 0.4),
        ({day: 0.5 for day in range(1, 15) if day % 7 not in (0, 6)}, 0),  # a Saturday
        ({day: 0.5 for day in range(1, 15) if day != 7}, 0.5),  # a week after a holiday
    ],
)
def test_the_allowance_of_a_slot(days_ago, allowance):
    now = 100 * SLOTS_PER_DAY
    pattern = Pattern({now - days * SLOTS_PER_DAY: excess for days, excess in days_ago.items()})
    assert pattern.allowance(now) == pattern.allowance(now + 4, ROUGHLY) == allowance
    assert pattern.allowance(now + 4) == 0
    pattern.forget_before(now + 15 * SLOTS_PER_DAY)
    assert not pattern.slots


def test_an_allowance_that_was_asked_for_follows_changes_of_the_pattern():
    pattern, slot = Pattern(), 100 * SLOTS_PER_DAY
    pattern.add({slot - SLOTS_PER_DAY: 0.5})
    assert pattern.allowance(slot) == 0
    pattern.add({slot - 2 * SLOTS_PER_DAY: 0.4})
    assert pattern.allowance(slot) == 0.4 and pattern == Pattern(dict(pattern.slots))
    pattern.forget_before(slot + (KEPT_DAYS - 1) * SLOTS_PER_DAY)
    assert pattern.allowance(slot) == 0
