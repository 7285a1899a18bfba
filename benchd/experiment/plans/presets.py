"""What it takes to start each server in a container. No I/O."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from benchd.config.plan import Mount, Preset, ServerConfig
from benchd.core.errors import UserError

MODELS = "/models"
HUB_CACHE = Path("~/.cache/huggingface")


class _Preset(NamedTuple):
    port: int  # the first of `ports` in a row
    health: str
    cache: tuple[Path, str] | None  # on the host, and in the container
    shm_size: str
    batch_flag: str | None
    ports: int = 1


PRESETS: dict[Preset, _Preset] = {
    "vllm": _Preset(
        8000, "/health", (HUB_CACHE, "/root/.cache/huggingface"), "8g", "--max-num-seqs"
    ),
    "tgi": _Preset(80, "/health", (HUB_CACHE / "hub", "/data"), "1g", "--max-concurrent-requests"),
    "llamacpp": _Preset(
        8080, "/health", (Path("~/.cache/llama.cpp"), "/root/.cache/llama.cpp"), "64m", "--parallel"
    ),
    "triton": _Preset(8000, "/v2/health/ready", None, "2g", None, ports=3),
}


class Container(NamedTuple):
    """Everything that Docker needs to start one server."""

    image: str
    arguments: list[str]
    mounts: list[Mount]
    published: dict[int, int]  # a port of the container, and its port on the host's loopback
    gpus: list[str]
    shm_size: str
    health_path: str


def container_for(
    server: ServerConfig, settings: Mapping[str, str], gpus: list[str], port: int
) -> Container:
    """The server will answer on the host's loopback at `port`."""
    preset, mounts = PRESETS[server.preset], list(server.mounts)
    model = server.model or ""
    if server.model_path:
        model = f"{MODELS}/{server.model_path.resolve().name}"
        mounts.append(Mount(source=server.model_path, target=model))
    elif preset.cache:
        mounts.append(
            Mount(
                source=server.cache or preset.cache[0].expanduser(),
                target=preset.cache[1],
                writable=True,
            )
        )
    host, inside = ("127.0.0.1", port) if server.host_network else ("0.0.0.0", preset.port)
    arguments = _base_arguments(server, model, host, inside, len(gpus))
    arguments += ["--revision", server.revision] if server.revision else []
    for name, value in settings.items():
        arguments += _flag(server.preset, name, value)
    published = {} if server.host_network else {inside + n: port + n for n in range(preset.ports)}
    shm_size = server.shm_size or preset.shm_size
    return Container(
        server.image, [*arguments, *server.args], mounts, published, gpus, shm_size, preset.health
    )


def _base_arguments(server: ServerConfig, model: str, host: str, port: int, gpus: int) -> list[str]:
    if server.preset == "vllm":
        return [model, f"--host={host}", f"--port={port}", f"--tensor-parallel-size={gpus or 1}"]
    if server.preset == "tgi":
        return [
            f"--model-id={model}",
            f"--hostname={host}",
            f"--port={port}",
            f"--num-shard={gpus or 1}",
        ]
    if server.preset == "llamacpp":
        source, layers = "-m" if server.model_path else "-hf", "999" if gpus else "0"
        return [source, model, "--host", host, "--port", str(port), "--metrics", "-ngl", layers]
    services = enumerate(("http", "grpc", "metrics"))
    places = [
        x for n, name in services for x in (f"--{name}-address={host}", f"--{name}-port={port + n}")
    ]
    return ["tritonserver", f"--model-repository={model}", *places]


def _flag(preset: Preset, name: str, value: str) -> list[str]:
    flag: str | None = name if name.startswith("-") else f"--{name}"
    if name == "batch_limit":
        flag = PRESETS[preset].batch_flag
    if flag is None:
        raise UserError("Triton's batch limit is in its model's configuration, not a setting")
    return {"true": [flag], "false": []}.get(value.lower(), [flag, value])


def as_command(container: Container, variables: list[str], host_network: bool) -> str:
    """The `docker run` command, for people to read. Variables show by name only."""
    words = [
        "docker",
        "run",
        "--shm-size",
        container.shm_size,
        *(["--network", "host"] * host_network),
    ]
    words += ["--gpus", f'"device={",".join(container.gpus)}"'] if container.gpus else []
    words += [
        x
        for inside, port in container.published.items()
        for x in ("-p", f"127.0.0.1:{port}:{inside}")
    ]
    words += [x for name in variables for x in ("-e", name)]
    for mount in container.mounts:
        words += ["-v", f"{mount.source.resolve()}:{mount.target}{'' if mount.writable else ':ro'}"]
    return shlex.join([*words, container.image, *container.arguments])
