"""A receiver of notifications, on loopback."""

import asyncio
import contextlib

from aiohttp import web

from benchd.transport.listener import serving
from tests.helpers import eventually

SECRET = "T0123/B0456/s3cretXYZ"


class Hook:
    """A webhook that keeps what it accepts."""

    def __init__(self):
        self.messages, self.requests, self.status = [], [], 200
        self.may_answer = asyncio.Event()
        self.may_answer.set()

    async def receive(self, request):
        self.requests.append(request)
        message = await request.json()
        await self.may_answer.wait()
        if self.status != 200:
            headers = {"Retry-After": "7", "Location": "/elsewhere"}
            return web.Response(
                status=self.status, text=f"no_service {request.url}", headers=headers
            )
        self.messages.append(message)
        return web.Response(text="ok")

    def has(self, count, patience=60):
        return eventually(lambda: len(self.messages) >= count, patience)


@contextlib.asynccontextmanager
async def webhook():
    hook, app = Hook(), web.Application()
    app.router.add_post("/{path:.*}", hook.receive)
    async with serving(app, "127.0.0.1", 0) as address:
        hook.base, hook.url = str(address), f"{address}/{SECRET}"
        try:
            yield hook
        finally:
            hook.may_answer.set()
