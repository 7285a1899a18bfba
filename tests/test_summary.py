import math

import msgspec
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from benchd.core.events import Skipped
from benchd.core.record import Outcome, SkipReason
from benchd.results.histogram import Histogram
from benchd.results.summary import Summary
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


def measured(entries, elapsed=10):
    summary = Summary()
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
