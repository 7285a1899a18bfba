"""Anthropic's Messages API, as vLLM, llama.cpp, Ollama and gateways speak it.

It cannot force a length: none of these servers passes `ignore_eos` on to its engine.
"""

import base64
import itertools
from typing import Any

import msgspec
from msgspec import Struct

from benchd.backends.dialect import Dialect, Server, with_extra
from benchd.backends.error_messages import stream_error
from benchd.backends.history import checked_messages
from benchd.backends.reply import DEFAULT_REPLY_OPTIONS, Count, Reply, ReplyOptions
from benchd.config.probe import ProbeConfig
from benchd.core.constraints import answer_schema
from benchd.core.json_limits import DECODE_ERRORS
from benchd.core.request import Attachment, Message, Request, ToolCall

HEADERS = {"anthropic-version": "2023-06-01"}
# Anthropic refuses a blank message, and many chat templates refuse a turn that is missing.
IN_PLACE_OF_BLANK = "..."
_TOOL_CHOICES = {"auto": "auto", "none": "none", "required": "any"}
_FINISH_REASONS = {
    **dict.fromkeys(("end_turn", "stop_sequence", "pause_turn"), "stop"),
    **dict.fromkeys(("max_tokens", "model_context_window_exceeded"), "length"),
    "tool_use": "tool_calls",
    "refusal": "content_filter",
}

_Json = dict[str, Any]


def dialect(server: Server, probe: ProbeConfig) -> Dialect:
    def encode(request: Request) -> bytes:
        messages = checked_messages(request, "messages")
        system = [each.content for each in itertools.takewhile(_is_system, messages[:-1])]
        own = {
            "model": request.model or server.model,
            "messages": _turns(messages[len(system) :]),
            "max_tokens": request.output_tokens,
            "stream": probe.stream,
        }
        fields = _translated(with_extra(own, request, probe))
        if text := "\n\n".join(system):
            fields["system"] = _appended(fields.get("system"), text)
        return msgspec.json.encode(fields)

    return Dialect(
        "/v1/messages", "chat", encode, lambda _, options: MessagesReply(options), HEADERS
    )


def _is_system(message: Message) -> bool:
    return message.role == "system"


def _appended(system: Any, text: str) -> Any:
    """A `system` among the extra fields must not displace the request's system messages."""
    if isinstance(system, list):
        return [*system, {"type": "text", "text": text}]
    return f"{system}\n\n{text}" if system else text


def _turns(messages: list[Message]) -> list[_Json]:
    """The API has two roles, which alternate. All that the model did not say is the user's."""
    turns = []
    for is_answer, run in itertools.groupby(messages, lambda each: each.role == "assistant"):
        blocks = [block for message in run for block in _blocks(message)]
        content: str | list[_Json] = blocks or IN_PLACE_OF_BLANK
        if len(blocks) == 1 and blocks[0]["type"] == "text":
            content = blocks[0]["text"]
        turns.append({"role": "assistant" if is_answer else "user", "content": content})
    return turns


def _blocks(message: Message) -> list[_Json]:
    has_text = message.content and not message.content.isspace()
    text: list[_Json] = [{"type": "text", "text": message.content}] if has_text else []
    blocks = message.in_order(text, _image)
    if message.role == "tool":
        result = blocks if message.attachments else message.content
        return [{"type": "tool_result", "tool_use_id": message.tool_call_id, "content": result}]
    return [*blocks, *map(_tool_use, message.tool_calls)]


def _image(image: Attachment) -> _Json:
    data = base64.b64encode(image.data).decode()
    source = {"type": "base64", "media_type": image.media_type, "data": data}
    return {"type": "image", "source": source}


def _tool_use(call: ToolCall) -> _Json:
    try:
        arguments = msgspec.json.decode(call.arguments or "{}", type=_Json)
    except DECODE_ERRORS:  # the API takes only an object, whatever the recorded model wrote
        arguments = {"arguments": call.arguments}
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}


def _translated(fields: _Json) -> _Json:
    """Rewrites the fields that are in the form of the chat API. The others stay as they are."""
    if isinstance(tools := fields.get("tools"), list):
        fields["tools"] = [_tool(tool) for tool in tools]
    if "tool_choice" in fields:
        fields["tool_choice"] = _tool_choice(fields["tool_choice"])
    if fields.pop("parallel_tool_calls", True) is False and tools:
        choice = fields.get("tool_choice", {"type": "auto"})
        if isinstance(choice, dict) and choice.get("type") != "none":
            fields["tool_choice"] = {"disable_parallel_tool_use": True, **choice}
    if stop := fields.pop("stop", None):
        fields.setdefault("stop_sequences", [stop] if isinstance(stop, str) else stop)
    config: _Json = {}
    if isinstance(form := fields.pop("response_format", None), dict) and form.get("type") != "text":
        schema = answer_schema({"response_format": form}) or {"type": "object"}
        config["format"] = {"type": "json_schema", "schema": schema}
    if effort := fields.pop("reasoning_effort", None):
        config["effort"] = effort
    if config and isinstance(given := fields.get("output_config", {}), dict):
        fields["output_config"] = config | given
    return fields


def _function_of(value: Any) -> _Json | None:
    function = value.get("function") if isinstance(value, dict) else None
    return function if isinstance(function, dict) else None


def _tool(tool: Any) -> Any:
    if (function := _function_of(tool)) is None:
        return tool
    kept = {name: function[name] for name in ("name", "description", "strict") if name in function}
    return kept | {"input_schema": function.get("parameters") or {"type": "object"}}


def _tool_choice(choice: Any) -> Any:
    if isinstance(choice, str):
        return {"type": _TOOL_CHOICES.get(choice, choice)}
    function = _function_of(choice)
    return {"type": "tool", "name": function.get("name")} if function else choice


class _OutputDetails(Struct):
    thinking_tokens: Count | None = None


class _Usage(Struct):
    input_tokens: Count | None = None  # without those read from the cache or written to it
    cache_read_input_tokens: Count | None = None
    cache_creation_input_tokens: Count | None = None
    output_tokens: Count | None = None
    output_tokens_details: _OutputDetails | None = None

    @property
    def inputs(self) -> tuple[int | None, ...]:
        return self.input_tokens, self.cache_read_input_tokens, self.cache_creation_input_tokens


class _Block(Struct, gc=False):
    """A block of content, or a delta of one or of the message."""

    type: str = ""
    text: str | None = None
    thinking: str | None = None
    partial_json: str | None = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    stop_reason: str | None = None


class _Message(Struct):
    id: str | None = None
    content: list[_Block] | None = None
    stop_reason: str | None = None
    usage: _Usage | None = None
    error: Any = None


class _Event(Struct, gc=False):
    type: str = ""
    index: int = 0
    delta: _Block | None = None
    content_block: _Block | None = None
    message: _Message | None = None
    usage: _Usage | None = None
    error: Any = None


_decode_event = msgspec.json.Decoder(_Event).decode
_decode_message = msgspec.json.Decoder(_Message).decode


class MessagesReply(Reply):
    """Decodes a reply of the Messages API."""

    def __init__(self, options: ReplyOptions = DEFAULT_REPLY_OPTIONS) -> None:
        super().__init__(options)
        # Ollama's is only an estimate, so it is not used before the stream's end has had its say.
        self._first_usage = _Usage()
        self._call_index: int | None = None  # of the block that is a call of the client's tool

    def event(self, at: float, data: bytes) -> None:
        if not self.streamed:
            self._whole(at, _decode_message(data))
            return
        if data == b"[DONE]":
            self.done = True
            return
        event = _decode_event(data)
        kind, delta = event.type, event.delta
        if kind == "content_block_delta" and delta:
            self._add(at, event.index, delta)
        elif event.error:
            raise stream_error(event.error)
        elif block := event.content_block:
            if block.type == "tool_use":
                self._call_index = event.index
                self._add_call(event.index, block)
                self.output(at, bool(block.name))
            else:
                self._add(at, event.index, block)
        elif kind == "message_start" and event.message:
            self.response_id = event.message.id
            self._first_usage = event.message.usage or _Usage()
        elif kind == "message_delta":
            self._finish(delta.stop_reason if delta else None, event.usage or _Usage())
        elif kind == "message_stop":
            self.done = True

    def _add(self, at: float, index: int, part: _Block) -> None:
        if part.text:
            self.output(at, part.text)
        elif part.thinking:
            self.output_reasoning(at, part.thinking)
        elif part.partial_json:
            if index == self._call_index:
                self.output_tool_call(index, None, part.partial_json, None)
            self.output(at, True)

    def _add_call(self, index: int, block: _Block) -> None:
        """In a stream the input is empty at first, and follows in deltas."""
        arguments = msgspec.json.encode(block.input).decode() if block.input else None
        self.output_tool_call(index, block.name, arguments, block.id)

    def _whole(self, at: float, message: _Message) -> None:
        if message.error:
            raise stream_error(message.error)
        blocks = message.content or []
        for index, block in enumerate(blocks):
            if block.type == "tool_use":
                self._add_call(index, block)
        self.output_whole(
            at,
            answer="".join(block.text or "" for block in blocks),
            reasoning="".join(block.thinking or "" for block in blocks),
            other="".join(block.name or "" for block in blocks),
        )
        self.response_id = message.id
        self._finish(message.stop_reason, message.usage or _Usage())

    def _finish(self, stop_reason: str | None, usage: _Usage) -> None:
        inputs = self._first_usage.inputs
        if any(usage.inputs):
            inputs = tuple(
                first if last is None else last
                for first, last in zip(inputs, usage.inputs, strict=True)
            )
        if total := sum(filter(None, inputs)):
            self.input_tokens, self.cached_tokens = total, inputs[1]
        self.output_tokens = usage.output_tokens or self.output_tokens
        if usage.output_tokens_details:
            self.reasoning_tokens = usage.output_tokens_details.thinking_tokens or 0
        if stop_reason:
            self.finish(_FINISH_REASONS.get(stop_reason, stop_reason))
            self.stopped_after_output = self.finish_reason == "stop"
