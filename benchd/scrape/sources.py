"""Fetches what a page, or NVML, says now."""

import asyncio
from collections.abc import Awaitable
from typing import NamedTuple, TypeVar

from benchd.core.record import Outcome
from benchd.core.tasks import in_thread
from benchd.scrape import gpu_metrics, page, server_metrics
from benchd.scrape.gpu_metrics import Reading
from benchd.transport.endpoint import Endpoint
from benchd.transport.failure import Failure, OutOfResources, unforeseen
from benchd.transport.http import HttpClient

T = TypeVar("T")

TIMEOUT = 5.0
_WANTED = page.wanted([*server_metrics.NAMES, *gpu_metrics.NAMES])


class Polled(NamedTuple):
    gpus: list[Reading]
    series: page.ScrapedSeries = {}


class PageSource:
    def __init__(self, endpoint: Endpoint) -> None:
        self.name = str(endpoint.address)
        self.printable = endpoint.printable
        self._client = HttpClient(endpoint)

    async def poll(self) -> Polled:
        reader = page.PageReader(_WANTED)
        await _bounded(self._client.get("", reader))
        found = dict(reader.finish())
        started = reader.headers.get(b"process-start-time-unix", b"")[:18]  # llama.cpp's way
        if started.isdigit():
            found.setdefault("process_start_time_seconds", [page.ScrapedValue({}, float(started))])
        return Polled(gpu_metrics.readings_of(found), found)


class NvmlSource:
    name = "NVML"
    printable = str

    def __init__(self) -> None:
        from benchd.scrape.nvml import Nvml

        self._nvml = Nvml()
        self._reading: asyncio.Future[list[Reading]] | None = None

    async def poll(self) -> Polled:
        if self._reading is None or self._reading.done():  # a sick GPU can hang a call for good
            self._reading = in_thread(self._nvml.read)
        return Polled(await _bounded(asyncio.shield(self._reading)))


async def _bounded(work: Awaitable[T]) -> T:
    try:
        async with asyncio.timeout(TIMEOUT):
            return await work
    except TimeoutError:
        raise Failure(Outcome.TIMEOUT, f"no whole answer within {TIMEOUT:g} s") from None
    except OutOfResources as error:
        raise Failure(Outcome.UNREACHABLE, f"benchd cannot open a connection: {error}") from None
    except Failure:
        raise
    except Exception as error:
        raise unforeseen(error) from None
