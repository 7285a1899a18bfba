"""A server under load: how to reach it, and what is known of it now."""

import asyncio
import contextlib
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal

import msgspec

from benchd.backends.detect import Mismatch, detect_http, detect_triton
from benchd.backends.dialect import Dialect, Server
from benchd.backends.reply import Reply
from benchd.config.target import TargetConfig
from benchd.core.events import Emit, Event
from benchd.core.record import Outcome
from benchd.load.backoff import MAX_WAIT, Backoff
from benchd.transport.credentials import endpoint_of
from benchd.transport.endpoint import Endpoint
from benchd.transport.failure import Failure, OutOfResources, unforeseen
from benchd.transport.http import HttpClient
from benchd.transport.timing import Timing

if TYPE_CHECKING:
    from benchd.transport.grpc import GrpcClient

QUICK_DETECTION_TIMEOUT, DETECTION_TIMEOUT = 2.0, 10.0
DETECT_AGAIN_AFTER, DETECT_EVERY = 1.0, 30.0


class Target:
    def __init__(self, config: TargetConfig) -> None:
        self.config = config
        self.endpoint = endpoint_of(config)
        self.server: Server | None = None
        self.problem: Failure | None = None  # why the last detection failed
        self.in_flight = 0
        self.backoff = Backoff()
        self.resting = False  # all its probes are paused, so it is sent nothing at all
        self.stale = False  # it must be detected before the next request
        self._freshening = asyncio.Lock()
        self._own_secrets = self.endpoint.secrets
        self._sending, self._last_ended = 0, 0.0
        self._suspect = asyncio.Event()
        self._client: HttpClient | GrpcClient
        if self.endpoint.address.grpc:
            from benchd.backends import triton_grpc
            from benchd.transport import grpc

            self._client = grpc.GrpcClient(self.endpoint)
            self._repository = triton_grpc.GrpcRepository(self._client)
        else:
            self._client = HttpClient(self.endpoint, config.reuse_connections)

    @property
    def active_at(self) -> float:
        """When it last had work from benchd, calibration included."""
        return time.monotonic() if self._sending else self._last_ended

    def use(self, endpoint: Endpoint) -> None:
        """Takes rotated credentials. The former ones stay hidden, as a reply may yet echo them."""
        if endpoint != msgspec.structs.replace(self.endpoint, secrets=self._own_secrets):
            secrets, self._own_secrets = endpoint.secrets | self._own_secrets, endpoint.secrets
            self.endpoint = msgspec.structs.replace(endpoint, secrets=secrets)
            self._client.endpoint = self.endpoint
            self.suspect_change()

    def rest(self, resting: bool) -> None:
        self.resting, self.stale = resting, True
        self.suspect_change()

    async def freshen(self) -> None:
        async with self._freshening:
            if self.stale:
                await self.detect()
                self.stale = False

    async def send(
        self,
        dialect: Dialect,
        body: bytes,
        headers: Mapping[str, str],
        reply: Reply,
        timing: Timing,
    ) -> None:
        headers = {**dialect.headers, **headers}
        self._sending += 1
        try:
            if isinstance(self._client, HttpClient):
                await self._client.stream(dialect.path, body, headers, reply, timing)
            else:
                await self._client.stream(dialect.path, body, headers, reply.message, timing)
        finally:
            self._sending -= 1
            self._last_ended = time.monotonic()
        reply.end(timing.received or timing.started)

    async def detect(self, timeout: float = QUICK_DETECTION_TIMEOUT) -> None:
        """A server that is merely down keeps its last description: the requests will tell."""
        try:
            async with asyncio.timeout(timeout):
                self._adopt(await self._ask())
        except Mismatch as mismatch:
            self.server, self.problem = None, mismatch
        except Failure as failure:
            self.problem = failure
        except TimeoutError:
            message = (
                f"no answer from {self.endpoint.address.authority} within {timeout:g} s; "
                "check the URL's scheme, host and port, and any firewall between"
            )
            self.problem = Failure(Outcome.UNREACHABLE, message)
        except OutOfResources as error:
            self.problem = Failure(Outcome.UNREACHABLE, f"benchd cannot open a connection: {error}")
        except Exception as error:
            self.problem = unforeseen(error)

    async def keep_detected(self, emit: Emit) -> None:
        """Follows the server through restarts, new versions and new models."""
        announced = None
        async with asyncio.TaskGroup() as group:
            patient: asyncio.Task[None] | None = None
            while True:
                if not self.resting:
                    await self.freshen()
                if self.server and self.server is not announced:
                    if event := self.detected(announced):
                        emit(event)
                    announced = self.server
                asked = (self.problem and self.problem.wait) or 0.0
                await asyncio.sleep(max(DETECT_AGAIN_AFTER, min(asked, MAX_WAIT)))
                if self.problem is None:
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(DETECT_EVERY):
                            await self._suspect.wait()
                self._suspect.clear()
                if self.resting or self.stale or time.monotonic() < self.backoff.until:
                    continue
                # One attempt waits for a slow server; quick ones beside it find one that is back.
                if patient is None or patient.done():
                    patient = group.create_task(self.detect(DETECTION_TIMEOUT))
                    await asyncio.wait([patient], timeout=QUICK_DETECTION_TIMEOUT)
                else:
                    await self.detect()

    def suspect_change(self) -> None:
        self._suspect.set()

    def detected(self, before: Server | None = None) -> Event | None:
        """The news since `before`, if there is any."""
        server = self.server
        if server is None or (before and _identity(before) == _identity(server)):
            return None
        changed: Literal["new_model", "new_version"] = "new_version"
        if before and before.model != server.model:
            changed = "new_model"
        return Event(
            time=time.time(),
            target=self.config.name,
            event=changed if before else "detected",
            backend=server.backend,
            model=self.endpoint.printable(server.model),
            version=self.endpoint.printable(server.version),
        )

    async def close(self) -> None:
        await self._client.close()

    async def _ask(self) -> Server:
        if self.server and not self.config.model:
            # A second model on the server is no reason to leave the first.
            with contextlib.suppress(Mismatch):
                return await self._ask_for(self.server.model)
        return await self._ask_for(self.config.model)

    async def _ask_for(self, model: str | None) -> Server:
        if isinstance(self._client, HttpClient):
            return await detect_http(self._client, self.config.backend, model)
        return await detect_triton(self._repository, model, grpc=True)

    def _adopt(self, found: Server) -> None:
        if self.server and not found.version and found.backend == self.server.backend:
            found = msgspec.structs.replace(found, version=self.server.version)
        if found != self.server:
            self.server = found
        self.problem = None


def _identity(server: Server) -> tuple[str, str, str]:
    return server.backend, server.model, server.version
