"""Starts worker processes, talks to them, and notices when one dies or hangs.

A worker is a new interpreter. Unlike `multiprocessing`, that copies no threads and does not import
the user's script again.
"""

import asyncio
import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
from typing import NamedTuple

from benchd.core.tasks import in_thread
from benchd.experiment.workers.counter import SharedCounter
from benchd.experiment.workers.messages import REPORT_LENGTH, Order, Report, decode_report

# A terminal or a service manager sends these to the whole process group. The parent decides what
# they mean. The workers stay in the group, so that Ctrl-Z suspends them too.
_PARENTS_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_EXIT_WAIT = 2.0  # seconds


class WorkerTuning(NamedTuple):
    """For how many seconds a worker may be silent before it counts as hung."""

    patience: int = 30
    patience_at_end: int = 5  # someone may have pressed Ctrl-C


DEFAULT_WORKER_TUNING = WorkerTuning()


class WorkerFailure(Exception):
    """A worker has died, hangs or cannot do its work. The message says which."""


class Worker:
    """The parent's end of one worker process."""

    def __init__(self, number: int, counter: SharedCounter) -> None:
        """Raises OSError."""
        self._socket, theirs = socket.socketpair()
        with theirs:
            try:
                self._process = _start_process(theirs.fileno(), counter.descriptor)
            except OSError:
                self._socket.close()
                raise
        self._name = f"worker {number} (process {self._process.pid})"
        self._writer: asyncio.StreamWriter | None = None
        self._length: int | None = None  # of a report that is partly read

    async def connect(self) -> None:
        if self._writer is None:
            self._reader, self._writer = await asyncio.open_unix_connection(sock=self._socket)

    def tell(self, order: Order) -> None:
        """If the worker is gone, `receive` says so."""
        if self._writer and not self._writer.is_closing():
            self._writer.write(pickle.dumps(order))

    async def receive(self, patience: int) -> Report:
        """Its next report. Raises WorkerFailure, and loses nothing if it is cancelled."""
        # One second at a time, so that a time for which the parent was suspended counts as one.
        for _ in range(patience):
            try:
                async with asyncio.timeout(1):
                    report = await self._read_report()
            except TimeoutError:
                continue
            except (asyncio.IncompleteReadError, ConnectionError):
                raise WorkerFailure(f"{self._name} {await self._describe_exit()}") from None
            if report.problem:
                raise WorkerFailure(f"{self._name} failed: {report.problem}")
            return report
        raise WorkerFailure(f"{self._name} did not respond for {patience} s")

    def kill(self) -> None:
        self._process.kill()
        (self._writer or self._socket).close()

    async def exit_status(self) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            await in_thread(lambda: self._process.wait(_EXIT_WAIT))
        return self._process.returncode

    async def _read_report(self) -> Report:
        if self._length is None:
            [self._length] = REPORT_LENGTH.unpack(
                await self._reader.readexactly(REPORT_LENGTH.size)
            )
        encoded, self._length = await self._reader.readexactly(self._length), None
        return decode_report(encoded)

    async def _describe_exit(self) -> str:
        status = await self.exit_status()
        if status == -signal.SIGKILL:
            return "was killed; check whether the machine ran out of memory"
        if status and status < 0:
            return f"was ended by signal {-status} ({signal.strsignal(-status)})"
        return "ended unexpectedly" + (f", with status {status}" if status else "")


def _start_process(*descriptors: int) -> subprocess.Popen[bytes]:
    search_path = os.pathsep.join(os.path.abspath(place) for place in sys.path)
    # The process inherits this thread's mask, so no signal can reach it even while it starts.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _PARENTS_SIGNALS)
    try:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.main", *map(str, descriptors)],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=descriptors,
            env=os.environ | {"PYTHONPATH": search_path},
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class WorkerPool:
    """The workers of a sequence of runs. Each is started when a run first needs it."""

    def __init__(self, tuning: WorkerTuning = DEFAULT_WORKER_TUNING) -> None:
        self.tuning = tuning
        self._workers: list[Worker] = []
        self._killed: list[Worker] = []
        self._counter: SharedCounter | None = None

    async def take(self, count: int) -> list[Worker]:
        """For one run, with their shared counter at zero. Raises WorkerFailure."""
        await self._reap()
        try:
            self._counter = self._counter or SharedCounter()
            while len(self._workers) < count:
                self._workers.append(Worker(len(self._workers) + 1, self._counter))
        except OSError as error:
            raise WorkerFailure(f"cannot start a worker: {error.strerror}") from None
        self._counter.reset()
        for worker in self._workers:
            await worker.connect()
        return self._workers[:count]

    def kill(self) -> None:
        """They have nothing to save. A later run gets new ones."""
        for worker in self._workers:
            worker.kill()
        self._killed += self._workers
        self._workers = []

    async def close(self) -> None:
        self.kill()
        if self._counter:
            self._counter.close()
            self._counter = None
        await self._reap()

    async def _reap(self) -> None:
        while self._killed:
            await self._killed.pop().exit_status()
