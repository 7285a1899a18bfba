"""OpenAI-style chat and completions, as vLLM, llama.cpp, TGI and others speak them."""

from collections.abc import Sequence
from operator import attrgetter, itemgetter
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Struct

from benchd.backends.dialect import Dialect, Server, data_url, plain_prompt, with_extra
from benchd.backends.error_messages import stream_error
from benchd.backends.reply import DEFAULT_REPLY_OPTIONS, MAX_COUNT, Count, Reply, ReplyOptions
from benchd.config.probe import ProbeConfig
from benchd.core.errors import UserError
from benchd.core.json_limits import DECODE_ERRORS
from benchd.core.request import Attachment, Message, Request

_OWNERS_WITH_RUNNING_USAGE = ("vllm", "sglang", "tensorrt_llm")


def dialect(server: Server, probe: ProbeConfig) -> Dialect:
    chat, tgi = probe.api != "completions", server.backend == "tgi"
    # Running counts say how many tokens each chunk holds. Other servers may refuse these fields.
    usage_fields: dict[str, Any] = {"stream_options": {"include_usage": True}}
    if server.backend == "vllm" or server.owner in _OWNERS_WITH_RUNNING_USAGE:
        usage_fields["stream_options"]["continuous_usage_stats"] = True
    elif server.backend == "llamacpp":
        usage_fields["timings_per_token"] = True

    def encode(request: Request) -> bytes:
        # TGI reads any model name other than "tgi" as the name of an adapter.
        fields: dict[str, Any] = {"model": request.model or ("tgi" if tgi else server.model)}
        fields |= (
            {"messages": _messages(request)}
            if chat
            else {"prompt": plain_prompt(request, "completions")}
        )
        fields |= {
            "max_tokens": request.output_tokens,
            "stream": probe.stream,
            "ignore_eos": (request.force_length and not tgi) or None,
        }
        if probe.stream:
            fields |= usage_fields
        fields = with_extra(fields, request, probe)
        if isinstance(fields.get("stop"), str):  # TGI takes only a list
            fields["stop"] = [fields["stop"]]
        return msgspec.json.encode(fields)

    def new_reply(request: Request, options: ReplyOptions) -> Reply:
        asked = probe.extra.get("n", request.extra.get("n"))
        return OpenAiReply(options, asked if isinstance(asked, int) else 1)

    if chat:
        return Dialect("/v1/chat/completions", "chat", encode, new_reply)
    return Dialect("/v1/completions", "text_completion", encode, new_reply)


def _messages(request: Request) -> list[dict[str, Any]]:
    if request.token_ids:
        raise UserError("token IDs cannot be sent as a chat; set api to completions")
    return [_message(message) for message in request.messages]


def _message(message: Message) -> dict[str, Any]:
    fields: dict[str, Any] = {"role": message.openai_role, "content": message.content}
    if message.attachments:
        text = {"type": "text", "text": message.content}
        fields["content"] = message.in_order([text], _content_part)
    if message.tool_calls:
        fields["content"] = message.content or None
        fields["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": call.arguments},
            }
            for call in message.tool_calls
        ]
    if message.tool_call_id is not None:
        fields["tool_call_id"] = message.tool_call_id
    if message.name is not None:
        fields["name"] = message.name
    return fields


def _content_part(attachment: Attachment) -> dict[str, Any]:
    kind, _, subtype = attachment.media_type.partition("/")
    if kind == "image":
        image = {"url": data_url(attachment)}
        if detail := attachment.placement.detail:
            image["detail"] = detail
        return {"type": "image_url", "image_url": image}
    audio = {
        "data": data_url(attachment).partition(",")[2],
        "format": subtype.replace("mpeg", "mp3"),
    }
    return {"type": "input_audio", "input_audio": audio}


class _Delta(Struct, gc=False):
    content: Any = None
    reasoning: Any = None
    reasoning_content: Any = None
    tool_calls: Any = None
    refusal: Any = None


class _Function(Struct):
    name: str | None = None
    arguments: Any = None  # text, but TGI and some versions of Ollama give the object itself


class _ToolCall(Struct):
    index: int | None = None
    id: str | int | None = None
    function: _Function | None = None


class _Choice(Struct, gc=False):
    index: int | None = 0
    delta: _Delta | None = None
    message: _Delta | None = None  # when it is not streamed
    text: str | None = None
    finish_reason: str | None = None


class _PromptDetails(Struct, gc=False):
    cached_tokens: Count | None = None


class _CompletionDetails(Struct, gc=False):
    reasoning_tokens: Count | None = None


class _Usage(Struct, gc=False):
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    total_tokens: Any = None
    prompt_tokens_details: _PromptDetails | None = None
    completion_tokens_details: _CompletionDetails | None = None
    reasoning_tokens: Count | None = None  # SGLang


class _Timings(Struct, gc=False):
    predicted_n: Count | None = None


class _Chunk(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    timings: _Timings | None = None  # llama.cpp
    error: Any = None
    message: Any = None  # of an error that is not wrapped in `error`
    code: Any = None


class _Identity(Struct):
    id: Any = None


# The same chunk in the middle of a plain answer. Anything that `event` would act on, other than
# text and a running count, fails to decode as these.
_Text = Annotated[str, msgspec.Meta(min_length=1)]
_RunningCount = Annotated[int, msgspec.Meta(ge=1, le=MAX_COUNT)]


class _PlainDelta(Struct, gc=False):
    content: _Text
    tool_calls: tuple[()] | None = None


class _PlainChoice(Struct, gc=False):
    index: Literal[0] | None = 0
    delta: _PlainDelta | None = None
    message: None = None
    text: _Text | None = None
    finish_reason: None = None


class _PlainUsage(Struct, gc=False):
    completion_tokens: _RunningCount


class _PlainTimings(Struct, gc=False):
    predicted_n: _RunningCount


class _PlainChunk(Struct, gc=False):
    choices: tuple[_PlainChoice]
    usage: _PlainUsage | None = None
    timings: _PlainTimings | None = None
    error: None = None


_choices_of, _only_choice = attrgetter("choices"), itemgetter(0)
_delta_of, _delta_text, _own_text = map(attrgetter, ("delta", "delta.content", "text"))
_usage_of, _usage_count = attrgetter("usage"), attrgetter("usage.completion_tokens")
_timings_of, _timings_count = attrgetter("timings"), attrgetter("timings.predicted_n")
_decode_plain = msgspec.json.Decoder(_PlainChunk).decode
_decode = msgspec.json.Decoder(_Chunk).decode
_decode_identity = msgspec.json.Decoder(_Identity).decode


class OpenAiReply(Reply):
    """Decodes a reply of the chat or completions API. `choices` is the request's `n`."""

    __slots__ = ("_several_choices", "_unfinished")

    def __init__(self, options: ReplyOptions = DEFAULT_REPLY_OPTIONS, choices: int = 1) -> None:
        Reply.__init__(self, options)
        if not options.keep_id:
            self.response_id = ""
        self._several_choices = choices > 1
        self._unfinished: set[int] = set()

    def event(self, at: float, data: bytes) -> None:
        if data == b"[DONE]":
            self.done = self.complete = True  # some gateways give no finish reason
            return
        chunk = _decode(data)
        if chunk.error or (chunk.message and not chunk.choices):
            raise stream_error(chunk.error or {"message": chunk.message, "code": chunk.code})
        if self.response_id is None and chunk.choices:  # Azure's first chunk has neither
            self.response_id = str(_decode_identity(data).id or "")
        usage, tokens_so_far = chunk.usage, None
        # With several choices, a running count may belong to any of them.
        if usage and not self._several_choices:
            tokens_so_far = usage.completion_tokens
        elif chunk.timings and not self._several_choices:
            tokens_so_far = chunk.timings.predicted_n
        for choice in chunk.choices or ():
            delta, sequence = choice.delta or choice.message, choice.index or 0
            text = delta.content if delta else choice.text
            if delta and delta.tool_calls and not sequence and self.texts is not None:
                self._add_tool_calls(delta.tool_calls)
            if text or not delta:
                self.output(at, text, tokens_so_far, sequence)
            else:
                reasoning = delta.reasoning or delta.reasoning_content
                text = reasoning or delta.tool_calls or delta.refusal
                if reasoning and not sequence and self.reasoning_chunks == len(self.output_times):
                    self.reasoning_chunks += 1
                self.output(at, text, tokens_so_far, sequence, is_answer=False)
            if choice.finish_reason:
                self.finish(choice.finish_reason)
                self.stopped_after_output |= choice.finish_reason == "stop" and not text
            if self._several_choices:
                if choice.finish_reason:
                    self._unfinished.discard(sequence)
                else:
                    self._unfinished.add(sequence)
                self.complete = not self._unfinished
        if usage:
            self._add_usage(usage)

    def plain_output(self, events: Sequence[bytes]) -> tuple[list[str], list[int]] | None:
        if self._several_choices:
            return None
        try:
            chunks = list(map(_decode_plain, events))
            choices = list(map(_only_choice, map(_choices_of, chunks)))
            # If one has a delta or a count, all must. In one that has not, the getter fails.
            texts = list(map(_delta_text if any(map(_delta_of, choices)) else _own_text, choices))
            counts = []
            if any(map(_usage_of, chunks)):
                counts = list(map(_usage_count, chunks))
            elif any(map(_timings_of, chunks)):
                counts = list(map(_timings_count, chunks))
        except (*DECODE_ERRORS, AttributeError):
            return None
        return (texts, counts) if all(texts) else None

    def _add_tool_calls(self, pieces: Any) -> None:
        listed = pieces if isinstance(pieces, list) else [pieces]  # TGI streams a bare object
        for place, call in enumerate(msgspec.convert(listed, list[_ToolCall])):
            function = call.function or _Function()
            arguments = function.arguments
            if not isinstance(arguments, str | None):
                arguments = msgspec.json.encode(arguments).decode()
            index = place if call.index is None else call.index
            self.output_tool_call(index, function.name, arguments, str(call.id or ""))

    def _add_usage(self, usage: _Usage) -> None:
        self.input_tokens = usage.prompt_tokens or self.input_tokens
        self.output_tokens = usage.completion_tokens or self.output_tokens
        if usage.prompt_tokens_details:
            self.cached_tokens = usage.prompt_tokens_details.cached_tokens
        details = usage.completion_tokens_details
        if reasoning := (details and details.reasoning_tokens) or usage.reasoning_tokens:
            self.reasoning_tokens, completion = reasoning, usage.completion_tokens or 0
            apart = (usage.prompt_tokens or 0) + completion + reasoning
            if reasoning > completion or usage.total_tokens == apart:
                self.output_tokens = completion + reasoning  # this server counts them apart
