"""`compare`, thresholds and references."""

import asyncio
import json
import random
from xml.etree import ElementTree

import msgspec
import pytest
from msgspec.structs import replace

from benchd import aio
from benchd.core.errors import UserError
from benchd.core.runs import Energy, PlanRow
from benchd.core.signals import TTFT
from benchd.results import confidence, thresholds
from benchd.results.comparison import compare_results, compare_runs
from benchd.results.result_files import read_reference, read_results
from benchd.results.schema import FailedRow, Results
from benchmarks.gate import healthy_pairs
from benchmarks.recordings import Recording
from tests.helpers import cli, record
from tests.runs import run, run_of, saved
from tests.scripted import DATA, Answer


def quiet(**fields):
    return run(sigma=0.1, **fields)


def result(base, new):
    return compare_results(Results(runs=[base]), Results(runs=[new]), 0.1, ("a", "b")).result


def judged(base, new, result="FAIL"):
    return [verdict.measure for verdict in compare_runs(base, new, 0.1) if verdict.result == result]


def test_a_run_against_its_own_kind_fails_at_most_once_in_50():
    assert sum(bool(judged(run(100, seed), run(100, seed + 500))) for seed in range(150)) <= 3


def test_a_slowdown_of_30_percent_is_caught_and_an_improvement_passes():
    for seed in range(20):
        base = run(300, seed)
        assert "TPOT median" in judged(base, run(300, seed + 500, 1.3, 1.3))
        assert not judged(base, faster := run(300, seed + 500, 0.5, 0.5))
        assert {"TTFT median", "Output tokens/s"} <= set(judged(base, faster, "better"))


def test_drift_on_a_real_host_is_no_failure():
    recordings = (
        Recording.read(DATA / f"recordings/{n}.jsonl.gz") for n in ("bad-deploy", "staged")
    )
    results = [result(*pair) for each in recordings for pair in healthy_pairs(each)]
    assert len(results) > 150 and results.count("FAIL") <= len(results) / 50


def test_a_quiet_host_passes_an_equal_build_and_fails_a_slower_one():
    for seed in range(10):
        assert result(quiet(seed=seed), quiet(seed=seed + 500)) == "pass"
        assert result(quiet(seed=seed), quiet(seed=seed + 500, ttft=1.3)) == "FAIL"


async def test_only_a_median_or_a_closed_loops_throughput_makes_the_gate_inconclusive(tmp_path):
    assert result(quiet(), quiet(ttft=1.1)) == "inconclusive"
    fewer = {"output_tokens_per_second": 0.9 * quiet().output_tokens_per_second}
    assert result(quiet(), quiet(**fewer)) == "inconclusive"
    at_a_rate = {"rate": 2, "concurrency": None}
    base = saved(tmp_path / "base.json", quiet(**at_a_rate))
    new = saved(tmp_path / "new.json", quiet(**at_a_rate, **fewer))
    status, output = await cli("compare", base, new, "--junit", tmp_path / "out.xml")
    assert status == 0 and "inconclusive" in output
    suite = ElementTree.parse(tmp_path / "out.xml").find("testsuite")
    assert (suite.get("failures"), suite.get("skipped")) == ("0", "1")


def test_intervals_allow_for_correlation():
    found = [
        confidence.percentile(run(400, seed, correlation=0.8), TTFT, 50) for seed in range(100)
    ]
    assert sum(interval.low <= 0.2 <= interval.high for interval in found) >= 88


def test_failures():
    assert judged(run(), run(failing=0.08)) == ["Failures"]
    assert "Failures" in judged(run(), run(failing=1))
    assert not judged(run(failing=0.05), run(seed=1, failing=0.05)) + judged(
        run(), run(failing=0.003)
    )


def test_energy_is_judged_only_on_one_basis():
    def costing(joules, basis="server"):
        return run(
            1000,
            energy=Energy(
                gpus=["a"], basis=basis, joules_per_output_token=joules, watts_error=0.01
            ),
        )

    assert judged(costing(1), costing(1.3)) == ["Joules per token"] and not judged(
        costing(1), costing(1.1)
    )
    for other in (costing(9, "probes"), run(1000)):
        assert judged(costing(1), other) == ["Joules per token"]
    assert judged(run(1000), costing(1), "not judged") == ["Joules per token"]


def test_a_run_that_counts_differently_is_still_judged():
    slower = run(ttft=3, tpot=3, token_source="chunks", histograms={})
    assert {"Requests/s", "TPOT median"} <= set(judged(run(token_source="server"), slower))


async def test_plans_are_paired_by_row_and_a_row_that_now_fails_fails(tmp_path):
    rows = [PlanRow("image", {}, None, "", label) for label in "ab"]
    run = quiet
    base = saved(tmp_path / "base.json", run(row=rows[0]), run(ttft=3, row=rows[1]))
    swapped = saved(tmp_path / "new.json", run(ttft=3, row=rows[1]), run(row=rows[0]))
    assert (await cli("compare", base, swapped))[0] == 0
    broken = Results(runs=[run(row=rows[0])], failed_rows=[FailedRow(rows[1], "died", [])])
    swapped.write_bytes(msgspec.json.encode(broken))
    assert (await cli("compare", base, swapped))[0] == 1


async def test_compare_as_a_gate(tmp_path):
    base = saved(tmp_path / "base.json", run())
    files = "--junit", tmp_path / "out.xml", "--markdown", tmp_path / "out.md"

    async def against(new, *more):
        return await cli("compare", base, saved(tmp_path / "new.json", new), *files, *more)

    status, output = await against(run(ttft=2))
    assert status == 1 and "Worse by more than 10%: TTFT median, TTFT p95" in output
    suite = ElementTree.parse(tmp_path / "out.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures"), len(suite.findall("*/failure"))) == (
        "6",
        "3",
        3,
    )
    assert "| TTFT median |" in (tmp_path / "out.md").read_text()
    assert (await against(run(ttft=1.2), "--tolerance=60%"))[0] == 0
    status, output = await against(run(ttft=1.5), "--tolerance=60%")
    assert status == 3 and "TTFT median" in output and "compare the two servers live" in output
    assert (await against(run(99)))[0] == 3 and "<failure" in (tmp_path / "out.xml").read_text()
    status, output = await against(
        replace(other := run(), settings=other.settings | {"input_tokens": 128})
    )
    assert status == 2 and "input_tokens is 64 in BASE and 128 in NEW" in output
    assert (await against(run(), "--tolerance=10"))[0] == 2


def test_results_as_they_are_saved(tmp_path):
    path = saved(tmp_path / "r.json", original := run())
    path.write_bytes(
        json.dumps(json.loads(path.read_bytes()), indent=2)
        .replace("\n", "\r\n")
        .encode("utf-8-sig")
    )
    assert read_results(path).runs == [original]
    for content, message in (
        ('{"v":2}', "newer benchd"),
        ('{"v":1}', "not a result"),
        ("", "not a result"),
    ):
        path.write_text(content)
        with pytest.raises(UserError, match=message):
            read_results(path)


def failed(measured, bounds):
    return [
        verdict.measure
        for verdict in thresholds.judge(measured, bounds)
        if verdict.result == "FAIL"
    ]


def test_thresholds():
    def failing(measured, *texts):
        return failed(measured, [thresholds.parse_threshold(text) for text in texts])

    assert failing(run(), "ttft.p95<500ms", "TTFT.p50 <= 0.1", "output_tokens_per_second>40") == [
        "ttft.p50"
    ]
    assert failing(run(), "joules_per_output_token<5") == ["joules_per_output_token"]
    assert failing(run(failing=0.5), "ttft.p95<500ms") == ["failed_fraction"]
    assert failing(run(failing=0.5), "ttft.p95<500ms", "good_fraction>40%") == []
    with pytest.raises(ValueError, match=r"did you mean ttft\.p95"):
        failing(run(), "ttft_p95<1")


@pytest.mark.parametrize(
    ("reference", "measured", "passes"),
    [
        ({"OP tokens/sec": 900}, {"output_tokens_per_second": 805}, True),
        ({"OP tokens/sec": 900}, {"output_tokens_per_second": 804}, False),
        ({"OP tokens/sec": 900}, {"output_tokens_per_second": 5000}, True),
        ({"Requests/Sec": 10}, {"requests_per_second": 1}, False),
        ({"Total latency (ms)": 1200, "Avg. InFlight requests": 0}, {"elapsed_seconds": 1.3}, True),
        ({"Total latency (ms)": 1200}, {"elapsed_seconds": 1.32}, False),
        ({"P99 latency (ms)": 9000}, {}, True),
        ({"Avg. Output tokens per request": 40}, {}, False),
    ],
)
def test_tensorrt_llms_references(tmp_path, reference, measured, passes):
    (path := tmp_path / "reference.json").write_text(json.dumps({"gpu": reference, "other": {}}))
    assert (not failed(run(**measured), read_reference(path, "gpu", 0.05, 50))) is passes
    for key in ("other", "missing", None):
        with pytest.raises(UserError):
            read_reference(path, key, 0.05, 50)


async def test_bench_as_a_gate(server, tmp_path):
    bench = "bench", server.url, "--requests=3", "--junit", tmp_path / "out.xml"
    assert (await cli(*bench, "--threshold=requests>3"))[0] == 0
    status, output = await cli(*bench, "--threshold=requests>4")
    assert (
        status == 1 and "at least 4" in output and "<failure" in (tmp_path / "out.xml").read_text()
    )


def test_two_results_of_conversations_are_judged_by_turn():
    def conversations(later_ttft):
        rng = random.Random(later_ttft)
        return run_of(
            [
                record(
                    turn=1 + n % 2,
                    ttft_seconds=(later_ttft if n % 2 else 0.5) * rng.uniform(0.98, 1.02),
                    tpot_seconds=0.01,
                    duration_seconds=2,
                    output_tokens=16,
                )
                for n in range(300)
            ]
        )

    results = {
        v.measure: v.result for v in compare_runs(conversations(0.05), conversations(0.1), 0.1)
    }
    assert (results["First-turn TTFT median"], results["Later-turn TTFT median"]) == (
        "pass",
        "FAIL",
    )


async def test_a_gate_that_does_not_finish_leaves_no_earlier_verdict(server, tmp_path):
    junit, markdown, stop = tmp_path / "gate.xml", tmp_path / "gate.md", asyncio.Event()
    gate = {"threshold": "ttft.p95<50s", "requests": 3, "junit": junit}
    await aio.bench(server.url, **gate)
    assert 'failures="0"' in junit.read_text()
    while_running = []

    def answer(request):
        while_running.append(junit.read_text())
        stop.set()
        return Answer(then="hang")

    server.answer = answer
    await aio.bench(server.url, **gate, markdown=markdown, stop=stop)
    assert 'failures="1"' in while_running[0] and junit.read_text() == while_running[0]
    assert "the run did not finish" in markdown.read_text()
