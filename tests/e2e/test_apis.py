"""The Responses, Messages, embeddings and rerank APIs of the real llama.cpp and Ollama."""

import json

import pytest

from benchd import aio
from benchd.config.probe_sections import Expect
from tests.e2e import parts
from tests.helpers import bench, free_port, one, one_on_time
from tests.scripted import DATA

APIS = "responses", "messages"
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Oslo", "Bergen"]}},
    "required": ["city"],
    "additionalProperties": False,
}
FORMAT = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
GREEDY = {"temperature": 0}
STORY = {"prompt": "Tell me a long story about the sea.", "output_tokens": 6, "extra": GREEDY}


async def apis_of(url, **flags):
    [target] = (await aio.check(url, metrics="off", **flags)).targets
    return target, [api for api, support in target.apis.items() if support == "answers"]


async def assert_counts_agree_with_chat(url):
    """Returns the last record of each API, whose prompt the server has seen before."""
    chat, last = await one(url, repeat=True, **STORY), []
    for api in APIS:
        for stream in (True, False):
            record = await one_on_time(url, api=api, stream=stream, repeat=True, **STORY)
            found = record.outcome, record.input_tokens, record.output_tokens, record.finish_reason
            assert found == ("ok", chat.input_tokens, 6, "length"), (api, stream)
            assert bool(record.ttft_seconds and record.tpot_seconds) == stream
        last.append(record)
    return last


async def turns_of(url, api):
    _, (first, second) = await bench(url, 2, api=api, turns=2, **STORY)
    assert (first.outcome, second.outcome, second.turn) == ("ok", "ok", 2)
    assert second.input_tokens > first.input_tokens + first.output_tokens
    return first, second


async def assert_follows_a_schema(url):
    extra = GREEDY | {"response_format": FORMAT}
    record = await one(
        url, api="responses", prompt="Oslo?", extra=extra, expect=Expect(schema=True)
    )
    assert (record.outcome, record.good, record.finish_reason) == ("ok", True, "stop")


def weather_dataset(folder):
    """So small a model calls a tool only after it has seen examples."""
    messages = []
    for city in ("Bergen", "Oslo"):
        function = {"name": "get_weather", "arguments": json.dumps({"city": city})}
        messages += [
            {"role": "user", "content": f"What is the weather in {city}?"},
            {"role": "assistant", "tool_calls": [{"id": city, "function": function}]},
            {"role": "tool", "tool_call_id": city, "content": "rain"},
        ]
    tool = {"type": "function", "function": {"name": "get_weather", "parameters": CITY}}
    row = {"messages": [*messages, messages[3]], "tools": [tool], "tool_choice": "required"}
    (path := folder / "weather.jsonl").write_text(json.dumps(row))
    return path


async def assert_calls_a_tool(url, folder):
    expected = {"expect": Expect(tool_call="get_weather"), "repeat": True, "extra": GREEDY}
    for api in APIS:
        for stream in (True, False):
            dataset = weather_dataset(folder)
            record = await one(url, api=api, stream=stream, dataset=dataset, **expected)
            found = record.error, record.good, record.finish_reason, record.tpot_seconds
            assert found == (None, True, "tool_calls", None), (api, stream)


async def test_llamacpp(tmp_path):
    template = "--chat-template-file", DATA / "chat-template-with-tools.jinja"
    async with parts.llamacpp(tmp_path, port := free_port(), *template):
        url = f"http://127.0.0.1:{port}"
        for record in await assert_counts_agree_with_chat(url):
            assert record.cached_tokens == record.input_tokens - 1
        for api in APIS:
            first, second = await turns_of(url, api)
            assert first.cached_tokens < 8 and second.cached_tokens >= first.input_tokens
        await assert_calls_a_tool(url, tmp_path)
        await assert_follows_a_schema(url)

        brief = {"prompt": "Say hi", "repeat": True, "output_tokens": 60, "extra": GREEDY}
        forced, free = [await one(url, api=api, **brief) for api in APIS]
        assert (forced.output_tokens, forced.finish_reason) == (60, "length")
        assert free.output_tokens < 60 and (free.outcome, free.finish_reason) == ("ok", "stop")
        assert (await apis_of(url))[1] == ["chat", "completions", *APIS, "native"]


async def test_ollama(tmp_path):
    async with parts.ollama(tmp_path, port := free_port()):
        url = f"http://127.0.0.1:{port}"
        for record in await assert_counts_agree_with_chat(url):
            assert record.cached_tokens is None
        for api in APIS:
            await turns_of(url, api)
        await assert_follows_a_schema(url)
        target, answered = await apis_of(url)
        assert answered == ["chat"] and target.apis["rerank"] == "no"
        assert {target.apis[api] for api in APIS} == {"endpoint exists"}


@pytest.mark.parametrize("api", ["embeddings", "rerank"])
async def test_a_model_that_does_not_generate(tmp_path, api):
    async with parts.pooling(tmp_path, port := free_port(), api):
        url = f"http://127.0.0.1:{port}"
        run, records = await bench(url, 3, api=api, batch_size=4, input_tokens=50)
        assert (run.ok_requests, run.inputs, run.output_tokens) == (3, 12, 0)
        assert [record.input_tokens for record in records] == [200] * 3
        if api == "embeddings":
            assert (await one(url, api=api, extra={"encoding_format": "base64"})).outcome == "ok"
        else:
            assert (await one(url, api=api, batch_size=4, extra={"top_n": 2})).outcome == "ok"

        target, answered = await apis_of(url)
        assert answered == [api] and f"set api (--api) to {api} (" in target.probes[0].record.error
        target, _ = await apis_of(url, api=api, deep=True)
        assert [finding.result for finding in target.conformance] == ["pass", "pass"]

        flags = {"api": api, "requests": 2, "warmup": 0}
        answers = (await aio.compare(url, f"http://localhost:{port}", **flags)).answers
        assert (answers.result, answers.basis, answers.prompts) == ("same", "values", 24)


async def test_other_pooling_gives_other_answers(tmp_path):
    async with (
        parts.pooling(tmp_path, old := free_port(), "embeddings"),
        parts.pooling(tmp_path, new := free_port(), "embeddings", "--pooling", "cls"),
    ):
        urls = (f"http://127.0.0.1:{port}" for port in (old, new))
        found = await aio.compare(*urls, api="embeddings", same_answers=True)
    assert (found.result, found.answers.result) == ("FAIL", "different")
