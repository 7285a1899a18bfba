"""Runs whose figures would mislead: load that was not sent, buffering, and prompts cut short."""

import asyncio
import gzip
import json
import signal
import zlib
from xml.etree import ElementTree

import pytest
from msgspec.structs import replace

from benchd.alarm.replay import replay
from benchd.core.record import BUFFERED_NOTE, TRUNCATED_NOTE, Outcome
from benchd.core.runs import Split
from benchd.results import thresholds
from benchd.results.comparison import compare_results
from benchd.results.report.notes import notes_on
from benchd.results.schema import Latency, Results
from tests.daemons import probed
from tests.helpers import bench, cli, ended, eventually, one, started
from tests.histories import HOUR, START, history, step
from tests.runs import run, saved
from tests.scripted import Answer, chat, fine, page, sse, usage


def verdicts(result, bound="ttft.p95<10s"):
    judged = thresholds.judge(result, [thresholds.parse_threshold(bound)])
    return {verdict.measure: verdict.result for verdict in judged}


def skipping(reason, count):
    whole = run()
    return replace(whole, skipped=whole.skipped | {reason: count})


@pytest.mark.parametrize(
    ("short", "measure"),
    [
        (skipping("late", 1000), "load not sent"),
        (skipping("resources", 30), "load not sent"),
        (run(lag_seconds=Latency(*[0.1] * 6)), "load not sent"),
        (run(requests=300, late_requests=200, histograms={}), "latencies left out"),
        (run(split=Split(2, None, None, together=0.5)), "time without all shards"),
    ],
)
def test_a_run_that_fell_short_is_inconclusive_at_every_gate(short, measure):
    found = verdicts(short)
    assert found.pop(measure) == "inconclusive" and set(found.values()) == {"not judged"}
    for pair in ((run(), short), (short, run())):
        comparison = compare_results(*(Results(runs=[each]) for each in pair), 0.1, ("a", "b"))
        assert comparison.result == "inconclusive"


def test_a_hiccup_is_no_shortfall():
    assert set(verdicts(skipping("late", 10)).values()) == {"pass"}


def failures_in(junit):
    return [case.get("name") for case in ElementTree.parse(junit).findall(".//testcase[failure]")]


async def test_bench_exits_with_3_if_it_was_stopped_for_most_of_its_run(server, tmp_path):
    outputs = "--junit=j.xml", "--markdown=m.md", "--json=r.json"
    load = "--rate=500", "--requests=300", "--threshold=ttft.p95<60s"
    async with started("bench", server.url, *load, *outputs, cwd=tmp_path) as process:
        await eventually(lambda: server.measured)
        process.send_signal(signal.SIGSTOP)
        await asyncio.sleep(0.2)  # a hundred arrivals
        process.send_signal(signal.SIGCONT)
        status, output = await ended(process)
    assert status == 3 and "Inconclusive" in output
    assert "Inconclusive" in (tmp_path / "m.md").read_text()
    assert "load not sent" in failures_in(tmp_path / "j.xml")
    assert '"inconclusive"' in (tmp_path / "r.json").read_text()


async def test_compare_exits_with_3_and_fails_its_junit_file(tmp_path):
    files = saved(tmp_path / "a.json", run()), saved(tmp_path / "b.json", skipping("late", 1000))
    assert (await cli("compare", *files, "--junit=j.xml", cwd=tmp_path))[0] == 3
    assert failures_in(tmp_path / "j.xml") == ["NEW: load not sent"]


def test_late_requests_cannot_hide_an_alarm():
    def late_when_slow(record):
        return replace(record, late=record.time > START + HOUR)

    assert len(replay(map(late_when_slow, history(1.2 * HOUR, 1, step(3, HOUR))))) == 1


def test_a_late_stream_without_its_ttft_is_not_judged_by_its_duration():
    def lose_ttft(record):
        late = {"late": True, "ttft_seconds": None, "duration_seconds": record.time - START}
        return replace(record, **late) if record.time > START + HOUR else record

    assert not replay(map(lose_ttft, history(2 * HOUR, 1)))


@pytest.mark.parametrize(("buffered", "result"), [(0, "pass"), (100, "FAIL")])
def test_the_chunk_gaps_of_a_partly_buffered_run_meet_no_bound(buffered, result):
    measured = run(buffered_requests=buffered, chunk_gap_seconds=Latency(*[0.01] * 6))
    assert verdicts(measured, "chunk_gap.max<1s")["chunk_gap.max"] == result


def test_the_tpot_of_a_partly_buffered_run_meets_no_bound():
    buffered = run(buffered_requests=100)
    assert verdicts(buffered, "tpot.p50<1s")["tpot.p50"] == "FAIL"
    comparison = compare_results(Results(runs=[run()]), Results(runs=[buffered]), 0.1, ("a", "b"))
    assert comparison.result == "FAIL" and "NEW has no TPOT" in " ".join(comparison.notes)


async def whole_answer(request):
    await asyncio.sleep(0.03)  # long enough to have generated it in
    return Answer(sse(chat(" the" * 16, "length"), usage(64, 16), "[DONE]"))


async def test_buffering_is_named_everywhere(server, daemon):
    server.answer = whole_answer
    for command in (("check",), ("bench", "--requests=2")):
        assert BUFFERED_NOTE in (await cli(*command, server.url))[1]
    async with daemon(
        targets=[probed("t", server.url, interval="20ms", slo={"tpot": "1s"})]
    ) as live:
        await live.rises("buffered_requests_total")
        assert (await live.status())["probes"][0]["notes"] == [BUFFERED_NOTE]
        assert (
            await live.value("good_requests_total") == await live.value("tpot_seconds_count") == 0
        )


def cutting_at(limit):
    def answer(request):
        counted = min(len(request.prompt.encode()) // 3, limit)
        return Answer(sse(chat("a", "length"), usage(counted, 1), "[DONE]"))

    return answer


@pytest.mark.parametrize("limit", [2050, 100_000])
@pytest.mark.parametrize(
    "content",
    [
        {"input_tokens": 8000},
        {"input_tokens": "uniform(6000,9000)"},
        {"prompt": "one two " * 4000},
        {"prompt": "漢字" * 4000},
        {"dataset": "TIMESTAMP,ContextTokens,GeneratedTokens\n0,8000,1"},
        {"dataset": json.dumps({"prompt": "one two " * 4000})},
    ],
    ids=["fixed", "distribution", "prompt", "no spaces", "trace", "dataset"],
)
async def test_truncation_is_noted_for_every_workload(server, tmp_path, content, limit):
    server.answer = server.calibration = cutting_at(limit)
    if "dataset" in content:
        (path := tmp_path / "rows").write_text(content["dataset"])
        content = {"dataset": path}
    result, _ = await bench(server.url, **content)
    assert (TRUNCATED_NOTE in " ".join(notes_on(result))) == (limit == 2050)


@pytest.mark.parametrize(("each", "noted"), [(8, False), (4, True)])
async def test_several_choices_are_counted_one_by_one(server, each, noted):
    choices = [{"index": n, "delta": {"content": "a"}, "finish_reason": "length"} for n in (0, 1)]
    server.answer = Answer(sse({"choices": choices}, usage(64, 2 * each), "[DONE]"))
    result, _ = await bench(server.url, output_tokens=8, extra={"n": 2})
    assert ("output tokens, not the 8" in " ".join(notes_on(result))) == noted


@pytest.mark.parametrize(("name", "wbits"), [("gzip", 31), ("deflate", 15), ("deflate", -15)])
async def test_a_stream_is_read_although_it_is_compressed(server, name, wbits):
    packer = zlib.compressobj(wbits=wbits)
    events = [sse(chat("a")), sse(chat("b", "length"), usage(64, 2), "[DONE]")]
    parts = [packer.compress(event) + packer.flush(zlib.Z_SYNC_FLUSH) for event in events]
    server.answer = Answer([*parts, packer.flush()], headers={"Content-Encoding": name})
    record = await one(server.url)
    assert (record.outcome, record.output_tokens) == (Outcome.OK, 2)


@pytest.mark.parametrize(
    ("name", "body", "error"),
    [
        ("gzip", gzip.compress((b": " + b"a" * 999 + b"\n") * 2000), "over the limit of 1 MiB"),
        ("gzip", b"data: plain\n\n", "damaged"),
        ("br", b"?", "compressed with br"),
    ],
    ids=["expands", "damaged", "brotli"],
)
async def test_a_compressed_stream_that_cannot_be_read_says_why(server, name, body, error):
    server.answer = Answer(body, headers={"Content-Encoding": name})
    assert error in (await one(server.url, transport={"max_reply_bytes": 1 << 20})).error


async def test_a_server_that_refuses_to_stream_its_usage_is_not_asked_for_it(server):
    def answer(request):
        refusal = {"detail": "`stream_options.include_usage` is currently only supported for vllm"}
        return page(refusal, 400) if "stream_options" in request.body else fine(request)

    server.answer = server.calibration = answer
    assert (await one(server.url)).outcome is Outcome.OK and server.measured[0].body["ignore_eos"]
