"""The moments of one request, all on the monotonic clock."""

import functools
import socket
import struct
import sys

from benchd.core.clock import SYSTEM_CLOCK, Clock

SO_TIMESTAMPNS = 35  # Linux's number; the socket module has no name for it
TIMESPEC = struct.Struct("@ll")
STAMP_ROOM = socket.CMSG_SPACE(TIMESPEC.size)


class Timing:
    """Filled in by the wire as a request goes, so that it is there however the request ends."""

    __slots__ = (
        "connected",
        "deferred",
        "handed",
        "kernel",
        "received",
        "sent",
        "started",
        "wall_offset",
    )

    def __init__(self, started: float, clock: Clock = SYSTEM_CLOCK) -> None:
        self.started = started
        self.wall_offset = clock.wall_offset()
        self.connected: float | None = None
        # The request left between these two. They differ only if the process was held up.
        self.sent: float | None = None
        self.handed: float | None = None
        self.received: float | None = None
        self.kernel = False  # whether every arrival time so far is the kernel's own
        self.deferred = False  # whether chunks in mid-stream were read several at a time


def ask_for_kernel_stamps(sock: socket.socket) -> None:
    if _stamping_socket():
        sock.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)


@functools.cache
def _stamping_socket() -> socket.socket | None:
    """Linux stamps packets only while some socket asks, and is slow to switch. This one stays."""
    if sys.platform != "linux":
        return None
    sock = socket.socket()
    try:
        sock.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)
    except OSError:
        sock.close()
        return None
    return sock
