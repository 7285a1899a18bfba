"""An HTTP/1.1 client with no retries, no redirects and no limit on connections."""

import asyncio
import contextlib
import socket
from collections.abc import Mapping
from time import monotonic
from typing import NamedTuple

from benchd import __version__
from benchd.transport.dial import Dialer
from benchd.transport.endpoint import Endpoint
from benchd.transport.exchange import Exchange, Receiver
from benchd.transport.failure import Failure, refusal
from benchd.transport.timing import Timing
from benchd.transport.tls import TlsSession
from benchd.transport.tuning import DEFAULT_TRANSPORT, TransportTuning

MAX_PAGE_BYTES = 8 << 20


class Connection(NamedTuple):
    sock: socket.socket
    tls: TlsSession | None


class WholeReply:
    """A whole reply, for the requests that are not measured."""

    done = False

    def __init__(self, limit: int) -> None:
        self.status = 0
        self.headers: dict[bytes, bytes] = {}
        self.body = bytearray()
        self._limit = limit

    def seconds_left(self) -> None:
        return None

    def head(self, status: int, headers: dict[bytes, bytes]) -> None:
        self.status, self.headers = status, headers
        check_not_redirected(status, headers)

    def feed(self, at: float, data: bytes) -> None:
        self.body += data
        if len(self.body) > self._limit:
            raise refusal(500, f"the page is over the limit of {self._limit >> 20} MiB")


def check_not_redirected(status: int, headers: Mapping[bytes, bytes]) -> None:
    if 300 <= status < 400:
        place = headers.get(b"location", b"another place").decode(errors="replace").split("?")[0]
        raise refusal(status, f"the server redirects to {place}, which benchd does not follow")


class HttpClient:
    def __init__(
        self, endpoint: Endpoint, reuse: bool = False, tuning: TransportTuning = DEFAULT_TRANSPORT
    ) -> None:
        self.endpoint = endpoint
        self._tuning = tuning
        self._dialer = Dialer(endpoint.address, tuning)
        self._reuse = reuse
        self._seen_to_keep_alive = False
        self._idle: list[tuple[float, Connection]] = []

    def use_credentials(self, endpoint: Endpoint) -> None:
        """Takes the same address with rotated secrets or certificates."""
        self.endpoint = endpoint

    async def fetch(
        self, path: str, body: bytes | None = None, limit: int = MAX_PAGE_BYTES
    ) -> WholeReply:
        await self.get(path, page := WholeReply(limit), body)
        return page

    async def get(self, path: str, receiver: Receiver, body: bytes | None = None) -> None:
        """A request that is not measured, on a connection of its own."""
        connection = await self._connect()
        with connection.sock:
            exchange = Exchange(*connection, receiver, Timing(monotonic()), self._tuning)
            await exchange.run(self._encode(path, body, {}))

    async def stream(
        self, path: str, body: bytes, headers: Mapping[str, str], receiver: Receiver, timing: Timing
    ) -> None:
        connection = self._take_idle() or await self._connect()
        timing.connected = monotonic()
        with contextlib.ExitStack() as cleanup:
            cleanup.enter_context(connection.sock)
            exchange = Exchange(*connection, receiver, timing, self._tuning)
            await exchange.run(self._encode(path, body, headers))
            if self._reuse and exchange.reusable:
                cleanup.pop_all()
                self._keep(connection)

    async def close(self) -> None:
        while self._idle:
            self._idle.pop()[1].sock.close()

    async def _connect(self) -> Connection:
        sock = await self._dialer.connect()
        if self.endpoint.security is None:
            return Connection(sock, None)
        try:
            tls = TlsSession(self.endpoint.security)
            await tls.handshake(sock)
        except (Failure, asyncio.CancelledError):
            sock.close()
            raise
        return Connection(sock, tls)

    def _keep(self, connection: Connection) -> None:
        now = monotonic()
        while self._idle and now - self._idle[0][0] > self._tuning.longest_idle:
            self._idle.pop(0)[1].sock.close()
        self._idle.append((now, connection))

    def _take_idle(self) -> Connection | None:
        """Until one connection has outlived its stream for a while, none is trusted to."""
        while self._idle:
            place = -1 if self._seen_to_keep_alive else 0
            since, connection = self._idle[place]
            idle_for, still_open = monotonic() - since, _is_quiet(connection.sock)
            too_soon = idle_for < self._tuning.keep_alive_proof
            if still_open and too_soon and not self._seen_to_keep_alive:
                return None
            del self._idle[place]
            if idle_for <= self._tuning.longest_idle:
                self._seen_to_keep_alive = still_open
                if still_open:
                    return connection
            connection.sock.close()
        return None

    def _encode(self, path: str, body: bytes | None, headers: Mapping[str, str]) -> bytes:
        address = self.endpoint.address
        default_port = ":443" if address.secure else ":80"
        fields = {
            "Host": address.authority.removesuffix(default_port),
            "User-Agent": f"benchd/{__version__}",
            "Accept": "*/*",
            "Accept-Encoding": "identity",
        }
        if body is not None:
            fields |= {"Content-Type": "application/json", "Content-Length": str(len(body))}
        # Names differ by case only where the user overrides one of these.
        merged = {
            name.lower(): f"{name}: {value}\r\n"
            for source in (fields, self.endpoint.headers, headers)
            for name, value in source.items()
        }
        target = (address.path + path or "/") + (f"?{address.query}" if address.query else "")
        start = f"{'GET' if body is None else 'POST'} {target} HTTP/1.1\r\n"
        return "".join((start, *merged.values(), "\r\n")).encode() + (body or b"")


def _is_quiet(sock: socket.socket) -> bool:
    """Whether the server has neither closed an idle connection nor written to it."""
    try:
        sock.recv(1, socket.MSG_PEEK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
