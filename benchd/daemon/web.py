"""The daemon's own port."""

import asyncio
import contextlib
import hmac
from collections.abc import Awaitable, Callable
from importlib import resources
from typing import Any, Protocol

import msgspec
from aiohttp import web
from msgspec import Struct

from benchd.export import prometheus
from benchd.export.metrics import Metrics
from benchd.record import UserError

_ASSETS = {"/": "index.html", "/status.js": "status.js", "/status.css": "status.css"}
_TYPES = {"html": "text/html", "js": "text/javascript", "css": "text/css"}
_SAFETY = {
    "Content-Security-Policy": "default-src 'self'; img-src data:",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


class Order(Struct, forbid_unknown_fields=True):
    target: str | None = None
    probe: str | None = None


class Served(Protocol):
    metrics: Metrics

    def report(self) -> dict[str, Any]: ...

    async def accept(self, order: Order) -> dict[str, Any]: ...


def application(daemon: Served, token: str | None) -> web.Application:
    """With no token, nothing can be changed."""

    async def asset(request: web.Request) -> web.Response:
        name = _ASSETS[request.path]
        text = (resources.files("benchd.daemon") / "page" / name).read_text(encoding="utf-8")
        return web.Response(text=text, content_type=_TYPES[name.split(".")[1]], headers=_SAFETY)

    async def fine(request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def status(request: web.Request) -> web.Response:
        return _json(daemon.report())

    async def scrape(request: web.Request) -> web.StreamResponse:
        accept = request.headers.get("Accept", "")
        content_type, pieces = prometheus.render(daemon.metrics.families(), accept)
        response = web.StreamResponse(headers={"Content-Type": content_type})
        with contextlib.suppress(ConnectionError):
            await response.prepare(request)
            for piece in pieces if request.method == "GET" else ():
                await response.write(piece)
                await asyncio.sleep(0)  # replies may be waiting
        return response

    def order(carry_out: Callable[[Order], Awaitable[dict[str, Any]]]) -> Any:
        async def handle(request: web.Request) -> web.Response:
            given = request.headers.get("Authorization", "").encode(errors="replace")
            if not (token and hmac.compare_digest(given, f"Bearer {token}".encode())):
                return _json({"error": "this needs the token in the daemon's state folder"}, 401)
            try:
                asked = msgspec.json.decode(await request.read() or b"{}", type=Order)
                return _json(await asyncio.shield(carry_out(asked)))
            except (msgspec.DecodeError, UserError) as error:
                return _json({"error": str(error)}, 400)

        return handle

    app = web.Application()
    app.add_routes([web.get(path, asset) for path in _ASSETS])
    app.router.add_get("/metrics", scrape)
    app.router.add_get("/-/healthy", fine)
    app.router.add_get("/-/ready", fine)
    app.router.add_get("/api/status", status)
    app.router.add_post("/api/baseline/accept", order(daemon.accept))
    return app


def _json(content: object, status: int = 200) -> web.Response:
    body = msgspec.json.encode(content)
    return web.Response(body=body, status=status, content_type="application/json", headers=_SAFETY)
