"""Requests that are built ahead of their time, and what identifies their dataset."""

import gzip
import json
import threading

import pytest
from msgspec.structs import replace

from benchd.alarm.detector import RegressionDetector
from benchd.alarm.replay import replay
from benchd.config.probe import ProbeConfig
from benchd.config.probe_sections import Media
from benchd.config.run_length import RunLength
from benchd.core.errors import UserError
from benchd.experiment.sweep import sweep_levels
from benchd.load import supply
from benchd.load.client import Call
from benchd.load.probe import PreparedRequest
from benchd.results.comparison import compare_results
from benchd.results.schema import Results
from benchd.workload import synthetic
from benchd.workload.source import RequestSource
from tests.daemons import probed
from tests.helpers import bench, eventually, read_lines
from tests.histories import HOUR, START, history, step
from tests.scripted import Answer, chat, sse
from tests.simulated import simulated_runs
from tests.test_runner import FakeProbe, run


def rows(path, count, last="end", newline="\n"):
    lines = [json.dumps({"prompt": f"row {n}"}) for n in range(count)] + [f'{{"prompt": "{last}"}}']
    path.write_bytes(newline.join(lines).encode())
    return path


@pytest.mark.parametrize("load", [{"rate": 50}, {"concurrency": 3}])
@pytest.mark.parametrize("kind", ["dataset", "images", "input_tokens"])
async def test_a_costly_request_is_not_built_on_the_event_loop(
    server, tmp_path, monkeypatch, kind, load
):
    content = {
        "dataset": rows(tmp_path / "d.jsonl", 3),
        "images": Media(size="64x64"),
        "input_tokens": 9000,
    }
    on_loop, build = [], RequestSource.content

    def watched(*arguments):
        on_loop.append(threading.current_thread() is threading.main_thread())
        return build(*arguments)

    monkeypatch.setattr(RequestSource, "content", watched)
    server.answer = server.calibration = Answer(sse(chat("a", "length"), "[DONE]"))
    result, _ = await bench(server.url, 20, **{kind: content[kind]}, **load)
    assert result.ok_requests == 20 and not any(on_loop[1:])  # the first is only an example


async def test_the_queue_keeps_order_skips_what_is_discarded_and_bounds_its_memory():
    built = []

    def build(row):
        built.append(row)
        return PreparedRequest(row, Call(None, body=bytes(8 << 20)))

    queue = supply.QueuedSupply(iter(range(1000)), build, at_once=1, rate=1000)
    await queue.fill(1000)
    assert supply.LEAST_AHEAD <= len(built) <= supply.MOST_BYTES // (16 << 20)
    assert [(await queue.take()).row for _ in range(20)] == list(range(20))
    queue.discard(500)
    assert (await queue.take()).row == 520 and len(built) < 60


async def test_an_error_in_the_thread_is_raised():
    queue = supply.QueuedSupply(iter(range(9)), lambda row: 1 / 0, at_once=1, rate=0)
    with pytest.raises(ZeroDivisionError):
        await queue.take()


def test_a_traces_rows_keep_their_times_when_some_are_skipped(tmp_path):
    path = tmp_path / "trace.csv"
    lines = (f"{n},{n + 10},1" for n in range(50))
    path.write_text("\n".join(["TIMESTAMP,ContextTokens,GeneratedTokens", *lines]))
    sent = {}

    class Recording(FakeProbe):
        def attempt(self, planned, emit, prepared):
            sent[round(planned)] = prepared.row.row.input_tokens
            return super().attempt(planned, emit, prepared)

    def stall(loop):
        loop.now += 20

    probe = run(Recording(dataset=path, speed=1), at={5.5: stall})
    assert probe.skips == {"late": 19} and len(sent) == 31
    assert all(tokens == second + 10 for second, tokens in sent.items())


def test_every_byte_is_its_word():
    assert synthetic.prompt_of_blocks(600, [1], 600, "").count(" ") == 599
    assert set(synthetic.fresh_text(20_000).split(" ")) == set(synthetic.WORDS)


async def test_compare_tells_apart_datasets_that_differ_only_far_down(server, tmp_path):
    async def measured(path):
        return Results(runs=[(await bench(server.url, dataset=path))[0]])

    base = await measured(rows(tmp_path / "a.jsonl", 1500))
    resaved = rows(tmp_path / "b.jsonl", 1500, newline="\r\n")
    resaved.write_bytes(gzip.compress(b"\xef\xbb\xbf" + resaved.read_bytes() + b"\r\n"))
    other = await measured(rows(tmp_path / "c.jsonl", 1500, last="other"))
    released = Results(runs=[replace(other.runs[0], dataset_digest=None)])
    for same in (await measured(resaved), released):
        assert compare_results(base, same, 0.1, ("a", "b")).result == "inconclusive"
    with pytest.raises(UserError, match="differ further down"):
        compare_results(base, other, 0.1, ("a", "c"))


async def test_the_daemons_records_name_the_whole_dataset(server, daemon, tmp_path):
    path = rows(tmp_path / "a.jsonl", 1500)
    digest = RequestSource(ProbeConfig(dataset=path)).whole_digest()
    target = probed("t", server.url, dataset=str(path), interval="20ms")
    async with daemon(targets=[target]) as live:
        await eventually(lambda: digest in [x.get("dataset") for x in read_lines(live.records)])


def test_a_baseline_stays_with_its_dataset_and_an_edit_far_down_gets_another():
    def with_digest(record):
        hours = (record.time - START) / HOUR  # a restart at hour 3 leaves a moment with none
        digest = None if hours < 1 or 3 < hours < 3.01 else "a" if hours < 2 else "b"
        return replace(record, dataset=digest)

    detector = RegressionDetector()
    assert not replay(map(with_digest, history(4 * HOUR, 5, step(3, 2 * HOUR))), detector)
    assert [each.dataset for each in detector.workloads.values()] == ["a", "b"]
    assert replay(map(with_digest, history(1.5 * HOUR, 5, step(3, HOUR))))


@pytest.mark.parametrize("is_trace", [False, True])
def test_a_warm_up_loses_no_row(tmp_path, is_trace):
    path = tmp_path / "trace.csv"
    lines = (f"{n},{10 * n + 100},1" for n in range(30))
    path.write_text("\n".join(["TIMESTAMP,ContextTokens,GeneratedTokens", *lines]))
    load = {"speed": 1} if is_trace else {"rate": 1, "arrival": "steady"}
    probe, lines = ProbeConfig(dataset=path, **load), []

    def measure(sequence, target):
        return sequence.measure(target, probe, RunLength(requests=15, warmup=9.5))

    simulated_runs(measure, probe=probe, records=lines)
    sent = [line["input_tokens"] for line in map(json.loads, lines) if "kind" not in line]
    assert sent == [10 * n + 100 for n in range(10, 25)]


def test_the_users_own_cap_is_not_the_servers_saturation():
    probe = ProbeConfig(rate=40, max_in_flight=1)
    [level] = simulated_runs(sweep_levels, [probe], RunLength(duration=10), probe=probe).runs
    assert level.skipped["in_flight_cap"] > 200 and level.saturation is None
