"""The simulator's API, which is vLLM's, and the switches that change it while it runs."""

import asyncio
import contextlib
from typing import Annotated, Any

import msgspec
from aiohttp import web
from msgspec import Meta, Struct

from benchd.simulator.engine import Engine, Fault
from benchd.simulator.pages import MODEL, gpu_page, server_page

TEMPLATE = ["<template>"] * 7  # chat wraps a prompt in tokens of its own


class _Message(Struct):
    content: str


class _StreamOptions(Struct):
    include_usage: bool = False


class _Body(Struct):
    model: str = MODEL
    messages: list[_Message] = []
    prompt: str = ""
    max_tokens: Annotated[int, Meta(ge=1)] = 16
    stream: bool = False
    stream_options: _StreamOptions | None = None


def application(engine: Engine) -> web.Application:
    async def models(request: web.Request) -> web.Response:
        listed = {"id": MODEL, "object": "model", "owned_by": "vllm"}
        return web.json_response({"object": "list", "data": [listed]})

    async def health(request: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})

    async def version(request: web.Request) -> web.Response:
        return web.json_response({"version": f"simulator-{engine.settings.version}"})

    async def metrics(request: web.Request) -> web.Response:
        return web.Response(text=(gpu_page if "dcgm" in request.path else server_page)(engine))

    async def settings(request: web.Request) -> web.Response:
        if request.method == "POST":
            try:
                engine.change(**msgspec.json.decode(await request.read(), type=dict[str, Any]))
            except msgspec.DecodeError as error:
                return _refusal(400, str(error))
        return web.json_response(msgspec.structs.asdict(engine.settings))

    async def generate(request: web.Request) -> web.StreamResponse:
        try:
            body = msgspec.json.decode(await request.read(), type=_Body)
        except msgspec.DecodeError as error:
            return _refusal(400, str(error))
        if body.model != MODEL:
            return _refusal(404, f"the only model is {MODEL}")
        if not body.stream:
            return _refusal(400, "the simulator only streams")
        fault = engine.next_fault()
        if fault == "overloaded":
            return _refusal(503, "the request queue is full")
        if fault == "error":
            return _refusal(500, "a simulated fault")
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        with contextlib.suppress(ConnectionError):
            await response.prepare(request)
            await _stream(engine, body, fault, request, response)
        return response

    app = web.Application(client_max_size=64 << 20)
    app.router.add_get("/v1/models", models)
    app.router.add_get("/health", health)
    app.router.add_get("/version", version)
    app.router.add_get("/metrics", metrics)
    app.router.add_get("/dcgm/metrics", metrics)
    app.router.add_get("/simulator", settings)
    app.router.add_post("/simulator", settings)
    app.router.add_post("/v1/chat/completions", generate)
    app.router.add_post("/v1/completions", generate)
    return app


async def _stream(
    engine: Engine, body: _Body, fault: Fault, request: web.Request, response: web.StreamResponse
) -> None:
    async def send(**event: Any) -> None:
        await response.write(b"data: %s\n\n" % msgspec.json.encode({"model": MODEL, **event}))

    chat = "chat" in request.path
    words = " ".join([body.prompt, *(message.content for message in body.messages)]).split()
    prompt = TEMPLATE + words if chat else words
    if fault == "hang":
        await asyncio.Future()
    sent = cached = 0
    async with contextlib.aclosing(engine.generate(prompt, body.max_tokens)) as tokens:
        async for cached in tokens:  # noqa: B007
            if fault != "none" and sent == body.max_tokens // 2:
                if fault == "error_in_stream":
                    await send(error={"message": "a simulated fault", "code": 500})
                elif fault == "garbage":
                    await response.write(b"data: {not JSON\n\n")
                elif request.transport:
                    request.transport.abort()
                return
            sent += 1
            output = {"delta": {"content": " word"}} if chat else {"text": " word"}
            reason = "length" if sent == body.max_tokens else None
            await send(choices=[{"index": 0, **output, "finish_reason": reason}])
    if body.stream_options and body.stream_options.include_usage:
        usage = {
            "prompt_tokens": len(prompt),
            "completion_tokens": body.max_tokens,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
        await send(choices=[], usage=usage)
    await response.write(b"data: [DONE]\n\n")


def _refusal(status: int, message: str) -> web.Response:
    return web.json_response({"error": {"message": message, "code": status}}, status=status)
