"""The daemon's own port."""

import asyncio
import contextlib

from aiohttp import web

from benchd.export import prometheus
from benchd.export.metrics import Metrics

_HOME = """<!doctype html><meta charset="utf-8"><title>benchd</title>
<h1>benchd</h1><p><a href="metrics">Metrics</a></p>"""


def application(metrics: Metrics) -> web.Application:
    async def home(request: web.Request) -> web.Response:
        return web.Response(text=_HOME, content_type="text/html")

    async def fine(request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def scrape(request: web.Request) -> web.StreamResponse:
        content_type, pieces = prometheus.render(
            metrics.families(), request.headers.get("Accept", "")
        )
        response = web.StreamResponse(headers={"Content-Type": content_type})
        with contextlib.suppress(ConnectionError):
            await response.prepare(request)
            for piece in pieces if request.method == "GET" else ():
                await response.write(piece)
                await asyncio.sleep(0)  # replies may be waiting
        return response

    app = web.Application()
    app.router.add_get("/", home)
    app.router.add_get("/metrics", scrape)
    app.router.add_get("/-/healthy", fine)
    app.router.add_get("/-/ready", fine)
    return app
