"""Tool calls and structured output: how they are asked for, and how they are judged."""

import json

import pytest

from benchd import aio
from benchd.config.probe import ProbeConfig
from benchd.config.probe_sections import Expect
from benchd.core.errors import UserError
from benchd.results.comparison import compare_runs
from benchd.results.report.single import describe
from tests.scripted import Answer, ScriptedServer, capture, chat, page, sse, usage

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": CITY}}]
FORMAT = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}


def calling(name, arguments, finish="tool_calls", tokens=9):
    def piece(**call):
        return {"choices": [{"delta": {"tool_calls": [{"index": 0, **call}]}}]}

    pieces = [piece(function={"arguments": part}) for part in (arguments[:4], arguments[4:])]
    first = piece(id="c1", function={"name": name})
    return Answer(sse(first, *pieces, chat("", finish), usage(64, tokens), "[DONE]"))


def saying(text, finish="stop"):
    return Answer(sse(chat(text[:3]), chat(text[3:], finish), usage(64, 9), "[DONE]"))


async def error_of(server, **flags):
    run = await aio.bench(server.url, requests=1, **flags)
    assert run.ok_requests + run.requests["wrong_output"] == 1
    return next(iter(run.errors), None)


@pytest.mark.parametrize(
    ("answer", "expect", "error"),
    [
        (calling("get_weather", '{"city": "Oslo"}'), "tool_call=get_weather", None),
        (calling("get_weather", '{"city": "Oslo"}'), "tool_call=*", None),
        (calling("get_weather", '{"city": "Oslo"}'), "contains=get_weather", None),
        (calling("get_weather", '{"city": "Oslo"}'), "pattern=Osl.", None),
        (calling("get_weather", '{"city": "Oslo"}'), "json", None),
        (calling("get_weather", '{"city": 7}'), "tool_call=get_weather", "at /city, the value is"),
        (calling("get_weather", "{}"), "tool_call=get_weather", '"city" is a required property'),
        (calling("get_weather", '{"city'), "tool_call=get_weather", "it is not valid JSON"),
        (calling("get_time", "{}"), "tool_call=get_weather", "but got 'get_time({})'"),
        (calling("get_time", "{}"), "tool_call=*", "one of the request's tools"),
        (saying("get_weather({})"), "tool_call=get_weather", "expected a call of get_weather"),
    ],
)
async def test_expectations_see_tool_calls(server, answer, expect, error):
    server.answer = answer
    found = await error_of(server, prompt="Weather?", extra={"tools": TOOLS}, expect=expect)
    assert error in found if error else found is None


async def test_a_whole_reply_may_have_its_arguments_as_an_object(server):
    call = {"id": 0, "function": {"name": "get_weather", "arguments": {"city": "Oslo"}}}
    choice = {"message": {"content": None, "tool_calls": [call]}, "finish_reason": "stop"}
    server.answer = page({"choices": [choice]})
    flags = {"extra": {"tools": TOOLS}, "expect": "tool_call=get_weather", "stream": False}
    assert await error_of(server, **flags) is None


@pytest.mark.parametrize(
    "extra",
    [
        {"response_format": FORMAT},
        {"response_format": {"type": "json_object", "schema": CITY}},
        {"structured_outputs": {"json": CITY}},
        {"guided_json": json.dumps(CITY)},
        {"json_schema": CITY},
    ],
)
async def test_an_answer_must_fit_the_schema_of_its_request(server, extra):
    server.answer = saying('{"city": "Oslo"}')
    assert await error_of(server, extra=extra, expect="schema") is None
    server.answer = saying('{"town": "Oslo"}')
    assert "is a required property" in await error_of(server, extra=extra, expect="schema")


@pytest.mark.parametrize(
    ("extra", "is_forced"),
    [
        ({"response_format": FORMAT}, False),
        ({"response_format": {"type": "json_object"}}, False),
        ({"tools": TOOLS, "tool_choice": "required"}, False),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "a"}}}, False),
        ({"structured_outputs": {"regex": "a+"}}, False),
        ({"response_format": {"type": "text"}}, True),
        ({"tools": TOOLS, "tool_choice": "none"}, True),
    ],
)
async def test_a_grammar_is_never_forced_past_its_end(server, tmp_path, extra, is_forced):
    (path := tmp_path / "d.jsonl").write_text(json.dumps({"prompt": "Weather?", **extra}))
    for flags in ({"extra": extra}, {"dataset": path}):
        await aio.bench(server.url, requests=1, **flags)
        body = server.measured[-1].body
        assert ("ignore_eos" in body, body["max_tokens"]) == (is_forced, 16 if is_forced else 256)


@pytest.mark.parametrize(
    ("answer", "incomplete"),
    [
        (saying('{"city": "Os', "length"), 1),
        (calling("get_weather", '{"city": "Os', tokens=9), 1),
        (calling("get_weather", '{"city": "Oslo"}', tokens=8), 0),
        (saying('{"city": "Oslo"}'), 0),
    ],
)
async def test_an_answer_that_the_limit_cuts_short_is_not_good(server, answer, incomplete):
    server.answer = answer
    run = await aio.bench(server.url, requests=1, output_tokens=9, extra={"json_schema": CITY})
    assert (run.ok_requests, run.incomplete_requests) == (1, incomplete)
    assert run.good_fraction == 1 - incomplete
    assert ("the answer is incomplete" in describe(run)) == bool(incomplete)


@pytest.mark.parametrize(
    ("expect", "is_cold"),
    [("json", True), ("schema", True), ("tool_call=get_weather", True), ("contains=a", False)],
)
async def test_checks_of_form_keep_their_prompts_cold(server, expect, is_cold):
    extra = {"tools": TOOLS, "response_format": FORMAT}
    await aio.bench(server.url, requests=2, prompt="Weather?", extra=extra, expect=expect)
    assert len({each.prompt for each in server.measured}) == (2 if is_cold else 1)


def test_a_baseline_of_cached_prompts_does_not_judge_cold_ones():
    def fingerprint(**expect):
        return ProbeConfig(prompt="Hi", expect=Expect(**expect)).fingerprint()

    assert (
        fingerprint(json=True) != fingerprint(contains="a") == fingerprint(json=True, pattern="a")
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"expect": "schema"}, "the request has no JSON schema"),
        ({"expect": "tool_call=other", "extra": {"tools": TOOLS}}, "no tool named other"),
        ({"expect": "schema", "extra": {"json_schema": {"type": "obj"}}}, "schema is not valid"),
        ({"expect": "length", "extra": {"json_schema": CITY}}, "cannot demand a length"),
    ],
)
async def test_an_expectation_that_cannot_be_judged_is_refused(server, flags, message):
    with pytest.raises(UserError, match=message):
        await aio.bench(server.url, **flags)


async def test_rows_without_a_schema_are_counted(server, tmp_path):
    rows = [{"prompt": "A", "response_format": FORMAT}, {"prompt": "B"}]
    (path := tmp_path / "d.jsonl").write_text("\n".join(map(json.dumps, rows)))
    server.answer = saying('{"city": "Oslo"}')
    run = await aio.bench(server.url, requests=2, dataset=path, expect="schema")
    assert run.ok_requests == 2
    assert any("skipped 1 " in note and "no JSON schema" in note for note in run.dataset_notes)


async def test_a_schema_cannot_make_benchd_fetch_or_read_anything(server, tmp_path):
    (path := tmp_path / "city.json").write_text(json.dumps(CITY))
    async with ScriptedServer() as other:
        other.pages["/city.json"] = page(CITY)
        for reference in (f"{other.url}/city.json", path.as_uri()):
            with pytest.raises(UserError, match="schema is not valid"):
                extra = {"json_schema": {"$ref": reference}}
                await aio.bench(server.url, extra=extra, expect="schema")
        assert other.connections == 0


PLACE = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Bergen"]}},
    "required": ["city"],
    "additionalProperties": False,
}
CALLS = {
    "tools": [{"type": "function", "function": {"name": "get_weather", "parameters": PLACE}}],
    "tool_choice": "required",
}


@pytest.mark.parametrize(
    ("name", "tokens"),
    [
        ("vllm/tool_call", 53),
        ("vllm/tool_call_nonstream", 53),
        ("vllm/schema", 12),
        ("llamacpp/tool_call", 32),
        ("llamacpp/tool_call_nonstream", 32),
        ("llamacpp/schema", 24),
    ],
)
async def test_real_answers_meet_their_expectations(server, name, tokens):
    server.answer = capture(name)
    flags = {"extra": CALLS, "expect": "tool_call=get_weather"}
    if "schema" in name:
        flags = {"extra": {"json_schema": PLACE}, "expect": "schema"}
    run = await aio.bench(
        server.url, requests=1, prompt="Hi", stream="nonstream" not in name, **flags
    )
    assert (run.errors, run.good_fraction, run.output_tokens) == ({}, 1, tokens)


@pytest.mark.parametrize(
    "name", ["vllm/tool_call_incomplete", "vllm/schema_incomplete", "llamacpp/tool_call_incomplete"]
)
async def test_real_answers_that_the_limit_ended(server, name):
    server.answer = capture(name)
    run = await aio.bench(server.url, requests=1, prompt="Hi", extra=CALLS)
    assert (run.ok_requests, run.incomplete_requests, run.good_fraction) == (1, 1, 0)


async def test_a_real_call_goes_into_the_next_turn_with_its_id(server):
    server.answer = capture("vllm/tool_call")
    await aio.bench(server.url, requests=2, turns=2, prompt="Hi", extra=CALLS)
    _, answer, result, _ = server.measured[1].body["messages"]
    [call] = answer["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"city": "Oslo"}
    assert call["id"] == result["tool_call_id"] == "chatcmpl-tool-8d0f52838b3c761c"


@pytest.mark.parametrize("api", ["responses", "messages"])
@pytest.mark.usefixtures("stalls_ignored")
async def test_real_vllm_in_the_other_apis(server, api):
    server.answer = server.calibration = capture(f"vllm/{api}_stream")
    run = await aio.bench(server.url, api=api, requests=1, prompt="Hi", output_tokens=6)
    assert (run.errors, run.input_tokens, run.output_tokens) == ({}, 37, 6)
    assert sum(run.histograms["chunk_gap_seconds"].counts) == 5

    server.answer = capture(f"vllm/{api}_tool_call")
    expect = {"tool_call": "get_weather", "contains": "Oslo"}
    run = await aio.bench(server.url, api=api, requests=1, prompt="Hi", extra=CALLS, expect=expect)
    assert (run.errors, run.good_fraction, run.output_tokens) == ({}, 1, 53)


async def test_incomplete_answers_fail_every_gate(server):
    flags = {"extra": {"json_schema": CITY}, "output_tokens": 16}
    async with ScriptedServer() as new:
        server.answer, new.answer = saying('{"city": "Oslo"}'), saying('{"city": "Os', "length")
        live = await aio.compare(server.url, new.url, **flags)
        runs = [await aio.bench(each.url, requests=100, **flags) for each in (server, new)]
        assert live.result == "FAIL"
        for verdicts in (live.verdicts, compare_runs(*runs, 0.1)):
            [row] = (each for each in verdicts if each.measure == "Incomplete answers")
            assert (row.result, row.base, row.new) == ("FAIL", 0, 1)
        assert not (await aio.check(new.url, **flags)).passed
        assert not (await aio.bench(new.url, requests=2, threshold="ttft.p95<1m", **flags)).passed
