"""A run is the same whether it is built live or from its records, with streaming or without."""

import functools

import msgspec
import pytest
from pytest import approx

from benchd.config.probe import ProbeConfig
from benchd.config.probe_sections import Slo
from benchd.config.run_length import RunLength
from benchd.core.events import RunEnded, Started
from benchd.core.runs import PlanRow
from benchd.experiment.sweep import RunSequence, search_rate, sweep_levels
from benchd.export.jsonl import encode_line
from benchd.results.builder import runs_from_records
from benchd.results.comparison import compare_results
from benchd.results.records_file import RecordsReader
from benchd.results.report.levels import levels_table
from benchd.results.report.notes import notes_on
from benchd.results.schema import Results
from tests.helpers import record
from tests.simulated import simulated_runs


@pytest.fixture
def read_back(tmp_path):
    def read(lines):
        (path := tmp_path / "records.jsonl").write_bytes(b"".join(lines))
        runs = runs_from_records(reader := RecordsReader(path))
        assert reader.warning is None
        return runs

    return read


def measured(length, server, records=None, **probe):
    config = ProbeConfig(**probe)
    return simulated_runs(
        RunSequence.measure, config, length, probe=config, records=records, **server
    )


def assert_same(built, live):
    built, live = msgspec.structs.asdict(built), msgspec.structs.asdict(live)
    ends = [[window.end_seconds for window in run.pop("windows")] for run in (built, live)]
    assert built == live and ends[0] == approx(ends[1], abs=1e-5)


HANGING = {"slots": 100, "base_ms": 100, "fault": "hang", "fault_rate": 0.05}
CASES = {
    "hung requests": (RunLength(duration=10), HANGING, {"rate": 25, "timeout": 20}),
    "a counted run": (RunLength(requests=5), {}, {"interval": 10}),
    "users after a warm-up": (RunLength(duration=5, warmup=1.3), {}, {"concurrency": 6}),
    "a stable rate": (RunLength(stable=0.2, window=3), {"noise": 0.05}, {"rate": 2}),
    "a stable run": (RunLength(stable=0.2, window=3), {"noise": 0.05}, {"concurrency": 2}),
    "saturation": (RunLength(duration=10), {"slots": 1}, {"rate": 20}),
    "a skipped request": (RunLength(duration=10), {}, {"rate": 20, "max_in_flight": 2}),
}


@pytest.mark.parametrize("case", CASES)
def test_the_records_give_the_run_that_was_measured(read_back, case):
    length, server, probe = CASES[case]
    live = measured(length, server, lines := [], **probe)
    [built] = read_back(lines)
    assert_same(built, live)


def test_hung_requests_do_not_lower_the_throughput_of_a_killed_runs_records(read_back):
    length, server, probe = CASES["hung requests"]
    live = measured(length, server, lines := [], **probe)
    assert live.requests["timeout"] and RunEnded.__struct_config__.tag.encode() in lines.pop()
    [built] = read_back(lines)
    assert built.interrupted
    assert built.requests_per_second == approx(live.requests_per_second, rel=0.01)


def test_a_sweeps_records_give_its_knee_and_its_ideal(read_back):
    levels = [ProbeConfig().at(None, users) for users in (1, 2, 4, 8)]
    live = simulated_runs(
        sweep_levels, levels, RunLength(requests=32), probe=ProbeConfig(), records=(lines := [])
    )
    built = read_back(lines)
    assert [run.concurrency for run in built if run.scaling.knee] == [4]
    assert levels_table(Results(runs=built)) == levels_table(live)


def test_the_records_hold_no_prompt_or_extra_but_still_pair_with_the_result(read_back):
    probe = {"prompt": "hunter2 " + "a" * (2 << 20), "extra": {"key": "hunter2"}}
    live = measured(RunLength(requests=1), {}, lines := [], **probe)
    assert b"hunter2" not in b"".join(lines) and live.settings["extra"] == {"key": "hunter2"}
    pair = Results(runs=read_back(lines)), Results(runs=[live])
    assert compare_results(*pair, 0.1, ("a", "b")).result == "inconclusive"  # and not refused


def test_a_prompt_that_only_starts_like_a_digest_is_not_recorded():
    measured(RunLength(requests=1), {}, lines := [], prompt="sha256: explain it, hunter2")
    assert lines and b"hunter2" not in b"".join(lines)


def test_a_searchs_records_give_its_levels_in_order(read_back):
    probe = ProbeConfig(rate=4, arrival="steady", slo=Slo(ttft=0.1))
    live = simulated_runs(
        search_rate, RunLength(requests=50), 0.9, probe=probe, records=(lines := [])
    )
    assert levels_table(Results(runs=read_back(lines))).rows == levels_table(live).rows


def test_only_the_last_attempt_at_a_plans_row_counts(read_back):
    def attempt(users):
        probe, lines = ProbeConfig().at(None, users), []
        measure = functools.partial(RunSequence.measure, row=PlanRow("i", {}, None, "", probe.name))
        simulated_runs(measure, probe, RunLength(requests=8), probe=probe, records=lines)
        return lines

    killed_at_once = attempt(1)[:2]
    one, two, four = read_back([*killed_at_once, *attempt(1), *attempt(2), *attempt(4)[:-1]])
    assert (one.ok_requests, two.scaling.measured_over_ideal) == (8, approx(1))
    assert four.interrupted and four.scaling is None


def test_a_daemons_probe_is_not_taken_for_a_level_and_starts_with_its_first_request(read_back):
    requests = [record(time=at, probe="4 users", duration_seconds=1) for at in (5, 9, 0)]
    [run] = read_back(map(encode_line, [Started(time=0, target="t"), *requests]))
    assert (run.label, run.concurrency, run.time, run.elapsed_seconds) == ("t/4 users", None, 0, 10)


def unstreamed(seconds, rate, slots=100):
    server = {"slots": slots, "base_ms": 1000 * seconds, "decode_ms": 0, "noise": 0.02}
    return measured(RunLength(requests=150), server, rate=rate, arrival="steady", stream=False)


@pytest.mark.parametrize(
    ("seconds", "result", "ratio"), [(0.278, "FAIL", 4.88), (0.057, "pass", 1)]
)
def test_the_gate_judges_duration_without_streaming(seconds, result, ratio):
    base, new = (Results(runs=[unstreamed(each, rate=2)]) for each in (0.057, seconds))
    comparison = compare_results(base, new, 0.1, ("base", "new"))
    median, p95, *others = comparison.verdicts
    assert (comparison.result, median.result, p95.result) == (result, result, result)
    assert (median.measure, median.ratio) == ("Duration median", approx(ratio, rel=0.01))
    assert {verdict.result for verdict in others} == {"pass"}


def test_saturation_is_seen_without_streaming():
    run = unstreamed(1 / 8.6, rate=25, slots=1)
    assert run.saturation.offered_per_second == approx(25)
    assert run.saturation.sustained_per_second == approx(8.6, rel=0.01)
    assert "saturated" in notes_on(run)[0] and "of the mean duration" in notes_on(run)[0]
    assert "Duration p95" in levels_table(Results(runs=[run])).head
    assert unstreamed(1 / 8.6, rate=8, slots=1).saturation is None
