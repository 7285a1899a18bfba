"""A target: a server under load, its connection, and what detection last found out about it."""

import asyncio
import math
from collections.abc import Awaitable, Mapping
from typing import NamedTuple, Protocol

from benchd.backends.detect import ModelMismatch
from benchd.backends.dialect import Dialect, Server
from benchd.backends.reply import Reply
from benchd.config.target import TargetConfig
from benchd.core.clock import SYSTEM_CLOCK, Clock
from benchd.core.events import ServerEvent
from benchd.core.record import Outcome
from benchd.core.request import Request
from benchd.core.tracebacks import without_traceback
from benchd.core.wakeup import Wakeup
from benchd.load.backoff import MAX_WAIT, Backoff
from benchd.load.connection import connection_to
from benchd.load.detection import Inconclusive, identify, kind_of_change
from benchd.load.exclusive import ExclusiveUse
from benchd.load.server_loss import loss_in_detection, loss_in_failed_detection
from benchd.transport.credentials import endpoint_of
from benchd.transport.endpoint import Endpoint
from benchd.transport.failure import Failure, unexpected_failure
from benchd.transport.refusal import refuses_secret
from benchd.transport.timing import Timing
from benchd.transport.tuning import DEFAULT_TRANSPORT, TransportTuning


class TargetTuning(NamedTuple):
    """How often a target is detected, and how long it is waited for. All times are seconds."""

    detect_every: float = 30.0  # while detection works
    retry_detection_after: float = 1.0
    quick_detection_timeout: float = 2.0
    slow_detection_timeout: float = 10.0
    longest_backoff: float = MAX_WAIT
    transport: TransportTuning = DEFAULT_TRANSPORT


DEFAULT_TARGET_TUNING = TargetTuning()


class Activity(NamedTuple):
    """The monotonic times that show whether a server is still answering some requests."""

    open_since: float | None = None  # when the oldest open request began
    last_output_at: float = -math.inf
    size: float = 0.0  # of the largest open request, as `Request.size` gives it


NO_ACTIVITY = Activity()


class Supervisor(Protocol):
    """What the daemon must be told about a target. A benchmark's target has no supervisor."""

    async def refused(self, target: "Target") -> None:
        """The server has refused the target's secrets. This may give it new ones."""

    def lost(self, target: "Target", reason: str) -> None:
        """The server may have gone, or been replaced. This may abandon the target."""


class Target:
    """One server. All of its probes share its connections, its detection and its back-off."""

    def __init__(
        self,
        config: TargetConfig,
        clock: Clock = SYSTEM_CLOCK,
        tuning: TargetTuning = DEFAULT_TARGET_TUNING,
        supervisor: Supervisor | None = None,
        exclusive: ExclusiveUse | None = None,
    ) -> None:
        """Reads the target's secrets and certificates, and raises UserError."""
        self.config, self.clock = config, clock
        self.endpoint = endpoint_of(config)
        self.server: Server | None = None
        self.problem: Failure | None = None  # why the last detection failed
        self.exclusive = exclusive or ExclusiveUse()
        self.backoff = Backoff(longest=tuning.longest_backoff)
        self.paused = False  # all of its probes are paused, so it is sent nothing at all
        self.stale = False  # it must be detected before the next request
        self.abandoned = False  # its address may be another service's, so it stays paused
        self.secrets_version = 0  # rises whenever the target or its probes get a new secret
        self.transport_tuning = tuning.transport
        self._tuning, self._supervisor = tuning, supervisor
        self._detecting: asyncio.Future[None] | None = None
        self._given_endpoint = self.endpoint
        self._last_ended = 0.0
        self._open: dict[Reply, tuple[Dialect, Request, float]] = {}  # with when each began
        self._change_suspected = Wakeup()
        self._connection = connection_to(config, self.endpoint, tuning.transport)

    @property
    def in_flight(self) -> int:
        """benchd's open requests to the model, of every purpose."""
        return len(self._open)

    def activity(self, dialect: Dialect) -> Activity:
        """Of the open requests of one client, which its `dialect` object identifies."""
        own = [
            (
                began,
                reply.output_times[-1] if reply.output_times else -math.inf,
                request.size(reply.streamed),
            )
            for reply, (each, request, began) in self._open.items()
            if each is dialect
        ]
        if not own:
            return NO_ACTIVITY
        starts, last_outputs, sizes = zip(*own, strict=True)
        return Activity(min(starts), max(last_outputs), max(sizes))

    @property
    def active_at(self) -> float:
        """The monotonic time at which the server last had work from benchd."""
        return self.clock.monotonic() if self.in_flight else self._last_ended

    def reconfigure(self, config: TargetConfig) -> None:
        """Takes a configuration that its own `can_become`."""
        self.config = config

    def use_endpoint(self, endpoint: Endpoint) -> None:
        """Takes the same address with rotated secrets or certificates."""
        if endpoint != self._given_endpoint:
            # The previous secrets stay hidden too, since an open request may yet echo them.
            self.endpoint = endpoint.hiding_secrets_of(self._given_endpoint)
            self._given_endpoint = endpoint
            self._connection.use_credentials(self.endpoint)
            self.suspect_change()

    def note_new_secrets(self) -> None:
        self.secrets_version += 1

    async def has_newer_secrets(self, failure: Failure | None, version: int) -> bool:
        """Whether a request sent at this `secrets_version` was refused, and is worth repeating."""
        if self._supervisor is None or not refuses_secret(failure):
            return False
        if version == self.secrets_version:
            await self._supervisor.refused(self)
        return version != self.secrets_version

    def set_paused(self, paused: bool) -> None:
        self.paused = paused or self.abandoned
        self.require_detection()
        self.suspect_change()

    def abandon(self) -> None:
        self.abandoned = self.paused = True

    def require_detection(self) -> None:
        """Makes the probes wait for a detection before their next request."""
        self.stale = True

    def suspect_change(self) -> None:
        """Brings the next periodic detection forward."""
        self._change_suspected.set()

    def wait_for_suspicion(self, timeout: float) -> Awaitable[object]:
        """Until `suspect_change` has been called since the last wait, or this many seconds."""
        return self._change_suspected.take(timeout)

    def update_backoff(self, failure: Failure | None, started: float) -> None:
        """Takes the outcome of a request that began at the monotonic time `started`."""
        if failure and failure.outcome is Outcome.OVERLOADED:
            self.backoff.refused(started, self.clock.monotonic(), failure.wait)
        elif failure is None or failure.outcome is Outcome.WRONG_OUTPUT:
            self.backoff.served(started)

    async def send(
        self,
        dialect: Dialect,
        request: Request,
        body: bytes,
        headers: Mapping[str, str],
        reply: Reply,
        timing: Timing,
    ) -> None:
        """Carries a request, encoded as `body`, over the transport. Only the client calls this."""
        self._open[reply] = dialect, request, timing.started
        self.exclusive.request_started()
        try:
            headers = {**dialect.headers, **headers} if dialect.headers else headers
            await self.transmit(dialect.path, body, headers, reply, timing)
        finally:
            del self._open[reply]
            self.exclusive.request_ended()
            self._last_ended = self.clock.monotonic()
        reply.end(timing.received or timing.started)

    def transmit(
        self, path: str, body: bytes, headers: Mapping[str, str], reply: Reply, timing: Timing
    ) -> Awaitable[None]:
        return self._connection.send(self.server, path, body, headers, reply, timing)

    async def round_trip(self, headers: Mapping[str, str]) -> Timing:
        """Times a request that the server answers without its model. Any status will do."""
        timing = Timing(self.clock.monotonic(), self.clock)
        await self._connection.round_trip(self.server, headers, timing)
        return timing

    async def close(self) -> None:
        await self._connection.close()

    async def detect_if_stale(self) -> None:
        """Callers share one detection. An `asyncio.Lock` would keep 900 bytes for that."""
        while self._detecting:
            await asyncio.shield(self._detecting)
        if self.stale:
            self._detecting = ended = asyncio.get_running_loop().create_future()
            try:
                await self.detect()
                self.stale = False
            finally:
                self._detecting = None
                ended.set_result(None)

    async def detect(self, timeout: float | None = None) -> None:
        """Never raises. A server that is down keeps its description, and its requests fail."""
        timeout, version = timeout or self._tuning.quick_detection_timeout, self.secrets_version
        try:
            try:
                found = await self._identify(timeout)
            except Failure as failure:
                if not await self.has_newer_secrets(failure, version):
                    raise
                found = await self._identify(timeout)
            self._report_loss(loss_in_detection(self.server, found))
            if not self.abandoned:
                self.problem = None
                if found != self.server:  # probes compare it by identity
                    self.server = found
        except Failure as failure:
            self._report_loss(loss_in_failed_detection(failure))
            self.problem = without_traceback(failure)
            if isinstance(failure, ModelMismatch):
                self.server = None
        except Inconclusive as error:
            self.problem = error.problem
        except Exception as error:
            self.problem = unexpected_failure(error)

    def server_event(self, before: Server | None = None) -> ServerEvent | None:
        """The event that describes the server, unless it is undetected or the same as `before`."""
        server = self.server
        if server is None or not (kind := kind_of_change(before, server)):
            return None
        return kind(
            time=self.clock.wall(),
            target=self.config.name,
            backend=server.backend,
            model=self.endpoint.identifier(server.model),
            version=self.endpoint.identifier(server.version),
        )

    def _report_loss(self, reason: str | None) -> None:
        if reason and self._supervisor:
            self._supervisor.lost(self, reason)

    async def _identify(self, timeout: float) -> Server:
        return await identify(self._connection, self.config, self.server, timeout, self.clock)
