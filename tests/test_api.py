"""The Python API, as a user's program or test calls it."""

import asyncio
import contextlib
import gc
import gzip
import io
import json
import re
import resource
import signal
import socket
import subprocess
import sys
import threading
from datetime import timedelta
from pathlib import Path

import msgspec
import pytest

import benchd
from benchd.config.plan import Plan
from benchd.config.yaml_reader import load
from benchd.experiment.plans.state import PlanState, row_key
from tests.helpers import cli, eventually, free_port, read_lines
from tests.runs import run as made_up_run
from tests.scripted import Answer, ScriptedServer, fine

ROOT = Path(__file__).parent.parent


@pytest.fixture
def background_server():
    """A scripted server on a loop of its own, since a blocking call would stop the test's."""
    loop, server = asyncio.new_event_loop(), ScriptedServer()
    (thread := threading.Thread(target=loop.run_forever)).start()
    asyncio.run_coroutine_threadsafe(server.__aenter__(), loop).result()
    yield server
    asyncio.run_coroutine_threadsafe(server.__aexit__(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


def process_state():
    handlers = [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)]
    files = resource.getrlimit(resource.RLIMIT_NOFILE)
    return handlers, files, gc.get_freeze_count(), gc.isenabled(), sys.getswitchinterval()


def test_bench_returns_the_result_and_leaves_the_process_alone(background_server, capfd, tmp_path):
    before, during = process_state(), []
    background_server.answer = lambda request: during.append(process_state()) or fine(request)
    run = benchd.bench(
        background_server.url, rate=200, requests=5, output_tokens=4, json=tmp_path / "run.json"
    )
    assert (run.requests["ok"], run.output_tokens, run.rate, run.passed) == (5, 20, 200, True)
    assert 0 < run.ttft_seconds.p95 == run.ttft_seconds.max
    assert json.loads((tmp_path / "run.json").read_text())["runs"] == [
        json.loads(msgspec.json.encode(run))
    ]
    assert during == [before] * 5 and process_state() == before
    assert capfd.readouterr() == ("", "") and len(repr(run)) < 1000


async def test_the_blocking_calls_work_inside_a_loop_and_in_many_threads(background_server):
    def measure(users):
        return benchd.bench(background_server.url, concurrency=users, requests=2 * users)

    assert measure(1).requests["ok"] == 2
    runs = await asyncio.gather(*(asyncio.to_thread(measure, users) for users in (40, 41, 42)))
    assert [run.requests["ok"] for run in runs] == [80, 82, 84]


def test_ctrl_c_ends_the_load_before_it_is_raised(background_server):
    def interrupt(request):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return Answer(then="hang")

    background_server.answer = interrupt
    before = set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt):
        benchd.bench(background_server.url, duration="1h", timeout="1h")
    for thread in set(threading.enumerate()) - before:
        thread.join(60)
        assert not thread.is_alive()
    assert len(background_server.measured) == 1


async def test_a_cancelled_coroutine_leaves_no_task_and_a_stopped_one_returns(server):
    server.answer = lambda request: (
        fine(request) if len(server.measured) % 2 else Answer(then="hang")
    )
    running = asyncio.create_task(benchd.aio.bench(server.url, duration="1h"))
    await eventually(lambda: len(server.measured) == 2)
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running
    names = [task.get_coro().__qualname__ for task in asyncio.all_tasks()]
    assert all(name.startswith(("test_", "ScriptedServer")) for name in names), names
    running = asyncio.create_task(
        benchd.aio.bench(server.url, duration="1h", stop=(stop := asyncio.Event()))
    )
    await eventually(lambda: len(server.measured) == 4)
    stop.set()
    run = await running
    assert (run.interrupted, run.passed, run.requests["ok"]) == (True, False, 1)


async def test_keywords_as_text_as_python_values_and_as_flags_are_the_same(server, tmp_path):
    text = {
        "rate": "500",
        "timeout": "1m30s",
        "slo": ["ttft=5s", "tpot=0.00001"],
        "extra": ["temperature=0", 'stop=["a"]', "ignore_eos=null"],
        "header": "X-Team: search",
        "expect": "length",
        "cancel": "0.0001%@5tokens",
        "models": "m=3",
        "requests": "2",
    }
    values = {
        "rate": 500,
        "timeout": timedelta(seconds=90),
        "slo": {"ttft": "5s", "tpot": 1e-5},
        "extra": {"temperature": 0, "stop": ("a",), "ignore_eos": None},
        "header": {"X-Team": "search"},
        "expect": {"length": True},
        "cancel": {"share": "0.0001%", "tokens": 5},
        "models": {"m": 3},
        "requests": 2,
    }
    flags = [
        f"--{name}={each}"
        for name, value in text.items()
        for each in (value if isinstance(value, list) else [value])
    ]
    assert (await cli("bench", server.url, *flags, "--json", tmp_path / "run.json"))[0] == 0
    [by_flags] = json.loads((tmp_path / "run.json").read_text())["runs"]
    for keywords in (text, values):
        run = await benchd.aio.bench(server.url, **keywords)
        assert (run.settings, run.workload) == (by_flags["settings"], by_flags["workload"])
    assert by_flags["settings"]["slo"] == {"ttft": 5, "tpot": 1e-5, "duration": None}
    assert [request.headers["x-team"] for request in server.measured] == ["search"] * 6
    assert all(request.body["stop"] == ["a"] for request in server.measured)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"rate": -1}, "--rate must be more than 0"),
        ({"rate": True}, "--rate needs a value"),
        ({"rate": [1, 2]}, "--rate must be a single value"),
        ({"requests": 1.5}, "--requests must be a whole number"),
        ({"duration": "soon"}, "--duration must be a duration"),
        ({"duration": object()}, "--duration cannot be of the type object"),
        ({"slo": {"tfft": 1}}, "--slo: unknown key 'tfft'; did you mean 'ttft'"),
        ({"slo": 0.5}, "--slo must be text"),
        ({"expect": "contains"}, "--expect: contains needs a value"),
        ({"extra": {"a": object()}}, "--extra cannot be sent as JSON"),
        ({"extra": {"a": float("nan")}}, "--extra cannot be sent as JSON"),
        ({"threshold": "ttft.p96<1s"}, "did you mean ttft.p9"),
        ({"gpus": [0]}, "--gpus needs --energy"),
    ],
)
def test_a_wrong_value_is_a_user_error(keywords, message):
    with pytest.raises(benchd.UserError, match=re.escape(message)):
        benchd.bench("localhost:1", **keywords)


@pytest.mark.parametrize("argument", ["me:hunter2@localhost", "no-such/v1?key=hunter2"])
def test_an_error_does_not_quote_a_secret(argument):
    with pytest.raises(benchd.UserError) as raised:
        benchd.check(argument)
    assert "hunter2" not in str(raised.value)


async def test_empty_values_a_home_path_and_a_text_only_standard_output(
    server, tmp_path, monkeypatch
):
    monkeypatch.setenv("HOME", str(tmp_path))
    await benchd.aio.bench(server.url, requests=1, tokenizer="", threshold=None, json="~/r.json")
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        await benchd.aio.compare("~/r.json", "~/r.json", json="-")
    assert json.loads(printed.getvalue())["result"] == "inconclusive"


async def test_a_dry_run_finds_a_plan_and_its_progress_under_the_home_directory(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("HOME", str(tmp_path))
    path = tmp_path / "plan.yaml"
    path.write_text("server: {preset: vllm, image: i, model: m}")
    plan = load(path, Plan)
    with (state := PlanState(tmp_path / "state")).claimed():
        state.save_finished(path, {row_key(plan, plan.expanded()[0]): made_up_run()})
    status, output = await cli("sweep", "~/plan.yaml", "--dry-run", "--state-dir=~/state")
    assert status == 0 and "1 user (finished)" in output, output


async def test_a_dataset_that_is_refused_leaves_the_old_records_alone(server, tmp_path):
    dataset, records = tmp_path / "prompts.jsonl", tmp_path / "records.jsonl"
    dataset.write_text("")
    records.write_text("earlier\n")
    with pytest.raises(benchd.UserError, match=r"prompts\.jsonl"):
        await benchd.aio.bench(server.url, rate=1, dataset=dataset, records=records)
    assert records.read_text() == "earlier\n"


async def test_a_trace_that_is_damaged_far_down_still_runs(server, tmp_path):
    rows = [{"timestamp": 50 * n, "input_length": 20, "output_length": 2} for n in range(4000)]
    text = "".join(f"{json.dumps(row):500}\n" for row in rows)  # longer than is read at once
    (trace := tmp_path / "trace.jsonl.gz").write_bytes(gzip.compress(text.encode())[:-20])
    run = await benchd.aio.bench(server.url, dataset=trace, duration=0.2)
    assert run.ok_requests


async def test_a_call_that_reaches_no_server_leaves_no_exporter_running(monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{free_port()}")
    threads = set(threading.enumerate())
    await benchd.aio.bench(f"127.0.0.1:{free_port()}")
    await eventually(
        lambda: len(asyncio.all_tasks()) == 1 and set(threading.enumerate()) <= threads
    )


async def test_a_plan_can_be_stopped_while_docker_does_not_answer(tmp_path, monkeypatch):
    (plan := tmp_path / "plan.yaml").write_text("server: {preset: triton, image: i, model_path: .}")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("DOCKER_HOST", f"tcp://127.0.0.1:{silent.getsockname()[1]}")
        (stop := asyncio.Event()).set()
        assert (await benchd.aio.sweep(plan, stop=stop)).runs == []


def test_a_wrong_keyword_is_a_type_error():
    with pytest.raises(TypeError, match="'input_token'; did you mean 'input_tokens'"):
        benchd.bench("localhost:1", input_token=5)


def test_a_server_that_is_down_is_a_result_that_does_not_pass():
    url = f"127.0.0.1:{free_port()}"
    run, checked = benchd.bench(url), benchd.check(url)
    assert (run.passed, run.requests["unreachable"], run.ttft_seconds) == (False, 1, None)
    assert not benchd.check(url, offline="false").passed
    assert not checked.passed and "connection refused" in checked.targets[0].error


async def test_thresholds_are_verdicts_in_the_result(server):
    run = await benchd.aio.bench(server.url, requests=3, threshold=["requests>3", "requests>4"])
    verdicts = [(each.measure, each.value, each.at_least, each.result) for each in run.verdicts]
    assert verdicts[:2] == [("requests", 3, 3, "pass"), ("requests", 3, 4, "FAIL")]
    assert not run.passed


@pytest.mark.parametrize("output", ["json", "records"])
async def test_a_result_survives_a_file_that_cannot_be_written(server, output):
    with pytest.raises(benchd.ResultError, match="No space left") as raised:
        await benchd.aio.bench(server.url, requests=3, **{output: "/dev/full"})
    assert raised.value.result.requests["ok"] == 3


def test_sweep_and_check(background_server, tmp_path):
    records = tmp_path / "records.jsonl"
    results = benchd.sweep(background_server.url, concurrency=[4, 1], requests=4, records=records)
    assert [(run.concurrency, run.requests["ok"]) for run in results.runs] == [(1, 4), (4, 4)]
    assert sum("kind" not in line for line in read_lines(records)) == 8
    (config := tmp_path / "benchd.yaml").write_text(f"targets: [url: '{background_server.url}']")
    for subject in (background_server.url, config):
        checked = benchd.check(subject)
        [target] = checked.targets
        assert (checked.passed, target.model) == (True, "m")
        assert target.probes[0].record.input_tokens == 64


def test_compare_takes_runs():
    base = made_up_run(seed=1)
    slower = benchd.compare(base, made_up_run(seed=1, ttft=2))
    assert (slower.result, slower.passed) == ("FAIL", False)
    assert slower.verdicts[0].ratio_low < 2 < slower.verdicts[0].ratio_high
    assert benchd.compare(base, made_up_run(seed=1, ttft=1.5), tolerance="99%").passed
    assert benchd.compare(base, made_up_run(20)).result == "inconclusive"


def test_importing_benchd_imports_nothing_else():
    program = (
        "import sys, importlib; before = set(sys.modules); import benchd;"
        "print(*set(sys.modules) - before); benchd.sweep;"
        "print(*{'click', 'aiohttp', 'grpc', 'docker', 'opentelemetry'} & set(sys.modules))"
    )
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (output.stdout, output.stderr) == ("benchd\n\n", "")


def test_the_pytest_example_in_the_docs_runs(background_server, tmp_path, monkeypatch):
    text = (ROOT / "docs/python.md").read_text()
    example = re.search(r"```python\n(# test_.*?)```", text, re.DOTALL)[1]
    (tmp_path / "test_example.py").write_text(example.replace("rate=5", "rate=500"))
    monkeypatch.setenv("LLM_URL", background_server.url)
    ran = subprocess.run(
        [sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True, text=True
    )
    assert "2 passed" in ran.stdout, ran.stdout


@pytest.mark.parametrize(("figure", "times_all"), [("chunk_gap.max", True), ("ttft.max", False)])
async def test_a_bound_on_the_longest_gap_is_not_judged_by_a_sample(
    server, monkeypatch, figure, times_all
):
    probes, open_source = [], benchd.aio.open_source
    monkeypatch.setattr(benchd.aio, "open_source", lambda p: probes.append(p) or open_source(p))
    await benchd.aio.bench(server.url, requests=1, threshold=f"{figure}<2s")
    assert [probe.time_every_chunk for probe in probes] == [times_all]
