"""Saves the daemon's state periodically, and knows whether that works.

The state of a large fleet is tens of megabytes. So the event loop encodes one chunk at a time,
between its other work, whenever the thread that writes the file asks for the next.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Collection, Iterator

from benchd.alarm.detector import RegressionDetector
from benchd.core.clock import Clock
from benchd.core.events import Emit
from benchd.core.tasks import in_thread
from benchd.core.time_slices import chunks_of
from benchd.daemon.state import State, StateDirectory, encode_state
from benchd.daemon.tuning import DaemonTuning

CHUNK_BYTES = 256 << 10

log = logging.getLogger(__name__)


class StateSaver:
    """Loads the state and writes it back. Without a state directory, nothing is saved."""

    def __init__(self, folder: StateDirectory | None, clock: Clock, tuning: DaemonTuning) -> None:
        self.state = folder.load() if folder else State()
        self.damaged = folder.damaged() if folder else []
        self.problem: str | None = None
        self._folder, self._clock, self._tuning = folder, clock, tuning
        self._saving = asyncio.Lock()
        self._writing: asyncio.Future[None] | None = None

    @property
    def detector(self) -> RegressionDetector:
        return self.state.detector

    async def run(self, probe_names: Callable[[], Collection[tuple[str, str]]], emit: Emit) -> None:
        """Before each save, drops old baselines that none of the named probes uses."""
        clock = self._clock
        offset_at_start = clock.wall() - clock.monotonic()
        while True:
            await asyncio.sleep(self._tuning.save_every)
            # A clock that is set forward by mistake must not make baselines look old.
            now = min(clock.wall(), clock.monotonic() + offset_at_start)
            async with self._saving:
                if self._writing is None or self._writing.done():  # a write needs every workload
                    await self._forget(now, probe_names, emit)
            await asyncio.shield(self.save())

    async def _forget(
        self, now: float, probe_names: Callable[[], Collection[tuple[str, str]]], emit: Emit
    ) -> None:
        """Each step takes a millisecond or two for thousands of probes."""
        for removed in self.detector.orphaned_alarms(now, probe_names()):
            emit(removed)
        await asyncio.sleep(0)
        self._forget_memories(probe_names())
        await asyncio.sleep(0)
        self.detector.forget(now, probe_names())

    def _forget_memories(self, probed: Collection[tuple[str, str]]) -> None:
        memories = self.state.probes
        for target, name in [(t, n) for t, probes in memories.items() for n in probes]:
            if (target, name) not in probed:
                del memories[target][name]
        for target in [target for target, probes in memories.items() if not probes]:
            del memories[target]

    async def save(self) -> None:
        if (folder := self._folder) is None:
            return
        async with self._saving:
            try:
                async with asyncio.timeout(self._tuning.save_timeout):
                    if self._writing:  # two writes at once would share one temporary file
                        await asyncio.wait([self._writing])
                    chunks = chunks_of(encode_state(self.state), CHUNK_BYTES)
                    fetched = _fetched_from(asyncio.get_running_loop(), chunks)
                    self._writing = in_thread(lambda: self._write(folder, fetched))
                    await asyncio.shield(self._writing)
                if self.problem:
                    log.info("saving the state file works again")
                self.problem = None
            except OSError as error:
                reason = error.strerror or "the disk does not answer"
                problem = f"cannot save the state file: {reason}"
                if not self.problem:
                    log.warning("%s", problem)
                self.problem = problem

    def _write(self, folder: StateDirectory, chunks: Iterator[bytes]) -> None:
        self.damaged = folder.damaged()
        folder.save(chunks)


def _fetched_from(loop: asyncio.AbstractEventLoop, chunks: AsyncIterator[bytes]) -> Iterator[bytes]:
    """For another thread than the loop's, which waits for each chunk."""

    async def next_chunk() -> bytes | None:
        return await anext(chunks, None)

    while (chunk := asyncio.run_coroutine_threadsafe(next_chunk(), loop).result()) is not None:
        yield chunk
