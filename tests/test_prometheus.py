from bisect import bisect_left
from itertools import accumulate

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from prometheus_client.openmetrics.parser import text_string_to_metric_families
from pytest import approx

from benchd.alarm.active_alarm import Alarm
from benchd.alarm.status import SignalStatus
from benchd.config.probe import ProbeConfig
from benchd.config.probe_sections import SystemPrompt
from benchd.config.target import TargetConfig
from benchd.core.events import ConversationEnded, Detected, Skipped
from benchd.core.record import Detail, Outcome, SkipReason
from benchd.core.request import Request
from benchd.core.signals import TTFT, judged_signals
from benchd.daemon.probe_state import STATES
from benchd.export import prometheus
from benchd.export.alarm_metrics import regression_families
from benchd.export.families import Buckets, Family, Point
from benchd.export.metrics import Metrics
from benchd.export.probe_metrics import GAP_BOUNDS
from tests.helpers import record, total

DETAIL = Detail(
    backend="vllm",
    model="m",
    operation="chat",
    request=Request("", 1),
    chunk_gaps=[0.01, 0.3],
    first_chunk_seconds=0.1,
    response_id=None,
    span_id="b" * 16,
    sent_after=0,
    output_after=0.2,
    ended_after=0.5,
)


def page(*entries, accept="", labels=None, **probe):
    metrics = Metrics()
    metrics.add_probe(TargetConfig(url="x", name="t", labels=labels or {}), "p", lambda: 3)
    metrics.add_workload("t", ProbeConfig(name="p", **probe))
    for entry in entries:
        metrics.add(entry)
    return b"".join(prometheus.render(metrics.families(), accept)[1]).decode()


def histogram_quantile(quantile, buckets):
    totals = list(accumulate(buckets.counts))
    rank = quantile * totals[-1]
    i = bisect_left(totals, rank)
    low, high = buckets.bounds[i - 1], buckets.bounds[i]
    return low + (high - low) * (rank - totals[i - 1]) / buckets.counts[i]


@given(st.lists(st.floats(0.01, 60), min_size=1, max_size=50), st.sampled_from([50, 95]))
@example([0.01], 50)
@example([60], 95)
def test_quantiles_of_ttft_are_within_5_percent(values, percent):
    buckets = Buckets(TTFT.buckets)
    buckets.add_all(values)
    exact = sorted(values)[-(-percent * len(values) // 100) - 1]
    assert histogram_quantile(percent / 100, buckets.snapshot()) == approx(exact, rel=0.05)


def test_no_ttft_bucket_in_range_is_wider_than_5_percent():
    inside = [
        i for i, bound in enumerate(TTFT.buckets) if bound >= 0.01 and TTFT.buckets[i - 1] < 60
    ]
    assert max(TTFT.buckets[i] / TTFT.buckets[i - 1] for i in inside) <= 1.05 + 1e-12


@given(st.lists(st.floats(0, 10) | st.sampled_from(GAP_BOUNDS)))
def test_adding_many_is_adding_each(values):
    each, many = Buckets(GAP_BOUNDS), Buckets(GAP_BOUNDS)
    many.add_all(values)
    for value in values:
        each.add(value)
    each, many = each.snapshot(), many.snapshot()
    assert (many.counts, many.sum) == (each.counts, approx(each.sum))


@given(st.lists(st.sampled_from([0.5, 1.5, 2.5, 3.5])), st.booleans())
def test_every_bucket_has_its_line_whichever_are_empty(values, traced):
    buckets = Buckets((1.0, 2.0, 3.0))
    for value in values:
        buckets.add(value, (7, "t", "s") if traced else None)
    family = Family(
        "h", "histogram", "Help.", [Point({"a1": "x", "a": 'y"\n'}, buckets.snapshot())]
    )
    text = b"".join(prometheus.render([family], "application/openmetrics-text; version=1.0.0")[1])
    labels, lines = r'a="y\"\n",a1="x"', ["# HELP h Help.", "# TYPE h histogram"]
    for bound, inside in {"1.0": 0.5, "2.0": 1.5, "3.0": 2.5, "+Inf": 3.5}.items():
        lines.append(f'h_bucket{{{labels},le="{bound}"}} {sum(v <= inside for v in values)}')
        if traced and inside in values:
            lines[-1] += f' # {{span_id="s",trace_id="t"}} {inside} 7.000'
    lines += f"h_count{{{labels}}} {len(values)}", f"h_sum{{{labels}}} {float(sum(values))}"
    assert text.decode().splitlines()[: len(lines)] == lines


def test_counters_start_at_zero_and_unknown_gauges_are_absent():
    text = page()
    assert [total(text, "benchd_requests_total", outcome=o) for o in Outcome] == [0] * 9
    assert total(text, "benchd_last_success_timestamp_seconds") is None
    assert total(text, "benchd_in_flight_requests", target="t", probe="p") == 3


def test_values_and_the_series_budget():
    ok = record(ttft_seconds=0.2, input_tokens=5, output_tokens=7, good=True, detail=DETAIL)
    text = page(
        *[ok] * 1000,
        record(outcome=Outcome.TIMEOUT, ttft_seconds=60, late=True, detail=DETAIL),
        record(outcome=Outcome.BAD_STREAM, ttft_seconds=0.001, detail=DETAIL),
        Skipped(time=0, target="t", probe="p", reason=SkipReason.LATE, count=4),
    )
    expected = {
        "requests_total": 1002,
        "good_requests_total": 1000,
        "late_requests_total": 1,
        "skipped_requests_total": 4,
        "input_tokens_total": 5000,
        "output_tokens_total": 7000,
        "ttft_seconds_count": 1001,
        "ttft_seconds_sum": approx(260),
        "last_success_timestamp_seconds": 1e9 + 0.5,
    }
    assert {name: total(text, f"benchd_{name}") for name in expected} == expected
    alarm = Alarm(raised_at=0, onset=0)
    fullest = SignalStatus(
        learning=False, baseline_seconds=1, ratio=2, threshold_ratio=1, alarm=alarm
    )
    of_signal = sum(len(list(each.points)) for each in regression_families([({}, fullest)]))
    # A probe has the expiry of its pause or its objective, and never both.
    of_alarm, expiry_or_objective = of_signal * len(judged_signals(stream=True)), 1
    assert text.count('probe="p"') + of_alarm + len(STATES) + expiry_or_objective < 350


@pytest.mark.parametrize(
    ("probe", "more_series"),
    [
        ({"system": SystemPrompt("Be brief.")}, 1),
        ({"api": "rerank"}, 1),
        ({"extra": {"tools": [{}], "tool_choice": "required"}}, 1),
        ({"turns": 3, "stream": False}, 69),
        ({"turns": 3}, 547),
    ],
)
def test_a_probe_has_only_the_optional_series_that_it_needs(probe, more_series):
    more = set(page(**probe).splitlines()) - set(page().splitlines())
    values = [float(line.split()[-1]) for line in more if 'probe="p"' in line]
    assert values == [0] * more_series


def test_first_and_later_turns_are_counted_apart_and_together():
    def turn(number, ttft, tokens, cached):
        counts = {"input_tokens": tokens, "cached_tokens": cached}
        return record(session="s", turn=number, ttft_seconds=ttft, detail=DETAIL, **counts)

    ended = ConversationEnded(
        time=2, target="t", probe="p", session="s", started=1, turns=3, ending="context_full"
    )
    text = page(
        turn(1, 1, 50, None), turn(2, 0.25, 100, 60), turn(3, 0.5, 150, 110), ended, turns=4
    )
    for name, first, later in (
        ("ttft_seconds_sum", 1, 0.75),
        ("input_tokens_total", 50, 250),
        ("cached_tokens_total", 0, 170),
    ):
        assert total(text, f"benchd_turn_{name}", turn="first") == first
        assert total(text, f"benchd_turn_{name}", turn="later") == later
        assert total(text, f"benchd_{name}") == first + later
    assert total(text, "benchd_conversations_total", ending="context_full") == 1
    assert total(text, "benchd_conversations_total") == 1


def test_inputs_count_only_if_they_were_served_and_incomplete_answers_count():
    failed = record(outcome=Outcome.SERVER_ERROR, inputs=8)
    assert total(page(record(inputs=8), failed, api="embeddings"), "benchd_inputs_total") == 8
    text = page(record(incomplete=True), record(), extra={"tools": [{}], "tool_choice": "required"})
    assert total(text, "benchd_incomplete_requests_total") == 1


def test_openmetrics_keeps_text_as_text_and_links_to_traces():
    nasty = 'a"}\n# EOF\n\\'
    text = page(
        record(ttft_seconds=0.2, trace_id="a" * 32, detail=DETAIL),
        Detected(time=0, target="t", backend="vllm", model=nasty),
        accept="application/openmetrics-text; version=1.0.0",
        labels={"team": nasty},
    )
    families = {family.name: family.samples for family in text_string_to_metric_families(text)}
    assert families["benchd_target_info"][0].labels["model"] == nasty
    [linked] = [sample for sample in families["benchd_ttft_seconds"] if sample.exemplar]
    assert (linked.exemplar.labels["trace_id"], linked.exemplar.value) == ("a" * 32, 0.2)
    assert linked.labels["team"] == nasty and 0.2 <= float(linked.labels["le"]) < 0.21
