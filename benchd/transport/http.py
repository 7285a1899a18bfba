"""An HTTP/1.1 client with no retries, no redirects and no limit on connections.

Each request opens a new connection unless reuse is enabled. Since nothing is retried, a request
sent on a connection that the server is closing would count as a failure. Reuse is therefore
cautious, with two periods from `TransportTuning`:

- Some servers offer keep-alive but close right after each stream. No connection is reused until one
  has stayed open for `keep_alive_proof` seconds after its reply. From then on the most recently
  used connection is taken first. Finding one closed withdraws that trust.
- A connection that has been idle for over `longest_idle` seconds is closed, before the server's own
  idle timeout can race with a request.
"""

import asyncio
import contextlib
import functools
import socket
from collections.abc import Mapping
from time import monotonic

from benchd import __version__
from benchd.transport.dial import Dialer
from benchd.transport.endpoint import Endpoint
from benchd.transport.exchange import Channel, Exchange, HeadCheck, MeasuredReceiver, Receiver
from benchd.transport.failure import Failure, OutOfResources, refusal
from benchd.transport.poller import running_poller
from benchd.transport.timing import Timing
from benchd.transport.tls import TlsSession
from benchd.transport.tuning import DEFAULT_TRANSPORT, TransportTuning

MAX_PAGE_BYTES = 8 << 20


class WholeReply:
    """Collects a whole reply in memory, for the requests that are not measured."""

    done = False

    def __init__(self, limit: int) -> None:
        self.status = 0
        self.headers: dict[bytes, bytes] = {}
        self.body = bytearray()
        self._limit = limit

    def head(self, status: int, headers: dict[bytes, bytes]) -> None:
        self.status, self.headers = status, headers
        check_not_redirected(status, headers)

    def feed(self, at: float, data: bytes) -> None:
        self.body += data
        if len(self.body) > self._limit:
            raise refusal(500, f"the page is over the limit of {self._limit >> 20} MiB")


def check_not_redirected(status: int, headers: Mapping[bytes, bytes]) -> None:
    if 300 <= status < 400:
        location = headers.get(b"location", b"another place").decode(errors="replace").split("?")[0]
        raise refusal(status, f"the server redirects to {location}, which benchd does not follow")


class HttpClient:
    """Sends requests to one endpoint, and keeps its idle connections if `reuse` is set."""

    def __init__(
        self,
        endpoint: Endpoint,
        reuse: bool = False,
        tuning: TransportTuning = DEFAULT_TRANSPORT,
        advice: str = "",
    ) -> None:
        """`advice` is added to the message when no connection can be made."""
        self.endpoint = endpoint
        self.connected_at = 0.0  # when a connection was last made, on the monotonic clock
        self._tuning, self._advice = tuning, advice
        self._dialer = self._dialer_for(endpoint)
        self._prepare_head()
        self._reuse = reuse
        self._keep_alive_proven = False
        self._idle: list[tuple[float, Channel]] = []  # idle since when, oldest first

    def use_credentials(self, endpoint: Endpoint) -> None:
        """Takes the same address with rotated secrets or certificates."""
        if endpoint.proxy != self.endpoint.proxy:
            self._dialer = self._dialer_for(endpoint)
        self.endpoint = endpoint
        self._prepare_head()

    def _dialer_for(self, endpoint: Endpoint) -> Dialer:
        proxy = endpoint.proxy
        peer = proxy.address if proxy else endpoint.address
        return Dialer(peer, self._tuning, proxy is not None, self._advice)

    def _prepare_head(self) -> None:
        """Works out once what the head of every request has."""
        address, proxy = self.endpoint.address, self.endpoint.proxy
        host = address.authority.removesuffix(":443" if address.secure else ":80")
        fields = {
            "Host": host,
            "User-Agent": f"benchd/{__version__}",
            "Accept": "*/*",
            "Accept-Encoding": "identity",
        }
        self._origin = ""
        self._last_head: tuple[str, Mapping[str, str], bytes] | None = None
        self._check_head: HeadCheck | None = None
        # A proxy forwards plain HTTP itself. Inside a tunnel, nothing must be meant for the proxy.
        if proxy and not address.secure:
            fields |= proxy.headers
            self._origin = f"http://{host}"
            self._check_head = functools.partial(proxy.check_forwarded, address)
        self._header_lines = _header_lines(fields) | _header_lines(self.endpoint.headers)

    async def fetch(
        self, path: str, body: bytes | None = None, limit: int = MAX_PAGE_BYTES
    ) -> WholeReply:
        await self.get(path, page := WholeReply(limit), body)
        return page

    async def get(self, path: str, receiver: Receiver, body: bytes | None = None) -> None:
        """A request that is not measured, on a connection of its own."""
        channel = await self._connect()
        with contextlib.closing(channel):
            timing = Timing(monotonic())
            exchange = Exchange(channel, receiver, timing, self._tuning, self._check_head)
            await exchange.run(self._encode(path, body, {}))

    async def stream(
        self,
        path: str,
        body: bytes | None,
        headers: Mapping[str, str],
        receiver: Receiver,
        timing: Timing,
        measured: MeasuredReceiver | None = None,
    ) -> None:
        """Sends a timed request, and fills in `timing` as the request proceeds.

        `measured` is the receiver again, if the reply is a model's.
        """
        channel = self._take_idle() or await self._connect()
        timing.connected = monotonic()
        try:
            exchange = Exchange(channel, receiver, timing, self._tuning, self._check_head, measured)
            await exchange.run(self._encode(path, body, headers))
        except BaseException:
            channel.close()
            raise
        if self._reuse and exchange.reusable:
            self._keep(channel)
        else:
            channel.close()

    async def close(self) -> None:
        while self._idle:
            self._idle.pop()[1].close()

    async def _connect(self) -> Channel:
        sock = await self._dialer.connect()
        self.connected_at, tls = monotonic(), None
        try:
            if self.endpoint.security:
                if proxy := self.endpoint.proxy:
                    await proxy.open_tunnel(sock, self.endpoint.address)
                tls = TlsSession(self.endpoint.security)
                await tls.handshake(sock)
            return Channel(sock, tls, running_poller())
        except OSError as error:  # no descriptor is left for the poller
            sock.close()
            raise OutOfResources(str(error.strerror).lower()) from error
        except (Failure, asyncio.CancelledError):
            sock.close()
            raise

    def _keep(self, channel: Channel) -> None:
        now, idle, fd = monotonic(), self._idle, channel.sock.fileno()
        while idle and now - idle[0][0] > self._tuning.longest_idle:
            idle.pop(0)[1].close()
        idle.append((now, channel))
        # It stays watched, which saves two system calls. `_take_idle` finds out if it has closed.
        channel.poller.watch(fd, functools.partial(channel.poller.forget, fd))

    def _take_idle(self) -> Channel | None:
        """An idle connection that is safe to reuse, or None if a new one must be opened."""
        while self._idle:
            index = -1 if self._keep_alive_proven else 0
            idle_since, channel = self._idle[index]
            idle_for, still_open = monotonic() - idle_since, _is_open_and_idle(channel.sock)
            too_soon = idle_for < self._tuning.keep_alive_proof
            if still_open and too_soon and not self._keep_alive_proven:
                return None
            del self._idle[index]
            if idle_for <= self._tuning.longest_idle:
                self._keep_alive_proven = still_open
                if still_open:
                    return channel
            channel.close()
        return None

    def _encode(self, path: str, body: bytes | None, headers: Mapping[str, str]) -> bytes:
        if body is None:
            return self._head("GET", path, headers) + b"\r\n"
        last = self._last_head
        if last is None or last[0] != path or last[1] != headers:
            last = self._last_head = path, dict(headers), self._head("POST", path, headers)
        return b"%bContent-Length: %d\r\n\r\n%b" % (last[2], len(body), body)

    def _head(self, method: str, path: str, headers: Mapping[str, str]) -> bytes:
        """All of a request's head but the length of its body."""
        address, lines = self.endpoint.address, self._header_lines | _header_lines(headers)
        if method == "POST":
            lines.setdefault("content-type", "Content-Type: application/json\r\n")
            lines.pop("content-length", None)
        target = (address.path + path or "/") + (f"?{address.query}" if address.query else "")
        return f"{method} {self._origin}{target} HTTP/1.1\r\n{''.join(lines.values())}".encode()


def _header_lines(headers: Mapping[str, str]) -> dict[str, str]:
    """Keyed in lower case, so that a user's header replaces a default in any spelling."""
    return {name.lower(): f"{name}: {value}\r\n" for name, value in headers.items()}


def _is_open_and_idle(sock: socket.socket) -> bool:
    """Whether the server has neither closed an idle connection nor written to it."""
    try:
        sock.recv(1, socket.MSG_PEEK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
