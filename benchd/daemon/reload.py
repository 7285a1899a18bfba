"""Reloads the configuration on request, or when it or a file that it names has changed.

Files are polled every `check_files_every` seconds, by their stamps (inode, size and times). A
change is acted on only once two polls in a row agree, because a half-written file may be valid
too. A reload that fails leaves the running configuration in place, and is tried again after
`retry_reload_after` seconds. Both periods are in `DaemonTuning`.

A request whose secret was refused cannot wait for two polls, so `catch_up` reloads at once if
nothing but secrets and certificates has changed.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from msgspec.structs import force_setattr

from benchd.config.root import Config
from benchd.config.yaml_reader import load_config
from benchd.core.clock import Clock
from benchd.core.errors import UserError
from benchd.core.files import FileStamp, file_stamp
from benchd.core.tasks import TurnPacer, in_thread, read_in_thread
from benchd.core.text import printable
from benchd.core.time_slices import draining
from benchd.daemon.reconciler import Reconciler
from benchd.daemon.tuning import DaemonTuning
from benchd.notify.notifier import Notifier
from benchd.notify.webhook import read_webhooks, webhook_files
from benchd.transport.credentials import secret_files

log = logging.getLogger(__name__)


class ConfigSource:
    """A configuration, and the file that it can be read from again."""

    def __init__(self, config: Config, path: Path | None = None, stamp: FileStamp = None) -> None:
        self.config = config
        self.path = path if path and path.is_file() else None  # a pipe can be read only once
        self.stamp = stamp  # from before it was read


class Reloader:
    """Loads the configuration at startup and at each reload, and knows how the last one went.

    `reread_web_files` rereads the web port's certificate and password, which are in `web_files`.
    It may block and raise UserError.
    """

    def __init__(
        self,
        source: ConfigSource,
        reconciler: Reconciler,
        notifier: Notifier,
        web_files: Collection[Path],
        reread_web_files: Callable[[], None],
        clock: Clock,
        tuning: DaemonTuning,
    ) -> None:
        self.problem: str | None = None
        self.succeeded_at = 0.0
        self._requested = asyncio.Event()
        self._waiting: list[asyncio.Future[str | None]] = []
        self._config, self._path = source.config, source.path
        self._reconciler, self._clock, self._tuning = reconciler, clock, tuning
        self._notifier = notifier
        self._web_files, self._reread_web_files = web_files, reread_web_files
        self._stamps = {source.path: source.stamp} if source.path else {}
        self._tried_at = 0.0
        # Not a Condition: a reload cancels requests, which could not leave one while it is held.
        self._is_reloading, self._reloaded = False, asyncio.Event()
        self._checking: asyncio.Future[dict[Path, FileStamp]] | None = None

    async def start(self) -> None:
        """Applies the first configuration. Raises UserError."""
        self._stamps = _stamps(self._files(self._config)) | self._stamps
        await self._apply(self._config)
        self.succeeded_at = self._clock.wall()

    def request(self) -> asyncio.Future[str | None]:
        """Asks for a reload that begins after this call. The result is its problem, if any."""
        self._requested.set()
        answer = asyncio.get_running_loop().create_future()
        self._waiting.append(answer)
        return answer

    async def catch_up(self) -> bool:
        """Waits until the files, as they are now, have been read. False if that takes too long."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._tuning.catch_up_timeout):
                await self._catch_up()
                return True
        return False

    async def _catch_up(self) -> None:
        loaded = self._stamps
        if self._checking is None or self._checking.done():  # refusals come many at a time
            self._checking = in_thread(lambda: _stamps(loaded))
        stamps = await asyncio.shield(self._checking)
        changed = {path for path, stamp in stamps.items() if loaded.get(path, stamp) != stamp}
        if changed and self._stamps is loaded and changed <= _secret_files(self._config):
            await self.request()
        while self._is_reloading or (changed and self._stamps is loaded):
            await self._reloaded.wait()

    async def run(self) -> None:
        stamps = self._stamps
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._tuning.check_files_every):
                    await self._requested.wait()
            previous = stamps
            stamps = await in_thread(lambda: _stamps(self._stamps))
            settled, changed = stamps == previous, stamps != self._stamps
            if self._waiting or (settled and (changed or self._is_retry_due())):
                waiting, self._waiting = self._waiting, []
                self._stamps, self._is_reloading = stamps, True
                self._requested.clear()
                await self._reload()
                self._is_reloading = False
                self._reloaded.set()
                self._reloaded.clear()
                for answer in waiting:
                    if not answer.done():
                        answer.set_result(self.problem)

    def _is_retry_due(self) -> bool:
        waited = self._clock.monotonic() - self._tried_at
        return self.problem is not None and waited > self._tuning.retry_reload_after

    async def _reload(self) -> None:
        self._tried_at = self._clock.monotonic()
        problems = []
        for step in (self._reconfigure, self._reload_web_files):
            try:
                await step()
            except UserError as error:
                problems.append(printable(str(error)))
        previous_problem = self.problem
        self.problem = "; ".join(problems) or None
        if self.problem is None:
            self.succeeded_at = self._clock.wall()
            log.info("reloaded the configuration")
        elif self.problem != previous_problem:
            log.warning("cannot reload, so the previous settings stay in use: %s", self.problem)

    async def _reload_web_files(self) -> None:
        await read_in_thread(self._reread_web_files)

    async def _reconfigure(self) -> None:
        path = self._path
        # If the configuration has changed, a new secret may be meant for a new server.
        self._reconciler.set_rotation_suspended(True)
        config = await read_in_thread(lambda: _reread(path, self._config)) if path else self._config
        stamps = await in_thread(lambda: _stamps(self._files(config)))
        try:
            await self._apply(config)
        except UserError:
            if config == self._config:
                self._reconciler.set_rotation_suspended(False)
                await self._reconciler.reread_secrets()
                with contextlib.suppress(UserError):  # a target's secret may be the one at fault
                    self._notifier.use(await read_in_thread(lambda: read_webhooks(config.notify)))
            raise
        self._reconciler.set_rotation_suspended(False)
        self._config = config
        self._stamps = {path: self._stamps.get(path, stamp) for path, stamp in stamps.items()}

    async def _apply(self, config: Config) -> None:
        """Applies all of the configuration, or else none of it and raises UserError."""
        webhooks = await read_in_thread(lambda: read_webhooks(config.notify))
        await self._reconciler.configure(config)
        self._notifier.use(webhooks)

    def _files(self, config: Config) -> set[Path]:
        files = {
            self._path,
            *self._web_files,
            *_secret_files(config),
            *webhook_files(config.notify),
        }
        for each in (*config.targets, *config.discovery):
            files |= {probe.dataset for probe in each.probes}
        return set(filter(None, files))


def _reread(path: Path, running: Config) -> Config:
    """An unchanged target is the running object, or a reload would keep a second copy of each."""
    config, known = load_config(path), {target.name: target for target in running.targets}
    targets, copies, pacer = [], list(config.targets), TurnPacer()
    force_setattr(config, "targets", ())  # so that each copy is freed in its turn
    for target in draining(copies):
        targets.append(known[target.name] if known.get(target.name) == target else target)
        pacer.pause_if_due()
    force_setattr(config, "targets", tuple(targets))
    return config


def _secret_files(config: Config) -> set[Path]:
    return {path for each in (*config.targets, *config.discovery) for path in secret_files(each)}


def _stamps(paths: Iterable[Path]) -> dict[Path, FileStamp]:
    return {path: file_stamp(path) for path in paths}
