"""One simulated answer, streamed or whole, with whatever fault or flaw is switched on."""

import asyncio
import contextlib
from typing import Annotated, Any

import msgspec
from aiohttp import web
from msgspec import Meta, Struct

from benchd.simulator.engine import Fault, SimulatedEngine
from benchd.simulator.pages import MODEL

TEMPLATE = ["<template>"] * 7  # chat wraps a prompt in tokens of its own
CONTEXT_TOKENS, ATTACHMENT_TOKENS = 262_144, 100
TRUNCATED_TOKENS = 100  # what the flaw accept_any_length keeps of a prompt that is too long


class _Part(Struct):
    text: str = " ".join(["<media>"] * ATTACHMENT_TOKENS)


class _Message(Struct):
    content: str | list[_Part]


class _StreamOptions(Struct):
    include_usage: bool = False


class Body(Struct):
    """The fields of a chat or completions request that the simulator reads."""

    model: str = MODEL
    messages: list[_Message] = []
    prompt: str = ""
    max_tokens: Annotated[int, Meta(ge=1, le=CONTEXT_TOKENS)] = 16
    stop: list[str] = []
    stream: bool = False
    stream_options: _StreamOptions | None = None


class Generation:
    """Generates and sends the reply to one request. Each word is one token."""

    def __init__(self, engine: SimulatedEngine, body: Body, request: web.Request) -> None:
        self._engine, self._body, self._request = engine, body, request
        self._chat, self._flaw = "chat" in request.path, engine.settings.flaw
        self._response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        parts = [body.prompt]
        for message in body.messages:
            content = message.content
            parts += [content] if isinstance(content, str) else [part.text for part in content]
        self._prompt_text = " ".join(parts)
        self.prompt = (TEMPLATE if self._chat else []) + self._prompt_text.split()

    async def answer(self, fault: Fault) -> web.StreamResponse:
        with contextlib.suppress(ConnectionError):
            return await self._answer(fault)
        return self._response

    async def _answer(self, fault: Fault) -> web.StreamResponse:
        body, (words, reason) = self._body, self._output_words()
        if body.stream:
            await self._response.prepare(self._request)
        if fault == "hang":
            await asyncio.Future()
        sent = cached = 0
        prompt = (
            self.prompt if len(self.prompt) <= CONTEXT_TOKENS else self.prompt[:TRUNCATED_TOKENS]
        )
        async with contextlib.aclosing(self._engine.generate(prompt, len(words))) as tokens:
            async for cached in tokens:  # noqa: B007
                if fault != "none" and sent == len(words) // 2:
                    return await self._fail(fault)
                sent += 1
                if body.stream:
                    choice = self._choice(words[sent - 1], reason if sent == len(words) else None)
                    await self._send(choices=[choice])
        usage = {
            "prompt_tokens": len(prompt),
            "completion_tokens": len(words) - (self._flaw == "miscount"),
            "prompt_tokens_details": {"cached_tokens": cached},
        }
        if not body.stream:
            choices = [self._choice("".join(words), reason)]
            return web.json_response({"model": MODEL, "choices": choices, "usage": usage})
        if body.stream_options and body.stream_options.include_usage:
            await self._send(choices=[], usage=usage)
        await self._response.write(b"data: [DONE]\n\n")
        return self._response

    def _output_words(self) -> tuple[list[str], str]:
        body, flaw = self._body, self._flaw
        stem = "other" if flaw == "disagree" and not body.stream else "word"
        words = [f" {stem}{n}" for n in range(body.max_tokens + (flaw == "overrun"))]
        if flaw == "echo":
            words[0] = self._prompt_text + words[0]
        for stop in body.stop if flaw != "ignore_stop" else ():
            if index := next((n for n, word in enumerate(words) if stop in word), 0):
                return words[:index], "stop"
        return words, "length"

    def _choice(self, text: str, reason: str | None) -> dict[str, Any]:
        key = "delta" if self._body.stream else "message"
        output = {key: {"content": text}} if self._chat else {"text": text}
        return {"index": 0, **output, "finish_reason": reason}

    async def _send(self, **event: Any) -> None:
        ignored = [ConnectionError] if self._flaw == "ignore_cancel" else []
        with contextlib.suppress(*ignored):
            data = msgspec.json.encode({"model": MODEL, **event})
            await self._response.write(b"data: %s\n\n" % data)

    async def _fail(self, fault: Fault) -> web.StreamResponse:
        if fault == "cut" and self._request.transport:
            self._request.transport.abort()
        elif not self._body.stream:
            garbage = web.Response(text="{not JSON")
            return garbage if fault == "garbage" else refusal(500, "a simulated fault")
        elif fault == "garbage":
            await self._response.write(b"data: {not JSON\n\n")
        else:
            await self._send(error={"message": "a simulated fault", "code": 500})
        return self._response


def refusal(status: int, message: str) -> web.Response:
    return web.json_response({"error": {"message": message, "code": status}}, status=status)
