"""The Responses and Messages APIs: what is sent, and how real and scripted replies are read."""

import itertools
import json
import random
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchd.backends.dialect import Server
from benchd.backends.logprobs import token_choices
from benchd.backends.reply import ReplyOptions
from benchd.backends.table import dialect_for
from benchd.config.probe import ProbeConfig
from benchd.config.probe_sections import Expect
from benchd.core.errors import UserError
from benchd.core.request import Attachment, Message, Request, ToolCall
from benchd.load.short_output import ShortOutputCheck
from benchd.workload import synthetic
from tests.helpers import bench, one, record
from tests.scripted import capture, sse
from tests.test_conformance import simulator
from tests.test_replies import check, play, ten_ms_apart
from tests.test_tools import CITY, FORMAT, TOOLS

VLLM = Server("vllm", "m")
SERVERS = {"llamacpp": Server("llamacpp", "m"), "ollama": Server("openai", "m", owner="library")}
IMAGE = Attachment("image/png", b"png")
HISTORY = (
    Message("system", "Be brief."),
    Message("user", "Hello"),
    Message("assistant", ""),
    Message("user", "Weather?"),
    Message("assistant", "", (ToolCall("f", '{"a": 1}', "c1"), ToolCall("g", "{}"))),
    Message("tool", "rain", tool_call_id="c1"),
    Message("tool", "wind"),
)


def sent(api, request=None, server=VLLM, **extra):
    request = request or Request("Hi", 8, extra=extra)
    return json.loads(dialect_for(server, ProbeConfig(api=api)).encode(request))


def new_reply(api, asked=8, stream=True, server=VLLM):
    options = ReplyOptions(asked, stream, keep_text=True, keep_events=True)
    return dialect_for(server, ProbeConfig(api=api)).new_reply(Request("", asked), options)


def test_responses_carries_a_whole_history_and_is_never_stored():
    request = Request("And now?", 8, history=HISTORY, attachments=(IMAGE,), extra={"store": True})
    image = {"type": "input_image", "image_url": "data:image/png;base64,cG5n", "detail": "auto"}
    last = [image, {"type": "input_text", "text": "And now?"}]
    assert sent("responses", request) == {
        "model": "m",
        "input": [
            *({"type": "message", "role": m.role, "content": m.content} for m in HISTORY[:4]),
            {"type": "function_call", "call_id": "c1", "name": "f", "arguments": '{"a": 1}'},
            {"type": "function_call", "call_id": "call_4_1", "name": "g", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c1", "output": "rain"},
            {"type": "function_call_output", "call_id": "call_4_1", "output": "wind"},
            {"type": "message", "role": "user", "content": last},
        ],
        "max_output_tokens": 8,
        "stream": True,
        "store": False,
        "ignore_eos": True,
    }


def test_messages_carries_a_whole_history_in_turns_that_alternate():
    request = Request("And now?", 8, history=HISTORY, attachments=(IMAGE,))
    source = {"type": "base64", "media_type": "image/png", "data": "cG5n"}
    calls = [
        {"type": "tool_use", "id": "c1", "name": "f", "input": {"a": 1}},
        {"type": "tool_use", "id": "call_4_1", "name": "g", "input": {}},
    ]
    last = [
        {"type": "tool_result", "tool_use_id": "c1", "content": "rain"},
        {"type": "tool_result", "tool_use_id": "call_4_1", "content": "wind"},
        {"type": "image", "source": source},
        {"type": "text", "text": "And now?"},
    ]
    assert sent("messages", request) == {
        "model": "m",
        "system": "Be brief.",
        "messages": [
            {"role": "user", "content": "Hello"},
            {"role": "assistant", "content": "..."},
            {"role": "user", "content": "Weather?"},
            {"role": "assistant", "content": calls},
            {"role": "user", "content": last},
        ],
        "max_tokens": 8,
        "stream": True,
    }
    both = Request("Hi", 8, history=HISTORY[:1], extra={"system": "Be kind."})
    assert sent("messages", both)["system"] == "Be kind.\n\nBe brief."


NAMED = {"type": "function", "function": {"name": "get_weather"}}
FLAT_TOOL = {"type": "function", "name": "get_weather", "parameters": CITY, "strict": False}
TEXT = {"format": {"type": "json_schema", "name": "city", "schema": CITY}}
OWN_TOOL = {"name": "get_weather", "input_schema": CITY}


@pytest.mark.parametrize(
    ("api", "chat_form", "own_form"),
    [
        ("responses", {"tools": TOOLS}, {"tools": [FLAT_TOOL]}),
        (
            "responses",
            {"tool_choice": NAMED},
            {"tool_choice": {"type": "function", "name": "get_weather"}},
        ),
        ("responses", {"tool_choice": "required"}, {"tool_choice": "required"}),
        ("responses", {"response_format": FORMAT}, {"text": TEXT}),
        ("responses", {"stop": "x"}, {"stop": ["x"]}),
        ("responses", {"reasoning_effort": "low"}, {"reasoning": {"effort": "low"}}),
        ("messages", {"tools": TOOLS}, {"tools": [OWN_TOOL]}),
        (
            "messages",
            {"tool_choice": NAMED},
            {"tool_choice": {"type": "tool", "name": "get_weather"}},
        ),
        (
            "messages",
            {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False},
            {
                "tools": [OWN_TOOL],
                "tool_choice": {"type": "any", "disable_parallel_tool_use": True},
            },
        ),
        (
            "messages",
            {"response_format": FORMAT},
            {"output_config": {"format": {"type": "json_schema", "schema": CITY}}},
        ),
        ("messages", {"response_format": {"type": "text"}}, {}),
        ("messages", {"stop": "x"}, {"stop_sequences": ["x"]}),
    ],
)
def test_chat_fields_are_translated_and_own_ones_pass(api, chat_form, own_form):
    given_before = json.dumps(chat_form)
    assert sent(api, **chat_form) == sent(api, **own_form) == sent(api) | own_form
    assert json.dumps(chat_form) == given_before  # a row is sent again in the next pass


def test_llamacpp_also_gets_the_only_schema_field_that_it_obeys():
    body = sent("responses", server=SERVERS["llamacpp"], response_format=FORMAT)
    assert (body["text"], body["response_format"]) == (TEXT, FORMAT)


@pytest.mark.parametrize("api", ["responses", "messages"])
def test_what_the_api_cannot_carry_is_refused(api):
    with pytest.raises(UserError, match="no audio"):
        sent(api, Request("Hi", 8, attachments=(Attachment("audio/wav", b"a"),)))
    with pytest.raises(UserError, match="no token IDs"):
        sent(api, Request("", 8, token_ids=(1, 2)))


SEA, OLLAMA_SEA = "The sea. It's a vast,", "The sea \u2013 a mysterious and awe-"
AFTER_REASONING = " is a vast, mysterious, and awe"
# The limit, then the answer, the input, cached and output tokens, and the finish reason.
CAPTURES = {
    "llamacpp/responses_stream": (8, SEA, 36, 26, 8, "length"),
    "llamacpp/responses_nonstream": (8, SEA, 36, 35, 8, "length"),
    "llamacpp/responses_reasoning": (14, AFTER_REASONING, 19, 0, 14, "length"),
    "llamacpp/responses_reasoning_nonstream": (14, AFTER_REASONING, 19, 18, 14, "length"),
    "llamacpp/responses_tool_call": (60, "", 230, 0, 32, "tool_calls"),
    "llamacpp/responses_tool_call_nonstream": (60, "", 230, 229, 32, "tool_calls"),
    "llamacpp/messages_stream": (8, SEA, 36, 35, 8, "length"),
    "llamacpp/messages_nonstream": (8, SEA, 36, 35, 8, "length"),
    "llamacpp/messages_reasoning": (14, AFTER_REASONING, 19, 18, 14, "length"),
    "llamacpp/messages_reasoning_nonstream": (14, AFTER_REASONING, 19, 18, 14, "length"),
    "llamacpp/messages_tool_call": (60, "", 230, 154, 32, "tool_calls"),
    "llamacpp/messages_tool_call_nonstream": (60, "", 230, 229, 32, "tool_calls"),
    **{
        f"ollama/{api}_{name}": expected
        for api in ("responses", "messages")
        for name, expected in {
            "stream": (8, OLLAMA_SEA, 15, None, 8, "length"),
            "nonstream": (8, OLLAMA_SEA, 15, None, 8, "length"),
            "tool_call": (60, "", 161, None, 31, "tool_calls"),
            "tool_call_nonstream": (60, "", 161, None, 31, "tool_calls"),
        }.items()
    },
}


def reply_for(name):
    server, _, rest = name.partition("/")
    stream = not name.endswith("nonstream")
    return new_reply(rest.partition("_")[0], CAPTURES[name][0], stream, SERVERS[server])


def split(body, cuts):
    edges = sorted({0, len(body), *(cut % len(body) for cut in cuts)})
    return [body[start:end] for start, end in itertools.pairwise(edges)]


@pytest.mark.parametrize("name", CAPTURES)
@settings(max_examples=10)
@given(cuts=st.lists(st.integers(0, 10_000), max_size=40) | st.just(range(6000)))
def test_real_replies_however_they_are_split(name, cuts):
    reply = reply_for(name)
    check(play(reply, enumerate(split(capture(name).body, cuts), 1)), outcome="ok")
    counts = reply.input_tokens, reply.cached_tokens, reply.output_tokens
    assert ("".join(reply.texts), *counts, reply.finish_reason) == CAPTURES[name][1:]
    assert "".join(reply.other_texts) == ("\nThe sea" if "reasoning" in name else "")
    calls = [(call.name, json.loads(call.arguments), bool(call.id)) for call in reply.tool_calls()]
    assert calls == ([("get_weather", {"city": "Oslo"}, True)] if "tool" in name else [])


@pytest.mark.parametrize(
    ("name", "ttft_ms", "tpot_ms"),
    [
        ("llamacpp/responses_stream", 50, 10),
        ("ollama/responses_stream", 50, 10),
        ("llamacpp/messages_stream", 30, 10),
        ("ollama/messages_stream", 30, 10),
        # Most tokens of a call are never streamed, so its chunks say nothing of their pace.
        ("llamacpp/responses_tool_call", 30, None),
        ("ollama/responses_tool_call", 30, None),
        ("llamacpp/messages_tool_call", 20, None),
        ("ollama/messages_tool_call", 20, None),
    ],
)
def test_the_clock_starts_at_the_first_output(name, ttft_ms, tpot_ms):
    found = play(reply_for(name), ten_ms_apart(capture(name).body))
    check(found, ttft_ms=ttft_ms, tpot_ms=tpot_ms, buffered=False)


@pytest.mark.parametrize("name", [name for name in CAPTURES if name.endswith("_stream")])
def test_a_stream_without_its_end_has_failed_and_has_no_estimated_count(name):
    found = play(reply_for(name), ten_ms_apart(capture(name).body)[:8])
    check(found, outcome="bad_stream", input_tokens=None)


def named(*events):
    return b"".join(b"event: %s\n%s" % (each["type"].encode(), sse(each)) for each in events)


def text_delta(text="a", **more):
    return {"type": "response.output_text.delta", "delta": text, **more}


def block_delta(**delta):
    return {"type": "content_block_delta", "index": 0, "delta": delta}


def response(status, **more):
    return {"type": f"response.{status}", "response": {"status": status, **more}}


def anthropic_error(kind):
    return {"type": "error", "error": {"type": kind, "message": "Sorry"}}


@pytest.mark.parametrize(
    ("api", "event", "outcome"),
    [
        ("messages", anthropic_error("overloaded_error"), "overloaded"),
        ("messages", anthropic_error("rate_limit_error"), "overloaded"),
        ("messages", anthropic_error("api_error"), "server_error"),
        ("responses", {"type": "error", "code": None, "message": "Sorry"}, "server_error"),
        (
            "responses",
            response("failed", error={"code": "rate_limit_exceeded", "message": "Sorry"}),
            "overloaded",
        ),
        ("responses", response("failed", error={"message": "Sorry"}), "server_error"),
    ],
)
@pytest.mark.parametrize("framed", [sse, named])
def test_errors_inside_a_stream(api, event, outcome, framed):
    first = text_delta() if api == "responses" else block_delta(text="a")
    check(play(new_reply(api), [(1, framed(first, event))]), outcome=outcome, error="Sorry")


def test_hidden_reasoning_is_counted_but_not_timed():
    usage = {"output_tokens": 104, "output_tokens_details": {"reasoning_tokens": 100}}
    thinking = {"type": "response.output_item.added", "item": {"type": "reasoning", "summary": []}}
    events = named(thinking, *[text_delta()] * 4, response("completed", usage=usage))
    found = play(reply := new_reply("responses", 200), ten_ms_apart(events))
    check(found, ttft_ms=20, tpot_ms=10, output_tokens=104)
    assert reply.finish_reason == "stop"

    cut = response("incomplete", incomplete_details={"reason": "max_output_tokens"}, usage=usage)
    found = play(new_reply("responses", 104), ten_ms_apart(named(thinking, cut)))
    assert found["error"].startswith("the limit of 104 tokens ended the answer before any output")


def test_the_input_of_messages_includes_what_is_read_from_or_written_to_the_cache():
    usage = {"input_tokens": 3, "cache_read_input_tokens": 50, "cache_creation_input_tokens": 7}
    events = named(
        {"type": "message_start", "message": {"usage": usage | {"output_tokens": 1}}},
        {"type": "ping"},
        block_delta(type="signature_delta", signature="abc"),
        block_delta(type="thinking_delta", thinking="Hm"),
        block_delta(type="text_delta", text="a"),
        {
            "type": "message_delta",
            "delta": {"stop_reason": "stop_sequence"},
            "usage": {"input_tokens": 0, "output_tokens": 2},
        },
    )
    found = play(reply := new_reply("messages"), ten_ms_apart(events))
    check(found, outcome="ok", ttft_ms=40, input_tokens=60, output_tokens=2)
    assert (reply.cached_tokens, reply.finish_reason, reply.texts) == (50, "stop", ["a"])


def test_the_log_probabilities_of_responses_are_read_once():
    logprobs = [{"token": "a", "top_logprobs": [{"token": "a", "logprob": 0.0}]}]
    done = {"type": "response.output_text.done", "logprobs": logprobs}
    whole = {"output": [{"content": [{"text": "a", "logprobs": logprobs}]}]}
    for events in ([text_delta(logprobs=logprobs), done, response("completed", **whole)], [whole]):
        [choice] = token_choices(json.dumps(event).encode() for event in events)
        assert (choice.token, choice.likely) == ("a", {"a": 1.0})


def test_only_an_api_that_can_force_the_length_is_held_to_it():
    def faults(api, *lengths):
        judge, request = ShortOutputCheck(ProbeConfig(api=api)), Request("Hi", 16)
        records = (record(output_tokens=n, token_source="server") for n in lengths)
        return [judge.fault(VLLM, request, each, [4]) for each in records]

    assert faults("responses", 3) == ["the server returned 3 tokens where 16 were forced"]
    last = "the server returned 1 token where 16 were asked for"
    assert faults("messages", 3, 1, 1, 1) == [None, None, None, last]


every_form = pytest.mark.parametrize(
    ("api", "stream"), [(a, s) for a in ("chat", "responses", "messages") for s in (True, False)]
)


@every_form
async def test_later_turns_hit_the_simulators_cache(api, stream, monkeypatch):
    # By chance, the first word may be that of a calibration prompt, which makes a cached block.
    monkeypatch.setattr(synthetic, "os", SimpleNamespace(urandom=random.Random(0).randbytes))
    async with simulator() as url:
        _, turns = await bench(url, 3, api=api, stream=stream, turns=3, output_tokens=4)
    found = [(each.input_tokens, each.cached_tokens, each.finish_reason) for each in turns]
    assert found == [(64, 0, "length"), (132, 64, "length"), (200, 128, "length")]


@every_form
async def test_the_simulator_calls_tools_and_follows_schemas(api, stream):
    form = {"api": api, "stream": stream, "prompt": "Weather?"}
    calling = {"extra": {"tools": TOOLS, "tool_choice": "required"}, **form}
    async with simulator() as url:
        _, calls = await bench(url, 2, turns=2, expect=Expect(tool_call="get_weather"), **calling)
        cut = await one(url, output_tokens=2, **calling)
        bound = await one(
            url, extra={"response_format": FORMAT}, expect=Expect(schema=True), **form
        )
    assert [(each.good, each.finish_reason) for each in calls] == [(True, "tool_calls")] * 2
    assert (cut.incomplete, cut.finish_reason) == (True, "length")
    assert (bound.good, bound.finish_reason, bound.output_tokens) == (True, "stop", 2)
