"""Opens TCP connections to a host, which may have several addresses.

The addresses race, as RFC 8305 describes. That costs as much CPU as the rest of a request, so once
an address family has won quickly, an address of that family is tried by itself first.
"""

import asyncio
import contextlib
import errno
import itertools
import os
import socket
from time import monotonic

import aiohappyeyeballs
from aiohappyeyeballs import AddrInfoType

from benchd.config.url import Address
from benchd.core.record import Outcome
from benchd.core.tasks import in_thread
from benchd.transport.failure import Failure, OutOfResources
from benchd.transport.timing import ask_for_kernel_stamps
from benchd.transport.tuning import DEFAULT_TRANSPORT, TransportTuning

HAPPY_EYEBALLS_DELAY = 0.25  # seconds before the next address is tried in parallel (RFC 8305)
_OUT_OF_RESOURCES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM, errno.EADDRNOTAVAIL)


class Dialer:
    """Connects to one host and port, taking the host's addresses in round-robin order."""

    def __init__(
        self,
        address: Address,
        tuning: TransportTuning = DEFAULT_TRANSPORT,
        is_proxy: bool = False,
        advice: str = "",
    ) -> None:
        """`advice` is added to the message of a failure."""
        self._address, self._tuning = address, tuning
        self._is_proxy, self._advice = is_proxy, advice
        self._connection_numbers = itertools.count()
        self._lookup: asyncio.Future[list[AddrInfoType]] | None = None
        self._looked_up_at = 0.0
        self._quick_family: int | None = None
        self._numeric_addresses: list[AddrInfoType] = []
        with contextlib.suppress(socket.gaierror):
            self._numeric_addresses = self._look_up(socket.AI_NUMERICHOST)

    async def connect(self) -> socket.socket:
        """Redials until it is cancelled if the host is silent. Raises Failure or OutOfResources."""
        try:
            while True:
                candidates = self._numeric_addresses or self._rotated(await self._resolve())
                if sock := await self._try_quick_family(candidates) or await self._race(candidates):
                    return sock
        except socket.gaierror as error:
            url = "the proxy's URL" if self._is_proxy else "the URL"
            message = f"the name {self._address.host} does not resolve; check the host in {url}"
            raise Failure(Outcome.UNREACHABLE, message + self._advice) from error
        except OSError as error:
            reason = os.strerror(error.errno).lower() if error.errno else "no address answers"
            if error.errno in _OUT_OF_RESOURCES:
                raise OutOfResources(reason) from error
            title, peer = ("the proxy ", "proxy") if self._is_proxy else ("", "server")
            message = (
                f"cannot connect to {title}{self._address.authority} ({reason}); "
                f"check the host and port, and that the {peer} is running"
            )
            raise Failure(Outcome.UNREACHABLE, message + self._advice) from error

    async def _try_quick_family(self, candidates: list[AddrInfoType]) -> socket.socket | None:
        for info in candidates:
            if info[0] == self._quick_family:
                break
        else:
            return None
        is_alone = len(candidates) == 1
        sock = self._new_socket(info)
        try:
            sock.setblocking(False)
            error = sock.connect_ex(info[4])
            if error == errno.EINPROGRESS:  # on the same machine, it is done by now
                error = sock.connect_ex(info[4])
            if error == errno.EALREADY:
                patience = self._tuning.redial_after if is_alone else HAPPY_EYEBALLS_DELAY
                error = await _outcome_of_connecting(sock, patience)
        except BaseException:
            sock.close()
            raise
        if error in (0, errno.EISCONN):
            return sock
        sock.close()
        self._quick_family = None
        if is_alone and error != errno.EALREADY:
            raise OSError(error, os.strerror(error))
        return None

    async def _race(self, candidates: list[AddrInfoType]) -> socket.socket | None:
        began = monotonic()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._tuning.redial_after):
                sock = await aiohappyeyeballs.start_connection(
                    candidates,
                    happy_eyeballs_delay=HAPPY_EYEBALLS_DELAY,
                    socket_factory=self._new_socket,
                )
            if monotonic() - began < HAPPY_EYEBALLS_DELAY / 2:
                self._quick_family = sock.family
            return sock
        return None

    async def _resolve(self) -> list[AddrInfoType]:
        """Requests share one look-up, so a dead resolver holds one thread however many wait."""
        stale = monotonic() - self._looked_up_at > self._tuning.dns_cache_life
        if self._lookup is None or (stale and self._lookup.done()):
            self._lookup, self._looked_up_at = in_thread(self._look_up), monotonic()
        return self._lookup.result() if self._lookup.done() else await asyncio.shield(self._lookup)

    def _look_up(self, flags: int = 0) -> list[AddrInfoType]:
        host, port = self._address.host, self._address.port
        return list(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=flags))

    def _rotated(self, addresses: list[AddrInfoType]) -> list[AddrInfoType]:
        """Takes turns among the addresses of the preferred family, to spread over replicas."""
        family = addresses[0][0]
        preferred = sorted(info for info in addresses if info[0] == family)
        first = next(self._connection_numbers) % len(preferred)
        others = [info for info in addresses if info[0] != family]
        return preferred[first:] + preferred[:first] + others

    def _new_socket(self, info: AddrInfoType) -> socket.socket:
        sock = socket.socket(info[0], info[1], info[2])
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self._tuning.kernel_timestamps:
            ask_for_kernel_stamps(sock)
        return sock


async def _outcome_of_connecting(sock: socket.socket, patience: float) -> int:
    """0 or the number of the error, which is EALREADY if it is still connecting."""
    loop = asyncio.get_running_loop()
    outcome: asyncio.Future[int] = loop.create_future()

    def settle(is_writable: bool) -> None:
        if not outcome.done():
            error = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            outcome.set_result(error if error or is_writable else errno.EALREADY)

    loop.add_writer(sock.fileno(), settle, True)
    timer = loop.call_later(patience, settle, False)
    try:
        return await outcome
    finally:
        timer.cancel()
        loop.remove_writer(sock.fileno())
