"""The plan's server: started for a row's settings, and kept while they stay the same."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Mapping
from typing import Any, NoReturn

from benchd.config.plan import ServerConfig
from benchd.config.section import Secret
from benchd.config.url import Address
from benchd.core.secret_names import CREDENTIAL_NAME
from benchd.core.tasks import in_thread
from benchd.experiment.plans.docker_engine import DockerEngine, ServerFailed
from benchd.experiment.plans.presets import PRESETS, container_for
from benchd.transport.credentials import read_secret
from benchd.transport.endpoint import Endpoint
from benchd.transport.failure import Failure
from benchd.transport.http import HttpClient

POLL_EVERY = 0.5


def variables_of(config: ServerConfig) -> dict[str, str | Secret]:
    token = {"HF_TOKEN": Secret(env="HF_TOKEN")} if os.environ.get("HF_TOKEN", "").strip() else {}
    return {**token, **config.env}


def is_secret(name: str, value: str | Secret) -> bool:
    """Also a key that is written into the plan itself."""
    return isinstance(value, Secret) or bool(CREDENTIAL_NAME.search(name))


class ManagedServer:
    """Starts, watches and removes the server's container."""

    def __init__(self, config: ServerConfig, gpus: list[str], engine: DockerEngine) -> None:
        self._config, self._gpus, self._engine = config, gpus, engine
        given = variables_of(config)
        self._environment = {
            k: v if isinstance(v, str) else read_secret(v.env, v.file) for k, v in given.items()
        }
        secrets = frozenset(self._environment[k] for k, v in given.items() if is_secret(k, v))
        self.printable = Endpoint(Address("http", "", 0), secrets=secrets).printable
        self._settings: Mapping[str, str] | None = None  # those that it is ready with
        self._container: Any = None
        self._address = Address("http", "127.0.0.1", 0)

    async def ready_with(self, settings: Mapping[str, str]) -> Address:
        if settings == self._settings:
            return self._address
        await self.remove()
        await in_thread(lambda: self._engine.fetch(self._config.image))
        port = _free_ports(PRESETS[self._config.preset].ports)
        spec = container_for(self._config, settings, self._gpus, port)
        starting = in_thread(
            lambda: self._engine.start(spec, self._environment, self._config.host_network)
        )
        try:
            self._container = await asyncio.shield(starting)
        finally:
            await asyncio.wait([starting])  # or the container would appear after the clean-up
        self._address = Address("http", "127.0.0.1", port)
        try:
            async with asyncio.timeout(self._config.ready_timeout):
                while not await self._is_healthy(spec.health_path):
                    await self.check_alive()
                    await asyncio.sleep(POLL_EVERY)
        except TimeoutError:
            raise ServerFailed(
                f"the server was not ready within {self._config.ready_timeout:g} s"
            ) from None
        self._settings = settings
        return self._address

    async def check_alive(self) -> None:
        if (
            status := await in_thread(lambda: self._engine.exit_status(self._container))
        ) is not None:
            raise ServerFailed(f"the server exited with status {status}")

    async def raise_when_dead(self) -> NoReturn:
        while True:
            await asyncio.sleep(4 * POLL_EVERY)
            await self.check_alive()

    async def log(self) -> list[str]:
        text = await in_thread(lambda: self._engine.log(self._container)) if self._container else ""
        return [self.printable(line) for line in text.splitlines()[-50:] if line.strip()]

    async def remove(self) -> None:
        self._settings = self._container = None
        await in_thread(self._engine.remove_own)

    async def _is_healthy(self, path: str) -> bool:
        with contextlib.suppress(Failure, TimeoutError):
            async with asyncio.timeout(10):
                page = await HttpClient(Endpoint(self._address)).fetch(path)
            return page.status == 200
        return False


def _free_ports(count: int) -> int:
    """The first of `count` consecutive free ports."""
    while True:
        with contextlib.suppress(OverflowError, OSError), contextlib.ExitStack() as stack:
            port = 0
            for _ in range(count):
                (sock := stack.enter_context(socket.socket())).bind(("127.0.0.1", port))
                port = sock.getsockname()[1] + 1
            return port - count
