"""`--wait` and `--max-error-rate`."""

import itertools
import random

import pytest

from benchd import aio
from benchd.experiment import readiness
from benchd.results.error_rate import ErrorRate
from benchd.results.report.single import describe
from tests.helpers import cli
from tests.scripted import Answer, ScriptedServer, fine, page


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(readiness, "RETRY_AFTER", 0.001)


def at_first(times, early, then):
    calls = itertools.count()
    return lambda asked: early if next(calls) < times else then(asked)


async def test_it_waits_for_the_list_and_then_for_the_model(server):
    listed = server.pages["/v1/models"]
    server.pages["/v1/models"] = at_first(3, page({}, 503), lambda _: listed)
    server.calibration = at_first(3, page({}, 502), fine)
    run = await aio.bench(server.url, wait="1m", requests=2)
    assert (run.ok_requests, run.failed_requests, run.input_tokens) == (2, 0, 128)
    assert "wait" not in run.settings and run.calibration_note is None


async def test_a_server_that_never_comes_fails_with_its_error(server):
    server.pages["/v1/models"] = page({"error": "Loading model"}, 503)
    run = await aio.bench(server.url, wait="50ms", requests=2)
    assert not run.passed and "Loading model" in next(iter(run.errors))
    async with ScriptedServer() as old:
        for command in (["bench"], ["compare", old.url]):
            _, output = await cli(*command, server.url, "--wait", "50ms")
            [line] = (line for line in output.splitlines() if "Loading model" in line)
            assert "the server was not ready after benchd had waited" in line


async def test_a_run_that_began_before_the_server_was_ready_says_so(server):
    server.calibration = page({}, 503)
    run = await aio.bench(server.url, wait="50ms", requests=2)
    assert run.ok_requests == 2 and "benchd had waited" in describe(run)


async def test_refused_credentials_are_not_waited_for(server):
    server.pages["/v1/models"] = page({}, 401)
    run = await aio.bench(server.url, wait="1h", requests=2)
    assert run.requests["rejected"] == 1 and len(server.received) < 5


async def test_a_failing_run_stops_and_a_sweep_goes_no_higher(server, tmp_path):
    server.answer = lambda asked: fine(asked) if len(server.measured) == 1 else page({}, 500)
    flags = ["--max-error-rate", "20%", "--requests", "1000", "--json", tmp_path / "new.json"]
    status, output = await cli("sweep", server.url, "--concurrency", "10,20", *flags)
    assert status == 1 and "Stopped early: more than 20.0% of" in output
    assert len(server.measured) < 30 and "20 users" not in output

    server.answer = fine
    good = await aio.sweep(server.url, concurrency=[10, 20], requests=100)
    assert (await aio.compare(good, tmp_path / "new.json")).result == "FAIL"


@pytest.mark.parametrize(("limit", "passed"), [("20%", False), ("25%", True)])
async def test_a_run_too_short_to_stop_is_judged_at_its_end(server, limit, passed):
    server.answer = at_first(1, page({}, 500), fine)
    run = await aio.bench(server.url, max_error_rate=limit, requests=4)
    assert (run.passed, run.stopped_early) == (passed, False)
    assert ("Failed: more than" in describe(run)) != passed


def requests_until_stopped(limit, outcomes):
    rate = ErrorRate(limit)
    for count, failed in enumerate(outcomes, 1):
        rate.add(failed)
        if rate.is_surely_over:
            return count
    return None


def test_chance_does_not_stop_a_run_and_a_late_death_does():
    rng = random.Random(1)
    for _ in range(50):
        assert requests_until_stopped(0.2, (rng.random() < 0.15 for _ in range(2000))) is None
    assert requests_until_stopped(0.2, [True] * 100) == 10
    assert requests_until_stopped(0.2, [False] * 10_000 + [True] * 100) == 10_063
    assert requests_until_stopped(0, [False] * 50 + [True]) == 51


async def test_requests_that_a_hung_server_keeps_back_count_as_failed(server):
    server.answer = at_first(1, Answer(then="hang"), fine)
    load = {"rate": 200, "max_in_flight": 1, "duration": "1m", "timeout": "500ms"}
    run = await aio.bench(server.url, max_error_rate="50%", **load)
    assert (run.passed, run.stopped_early) == (False, True)


async def test_a_comparison_waits_for_the_new_server(server):
    async with ScriptedServer() as new:
        listed = new.pages["/v1/models"]
        new.pages["/v1/models"] = at_first(5, page({}, 503), lambda _: listed)
        found = await aio.compare(server.url, new.url, wait="1m", requests=2)
    assert found.requests == 2
