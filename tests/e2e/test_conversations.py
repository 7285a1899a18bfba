"""Conversations, warm system prompts, tool calls and schemas on the real llama.cpp."""

import json

import pytest

from benchd import aio
from tests.e2e import parts
from tests.helpers import free_port
from tests.scripted import DATA
from tests.test_tools import CALLS, PLACE


@pytest.fixture
async def url(tmp_path):
    template = DATA / "chat-template-with-tools.jinja"
    async with parts.llamacpp(tmp_path, port := free_port(), "--chat-template-file", template):
        yield f"http://127.0.0.1:{port}"


def write_rows(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.usefixtures("stalls_ignored")
async def test_later_turns_are_cached_until_the_context_is_full(url):
    # The server's context is 1,024 tokens, which holds four of these turns.
    run = await aio.bench(url, turns=9, input_tokens=200, output_tokens=4, requests=5)
    assert (run.ok_requests, run.later_turns.ok_requests, run.errors) == (5, 3, {})
    assert (run.conversations["context_full"], run.conversations["cancelled"]) == (1, 1)
    assert run.first_turns.cached_fraction < 0.05
    assert run.later_turns.cached_fraction == pytest.approx((1 + 2 + 3) / (2 + 3 + 4), abs=0.03)
    assert sum(run.histograms["chunk_gap_seconds"].counts) == 5 * 3


async def test_a_datasets_system_prompt_is_warm_only_when_asked(url, tmp_path):
    system = {"role": "system", "content": "Answer with care, and never guess. " * 20}
    rows = write_rows(tmp_path / "d", {"messages": [system, {"role": "user", "content": "Hi"}]})
    cold = await aio.bench(url, dataset=rows, requests=2, output_tokens=1)
    await aio.bench(url, dataset=rows, requests=1, output_tokens=1, warm_system=True)
    warm = await aio.bench(url, dataset=rows, requests=2, output_tokens=1, warm_system=True)
    assert cold.cached_fraction < 0.05 and warm.cached_fraction > 0.9


def example(city):
    function = {"name": "get_weather", "arguments": json.dumps({"city": city})}
    return [
        {"role": "user", "content": f"What is the weather in {city}?"},
        {
            "role": "assistant",
            "tool_calls": [{"id": city, "type": "function", "function": function}],
        },
        {"role": "tool", "tool_call_id": city, "content": "rain"},
    ]


async def test_a_tool_call_after_a_history_of_them(url, tmp_path):
    """The small model calls the tool only after examples, so the history must have reached it."""
    messages = [*example("Bergen"), *example("Oslo"), example("Oslo")[0]]
    rows = write_rows(tmp_path / "d", {"messages": messages, "temperature": 0, **CALLS})
    expect = {"tool_call": "get_weather", "contains": "Oslo"}
    for stream in (True, False):
        run = await aio.bench(url, dataset=rows, requests=1, expect=expect, stream=stream)
        assert (run.errors, run.good_fraction) == ({}, 1) and run.output_tokens < 60
    short = await aio.bench(url, dataset=rows, requests=1, repeat=True, output_tokens=26)
    assert (short.ok_requests, short.incomplete_requests, short.good_fraction) == (1, 1, 0)


async def test_an_answer_ends_with_its_schema(url):
    bound = {"type": "json_schema", "json_schema": {"name": "place", "schema": PLACE}}
    extra = {"temperature": 0, "response_format": bound}
    run = await aio.bench(url, prompt="Name a city.", extra=extra, expect="schema", requests=2)
    assert (run.errors, run.good_fraction) == ({}, 1) and run.output_tokens < 2 * 60
