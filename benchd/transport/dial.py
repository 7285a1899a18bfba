"""Opening a TCP connection to a name."""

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

_OUT_OF_RESOURCES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM, errno.EADDRNOTAVAIL)


class Dialer:
    def __init__(self, address: Address, tuning: TransportTuning = DEFAULT_TRANSPORT) -> None:
        self._address, self._tuning = address, tuning
        self._turns = itertools.count()
        self._lookup: asyncio.Future[list[AddrInfoType]] | None = None
        self._looked_up_at = 0.0
        self._literal: list[AddrInfoType] = []
        with contextlib.suppress(socket.gaierror):
            self._literal = self._look_up(socket.AI_NUMERICHOST)

    async def connect(self) -> socket.socket:
        try:
            while True:
                candidates = self._literal or self._rotated(await self._resolve())
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(self._tuning.redial_after):
                        return await aiohappyeyeballs.start_connection(
                            candidates, happy_eyeballs_delay=0.25, socket_factory=self._new_socket
                        )
        except socket.gaierror as error:
            message = f"the name {self._address.host} does not resolve; check the host in the URL"
            raise Failure(Outcome.UNREACHABLE, message) from error
        except OSError as error:
            reason = os.strerror(error.errno).lower() if error.errno else "no address answers"
            if error.errno in _OUT_OF_RESOURCES:
                raise OutOfResources(reason) from error
            message = (
                f"cannot connect to {self._address.authority} ({reason}); "
                "check the host and port, and that the server is running"
            )
            raise Failure(Outcome.UNREACHABLE, message) from error

    async def _resolve(self) -> list[AddrInfoType]:
        """Requests share one look-up, so a dead resolver holds one thread however many wait."""
        stale = monotonic() - self._looked_up_at > self._tuning.dns_cache_life
        if self._lookup is None or (stale and self._lookup.done()):
            self._lookup, self._looked_up_at = in_thread(self._look_up), monotonic()
        return await asyncio.shield(self._lookup)

    def _look_up(self, flags: int = 0) -> list[AddrInfoType]:
        host, port = self._address.host, self._address.port
        return list(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=flags))

    def _rotated(self, found: list[AddrInfoType]) -> list[AddrInfoType]:
        """Takes turns among the addresses of the preferred family, to spread over replicas."""
        preferred = sorted(info for info in found if info[0] == found[0][0])
        turn = next(self._turns) % len(preferred)
        others = [info for info in found if info[0] != found[0][0]]
        return preferred[turn:] + preferred[:turn] + others

    def _new_socket(self, info: AddrInfoType) -> socket.socket:
        sock = socket.socket(info[0], info[1], info[2])
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self._tuning.kernel_timestamps:
            ask_for_kernel_stamps(sock)
        return sock
