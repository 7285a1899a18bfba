"""A server that writes exactly the bytes that a test gives it."""

import asyncio
import contextlib
import json
import re
import socket
import struct
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

DATA = Path(__file__).parent / "data"


def sse(*events):
    texts = (event if isinstance(event, str) else json.dumps(event) for event in events)
    return "".join(f"data: {text}\n\n" for text in texts).encode()


def chat(text, finish=None, **more):
    return {"choices": [{"delta": {"content": text}, "finish_reason": finish}], **more}


def usage(prompt, completion, cached=None):
    counts = {"prompt_tokens": prompt, "completion_tokens": completion}
    return {"choices": [], "usage": counts | {"prompt_tokens_details": {"cached_tokens": cached}}}


@dataclass
class Answer:
    body: bytes | Iterable[bytes] = b""
    status: int = 200
    then: str = "end"  # or close (after a proper end), reset, hang
    headers: dict = field(default_factory=dict)
    raw: bool = False  # the body is the whole reply, status line included


@dataclass
class Received:
    path: str
    headers: dict
    body: dict | None

    @property
    def prompt(self):
        return self.body["messages"][0]["content"]


def capture(name):
    text = (DATA / f"{name}.txt").read_bytes().replace(b"\r\n", b"\n")
    head, _, body = re.sub(rb"(?m)^#.*", b"", text).lstrip().partition(b"\n\n")
    return Answer(body, int(head.split()[1]))


def page(content, status=200):
    return Answer(json.dumps(content).encode(), status)


def fine(request):
    """A word is a token, and the chat template takes 30."""
    tokens = request.body["max_tokens"]
    chunks = [chat("a")] * (tokens - 1) + [chat("a", "length")]
    return Answer(sse(*chunks, usage(len(request.prompt.split()) + 30, tokens), "[DONE]"))


class ScriptedServer:
    def __init__(self, tls=None, port=0):
        self.pages = {"/v1/models": page({"data": [{"id": "m"}]})}
        self.answer = fine  # an Answer, or a function of the request that gives one
        self.calibration = fine
        self.received = []
        self.connections = 0
        self.port = port
        self._tls = tls
        self._handlers = set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(
            self._serve, "127.0.0.1", self.port, ssl=self._tls, backlog=1024
        )
        self.port = self._server.sockets[0].getsockname()[1]
        self.url = f"{'https' if self._tls else 'http'}://127.0.0.1:{self.port}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for handler in self._handlers:
            handler.cancel()
        await asyncio.gather(*self._handlers)

    @property
    def measured(self):
        return [request for request in self.received if request.headers.get("x-benchd") == "probe"]

    async def _serve(self, reader, writer):
        self._handlers.add(asyncio.current_task())
        self.connections += 1
        with contextlib.suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
            while await self._exchange(reader, writer):
                pass
        writer.close()

    async def _exchange(self, reader, writer):
        start, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
        headers = {k.lower(): v for k, _, v in (line.partition(": ") for line in lines)}
        body = await reader.readexactly(int(headers.get("content-length", 0)))
        request = Received(start.split()[1], headers, json.loads(body) if body else None)
        self.received.append(request)
        diagnostic = {"diagnostic": self.calibration} if body else {}  # else it is a round trip
        own = {"probe": self.answer, "answers": self.answer, "calibration": self.calibration}
        answer = (own | diagnostic).get(
            headers.get("x-benchd"), self.pages.get(request.path, page({}, 404))
        )
        answer = answer(request) if callable(answer) else answer
        answer = await answer if asyncio.iscoroutine(answer) else answer
        if answer.raw:
            writer.write(answer.body)
            return False
        fields = {"Transfer-Encoding": "chunked", "Connection": "keep-alive", **answer.headers}
        head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
        writer.write(f"HTTP/1.1 {answer.status} X\r\n{head}\r\n".encode())
        for part in filter(None, [answer.body] if isinstance(answer.body, bytes) else answer.body):
            part = await part() if callable(part) else part
            writer.write(b"%x\r\n%s\r\n" % (len(part), part))
            await writer.drain()
        if answer.then == "hang":
            await reader.read()
        elif answer.then == "reset":
            no_linger = struct.pack("ii", 1, 0)
            writer.get_extra_info("socket").setsockopt(
                socket.SOL_SOCKET, socket.SO_LINGER, no_linger
            )
        else:
            writer.write(b"0\r\n\r\n")
        return answer.then == "end"
