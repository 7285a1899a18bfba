"""OpenAI-style chat and completions, as vLLM, llama.cpp and others speak them."""

from typing import Any

import msgspec
from msgspec import Struct

from benchd.backends.dialect import Dialect, Server, with_extra
from benchd.backends.reply import Count, Reply, stream_error
from benchd.config.schema import ProbeConfig
from benchd.record import Request


def dialect(server: Server, probe: ProbeConfig) -> Dialect:
    chat = probe.api != "completions"

    def encode(request: Request) -> bytes:
        fields: dict[str, Any] = {"model": server.model}
        if chat:
            fields["messages"] = [{"role": "user", "content": request.prompt}]
        else:
            fields["prompt"] = request.prompt
        fields |= {
            "max_tokens": request.output_tokens,
            "stream": True,
            "stream_options": {"include_usage": True},
            "ignore_eos": request.force_length or None,
        }
        if server.backend == "vllm":
            # A running count says how many tokens the first chunk holds.
            fields["stream_options"]["continuous_usage_stats"] = True
        return msgspec.json.encode(with_extra(fields, probe.extra))

    if chat:
        return Dialect("/v1/chat/completions", "chat", encode, lambda _: OpenAiReply())
    return Dialect("/v1/completions", "text_completion", encode, lambda _: OpenAiReply())


class _Delta(Struct, gc=False):
    content: Any = None
    reasoning: Any = None
    reasoning_content: Any = None
    tool_calls: Any = None
    refusal: Any = None


class _Choice(Struct, gc=False):
    delta: _Delta | None = None
    text: str | None = None
    finish_reason: str | None = None


class _PromptDetails(Struct, gc=False):
    cached_tokens: Count | None = None


class _Usage(Struct, gc=False):
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Chunk(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    message: Any = None  # of an error that is not wrapped in `error`
    code: Any = None


class _Identity(Struct):
    id: Any = None


_decode = msgspec.json.Decoder(_Chunk).decode
_decode_identity = msgspec.json.Decoder(_Identity).decode


class OpenAiReply(Reply):
    def event(self, at: float, data: bytes) -> None:
        if data == b"[DONE]":
            self.done = True
            return
        chunk = _decode(data)
        if chunk.error:
            raise stream_error(chunk.error)
        if self.response_id is None:
            self.response_id = str(_decode_identity(data).id or "")
        if usage := chunk.usage:
            self.input_tokens = usage.prompt_tokens or self.input_tokens
            if usage.prompt_tokens_details:
                self.cached_tokens = usage.prompt_tokens_details.cached_tokens
        if chunk.choices:
            choice = chunk.choices[0]
            delta = choice.delta
            text = (
                delta.content
                or delta.reasoning
                or delta.reasoning_content
                or delta.tool_calls
                or delta.refusal
                if delta
                else choice.text
            )
            self.output(at, text, usage.completion_tokens if usage else None)
            if choice.finish_reason:
                self.finish(choice.finish_reason)
        elif usage:
            self.output_tokens = usage.completion_tokens or self.output_tokens
        elif chunk.message:
            raise stream_error({"message": chunk.message, "code": chunk.code})
