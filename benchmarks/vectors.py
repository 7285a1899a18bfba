"""Measures what reading a large batch of embeddings costs: python -m benchmarks.vectors.

A server in another process answers at once with 1,024 vectors of 4,096 numbers. The event loop's
longest stall is the most CPU time that it spends between two turns of a task that only yields, so
other programs on the machine do not add to it.
"""

import asyncio
import base64
import contextlib
import json
import multiprocessing
import random
import socket
import statistics
import struct
import time
from collections.abc import Iterator

import msgspec
from aiohttp import web

from benchd.config.probe import MAX_BATCH, ProbeConfig
from benchd.config.target import TargetConfig
from benchd.core.request import Request
from benchd.load.client import Call, Client
from benchd.load.stalls import StallMonitor
from benchd.load.target import Target
from benchmarks import harness

DIMENSIONS, REQUESTS = 4096, 5


def reply(encoding: str, vectors: int = MAX_BATCH) -> bytes:
    rng = random.Random(0)
    numbers = [rng.gauss(0, DIMENSIONS**-0.5) for _ in range(DIMENSIONS)]
    packed = base64.b64encode(struct.pack(f"<{DIMENSIONS}f", *numbers)).decode()
    vector = packed if encoding == "base64" else numbers
    data = [{"index": index, "embedding": vector} for index in range(vectors)]
    return msgspec.json.encode({"data": data})


def serve(listener: socket.socket, encoding: str, vectors: int) -> None:
    body = reply(encoding, vectors)

    async def answer(request: web.Request) -> web.Response:
        await request.read()
        listing = json.dumps({"data": [{"id": "m"}]}).encode()
        return web.Response(body=body if request.method == "POST" else listing)

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", answer)
    web.run_app(app, sock=listener, print=None)


async def measure(url: str) -> list[str]:
    target = Target(TargetConfig(url=url))
    await target.detect(60)
    assert target.server
    client = Client(target, target.server, ProbeConfig(api="embeddings"), StallMonitor())
    call = Call(Request("a", 0, more_prompts=("a",) * (MAX_BATCH - 1)))
    longest = 0.0

    async def watch() -> None:
        nonlocal longest
        while True:
            before = time.thread_time()
            await asyncio.sleep(0)
            longest = max(longest, time.thread_time() - before)

    durations, began = [], time.thread_time()
    for _ in range(REQUESTS):
        record = (await client.send(call)).record
        assert record.outcome == "ok", record.error
        durations.append(record.duration_seconds or 0.0)
    cpu = (time.thread_time() - began) / REQUESTS
    watching = asyncio.create_task(watch())  # only now, since it takes CPU time of its own
    for _ in range(REQUESTS):
        await client.send(call)
    watching.cancel()
    await target.close()
    return [f"{1000 * each:.1f} ms" for each in (longest, statistics.median(durations), cpu)]


@contextlib.contextmanager
def serving(encoding: str, vectors: int = MAX_BATCH) -> Iterator[str]:
    """Yields the server's URL."""
    with socket.create_server(("127.0.0.1", 0)) as listener, contextlib.ExitStack() as stack:
        server = multiprocessing.Process(target=serve, args=(listener, encoding, vectors))
        server.start()
        stack.callback(server.join)
        stack.callback(server.kill)
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"


def row(encoding: str) -> list[str]:
    with serving(encoding) as url:
        figures = asyncio.run(measure(url))
    body, began = reply(encoding), time.thread_time()
    msgspec.json.decode(body)
    at_once = f"{1000 * (time.thread_time() - began):.0f} ms"
    return [encoding, f"{len(body) / 1e6:.0f} MB", *figures, at_once]


if __name__ == "__main__":
    headings = [
        "Encoding",
        "Size",
        "Longest stall",
        "Duration",
        "CPU time",
        "One call to decode it",
    ]
    print(harness.table(headings, [row("float"), row("base64")]))
