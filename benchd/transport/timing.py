"""The times of one request, and the kernel timestamps that they come from.

Reading the clock after a read would add benchd's own scheduling delay to the server's latency. On
Linux, a socket with the SO_TIMESTAMPNS option instead returns, with each read, the time at which
the kernel received the last packet of that read. The timestamp is a TIMESPEC in ancillary data of
STAMP_BUFFER_BYTES.

Kernel timestamps are wall-clock times, while every time in `Timing` is in seconds on the monotonic
clock. They are converted with `wall_offset`, the difference between the two clocks when the request
started. load/figures.py discards the latencies if that difference changes during the request.
"""

import atexit
import functools
import math
import socket
import struct
import sys

from benchd.core.clock import SYSTEM_CLOCK, Clock

SO_TIMESTAMPNS = 35  # Linux's number; the socket module has no name for it
TIMESPEC = struct.Struct("@ll")
STAMP_BUFFER_BYTES = socket.CMSG_SPACE(TIMESPEC.size)


class Timing:
    """The times of one request. The transport fills them in, so they survive any failure."""

    __slots__ = (
        "backlog_from",
        "connected",
        "ended_unread",
        "gap_weight",
        "kernel",
        "received",
        "send_returned",
        "sent",
        "started",
        "wall_offset",
        "was_closed",
    )

    def __init__(self, started: float, clock: Clock = SYSTEM_CLOCK) -> None:
        self.started = started
        self.wall_offset = clock.wall_offset()
        self.connected: float | None = None
        # Just before and just after the first send call. They are far apart only after a stall.
        self.sent: float | None = None
        self.send_returned: float | None = None
        self.received: float | None = None  # when the latest bytes of the reply arrived
        self.kernel = False  # whether every arrival time so far is the kernel's own
        self.backlog_from = math.inf  # from this arrival on, a full socket may have held bytes up
        self.was_closed = False  # the connection ended the reply, which is noticed at once
        # See deferral.py for these two.
        self.gap_weight = 1  # 0 for a stream whose gaps were not timed
        self.ended_unread = False  # its last output waited unread, and so lacks its own time


def ask_for_kernel_stamps(sock: socket.socket) -> None:
    if _stamping_socket():
        sock.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)


@functools.cache
def _stamping_socket() -> socket.socket | None:
    """A socket that keeps timestamping switched on, or None if the system has no timestamps.

    Linux stamps packets only while some socket asks for it, and takes a moment to start. This
    socket is never closed, so later requests do not miss their first timestamps.
    """
    if sys.platform != "linux":
        return None
    sock = socket.socket()
    try:
        sock.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)
    except OSError:
        sock.close()
        return None
    atexit.register(sock.close)
    return sock
