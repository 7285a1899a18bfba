import math
import random

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from pytest import approx

from benchd.core.events import Skipped
from benchd.core.record import Outcome, SkipReason
from benchd.results.bulk_histogram import histogram_of, histogram_view, joined
from benchd.results.histogram import (
    FINE,
    FINER,
    MOST_KEPT_VALUES,
    Histogram,
    RefinedHistogram,
    latency,
    merged,
)
from benchd.results.summary import MOST_KEPT_REQUESTS, Summary
from tests.helpers import record


@given(st.lists(st.floats(1e-6, 1e4), min_size=1, max_size=300), st.integers(1, 100), st.data())
def test_percentiles_are_nearest_rank_also_after_a_merge(values, percent, data):
    first, second = Histogram(), Histogram()
    cut = data.draw(st.integers(0, len(values)))
    for place, value in enumerate(values):
        (first if place < cut else second).add(value)
    first.merge(second)
    exact = sorted(values)[math.ceil(percent * len(values) / 100) - 1]
    assert first.percentile(percent) == approx(exact, rel=0.0002)


# Few different values, so that buckets repeat, and sums that are exact in any order.
SECONDS = st.lists(st.integers(0, 300).map(lambda n: n / 256), min_size=1, max_size=100)


@given(SECONDS, SECONDS, st.sampled_from([FINE, 1.1]))
def test_histograms_made_in_bulk_have_the_figures_of_one_that_was_filled(many, few, ratio):
    filled, values = Histogram(ratio), many + few
    filled.add_all(values)
    assert histogram_of(values, ratio) == filled.stored()
    parts = histogram_of(many, ratio), histogram_of(few, ratio)
    assert joined(*parts, sum(values)) == filled.stored()
    assert latency(histogram_view(values, ratio)) == latency(filled.stored())


def test_a_view_of_a_histogram_cannot_be_merged_or_stored():
    for use in (Histogram.restored, msgspec.json.encode):
        with pytest.raises(TypeError):
            use(histogram_view([1.0, 1.0], FINE))


def measured(entries, elapsed=10, of_probe=False):
    summary = Summary(of_probe=of_probe)
    for place, entry in enumerate(entries):
        summary.add(entry, place)
    return summary.measured(elapsed)


def test_timeouts_enter_percentiles_and_quick_failures_do_not():
    found = measured(
        [
            record(ttft_seconds=0.2, output_tokens=30, input_tokens=50, good=True),
            record(outcome=Outcome.TIMEOUT, ttft_seconds=60),
            record(outcome=Outcome.SERVER_ERROR, ttft_seconds=0.001),
        ]
    )
    assert (found["ttft_seconds"].p50, found["ttft_seconds"].p99) == (0.2, 60)
    assert found["ttft_seconds"].mean == 30.1 and found["tpot_seconds"] is None
    rates = [found[f"{unit}_per_second"] for unit in ("requests", "input_tokens", "output_tokens")]
    assert rates == approx([0.1, 5, 3])


def test_the_good_fraction_blames_the_server_only_for_what_it_caused():
    skips = [Skipped(time=0, target="t", probe="p", reason=r, count=2) for r in SkipReason]
    charged = 2 * sum(reason not in ("late", "resources", "paused") for reason in SkipReason)
    requests = [record(good=True), record(good=False), record(outcome=Outcome.CANCELLED)]
    assert measured(skips + requests)["good_fraction"] == 1 / (2 + charged)


def test_nothing_measured_is_null_not_zero():
    found = measured([], 0)
    assert found["good_fraction"] is found["ttft_seconds"] is found["input_tokens"] is None


def test_windows_scale_with_the_run_and_the_result_stays_small():
    sizes = []
    for requests in (100, 5_000, 50_000):
        found = measured(record(ttft_seconds=0.1 + n % 100 / 1000) for n in range(requests))
        assert 20 <= len(found["windows"]) <= 40
        assert sum(window.requests for window in found["windows"]) == requests
        sizes.append(len(msgspec.json.encode(found)))
    assert sizes[2] < 1.5 * sizes[1]


def test_a_run_that_sent_nothing_offered_no_rate():
    summary = Summary()
    summary.add(Skipped(time=0, target="t", probe="p", reason=SkipReason.RESOURCES, count=5), 1)
    assert summary.offered is None


def durations(count):
    rng = random.Random(1)
    return [rng.uniform(1.3, 3) for _ in range(count)]


def test_percentiles_of_long_durations_are_right_to_40_microseconds():
    seconds = durations(12_000)
    found = measured(record(duration_seconds=each) for each in seconds)["duration_seconds"]
    for percent in (50, 90, 95, 99):
        exact = sorted(seconds)[120 * percent - 1]
        assert getattr(found, f"p{percent}") == approx(exact, abs=40e-6)


@pytest.mark.parametrize("count", [1000, MOST_KEPT_VALUES + 1000])
def test_shards_merge_into_the_durations_that_one_process_would_have(count):
    whole, *parts = (RefinedHistogram() for _ in range(3))
    whole.add_all(seconds := durations(count))
    for place, part in enumerate(parts):
        part.add_all(seconds[place::2])
    found, expected = merged([part.stored() for part in parts]).stored(), whole.stored()
    assert expected.ratio == (FINER if count == 1000 else FINE) and expected.consistent
    assert replace(found, sum=0) == replace(expected, sum=0)


def test_reading_a_summary_while_it_fills_changes_no_figure():
    entries = [record(ttft_seconds=seconds, lag_seconds=0.001) for seconds in durations(1000)]
    watched = Summary()
    for place, entry in enumerate(entries):
        watched.add(entry, place)
        if place % 37 == 0:
            assert watched.measured(10)["ttft_seconds"].max == approx(max(durations(place + 1)))
    assert watched.measured(10) == measured(entries)
    assert [window.requests for window in watched.measured(10)["windows"]] == [40] * 25


def mixed_records(count):
    """Of every outcome and kind of turn. Durations are short, so that no summary refines them."""
    rng = random.Random(count)
    return [
        record(
            outcome=rng.choice([*Outcome, *[Outcome.OK] * 20]),
            turn=rng.choice([None, 1, 2, 3] if n > count / 2 else [1, 2, 3]),
            ttft_seconds=rng.choice([None, rng.randrange(100) / 1024]),
            duration_seconds=rng.randrange(1, 250) / 1024,
            lag_seconds=rng.randrange(10) / 1024,
            input_tokens=rng.choice([None, 7]),
            cached_tokens=0,
            output_tokens=3,
        )
        for n in range(count)
    ]


@pytest.mark.parametrize("count", [1, 200, 230, 900, MOST_KEPT_REQUESTS, 7000])
def test_the_summary_of_a_probe_has_the_figures_of_a_live_one(count):
    entries = mixed_records(count)
    found = measured(entries, of_probe=True)
    assert found == measured(entries)
    sent = [each for each in entries if each.outcome is not Outcome.CANCELLED]
    assert sum(window.requests for window in found["windows"]) == len(sent)
    assert sum(window.failed for window in found["windows"]) == sum(e.outcome.failed for e in sent)
    later = [each for each in entries if each.is_later_turn]
    assert found["later_turns"].ok_requests == sum(each.outcome is Outcome.OK for each in later)
    assert found["cached_tokens"] == 0
    assert (found["input_tokens"] or 0) == sum(each.input_tokens or 0 for each in entries)
    assert sum(found["histograms"]["lag_seconds"].counts) == count
