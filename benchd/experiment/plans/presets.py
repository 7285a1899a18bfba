"""What it takes to start each server in a container. No I/O."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from benchd.config.plan import Mount, Preset, ServerConfig
from benchd.experiment.plans.flags import BATCH_LIMIT, flags_of

MODELS = "/models"
TGI_QUEUE_LIMIT = 100_000
_HF_HOME, _ROOTS_HF_HOME = Path("~/.cache/huggingface"), "/root/.cache/huggingface"


class _Preset(NamedTuple):
    port: int  # the first of `ports` in a row
    health: str
    cache: tuple[Path, str] | None  # on the host, and in the container
    shm_size: str
    ports: int = 1
    cache_variable: str | None = None  # the variable that tells the server where its cache is


PRESETS: dict[Preset, _Preset] = {
    "vllm": _Preset(8000, "/health", (_HF_HOME, _ROOTS_HF_HOME), "8g"),
    "tgi": _Preset(80, "/health", (_HF_HOME, "/data"), "1g"),  # the image sets HF_HOME=/data
    # llama.cpp's default directory has changed between versions, but all of them obey the variable.
    "llamacpp": _Preset(
        8080,
        "/health",
        (_HF_HOME / "hub", f"{_ROOTS_HF_HOME}/hub"),
        "64m",
        cache_variable="LLAMA_CACHE",
    ),
    "triton": _Preset(8000, "/v2/health/ready", None, "2g", ports=3),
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
    host_ipc: bool
    environment: dict[str, str]  # the preset's own variables, which the plan's override


def container_for(
    server: ServerConfig, settings: Mapping[str, str], gpus: list[str], port: int
) -> Container:
    """The server will answer on the host's loopback at `port`."""
    preset, mounts = PRESETS[server.preset], list(server.mounts)
    model, environment = server.model or "", {}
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
        if preset.cache_variable:
            environment[preset.cache_variable] = preset.cache[1]
    host, inside = ("127.0.0.1", port) if server.host_network else ("0.0.0.0", preset.port)
    arguments = _base_arguments(server, model, host, inside, len(gpus))
    arguments += ["--revision", server.revision] if server.revision else []
    arguments += _tgi_admission(server, settings) if server.preset == "tgi" else []
    # A flag's last value wins, and that must be the one that the row is named for.
    arguments += [*server.args, *flags_of(server.preset, settings)]
    published = {} if server.host_network else {inside + n: port + n for n in range(preset.ports)}
    return Container(
        server.image,
        arguments,
        mounts,
        published,
        gpus,
        server.shm_size or preset.shm_size,
        preset.health,
        server.ipc == "host",
        environment,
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


def _tgi_admission(server: ServerConfig, settings: Mapping[str, str]) -> list[str]:
    """TGI refuses a 129th request by default, where the other servers let it wait for a place."""
    given = [*server.args, *flags_of("tgi", settings)]
    is_set = "MAX_CONCURRENT_REQUESTS" in server.env or any(
        word.partition("=")[0] == "--max-concurrent-requests" for word in given
    )
    if is_set or BATCH_LIMIT not in settings:
        return []
    return [f"--max-concurrent-requests={TGI_QUEUE_LIMIT}"]
