"""Stores the daemon's state now and then, and knows how that has gone."""

import asyncio
import logging
import time
from collections.abc import Callable, Collection

from benchd.core.tasks import in_thread
from benchd.daemon.state import State, StateFolder, encode_state

SAVE_EVERY, SAVE_TIMEOUT = 60.0, 20.0

log = logging.getLogger(__name__)


class StateSaver:
    """With no folder, nothing is stored."""

    def __init__(self, folder: StateFolder | None) -> None:
        self.state = folder.load() if folder else State()
        self.damaged = folder.damaged() if folder else []
        self.problem: str | None = None
        self._folder = folder
        self._saving = asyncio.Lock()
        self._writing: asyncio.Future[None] | None = None

    async def run(self, probed: Callable[[], Collection[tuple[str, str]]]) -> None:
        began = time.time(), time.monotonic()
        while True:
            await asyncio.sleep(SAVE_EVERY)
            # A clock that is set forward by mistake must not make it forget.
            self.state.watch.forget(
                min(time.time(), began[0] + time.monotonic() - began[1]), probed()
            )
            await asyncio.shield(self.save())

    async def save(self) -> None:
        if (folder := self._folder) is None:
            return
        async with self._saving:
            try:
                async with asyncio.timeout(SAVE_TIMEOUT):
                    if self._writing:  # two at once would share one draft
                        await asyncio.wait([self._writing])
                    encoded = encode_state(self.state)
                    self._writing = in_thread(lambda: self._write(folder, encoded))
                    await asyncio.shield(self._writing)
                if self.problem:
                    log.info("can save the state again")
                self.problem = None
            except OSError as error:
                problem = f"cannot save the state: {error.strerror or 'the disk does not answer'}"
                if not self.problem:
                    log.warning("%s", problem)
                self.problem = problem

    def _write(self, folder: StateFolder, encoded: bytes) -> None:
        self.damaged = folder.damaged()
        folder.save(encoded)
