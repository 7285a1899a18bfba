"""Containers, through the Docker SDK. Every call blocks."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import docker
from docker.types import DeviceRequest, Mount
from requests import RequestException

from benchd.core.errors import UserError
from benchd.experiment.plans.presets import Container

OWNER_LABEL = "benchd.owner"
LOG_LINES = 25


class ServerFailed(Exception):
    """The row cannot be measured. The plan goes on."""


@contextlib.contextmanager
def _as_failure(doing: str) -> Iterator[None]:
    try:
        yield
    except (docker.errors.DockerException, RequestException) as error:
        raise ServerFailed(
            f"Docker could not {doing}: {getattr(error, 'explanation', None) or error}"
        ) from None


class DockerEngine:
    """The Docker engine, of which a plan uses and removes only its own containers."""

    def __init__(self, owner: str) -> None:
        """`owner` marks the containers that are this state directory's, and so may be removed."""
        self._owner = owner
        try:
            self._client = docker.from_env()
        except docker.errors.DockerException:
            raise UserError(
                "cannot reach Docker; check that it runs, DOCKER_HOST, and your rights to it"
            ) from None

    def image_id(self, image: str) -> str | None:
        with contextlib.suppress(ServerFailed), _as_failure("look at the image"):
            return str(self._client.images.get(image).id)
        return None

    def fetch(self, image: str) -> None:
        with _as_failure(f"get the image {image}"):
            try:
                self._client.images.get(image)
            except docker.errors.ImageNotFound:
                self._client.images.pull(image)

    def start(self, spec: Container, environment: Mapping[str, str], host_network: bool) -> Any:
        with _as_failure("start the server"):
            container = self._client.containers.create(
                spec.image,
                spec.arguments,
                environment={**spec.environment, **environment},
                labels={OWNER_LABEL: self._owner},
                mounts=[
                    Mount(m.target, str(m.source.resolve()), "bind", not m.writable)
                    for m in spec.mounts
                ],
                ports={
                    f"{inside}/tcp": ("127.0.0.1", port) for inside, port in spec.published.items()
                },
                network_mode="host" if host_network else None,
                device_requests=[DeviceRequest(device_ids=spec.gpus, capabilities=[["gpu"]])]
                if spec.gpus
                else [],
                ipc_mode="host" if spec.host_ipc else None,
                shm_size=None if spec.host_ipc else spec.shm_size,
            )
            container.start()
            return container

    def exit_status(self, container: Any) -> int | None:
        with _as_failure("look at the server"):
            container.reload()
            return (
                int(container.attrs["State"]["ExitCode"])
                if container.status in ("exited", "dead")
                else None
            )

    def log(self, container: Any) -> str:
        with contextlib.suppress(ServerFailed), _as_failure("read the log"):
            return str(container.logs(tail=LOG_LINES).decode(errors="replace"))
        return ""

    def remove_own(self) -> None:
        with _as_failure("remove its containers"):
            own = {"label": f"{OWNER_LABEL}={self._owner}"}
            for container in self._client.containers.list(
                all=True, filters=own, ignore_removed=True
            ):
                with contextlib.suppress(docker.errors.NotFound):
                    container.remove(force=True, v=True)
