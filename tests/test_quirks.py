"""Servers and engines that cannot run in the tests, as their sources say that they behave."""

import json

import pytest

from benchd.backends.triton_inputs import inputs_for
from benchd.backends.triton_model import ModelConfig, Tensor
from benchd.config.probe import ProbeConfig
from benchd.core.request import Request
from tests.helpers import cli, one
from tests.scripted import Answer, chat, page, sse, usage

FULL = {"object": "error", "message": "The request queue is full.", "code": 503}
NO_TOOLS = {"choices": [{"delta": {"tool_calls": []}}]}
ENDINGS = {
    "SGLang's full queue inside a 200": (Answer(sse({"error": FULL})), "overloaded"),
    "SGLang's flat error": (Answer(sse(FULL)), "overloaded"),
    "SGLang's abort": (Answer(sse(chat("a"), chat("", "abort"), "[DONE]")), "server_error"),
    "Ollama's lost error": (Answer(sse(chat("a"), chat(""))), "bad_stream"),
    "Ollama's full queue": (page({"error": {"message": "server busy"}}, 503), "overloaded"),
    "trtllm-serve's empty calls": (Answer(sse(NO_TOOLS, chat("", "stop"), "[DONE]")), "bad_stream"),
    "LiteLLM's own limit": (page({"error": {"message": "limit"}}, 429), "overloaded"),
}


@pytest.mark.parametrize("name", ENDINGS)
async def test_endings(server, name):
    server.answer, outcome = ENDINGS[name]
    assert (await one(server.url)).outcome == outcome


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
@pytest.mark.usefixtures("stalls_ignored")
async def test_reasoning_is_output(server, key):
    thought = {"choices": [{"delta": {key: "hm"}, "finish_reason": "length"}]}
    server.answer = Answer(sse(thought, usage(9, 1), "[DONE]"))
    record = await one(server.url)
    assert record.outcome == "ok" and record.ttft_seconds


@pytest.mark.parametrize(("listed", "asked"), [("llama3:latest", "llama3"), ("own/*", "own/m")])
async def test_tags_and_wildcards_in_names(server, listed, asked):
    server.pages["/v1/models"] = page({"data": [{"id": listed}, {"id": "other:7b"}]})
    assert (await one(server.url, target={"model": asked})).outcome == "ok"
    assert "does not list" in (await one(server.url, target={"model": "other"})).error


async def test_trtllm_serves_metrics_page_in_json_is_no_failure(server):
    server.pages["/metrics"] = page([{"iter": 1, "numActiveRequests": 0}])
    assert (await cli("check", "--target", server.url))[0] == 0


@pytest.mark.parametrize("field", ["structured_outputs", "guided_decoding"])
@pytest.mark.parametrize("given", [{"choice": ["a"]}, '{"choice": ["a"]}'])
def test_tritons_vllm_backend_gets_a_constraint_as_a_string_of_json(field, given):
    tensors = (Tensor(name, "TYPE_STRING", (1,)) for name in ("text_input", "sampling_parameters"))
    probe = ProbeConfig(extra={field: given})
    inputs = inputs_for(ModelConfig(input=tuple(tensors)), Request("a", 1), probe)
    [sampling] = inputs["sampling_parameters"].elements
    assert json.loads(json.loads(sampling)[field]) == {"choice": ["a"]}
