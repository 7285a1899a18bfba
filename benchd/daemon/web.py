"""The daemon's own port."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from importlib import resources
from typing import Any, TypeVar

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from benchd.core.errors import UserError
from benchd.core.json_limits import DECODE_ERRORS
from benchd.daemon.admin import AdminApi, PauseRequest
from benchd.daemon.auth import WebAuth
from benchd.daemon.pauses import Scope
from benchd.daemon.reload import Reloader
from benchd.daemon.status import Status
from benchd.export import prometheus
from benchd.export.metrics import Metrics

_ASSETS = {"/": "index.html", "/status.js": "status.js", "/status.css": "status.css"}
_TYPES = {"html": "text/html", "js": "text/javascript", "css": "text/css"}
_SAFETY = {
    "Content-Security-Policy": "default-src 'self'; img-src data:",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


_OPEN = ("/-/healthy", "/-/ready")  # a kubelet has no password

S = TypeVar("S", bound=Scope)


def application(
    guard: WebAuth, metrics: Metrics, status: Status, orders: AdminApi, reloader: Reloader
) -> web.Application:
    @web.middleware
    async def let_in(request: web.Request, handler: Handler) -> web.StreamResponse:
        given = request.headers.get("Authorization", "")
        if request.method not in ("GET", "HEAD") and not guard.may_change(given):
            return _json({"error": "this needs the token in the daemon's state folder"}, 401)
        if request.path not in _OPEN and not guard.may_read(given):
            refusal = _json({"error": "this needs the daemon's password or its token"}, 401)
            refusal.headers["WWW-Authenticate"] = 'Basic realm="benchd", charset="UTF-8"'
            return refusal
        return await handler(request)

    async def asset(request: web.Request) -> web.Response:
        name = _ASSETS[request.path]
        text = (resources.files("benchd.daemon") / "page" / name).read_text(encoding="utf-8")
        return web.Response(text=text, content_type=_TYPES[name.split(".")[1]], headers=_SAFETY)

    async def fine(request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def report(request: web.Request) -> web.Response:
        return _json(status.report())

    async def scrape(request: web.Request) -> web.StreamResponse:
        accept = request.headers.get("Accept", "")
        content_type, pieces = prometheus.render(metrics.families(), accept)
        response = web.StreamResponse(headers={"Content-Type": content_type})
        with contextlib.suppress(ConnectionError):
            await response.prepare(request)
            for piece in pieces if request.method == "GET" else ():
                await response.write(piece)
                await asyncio.sleep(0)  # replies may be waiting
        return response

    async def reload(request: web.Request) -> web.Response:
        problem = await reloader.ask()
        return _json({"error": problem}, 500) if problem else _json({"reloaded": True})

    def order(kind: type[S], carry_out: Callable[[S], Awaitable[dict[str, Any]]]) -> Handler:
        async def handle(request: web.Request) -> web.Response:
            try:
                asked = msgspec.json.decode(await request.read() or b"{}", type=kind)
                return _json(await asyncio.shield(carry_out(asked)))
            except (*DECODE_ERRORS, UserError) as error:
                return _json({"error": str(error)}, 400)

        return handle

    app = web.Application(middlewares=[let_in])
    app.add_routes([web.get(path, asset) for path in _ASSETS])
    app.add_routes([web.get(path, fine) for path in _OPEN])
    app.router.add_get("/metrics", scrape)
    app.router.add_get("/api/status", report)
    app.router.add_post("/-/reload", reload)
    app.router.add_post("/api/baseline/accept", order(Scope, orders.accept))
    app.router.add_post("/api/pause", order(PauseRequest, orders.pause))
    app.router.add_post("/api/resume", order(Scope, orders.resume))
    return app


def _json(content: object, status: int = 200) -> web.Response:
    body = msgspec.json.encode(content)
    return web.Response(body=body, status=status, content_type="application/json", headers=_SAFETY)
