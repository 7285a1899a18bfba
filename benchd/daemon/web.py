"""The daemon's web port: the status page, the metrics, the health checks and the admin API."""

import asyncio
import contextlib
import itertools
from collections.abc import Awaitable, Callable, Iterable, Iterator
from importlib import resources
from typing import Any, TypeVar

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from benchd.core.errors import UserError
from benchd.core.json_limits import DECODE_ERRORS
from benchd.core.time_slices import chunks_of, collect
from benchd.daemon.admin import AdminApi, PauseRequest
from benchd.daemon.auth import WebAuth, has_admin_token
from benchd.daemon.history import HistoryKeeper
from benchd.daemon.pauses import Scope
from benchd.daemon.reload import Reloader
from benchd.daemon.status import StatusReport
from benchd.export import prometheus
from benchd.export.outputs import Outputs
from benchd.history.errors import HistoryError

_PAGE = resources.files("benchd.daemon") / "page"
_CONTENT_TYPES = {"html": "text/html", "js": "text/javascript", "css": "text/css"}
_ASSETS = {"/": "index.html"} | {
    f"/{file.name}": file.name for file in _PAGE.iterdir() if file.name.endswith((".js", ".css"))
}
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
_HEALTH_PATHS = ("/-/healthy", "/-/ready")  # a kubelet has no password
_COMPRESSED_FROM = 32 << 10  # bytes of JSON; it is done in a thread
_STREAMED_FROM = 50  # probes
_CHUNK_BYTES = 64 << 10
_HISTORY_PARAMETERS = {"since", "until", "target", "probe"}

S = TypeVar("S", bound=Scope)


def application(
    auth: WebAuth,
    admin_token: str | None,
    outputs: Outputs,
    status: StatusReport,
    history: HistoryKeeper,
    admin: AdminApi,
    reloader: Reloader,
) -> web.Application:
    """Without an `admin_token`, every request that would change something is refused."""

    @web.middleware
    async def authenticate(request: web.Request, handler: Handler) -> web.StreamResponse:
        authorization = request.headers.get("Authorization", "")
        if has_admin_token(authorization, admin_token):
            return await handler(request)
        if request.method not in ("GET", "HEAD"):
            error = "this request needs the admin token, from the daemon's state directory"
            return _json({"error": error}, 401)
        if request.path not in _HEALTH_PATHS and not auth.may_read(authorization):
            refusal = _json({"error": "this request needs the web password or admin token"}, 401)
            # A challenge would make the browser hold back the answer to ask for a password, and
            # the page could not tell that from a daemon that hangs.
            if "X-Requested-With" not in request.headers:
                refusal.headers["WWW-Authenticate"] = 'Basic realm="benchd", charset="UTF-8"'
            return refusal
        return await handler(request)

    async def asset(request: web.Request) -> web.Response:
        name = _ASSETS[request.path]
        text = (_PAGE / name).read_text(encoding="utf-8")
        content_type = _CONTENT_TYPES[name.rpartition(".")[2]]
        return web.Response(text=text, content_type=content_type, headers=_SECURITY_HEADERS)

    async def healthy(request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def report(request: web.Request) -> web.StreamResponse:
        with_points = request.query.get("points") != "false"
        return await _json_of_probes(request, await status.build(with_points))

    async def history_view(request: web.Request) -> web.StreamResponse:
        query = request.query
        try:
            if unknown := query.keys() - _HISTORY_PARAMETERS:
                raise UserError(f"there is no parameter {min(unknown)[:100]!r}")
            if ("target" in query) != ("probe" in query):
                raise UserError("give both target and probe, or neither")
            if not history.is_kept:
                return _json({"error": "this daemon keeps no history"}, 404)
            key = (query["target"], query["probe"]) if "target" in query else None
            view = await history.view(query.get("since", "24h"), query.get("until"), key)
        except UserError as error:
            return _json({"error": str(error)}, 400)
        except HistoryError as error:
            return _json({"error": f"cannot read the history: {error}"}, 503)
        return await _json_of_probes(request, view)

    async def scrape(request: web.Request) -> web.StreamResponse:
        accept = request.headers.get("Accept", "")
        content_type, pieces = prometheus.render(outputs.families(), accept)
        return await _stream(
            request, web.StreamResponse(headers={"Content-Type": content_type}), pieces
        )

    async def reload(request: web.Request) -> web.Response:
        problem = await reloader.request()
        return _json({"error": problem}, 500) if problem else _json({"reloaded": True})

    def admin_handler(
        kind: type[S], carry_out: Callable[[S], Awaitable[dict[str, Any]]]
    ) -> Handler:
        async def handle(request: web.Request) -> web.Response:
            try:
                body = msgspec.json.decode(await request.read() or b"{}", type=kind)
                return _json(await asyncio.shield(carry_out(body)))
            except (*DECODE_ERRORS, UserError) as error:
                return _json({"error": str(error)}, 400)

        return handle

    app = web.Application(middlewares=[authenticate])
    app.add_routes([web.get(path, asset) for path in _ASSETS])
    app.add_routes([web.get(path, healthy) for path in _HEALTH_PATHS])
    app.router.add_get("/metrics", scrape)
    app.router.add_get("/api/status", report)
    app.router.add_get("/api/history", history_view)
    app.router.add_post("/-/reload", reload)
    app.router.add_post("/api/baseline/accept", admin_handler(Scope, admin.accept))
    app.router.add_post("/api/pause", admin_handler(PauseRequest, admin.pause))
    app.router.add_post("/api/resume", admin_handler(Scope, admin.resume))
    return app


async def _stream(
    request: web.Request, response: web.StreamResponse, pieces: Iterable[bytes]
) -> web.StreamResponse:
    with contextlib.suppress(ConnectionError):
        await response.prepare(request)
        if request.method == "GET":  # and not HEAD
            async for chunk in chunks_of(pieces, _CHUNK_BYTES):
                await response.write(chunk)
    return response


async def _json_of_probes(request: web.Request, content: dict[str, Any]) -> web.StreamResponse:
    """A long list under `probes` is megabytes, and is encoded and compressed a little at a time."""
    if "probes" not in content:
        return _json(content)
    probes = iter(content.pop("probes"))
    first = await collect(itertools.islice(probes, _STREAMED_FROM))
    if len(first) < _STREAMED_FROM:
        return _json(content | {"probes": first})

    def pieces() -> Iterator[bytes]:
        separator = b',"probes":['
        yield msgspec.json.encode(content).removesuffix(b"}")
        for probe in itertools.chain(first, probes):
            yield separator + msgspec.json.encode(probe)
            separator = b","
        yield b"]}"

    response = web.StreamResponse(headers={"Content-Type": "application/json", **_SECURITY_HEADERS})
    response.enable_compression()  # if the client accepts it
    return await _stream(request, response, pieces())


def _json(content: object, status: int = 200) -> web.Response:
    body = msgspec.json.encode(content)
    response = web.Response(
        body=body,
        status=status,
        content_type="application/json",
        headers=_SECURITY_HEADERS,
        zlib_executor_size=_COMPRESSED_FROM,
    )
    if len(body) > _COMPRESSED_FROM:
        response.enable_compression()  # if the client accepts it
    return response
