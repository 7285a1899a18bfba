"""The simulator's HTTP API: vLLM's endpoints, and /simulator to change settings while it runs."""

import asyncio
from typing import Any

import msgspec
from aiohttp import web

from benchd.simulator.engine import SimulatedEngine
from benchd.simulator.generation import CONTEXT_TOKENS, Body, Generation, refusal
from benchd.simulator.pages import MODEL, gpu_page, server_page


def application(engine: SimulatedEngine) -> web.Application:
    async def models(request: web.Request) -> web.Response:
        await asyncio.sleep(engine.settings.network_ms / 1000)
        listed = {
            "id": MODEL,
            "object": "model",
            "owned_by": "vllm",
            "max_model_len": CONTEXT_TOKENS,
        }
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
                return refusal(400, str(error))
        return web.json_response(msgspec.structs.asdict(engine.settings))

    async def generate(request: web.Request) -> web.StreamResponse:
        try:
            body = msgspec.json.decode(await request.read(), type=Body)
        except msgspec.DecodeError as error:
            return refusal(400, str(error))
        if body.model != MODEL:
            return refusal(404, f"the only model is {MODEL}")
        generation = Generation(engine, body, request)
        if len(generation.prompt) > CONTEXT_TOKENS and engine.settings.flaw != "accept_any_length":
            return refusal(400, f"the context holds only {CONTEXT_TOKENS} tokens")
        fault = engine.next_fault()
        if fault == "overloaded":
            return refusal(503, "the request queue is full")
        if fault == "error":
            return refusal(500, "a simulated fault")
        answering = generation.answer(fault)
        return await (
            asyncio.shield(answering) if engine.settings.flaw == "ignore_cancel" else answering
        )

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
