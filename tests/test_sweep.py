"""Sweeps against the simulator's engine, in virtual time."""

import asyncio
import json

import pytest
from msgspec.structs import replace
from pytest import approx

from benchd.config.probe import ProbeConfig
from benchd.config.probe_sections import Slo
from benchd.config.run_length import RunLength
from benchd.experiment import sweep
from benchd.results.report.levels import levels_table
from benchd.results.scaling import with_scaling
from tests.helpers import cli, free_port
from tests.runs import run as made_up_run
from tests.simulated import simulated_runs


def swept(how, *arguments, probe=None, **more):
    """Against four slots and a second per request, a tenth of it before the first token."""
    return simulated_runs(
        how, *arguments, probe=probe or ProbeConfig(), base_ms=100, decode_ms=60, **more
    )


def users(*levels):
    return [ProbeConfig().at(None, level) for level in levels]


def test_the_ideal_the_knee_and_saturation():
    runs = swept(sweep.sweep_levels, users(1, 2, 4, 8, 16), RunLength(requests=64)).runs
    assert [run.output_tokens_per_second for run in runs] == approx([16, 32, 64, 64, 64])
    assert [run.scaling.ideal_output_tokens_per_second for run in runs] == approx(
        [16, 32, 64, 128, 256]
    )
    assert [run.scaling.measured_over_ideal for run in runs] == approx([1, 1, 1, 0.5, 0.25])
    assert [run.concurrency for run in runs if run.scaling.knee] == [4]
    assert [run.concurrency for run in runs if run.scaling.saturated] == [8, 16]
    assert not any(
        run.scaling.knee
        for run in swept(sweep.sweep_levels, users(1, 2), RunLength(requests=8)).runs
    )


def test_an_interrupted_level_has_no_ideal_and_makes_no_knee():
    runs = swept(sweep.sweep_levels, users(1, 2, 8), RunLength(requests=64)).runs
    *whole, cut = with_scaling([*runs[:2], replace(runs[2], interrupted=True)])
    assert cut.scaling is None and not any(run.scaling.knee for run in whole)


def test_a_level_runs_until_stable_and_reports_its_stable_part():
    def slow_at_first(engine):
        engine.change(decode_ms=200)
        asyncio.get_running_loop().call_later(25, lambda: engine.change(decode_ms=60))

    [run] = swept(
        sweep.sweep_levels, users(2), RunLength(stable=0.1, window=20), during=slow_at_first
    ).runs
    assert run.stable and run.elapsed_seconds == approx(60, abs=1.5)
    assert (run.tpot_seconds.max, run.requests_per_second) == approx((0.06, 2), rel=0.001)


def test_a_level_that_never_settles_is_marked():
    [run] = swept(
        sweep.sweep_levels, [ProbeConfig(timeout=999).at(8, None)], RunLength(stable=0.1, window=5)
    ).runs
    assert run.stable is False and run.scaling.saturated
    assert run.saturation.sustained_per_second == approx(4, rel=0.02)


@pytest.mark.parametrize("first", [0.5, 30])
def test_the_search_finds_the_highest_rate_that_meets_the_slo(first):
    probe = ProbeConfig(rate=first, arrival="steady", slo=Slo(ttft=0.2))
    found = swept(sweep.search_rate, RunLength(requests=200), 0.95, probe=probe).search
    assert 3.8 <= found.surely_met == found.rate <= 4.01 < found.surely_missed <= 4.22


def test_a_rate_above_what_the_server_sustained_is_not_sure_to_pass():
    probe = ProbeConfig(rate=1.5, arrival="steady", slo=Slo(ttft=30))
    results = swept(sweep.search_rate, RunLength(requests=100), 0.95, probe=probe)
    assert results.search.surely_met <= 4 < 4.2 < results.search.rate
    assert "sustained only about 3.9" in levels_table(results).notes[-1]


def test_a_search_says_when_it_is_unsure_or_finds_nothing():
    found = swept(
        sweep.search_rate,
        RunLength(requests=20),
        0.95,
        probe=ProbeConfig(rate=1, slo=Slo(ttft=0.5)),
    ).search
    assert found.rate and found.surely_met is None
    results = swept(
        sweep.search_rate,
        RunLength(requests=5),
        0.95,
        probe=ProbeConfig(rate=1, slo=Slo(ttft=0.05)),
    )
    assert results.search.rate is None and len(results.runs) == 6


async def test_the_command(server, tmp_path):
    status, output = await cli(
        "sweep", server.url, "--concurrency=4,1,2", "--requests=8", "--json", tmp_path / "r.json"
    )
    runs = json.loads((tmp_path / "r.json").read_text())["runs"]
    assert status == 0 and [(run["concurrency"], run["requests"]["ok"]) for run in runs] == [
        (1, 8),
        (2, 8),
        (4, 8),
    ]
    assert "Of ideal" in output and "2 users: " in output
    status, output = await cli("sweep", f"127.0.0.1:{free_port()}", "--rate=1,2,3")
    assert status == 1 and output.count("\n") == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "give the levels"),
        (["--concurrency=1,two"], "an item of --concurrency must be a whole number"),
        (["--concurrency=1,0"], "--concurrency must be more than 0"),
        (["--search"], "--search needs --slo"),
        (["--rate=1", "--stable=5%", "--duration=20"], "--duration must be three windows"),
    ],
)
async def test_mistakes(flags, message):
    status, output = await cli("sweep", "localhost:1", *flags)
    assert status == 2 and message in output


def test_the_luck_of_the_arrivals_is_not_held_against_the_server():
    def at(rate, offered):
        tokens = {"offered_per_second": offered, "output_tokens_per_second": 16 * offered}
        return made_up_run(20, rate=rate, concurrency=None, **tokens)

    runs = with_scaling([at(4, 5.2), at(8, 7.8)])
    assert [run.scaling.measured_over_ideal for run in runs] == approx([1, 1])
