"""A worker's end of the socket to its parent.

Threads do the reading and writing. The process ends as soon as they find the parent gone, whatever
its event loop is doing, so no load outlives the parent.
"""

import asyncio
import os
import pickle
import queue
import socket
import threading

from benchd.experiment.workers.messages import Order, Report, encode_report

MOST_WAITING_REPORTS = 100


class Channel:
    """`orders` gets what the parent sends."""

    def __init__(self, descriptor: int) -> None:
        self.orders: asyncio.Queue[Order] = asyncio.Queue()
        self._socket, self._parent = socket.socket(fileno=descriptor), os.getppid()
        self._socket.setblocking(True)
        self._loop = asyncio.get_running_loop()
        self._reports: queue.Queue[bytes] = queue.Queue(MOST_WAITING_REPORTS)
        threading.Thread(target=self._keep_reading, daemon=True).start()
        threading.Thread(target=self._keep_writing, daemon=True).start()

    def send(self, report: Report) -> None:
        """Blocks if the parent is far behind.

        That bounds the memory, and the result shows it as benchd's own lateness.
        """
        self._reports.put(encode_report(report))

    def _keep_reading(self) -> None:
        try:
            with self._socket.makefile("rb") as file:
                while True:
                    self._loop.call_soon_threadsafe(self.orders.put_nowait, pickle.load(file))
        finally:
            os._exit(1)

    def _keep_writing(self) -> None:
        try:
            # The socket outlives the parent if that has forked, as a user's program may.
            while os.getppid() == self._parent:
                self._socket.sendall(self._reports.get())
        finally:
            os._exit(1)
