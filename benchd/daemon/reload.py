"""Reads the configuration again when it is asked to, or when a file that it rests on changes."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterable
from pathlib import Path

from benchd.config.root import Config
from benchd.config.url import without_credentials
from benchd.config.yaml_reader import load_config
from benchd.core.errors import UserError
from benchd.core.files import FileStamp, file_stamp
from benchd.core.tasks import in_thread, read_in_thread
from benchd.core.text import printable
from benchd.daemon.auth import WebAuth
from benchd.daemon.reconciler import Reconciler
from benchd.transport.credentials import secret_files

LOOK_EVERY = 2.0
TRY_AGAIN_AFTER = 30.0  # a refused file may name another that is yet to come

log = logging.getLogger(__name__)


class ConfigSource:
    """A configuration, and the file that it can be read from again."""

    def __init__(self, config: Config, path: Path | None = None, stamp: FileStamp = None) -> None:
        self.config = config
        self.path = path if path and path.is_file() else None  # a pipe can be read only once
        self.stamp = stamp  # from before it was read


class Reloader:
    def __init__(self, origin: ConfigSource, roster: Reconciler, guard: WebAuth) -> None:
        self.problem: str | None = None
        self.succeeded_at = 0.0
        self._asked = asyncio.Event()
        self._waiting: list[asyncio.Future[str | None]] = []
        self._config, self._path = origin.config, origin.path
        self._roster, self._guard = roster, guard
        self._stamps = {origin.path: origin.stamp} if origin.path else {}
        self._tried_at = 0.0

    async def start(self) -> None:
        """Raises UserError."""
        self._stamps = _stamps(self._files(self._config)) | self._stamps
        await self._roster.configure(self._config)
        self.succeeded_at = time.time()

    def ask(self) -> asyncio.Future[str | None]:
        """Gives the problem, if there is one, of a reload that begins after this call."""
        self._asked.set()
        self._waiting.append(answer := asyncio.get_running_loop().create_future())
        return answer

    async def run(self) -> None:
        seen = self._stamps
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(LOOK_EVERY):
                    await self._asked.wait()
            before, seen = seen, await in_thread(lambda: _stamps(self._stamps))
            overdue = self.problem and time.monotonic() - self._tried_at > TRY_AGAIN_AFTER
            # A file must hold still from one look to the next: half of one may be valid too.
            if self._waiting or (seen == before and (seen != self._stamps or overdue)):
                waiting, self._waiting, self._stamps = self._waiting, [], seen
                self._asked.clear()
                await self._reload()
                for answer in waiting:
                    if not answer.done():
                        answer.set_result(self.problem)

    async def _reload(self) -> None:
        self._tried_at, problems = time.monotonic(), []
        for step in (self._reconfigure, self._reguard):
            try:
                await step()
            except UserError as error:
                problems.append(printable(without_credentials(str(error))))
        said, self.problem = self.problem, "; ".join(problems) or None
        if self.problem is None:
            self.succeeded_at = time.time()
            log.info("reloaded")
        elif self.problem != said:
            log.warning("cannot reload, and keeps what it had: %s", self.problem)

    async def _reguard(self) -> None:
        await read_in_thread(self._guard.reread)

    async def _reconfigure(self) -> None:
        path = self._path
        config = await read_in_thread(lambda: load_config(path)) if path else self._config
        stamps = await in_thread(lambda: _stamps(self._files(config)))
        try:
            await self._roster.configure(config)
        except UserError:
            if config == self._config:  # or a new secret may be meant for a new server
                await self._roster.reread_secrets()
            raise
        self._config = config
        self._stamps = {path: self._stamps.get(path, stamp) for path, stamp in stamps.items()}

    def _files(self, config: Config) -> set[Path]:
        files = {self._path, *self._guard.files}
        for each in (*config.targets, *config.discovery):
            files |= {*secret_files(each), *(probe.dataset for probe in each.probes)}
        return set(filter(None, files))


def _stamps(paths: Iterable[Path]) -> dict[Path, FileStamp]:
    return {path: file_stamp(path) for path in paths}
