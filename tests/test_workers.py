"""`--workers`: real worker processes against a scripted server."""

import asyncio
import json
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from itertools import islice

import msgspec
import psutil
import pytest
from pytest import approx

import benchd
from benchd.config.probe import ProbeConfig
from benchd.config.run_length import RunLength
from benchd.config.shard import WHOLE, Shard
from benchd.config.target import TargetConfig
from benchd.experiment.sweep import Environment, run_sequence
from benchd.experiment.workers.counter import SharedCounter
from benchd.experiment.workers.generator import useful_workers
from benchd.experiment.workers.pool import WorkerPool, WorkerTuning
from benchd.load.schedule import arrivals, shard_requests
from tests.helpers import cli, ended, eventually, read_lines, started
from tests.scripted import Answer, fine, page
from tests.test_energy import dcgm
from tests.test_otlp import attributes, collector  # noqa: F401


def workers_of(pid=None):
    children = psutil.Process(pid).children()
    return [each for each in children if "benchd.experiment.workers.main" in each.cmdline()]


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def after(seconds):
    async def answer(request):
        await asyncio.sleep(seconds)
        return fine(request)

    return answer


def jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def requests_in(path):
    return [line for line in read_lines(path) if "kind" not in line]


@pytest.mark.parametrize("load", [{"rate": 50}, {"rate": 50, "arrival": "steady"}])
def test_workers_send_their_machines_arrivals_however_many_the_others_have(load):
    probe, machine = ProbeConfig(**load), Shard(1, 3)

    def sent(shard):
        count = shard_requests(probe, 500, shard)
        return list(islice(arrivals(probe, random.Random(), False, shard), count))

    for count in (2, 5):
        parts = [sent(machine.of_worker(number, count)) for number in range(count)]
        assert all(parts) and sorted(at for part in parts for at in part) == sent(machine)


@pytest.mark.parametrize(
    ("probe", "requests", "shard", "useful"),
    [
        ({"rate": 1}, None, WHOLE, 4),
        ({"concurrency": 3}, None, WHOLE, 3),
        ({"concurrency": 5}, None, Shard(1, 2), 2),
        ({"concurrency": 9}, 2, WHOLE, 2),
        ({"rate": 9, "max_in_flight": 1}, None, WHOLE, 1),
    ],
)
def test_no_worker_is_started_that_would_have_nothing_to_do(probe, requests, shard, useful):
    length = RunLength(requests=requests, workers=4)
    count, note = useful_workers(ProbeConfig(**probe), length, shard)
    assert count == useful and (note is None) == (useful == 4)


async def test_the_user_is_told_of_workers_that_are_not_used(server):
    _, output = await cli("bench", server.url, "--concurrency=1", "--requests=2", "--workers=4")
    assert "Using 1 of the 4 workers, since each needs a user of its own." in output


def test_the_shared_counter_gives_no_number_twice():
    counter = SharedCounter()
    code = (
        "from benchd.experiment.workers.counter import SharedCounter as C; input();"
        f"c = C({counter.descriptor}); print(*[c.increment() for _ in range(50_000)])"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    both = [
        subprocess.Popen([sys.executable, "-c", code], pass_fds=[counter.descriptor], **pipes)
        for _ in range(2)
    ]
    for process in both:
        process.stdin.write(b"\n")
    numbers = [int(word) for process in both for word in process.communicate()[0].split()]
    counter.close()
    assert sorted(numbers) == list(range(1, 100_001))


@pytest.mark.parametrize("load", ["--concurrency=5", "--rate=200"])
async def test_the_records_of_all_workers_give_the_same_run(server, tmp_path, load):
    jsonl(tmp_path / "rows.jsonl", [{"prompt": f"row {n}"} for n in range(2000)] + [{}])
    flags = "--requests=101", "--dataset=rows.jsonl", "--repeat", "--warmup=0.1", "--workers=3"
    server.answer = after(0.01)
    outputs = "--json=run.json", "--records=run.jsonl"
    assert (await cli("bench", server.url, load, *flags, *outputs, cwd=tmp_path))[0] == 0
    assert len({request.prompt for request in server.measured}) == len(server.measured) > 101
    assert (await cli("report", "run.jsonl", "--json=again.json", cwd=tmp_path))[0] == 0
    [run], [again] = (
        json.loads((tmp_path / f).read_text())["runs"] for f in ("run.json", "again.json")
    )
    assert (run["requests"]["ok"], run["workers"], run["split"]) == (101, 3, None)
    assert "skipped 1 of the rows" in run["dataset_notes"][0]
    for name in ("requests", "workers", "elapsed_seconds", "histograms", "chunk_gap_seconds"):
        assert run[name] == again[name]
    assert min(line["time"] for line in requests_in(tmp_path / "run.jsonl")) >= run["time"]


async def test_workers_send_the_parents_workload_and_hide_its_secrets(server, monkeypatch):
    def strict(request):
        refused = page({"error": "unknown field ignore_eos"}, 400)
        return refused if "ignore_eos" in request.body else fine(request)

    def trials():
        return sum(r.headers.get("x-benchd") == "calibration" for r in server.received if r.body)

    seen = []
    server.calibration = strict
    server.answer = lambda request: (
        seen.extend(w.cmdline() for w in workers_of()) or strict(request)
    )
    monkeypatch.setenv("TOKEN", "open-sesame")
    flags = {
        "concurrency": 2,
        "requests": 6,
        "token_env": "TOKEN",
        "header": "X-Api-Key: hush-1234",
    }
    alone = await benchd.aio.bench(server.url, **flags)
    trials_alone = trials()
    run = await benchd.aio.bench(server.url, workers=2, **flags)
    assert trials() == 2 * trials_alone and run.input_tokens == 6 * 64 and run.ok_requests == 6
    assert (run.workload, run.settings) == (alone.workload, alone.settings)
    assert {request.headers["authorization"] for request in server.received} == {
        "Bearer open-sesame"
    }
    assert seen and "hush" not in repr(seen) and not workers_of()
    server.answer = page({"error": "open-sesame is wrong"}, 500)
    assert (await benchd.aio.bench(server.url, workers=2, **flags)).errors == {
        "HTTP 500: <secret> is wrong": 6
    }


async def test_users_share_the_requests_so_that_a_slow_one_does_not_end_alone(server):
    async def first_waits_for_the_rest(request):
        if len(server.measured) == 1:
            await eventually(lambda: len(server.measured) == 20, patience=20)
        return fine(request)

    server.answer = first_waits_for_the_rest
    run = await benchd.aio.bench(server.url, concurrency=2, requests=20, workers=2)
    assert run.ok_requests == len(server.measured) == 20


async def test_all_at_once_is_one_round(server):
    async def once_all_have_come(request):
        await eventually(lambda: len(server.measured) == 31, patience=20)
        return fine(request)

    server.answer = once_all_have_come
    run = await benchd.aio.bench(server.url, all_at_once=True, requests=31, workers=3)
    assert run.ok_requests == 31


async def test_no_worker_waits_out_a_pause_after_the_last_request(server):
    async with asyncio.timeout(60):
        flags = {"concurrency": 2, "turns": 2, "think_time": "10m", "requests": 2}
        assert (await benchd.aio.bench(server.url, workers=2, **flags)).ok_requests == 2


async def test_a_steady_rate_stays_steady_and_ends_on_time(server, tmp_path):
    load = {"rate": 20, "arrival": "steady", "duration": 0.975}
    run = await benchd.aio.bench(server.url, workers=3, records=tmp_path / "r", **load)
    due = sorted(line["time"] - line["lag_seconds"] for line in requests_in(tmp_path / "r"))
    places = [(at - run.time) * 20 for at in due]
    assert places == approx([round(place) for place in places], abs=0.2)
    assert len({round(place) for place in places}) == len(places) > 10 and max(places) < 19.5


async def test_a_trace_keeps_its_times_and_prefixes_across_a_warm_up(server, tmp_path):
    row = {"input_length": 600, "output_length": 2, "hash_ids": [1, 2]}
    times = [0, 10, 60_000, 60_400, 60_500, 60_600]
    trace = jsonl(tmp_path / "trace.jsonl", [row | {"timestamp": at} for at in times])
    await benchd.aio.bench(server.url, dataset=trace, warmup=0.3, workers=3, records=tmp_path / "r")
    due = sorted(line["time"] - line["lag_seconds"] for line in requests_in(tmp_path / "r"))
    assert [at - due[0] for at in due] == approx([0, 0.4, 0.5, 0.6], abs=0.03)
    assert len({request.prompt[:1000] for request in server.measured}) == 1


async def test_conversations_are_whole_and_traced(server, collector, monkeypatch):  # noqa: F811
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "always_on")
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "true")
    run = await benchd.aio.bench(server.url, concurrency=2, turns=3, requests=24, workers=2)
    assert run.ok_requests == 24 and run.conversations["completed"] >= 7
    turns = [attributes(span) for span in collector.spans if span.kind == 3]
    assert len(turns) == 24 and {turn["gen_ai.request.max_tokens"] for turn in turns} == {16}
    assert server.measured[-1].prompt.encode() in collector.raw
    conversations = [span for span in collector.spans if span.name == "conversation"]
    assert len(conversations) == sum(run.conversations.values())


async def test_stability_energy_and_thresholds_cover_the_whole_run(server, tmp_path):
    began, server.answer = time.monotonic(), after(0.05)
    server.pages["/gpu"] = lambda _: Answer(dcgm(200 * (time.monotonic() - began)).encode())
    run = await benchd.aio.bench(
        server.url,
        workers=2,
        concurrency=4,
        stable=0.9,
        window=1.5,
        energy=f"{server.url}/gpu",
        idle_watts=50,
        threshold=["requests>100", "duration.p50<10ms"],
        records=tmp_path / "r",
    )
    assert run.stable and run.energy.mean_watts == approx(200, rel=0.1)
    assert run.energy.basis_tokens == run.output_tokens == 16 * run.ok_requests
    assert [verdict.result for verdict in run.verdicts[:2]] == ["pass", "FAIL"]
    lines = read_lines(tmp_path / "r")
    [start, *opened] = (
        x["time"] for x in lines if x.get("event") in ("run_started", "window_started")
    )
    assert [at - start for at in opened[:2]] == approx([1.5, 3], abs=1e-3)


@pytest.mark.parametrize("status", [500, 404])
async def test_failures_stop_every_worker(server, status):
    server.answer = server.calibration = page({"error": "no"}, status)
    limit = {"max_error_rate": 0.2} if status == 500 else {}
    run = await benchd.aio.bench(server.url, workers=2, rate=100, duration="10m", **limit)
    assert run.failed_requests == len(server.measured) and not run.interrupted
    assert run.stopped_early == (status == 500)


async def test_a_sweep_keeps_its_workers(server):
    pids = set()
    server.answer = lambda request: pids.update(w.pid for w in workers_of()) or fine(request)
    results = await benchd.aio.sweep(server.url, concurrency=[1, 2, 3, 8], requests=9, workers=3)
    assert [(run.workers, run.ok_requests) for run in results.runs] == [
        (1, 9),
        (2, 9),
        (3, 9),
        (3, 9),
    ]
    assert len(pids) == 3 and not workers_of()


async def test_machines_with_workers_merge_as_shards(server, tmp_path):
    rows = jsonl(tmp_path / "rows.jsonl", [{"prompt": f"row {n}"} for n in range(400)])
    flags = {"rate": 300, "requests": 90, "dataset": rows, "repeat": True}
    await asyncio.gather(
        benchd.aio.bench(server.url, shard="0/2", workers=2, json=tmp_path / "0.json", **flags),
        benchd.aio.bench(server.url, shard="1/2", json=tmp_path / "1.json", **flags),
    )
    assert Counter(Counter(request.prompt for request in server.measured).values()) == {1: 90}
    assert (await cli("report", "0.json", "1.json", "--json=all.json", cwd=tmp_path))[0] == 0
    assert json.loads((tmp_path / "all.json").read_text())["runs"][0]["requests"]["ok"] == 90


async def test_a_script_needs_no_guard_and_prints_nothing(server, tmp_path):
    (tmp_path / "script.py").write_text(
        "import benchd, signal\n"
        f"run = benchd.bench({server.url!r}, concurrency=2, requests=4, workers=2)\n"
        "assert signal.getsignal(signal.SIGINT) is signal.default_int_handler\n"
        "print(run.ok_requests, run.workers)\n"
    )
    process = await asyncio.create_subprocess_exec(
        sys.executable, tmp_path / "script.py", stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    assert await ended(process) == (0, "4 2\n")


def long_run(server, tmp_path, command="bench"):
    server.answer = after(0.02)
    flags = "--concurrency=4", "--workers=2", "--duration=10m", f"--json={tmp_path / 'run.json'}"
    return started(command, server.url, *flags, start_new_session=True)


def saved_run(tmp_path):
    [run] = msgspec.json.decode((tmp_path / "run.json").read_bytes(), type=benchd.Results).runs
    return run


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
async def test_a_signal_to_the_whole_group_gives_the_partial_result(server, tmp_path, number):
    async with long_run(server, tmp_path) as process:
        await eventually(lambda: len(server.measured) > 20)
        server.answer, answered = Answer(then="hang"), len(server.measured)
        await eventually(lambda: len(server.measured) == answered + 4)
        workers = workers_of(process.pid)
        os.killpg(process.pid, number)
        status, output = await ended(process)
    run = saved_run(tmp_path)
    assert (status, run.interrupted, "Error" in output) == (130, True, False)
    assert (run.ok_requests, run.requests["cancelled"]) == (answered, 4)
    assert len(workers) == 2 and all(map(is_gone, workers))


async def test_ctrl_c_while_the_workers_start(server, tmp_path):
    async with long_run(server, tmp_path) as process:
        await eventually(lambda: workers_of(process.pid))
        os.killpg(process.pid, signal.SIGINT)
        status, output = await ended(process)
    assert status == 130 and "Error" not in output


@pytest.mark.parametrize("command", ["bench", "sweep"])
async def test_a_workers_death_is_an_error(server, tmp_path, command):
    async with long_run(server, tmp_path, command) as process:
        await eventually(lambda: len(server.measured) > 40)
        first, second = workers_of(process.pid)
        first.kill()
        status, output = await ended(process)
    assert status == 2 and f"(process {first.pid}) was killed" in output and is_gone(second)
    assert saved_run(tmp_path).interrupted and not saved_run(tmp_path).passed


async def test_no_worker_outlives_its_parent(server, tmp_path):
    async with long_run(server, tmp_path) as process:
        await eventually(lambda: len(server.measured) > 8)
        workers = workers_of(process.pid)
        process.kill()
        await eventually(lambda: all(map(is_gone, workers)), patience=10)
    assert len(workers) == 2


async def test_cancelling_the_coroutine_ends_the_workers(server):
    task = asyncio.create_task(benchd.aio.bench(server.url, rate=50, duration="10m", workers=2))
    await eventually(lambda: server.measured)
    workers = workers_of()
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled() and len(workers) == 2 and all(map(is_gone, workers))


async def test_a_worker_that_hangs_is_given_up_on(server):
    pool, probe = WorkerPool(), ProbeConfig(rate=50)
    environment = Environment(new_worker_pool=lambda: pool)
    async with run_sequence(None, None, environment=environment) as sequence:
        length = RunLength(duration=600, workers=2)
        task = asyncio.create_task(sequence.measure(TargetConfig(url=server.url), probe, length))
        await eventually(lambda: server.measured)
        pool.tuning = WorkerTuning(patience=1)  # only now, since starting may take longer
        await eventually(lambda: len(server.measured) > 20)
        (hung := workers_of()[0]).suspend()
        assert (await task).interrupted and sequence.should_stop
    with pytest.raises(benchd.UserError, match=rf"\(process {hung.pid}\) did not respond for 1 s"):
        sequence.check_workers()
    assert is_gone(hung)


async def test_a_workers_own_error_is_passed_on(server, tmp_path):
    rows = jsonl(tmp_path / "rows.jsonl", [{"prompt": "a"}])
    server.calibration = lambda request: jsonl(rows, [{"prompt": "b"}]) and fine(request)
    with pytest.raises(benchd.ResultError, match=r"rows\.jsonl changed while") as raised:
        await benchd.aio.bench(server.url, rate=5, dataset=rows, workers=2)
    assert raised.value.result.interrupted and not server.measured


async def test_a_secret_from_a_pipe_is_refused_since_only_one_process_could_read_it(tmp_path):
    os.mkfifo(pipe := tmp_path / "token")
    with pytest.raises(benchd.UserError, match="each worker reads it"):
        await benchd.aio.bench("127.0.0.1:1", rate=5, token_file=pipe, workers=2)
