"""OpenAI's Responses API, as vLLM, llama.cpp, Ollama and gateways speak it."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from benchd.backends.dialect import Dialect, Server, data_url, with_extra
from benchd.backends.error_messages import stream_error
from benchd.backends.history import checked_messages
from benchd.backends.reply import DEFAULT_REPLY_OPTIONS, Count, Reply, ReplyOptions
from benchd.config.probe import ProbeConfig
from benchd.core.request import Attachment, Message, Request

_OLLAMA_OWNER = "library"  # Ollama 0.24 reports no cached tokens even when it has used its cache


def dialect(server: Server, probe: ProbeConfig) -> Dialect:
    def encode(request: Request) -> bytes:
        messages = checked_messages(request, "responses")
        fields = {
            "model": request.model or server.model,
            "input": [item for message in messages for item in _items(message)],
            "max_output_tokens": request.output_tokens,
            "stream": probe.stream,
            "store": False,
            "ignore_eos": request.force_length or None,
        }
        if "store" in request.extra:  # recorded traffic may have asked for it
            request = replace(request, extra={**request.extra, "store": False})
        return msgspec.json.encode(_translated(with_extra(fields, request, probe), server))

    def new_reply(request: Request, options: ReplyOptions) -> Reply:
        return ResponsesReply(options, zero_is_unknown=server.owner == _OLLAMA_OWNER)

    return Dialect("/v1/responses", "chat", encode, new_reply)


def _image(image: Attachment) -> dict[str, str]:
    detail = image.placement.detail or "auto"
    return {"type": "input_image", "image_url": data_url(image), "detail": detail}


def _items(message: Message) -> Iterator[dict[str, Any]]:
    content: str | list[dict[str, str]] = message.content
    if message.attachments:
        content = message.in_order([{"type": "input_text", "text": message.content}], _image)
    if message.role == "tool":
        yield {"type": "function_call_output", "call_id": message.tool_call_id, "output": content}
    elif content or not message.tool_calls:
        # The type is optional at OpenAI, but llama.cpp refuses an assistant's message without it.
        yield {"type": "message", "role": message.openai_role, "content": content}
    for call in message.tool_calls:
        yield {
            "type": "function_call",
            "call_id": call.id,
            "name": call.name,
            "arguments": call.arguments,
        }


def _translated(fields: dict[str, Any], server: Server) -> dict[str, Any]:
    """Rewrites the fields that are in the form of the chat API. The others stay as they are."""
    if isinstance(tools := fields.get("tools"), list):
        fields["tools"] = [_tool(tool) for tool in tools]
    if "tool_choice" in fields:
        fields["tool_choice"] = choice = _flattened(fields["tool_choice"])
        if isinstance(choice, dict) and isinstance(choice.get("tools"), list):
            fields["tool_choice"] = choice | {"tools": [*map(_flattened, choice["tools"])]}
    if isinstance(form := fields.get("response_format"), dict):
        form = _flattened(form)
        if "schema" in form:
            form = {"name": "answer", **form, "type": "json_schema"}
        fields["text"] = _with_default(fields.get("text"), "format", form)
        if server.backend != "llamacpp":  # it ignores text.format, but obeys the chat API's field
            del fields["response_format"]
    if effort := fields.pop("reasoning_effort", None):
        fields["reasoning"] = _with_default(fields.get("reasoning"), "effort", effort)
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    return fields


def _tool(tool: Any) -> Any:
    flat = _flattened(tool)
    if flat is tool or flat["type"] != "function":
        return flat
    # Unlike chat, this API takes a function to be strict unless it says otherwise.
    return {"parameters": {"type": "object", "properties": {}}, "strict": False, **flat}


def _flattened(value: Any) -> Any:
    """Chat nests the details of an object under the name of its type, and this API does not."""
    kind = value.get("type") if isinstance(value, dict) else None
    if isinstance(kind, str) and isinstance(value.get(kind), dict):
        return {**value[kind], "type": kind}
    return value


def _with_default(section: Any, name: str, value: Any) -> Any:
    return {name: value, **(section or {})} if isinstance(section, dict | None) else section


class _Part(Struct):
    text: str | None = None
    refusal: str | None = None


class _Item(Struct):
    type: str = ""
    content: list[_Part] | None = None
    summary: list[_Part] | None = None  # of reasoning
    name: str | None = None
    arguments: str | None = None
    call_id: str | None = None


class _TokenDetails(Struct):
    cached_tokens: Count | None = None
    reasoning_tokens: Count | None = None


class _Usage(Struct):
    input_tokens: Count | None = None
    output_tokens: Count | None = None
    input_tokens_details: _TokenDetails | None = None
    output_tokens_details: _TokenDetails | None = None


class _IncompleteDetails(Struct):
    reason: str | None = None


class _Response(Struct):
    id: str | None = None
    status: str | None = None
    output: list[_Item] | None = None
    usage: _Usage | None = None
    incomplete_details: _IncompleteDetails | None = None
    error: Any = None


class _Event(Struct, gc=False):
    type: str = ""
    delta: Any = None
    item: _Item | None = None
    response: _Response | None = None
    error: Any = None


_decode_event = msgspec.json.Decoder(_Event).decode
_decode_response = msgspec.json.Decoder(_Response).decode
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")


class ResponsesReply(Reply):
    """Decodes a reply of the Responses API.

    Deltas give the times and the text. Tool calls are taken from finished items, because servers
    disagree on how a delta names the call that it belongs to.
    """

    def __init__(
        self, options: ReplyOptions = DEFAULT_REPLY_OPTIONS, zero_is_unknown: bool = False
    ) -> None:
        """`zero_is_unknown` is for the count of cached tokens."""
        super().__init__(options)
        self._calls, self._zero_is_unknown = 0, zero_is_unknown

    def event(self, at: float, data: bytes) -> None:
        if not self.streamed:
            self._finish(at, _decode_response(data))
            return
        if data == b"[DONE]":
            self.done = True
            return
        event = _decode_event(data)
        kind, item = event.type, event.item
        if kind == "response.output_text.delta":
            self.output(at, event.delta)
        elif event.error or kind == "error":
            raise stream_error(event.error or msgspec.json.decode(data))
        elif kind.endswith(".delta"):
            if kind.startswith("response.reasoning"):
                self.output_reasoning(at, event.delta)
            elif kind == "response.refusal.delta":
                self.output(at, event.delta, is_answer=False)
            else:  # the arguments of a call
                self.output(at, bool(event.delta))
        elif item and item.type == "function_call":
            if kind == "response.output_item.added":
                self.output(at, bool(item.name))
            elif kind == "response.output_item.done":
                self._add_call(item)
        elif response := event.response:
            self.response_id = response.id or self.response_id
            if kind in _LAST_EVENTS:
                response.status = response.status or kind.removeprefix("response.")
                self._finish(at, response)

    def _add_call(self, item: _Item) -> None:
        self.output_tool_call(self._calls, item.name, item.arguments, item.call_id)
        self._calls += 1

    def _finish(self, at: float, response: _Response) -> None:
        if response.error or response.status in ("failed", "cancelled"):
            raise stream_error(response.error or f"the response has the status {response.status}")
        items = response.output or []
        calls = [item for item in items if item.type == "function_call"]
        if not self._calls:
            for call in calls:
                self._add_call(call)
        if not self.output_times:  # the reply is whole, or a gateway sent no deltas
            self._add_whole_output(at, items)
        if usage := response.usage:
            self.input_tokens, self.output_tokens = usage.input_tokens or None, usage.output_tokens
            cached = (
                usage.input_tokens_details.cached_tokens if usage.input_tokens_details else None
            )
            self.cached_tokens = None if self._zero_is_unknown and not cached else cached
            if usage.output_tokens_details:
                self.reasoning_tokens = usage.output_tokens_details.reasoning_tokens or 0
        self.response_id, self.done = response.id or self.response_id, True
        if response.status not in ("queued", "in_progress"):
            self.finish(self._finish_reason(response))
            self.stopped_after_output = self.finish_reason == "stop"

    def _add_whole_output(self, at: float, items: list[_Item]) -> None:
        answer, reasoning, other = list[str](), list[str](), list[str]()
        for item in items:
            parts = item.content or item.summary or []
            (reasoning if item.type == "reasoning" else answer).extend(p.text or "" for p in parts)
            other += [item.name or "", *(part.refusal or "" for part in parts)]
        self.output_whole(at, "".join(answer), "".join(reasoning), "".join(other))

    def _finish_reason(self, response: _Response) -> str:
        if response.status == "incomplete":
            reason = response.incomplete_details and response.incomplete_details.reason
            return "length" if not reason or reason.startswith("max_") else reason
        # llama.cpp and Ollama call a response completed even if the limit ended it.
        if 0 < self.asked_tokens <= (self.output_tokens or 0):
            return "length"
        return "tool_calls" if self._calls else "stop"
