"""Conversations, system prompts and shared prefixes, through the real engine."""

import asyncio
import itertools
import json
import re

import msgspec
import pytest

from benchd import aio
from benchd.config.probe import ProbeConfig
from benchd.config.probe_sections import Slo
from benchd.config.run_length import RunLength
from benchd.core.errors import UserError
from benchd.core.request import Message, Request, ToolCall
from benchd.experiment.sweep import search_rate, sweep_levels
from benchd.results.builder import merge_shards, runs_from_records
from benchd.results.comparison import compare_runs
from benchd.results.records_file import RecordsReader
from benchd.results.report.levels import levels_table
from benchd.results.report.page import page as html_report
from benchd.results.report.single import describe
from benchd.workload.conversation import PLACEHOLDER_RESULT, Conversation, Exchange, LaterTurn
from tests.helpers import cli, read_lines
from tests.scripted import Answer, ScriptedServer, capture, chat, page, sse, usage
from tests.simulated import simulated_runs


class CachingModel:
    """A word is a token. It answers with words of its own, and caches every prompt and answer."""

    def __init__(self):
        self.cache, self.answers = [[]], []

    def __call__(self, request):
        words = " ".join(m["content"] or "" for m in request.body["messages"]).split()
        cached = max(
            sum(itertools.takewhile(bool, map(str.__eq__, words, seen))) for seen in self.cache
        )
        answer = [f"w{len(self.answers)}.{n} " for n in range(request.body["max_tokens"])]
        self.answers.append("".join(answer))
        self.cache.append(words + self.answers[-1].split())
        counts = usage(len(words), len(answer), cached)
        return Answer(sse(*map(chat, answer), chat("", "length"), counts, "[DONE]"))


@pytest.fixture
def model(server):
    server.answer, server.calibration = CachingModel(), CachingModel()
    return server.answer


def turn_of(request):
    return sum(message["role"] == "user" for message in request.body["messages"])


SMALL = {"input_tokens": 100, "output_tokens": 10}


@pytest.mark.usefixtures("stalls_ignored")
async def test_each_turn_carries_the_real_answers_and_finds_them_cached(server, model, tmp_path):
    records = tmp_path / "records.jsonl"
    run = await aio.bench(server.url, turns=3, requests=6, records=records, **SMALL)
    first, second, third, fourth, *_ = (each.body["messages"] for each in server.measured)
    assert [m["role"] for m in third] == ["user", "assistant", "user", "assistant", "user"]
    assert third[:3] == second and second[:1] == first
    assert [third[1]["content"], third[3]["content"]] == model.answers[:2]
    assert len(fourth) == 1 and fourth != first

    assert run.conversations == {"completed": 2, "failed": 0, "context_full": 0, "cancelled": 0}
    assert (run.first_turns.ok_requests, run.later_turns.ok_requests) == (2, 4)
    assert (run.first_turns.input_tokens, run.later_turns.input_tokens) == (200, 2 * (210 + 320))
    assert run.later_turns.cached_tokens == 2 * (110 + 220)
    assert run.later_turns.cached_fraction == pytest.approx(330 / 530)
    assert run.first_turns.cached_fraction < 0.02  # a first word may be the same by chance
    lines = [line for line in read_lines(records) if "outcome" in line]
    assert [line["turn"] for line in lines] == [1, 2, 3] * 2
    assert len({line["session"] for line in lines}) == 2
    later = [line["ttft_seconds"] for line in lines if line["turn"] > 1]
    assert run.later_turns.ttft_seconds.max == max(later)
    [reported] = runs_from_records(RecordsReader(records))
    assert msgspec.structs.replace(reported, windows=run.windows) == run
    text = describe(run)
    assert "Later-turn TTFT" in text and "62% in later turns" in text.replace(".3%", "%")


async def test_a_rate_is_of_conversations_and_requests_are_still_counted(server, model):
    run = await aio.bench(server.url, turns=4, rate=50, arrival="steady", requests=10, **SMALL)
    assert run.ok_requests == len(server.measured) == 10
    assert run.first_turns.ok_requests == sum(run.conversations.values()) < 10
    assert run.conversations["cancelled"] >= 1
    assert "conversations per second" in describe(run)


async def test_conversations_that_began_within_the_stages_are_finished(server, model):
    run = await aio.bench(
        server.url, turns=2, stages="30:100ms", arrival="steady", think_time="150ms", **SMALL
    )
    assert run.conversations["completed"] == run.first_turns.ok_requests > 0


@pytest.mark.parametrize("load", [{"concurrency": 1}, {"rate": 1}])
@pytest.mark.usefixtures("stalls_ignored")
async def test_think_time_follows_the_answer(server, model, tmp_path, load):
    path = tmp_path / "r.jsonl"
    load |= {"arrival": "steady"} if "rate" in load else {}
    await aio.bench(server.url, turns=2, think_time="80ms", requests=2, records=path, **load)
    first, second = (line for line in read_lines(path) if "outcome" in line)
    assert second["time"] - first["time"] - first["duration_seconds"] >= 0.079


async def test_a_failed_turn_ends_its_conversation(server, model):
    server.answer = lambda asked: page({}, 500) if turn_of(asked) == 2 else model(asked)
    run = await aio.bench(server.url, turns=5, requests=4, **SMALL)
    assert [turn_of(each) for each in server.measured] == [1, 2, 1, 2]
    assert (run.conversations["failed"], run.requests["server_error"]) == (2, 2)


async def test_a_known_context_ends_a_conversation_before_it_is_outgrown(server, model):
    server.pages["/v1/models"] = page({"data": [{"id": "m", "max_model_len": 300}]})
    run = await aio.bench(server.url, turns=5, requests=4, **SMALL)
    assert [turn_of(each) for each in server.measured] == [1, 2, 1, 2]
    assert (run.conversations["context_full"], run.good_fraction) == (2, 1)
    assert "2 conversations ended early" in describe(run)


@pytest.mark.parametrize(
    "full",
    [
        capture("llamacpp/too_long_chat"),
        capture("vllm/too_long_chat"),
        page({"error": {"message": "prompt is too long: 210 tokens > 200 maximum"}}, 400),
        # The oldest messages were dropped, so the count did not grow.
        Answer(sse(chat("a"), chat("a", "length"), usage(200, 10), "[DONE]")),
    ],
)
async def test_meeting_an_unknown_context_is_no_failure(server, model, full):
    server.answer = lambda asked: full if turn_of(asked) == 3 else model(asked)
    run = await aio.bench(server.url, turns=5, requests=6, input_tokens=95, output_tokens=10)
    assert (run.conversations["context_full"], run.requests["cancelled"]) == (2, 2)
    assert (run.failed_requests, run.good_fraction, run.errors) == (0, 1, {})


async def test_too_long_a_first_turn_is_a_failure(server, model):
    server.answer = capture("vllm/too_long_chat")
    run = await aio.bench(server.url, turns=2, requests=2)
    assert (run.requests["rejected"], run.conversations["failed"]) == (2, 2)


async def test_the_session_header_names_the_conversation(server, model, tmp_path):
    path = tmp_path / "r.jsonl"
    await aio.bench(server.url, turns=2, session_header="X-Session-ID", requests=4, records=path)
    sent = [each.headers["x-session-id"] for each in server.measured]
    assert sent == [line["session"] for line in read_lines(path) if "outcome" in line]
    assert sent[0] == sent[1] != sent[2] == sent[3]


async def test_images_stay_in_the_first_turn(server):
    server.answer = Answer(sse(chat("a"), chat("b", "length"), "[DONE]"))
    await aio.bench(server.url, turns=3, images="8x8", system="Be brief.", requests=3)
    first, _, third = (each.body["messages"] for each in server.measured)
    assert third[:2] == first
    assert [isinstance(m["content"], list) for m in third] == [False, True, *[False] * 4]


@pytest.mark.usefixtures("stalls_ignored")
async def test_shards_of_conversations_merge(server, model):
    flags = {"turns": 2, "concurrency": 2, "requests": 8, **SMALL}
    shards = [await aio.bench(server.url, shard=f"{n}/2", **flags) for n in range(2)]
    [run] = merge_shards(shards)
    assert (run.conversations["completed"], run.later_turns.cached_tokens) == (4, 440)
    assert run.later_turns.ttft_seconds.max == max(s.later_turns.ttft_seconds.max for s in shards)
    assert run.chunk_gap_streams == 8
    assert sum(run.histograms["chunk_gap_seconds"].counts) == 8 * 9


async def test_thresholds_and_check_know_later_turns(server, model):
    bounds = ["later_turns.cached_fraction>90%", "later_turns.ttft.p95<1m"]
    run = await aio.bench(server.url, turns=2, requests=2, threshold=bounds, **SMALL)
    assert [verdict.result for verdict in run.verdicts[:2]] == ["FAIL", "pass"]
    server.answer = lambda asked: page({}, 400) if turn_of(asked) == 2 else model(asked)
    status, output = await cli("check", server.url, "--turns", "3")
    assert status == 1 and "second turn: rejected" in output


def write_rows(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


OWN_SYSTEM = {
    "messages": [{"role": "system", "content": "Own."}, {"role": "user", "content": "Hi"}]
}


@pytest.mark.parametrize(
    ("flags", "system", "user"),
    [
        ({}, r"(\w{4} ){5}\w{4}\nOwn\.", "Hi"),
        ({"warm_system": True}, r"Own\.", r"(\w{4} ){5}\w{4}\nHi"),
        ({"system": "Mine."}, r"Mine\.\n\n(\w{4} ){5}\w{4}\nOwn\.", "Hi"),
        ({"system": "Mine.", "warm_system": True}, r"Mine\.\n\nOwn\.", r"(\w{4} ){5}\w{4}\nHi"),
    ],
)
async def test_where_the_unique_words_go(server, model, tmp_path, flags, system, user):
    await aio.bench(server.url, dataset=write_rows(tmp_path / "d", OWN_SYSTEM), requests=1, **flags)
    sent = server.measured[0].body["messages"]
    assert [m["role"] for m in sent] == ["system", "user"]
    assert re.fullmatch(system, sent[0]["content"]) and re.fullmatch(user, sent[1]["content"])


async def test_a_system_prompt_is_warm_and_known_by_its_text(server, model, tmp_path):
    text = "You are\nvery brief " * 50 + "indeed"
    (path := tmp_path / "s.txt").write_bytes(f"\ufeff{text}\n".replace("\n", "\r\n").encode())
    records = tmp_path / "r.jsonl"
    typed = await aio.bench(server.url, system=text, requests=2, records=records)
    for spelling in (f"@{path}", f"{{file: {path}}}", {"file": path}):
        read = await aio.bench(server.url, system=spelling, requests=1)
        assert read.workload == typed.workload and read.cached_tokens >= 201
    assert {each.body["messages"][0]["content"] for each in server.measured} == {text}
    assert "brief" not in records.read_text() and "not the 64 asked" not in describe(typed)


async def test_prefix_groups(server, model):
    await aio.bench(server.url, prefix_tokens=40, prefix_groups=3, requests=30, output_tokens=1)
    assert len({tuple(each.prompt.split()[:40]) for each in server.measured}) == 3
    assert len({each.prompt for each in server.measured}) == 30


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"turns": "all"}, "--turns can be all only with a dataset"),
        ({"turns": "many"}, "must be all, a number"),
        ({"turns": 1001}, "must be 1,000 or less"),
        ({"think_time": "1s"}, "--think-time applies only with turns"),
        ({"turns": 2, "session_header": "a b"}, "--session-header has a name that is not valid"),
        ({"turns": 2, "api": "embeddings"}, "--turns does not apply to the embeddings API"),
        ({"prefix_groups": 2}, "--prefix-groups applies only with prefix_tokens"),
        ({"warm_system": True}, "--warm-system applies only with a dataset"),
        ({"system": "prompt.txt"}, "looks like the name of a file"),
        ({"system": "@/no/such.txt"}, "cannot read /no/such.txt"),
    ],
)
async def test_settings_that_cannot_work_are_refused(server, flags, message):
    with pytest.raises(UserError, match=message):
        await aio.bench(server.url, **flags)


async def test_a_file_without_conversations_is_not_sent_as_if_it_had_them(server, tmp_path):
    with pytest.raises(UserError, match="has a second turn"):
        await aio.bench(server.url, dataset=write_rows(tmp_path / "d", {"prompt": "Hi"}), turns=3)


def test_one_turn_is_the_same_workload_as_no_turns():
    plain = ProbeConfig().fingerprint()
    assert ProbeConfig(turns=1).fingerprint() == plain != ProbeConfig(turns=2).fingerprint()


RECORDED = ToolCall("weather", '{"city": "Oslo"}', "old")
REAL = ToolCall("weather", '{"city": "Bergen"}', "new")
RESULT = LaterTurn(
    8, messages=(Message("tool", "rain", tool_call_id="old"),), answered_calls=(RECORDED,)
)
QUESTION = LaterTurn(8, messages=(Message("user", "And?"),))


@pytest.mark.parametrize(
    ("calls", "turn", "added"),
    [
        ([REAL], RESULT, [((REAL,), "ok", None), ((), "rain", "new")]),
        ([], RESULT, [((RECORDED,), "ok", None), ((), "rain", "old")]),
        (
            [REAL],
            QUESTION,
            [((REAL,), "ok", None), ((), PLACEHOLDER_RESULT, "new"), ((), "And?", None)],
        ),
        ([ToolCall("weather", '{"ci', "cut")], QUESTION, [((), "ok", None), ((), "And?", None)]),
    ],
)
def test_every_tool_call_in_a_history_has_its_result(calls, turn, added):
    conversation = Conversation(Request("Weather?", 8), [turn])
    assert conversation.advance(Exchange("ok", tuple(calls)), None)
    messages = conversation.request.messages[1:]
    assert [(m.tool_calls, m.content, m.tool_call_id) for m in messages] == added


async def test_a_real_vllm_conversation(server):
    server.answer = lambda asked: capture(f"vllm/{('first', 'second')[turn_of(asked) - 1]}_turn")
    run = await aio.bench(server.url, turns=2, requests=2, output_tokens=6)
    assert server.measured[1].body["messages"][1]["content"] == '"Welcome to the harbor,'
    assert (run.first_turns.cached_fraction, run.later_turns.cached_fraction) == (0, 128 / 267)


@pytest.mark.usefixtures("stalls_ignored")
async def test_a_stall_in_the_middle_of_a_stream_shows_in_the_chunk_gaps(server):
    async def after_a_pause():
        await asyncio.sleep(0.05)
        return sse(chat("c"))

    begun = sse(chat("a"), chat("b"))
    server.answer = Answer([begun, after_a_pause, sse(chat("d", "length"), "[DONE]")])
    run = await aio.bench(server.url, requests=1)
    assert run.chunk_gap_seconds.max > 0.04 and run.chunk_gap_streams == 1

    server.answer = Answer(begun, then="hang")
    run = await aio.bench(server.url, requests=1, timeout="300ms")
    assert run.requests["timeout"] == 1 and run.chunk_gap_seconds.max > 0.1


STEADY = {"rate": 4, "arrival": "steady", "turns": 4, "think_time": 3.0, "output_tokens": 4}


def in_steady_state(length, **probe):
    [run] = simulated_runs(
        lambda sequence, target: sweep_levels(sequence, target, target.probes, RunLength(**length)),
        probe=ProbeConfig(**STEADY | probe),
        slots=64,
    ).runs
    return run


@pytest.mark.parametrize("length", [{"warmup": 10, "duration": 5}, {"stable": 0.1, "window": 2}])
def test_conversations_carry_on_through_a_warm_up(length):
    run = in_steady_state(length)
    assert run.requests_per_second == pytest.approx(16, 0.05)
    assert run.offered_per_second == pytest.approx(16, 0.01)
    assert run.label == "4 conv/s" and "building up" not in describe(run)


def test_a_run_that_is_short_beside_a_conversation_says_so():
    run = in_steady_state({"duration": 5})
    assert run.requests_per_second < 8 and not run.saturation
    assert "The load was still building up: 20 conversations began, and 0 ended" in describe(run)


def test_a_search_measures_conversations_at_their_full_load():
    probe = ProbeConfig(**STEADY, slo=Slo(ttft=0.5))
    found = simulated_runs(search_rate, RunLength(duration=20), 0.95, probe=probe, slots=1)
    # One slot serves 25 of these requests a second, and a conversation has four.
    assert found.search.rate == pytest.approx(25 / 4, 0.07)
    assert "conversations per second" in levels_table(found).notes[-1]


def test_perfect_scaling_of_conversations_is_ideal():
    probes = [ProbeConfig(**STEADY | {"think_time": 0, "rate": rate}) for rate in (0.5, 1, 2)]
    runs = simulated_runs(sweep_levels, probes, RunLength(requests=12), probe=probes[0]).runs
    assert [run.scaling.measured_over_ideal for run in runs] == pytest.approx([1, 1, 1], 0.01)


def test_the_report_of_a_sweep_plots_first_and_later_turns_apart():
    probes = [ProbeConfig(**STEADY | {"think_time": 0, "rate": rate}) for rate in (1, 2)]
    results = simulated_runs(sweep_levels, probes, RunLength(requests=12), probe=probes[0])
    plotted = re.findall("<figcaption>([^<]*) against throughput", html_report(results))
    assert plotted == ["First-turn TTFT", "Later-turn TTFT", "TPOT"]


async def test_a_smaller_context_fails_the_gates(server, model):
    async with ScriptedServer() as smaller:
        smaller.calibration = model
        full = capture("vllm/too_long_chat")
        smaller.answer = lambda asked: full if turn_of(asked) == 3 else model(asked)
        flags = {"turns": 3, "input_tokens": 40, "output_tokens": 2}
        live = await aio.compare(server.url, smaller.url, **flags)
        runs = [await aio.bench(each.url, requests=180, **flags) for each in (server, smaller)]
        assert live.result == "FAIL"
        for verdicts in (live.verdicts, compare_runs(*runs, 0.1)):
            [row] = (each for each in verdicts if each.measure == "Full contexts")
            assert (row.result, row.base, row.new) == ("FAIL", 0, 1)

        smaller.answer = lambda asked: full if turn_of(asked) == 2 else model(asked)
        assert not (await aio.check(smaller.url, **flags)).passed
        bound = "completed_fraction>90%"
        assert not (await aio.bench(smaller.url, requests=4, threshold=bound, **flags)).passed


async def test_a_constant_count_of_input_tokens_ends_no_conversation(server):
    server.answer = Answer(sse(chat("a"), chat("a", "length"), usage(64, 2), "[DONE]"))
    run = await aio.bench(server.url, turns=4, requests=4)
    assert (run.ok_requests, run.conversations["completed"]) == (4, 1)
