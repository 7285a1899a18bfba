"""A plan: a server to start, and the settings, loads and power limits to run it with."""

import itertools
import math
import re
from pathlib import Path
from typing import Annotated, Literal

from msgspec.structs import replace

from benchd.config.keys import Key, ListForm, Seconds
from benchd.config.probe import ProbeConfig
from benchd.config.run_length import RunLength
from benchd.config.section import Secret, Section
from benchd.config.target import EnergyConfig, TargetConfig

Preset = Literal["vllm", "tgi", "llamacpp", "triton"]
MAX_ROWS = 10_000
_NAME = re.compile(r"-{0,2}[A-Za-z][\w.-]*")


class Mount(Section, frozen=True):
    """A file or directory of this host that the server's container can see."""

    source: Annotated[Path, Key("The path on this host.")]
    target: Annotated[str, Key("The absolute path in the container.")]
    writable: Annotated[bool, Key("Whether the container may write to it.")] = False

    def __post_init__(self) -> None:
        self.require(self.target.startswith("/"), "target", "must be an absolute path")


class ServerConfig(Section, frozen=True):
    """The server that a plan starts in Docker."""

    preset: Annotated[Preset, Key("The kind of server, which decides its command line.")]
    image: Annotated[str, Key("The Docker image.")]
    model: Annotated[str | None, Key("The model's name on Hugging Face.")] = None
    model_path: Annotated[
        Path | None,
        Key("The model's file or directory on this host, or Triton's model repository."),
    ] = None
    revision: Annotated[
        str | None, Key("The model's revision on Hugging Face, for vllm and tgi.")
    ] = None
    gpus: Annotated[
        tuple[str, ...], ListForm.WORDS, Key("The GPUs for the server: indices, UUIDs or all.")
    ] = ()
    args: Annotated[tuple[str, ...], Key("More arguments for the server.")] = ()
    env: Annotated[
        dict[str, str | Secret],
        Key("Environment variables for the server. A secret is {env: NAME} or {file: PATH}."),
    ] = {}
    mounts: Annotated[tuple[Mount, ...], Key("More files or directories for the container.")] = ()
    cache: Annotated[
        Path | None, Key("The directory for downloaded models. Default: the server's usual cache.")
    ] = None
    shm_size: Annotated[
        str | None, Key("The container's shared memory, such as 2g. Default: the preset's.")
    ] = None
    ipc: Annotated[
        Literal["host"] | None, Key("With host, the container shares the host's shared memory.")
    ] = None
    host_network: Annotated[bool, Key("Use the host's network in place of published ports.")] = (
        False
    )
    ready_timeout: Annotated[Seconds, Key("How long the server may take to become ready.")] = (
        Seconds(1200.0)
    )

    def __post_init__(self) -> None:
        self.require_at_most_one("model", "model_path")
        self.require_at_most_one("ipc", "shm_size")
        self.require(self.model or self.model_path, "model", "or model_path is needed")
        self.require(
            self.model_path or self.preset != "triton",
            "model",
            "for Triton is model_path, its repository",
        )
        self.require(
            not self.revision or self.preset in ("vllm", "tgi"), "revision", "is for vllm and tgi"
        )
        self.require(
            re.fullmatch(r"\d+[bkmg]?", self.shm_size or "1", re.I),
            "shm_size",
            "must be such as 2g",
        )
        self.require_positive("ready_timeout")
        self.require(
            not isinstance(self.env.get("HF_TOKEN"), str),
            "env",
            "must take HF_TOKEN from {env: NAME} or {file: PATH}",
        )


class RowConfig(Section, frozen=True):
    """One row of a plan. Whatever it leaves open is crossed with the plan's lists."""

    settings: Annotated[dict[str, str], Key("The server's flags for this row.")] = {}
    concurrency: Annotated[int | None, Key("The number of users.")] = None
    rate: Annotated[float | None, Key("Requests per second.")] = None
    power_limit: Annotated[float | None, Key("The GPUs' power limit, in watts.")] = None

    def __post_init__(self) -> None:
        ProbeConfig(rate=self.rate, concurrency=self.concurrency)
        self.require_positive("power_limit")
        for name in self.settings:
            self.require(
                _NAME.fullmatch(name), "settings", f"has a name that cannot be a flag: {name!r}"
            )


class Plan(Section, frozen=True):
    """A plan file."""

    server: Annotated[ServerConfig, Key("The server to start.")]
    settings: Annotated[
        dict[str, Annotated[tuple[str, ...], ListForm.ONE_OR_MANY]],
        Key("The server's flags to vary, each with its values."),
    ] = {}
    concurrency: Annotated[
        tuple[int, ...], ListForm.WORDS, Key("The numbers of users to measure.")
    ] = ()
    rate: Annotated[
        tuple[float, ...], ListForm.WORDS, Key("The rates to measure, in requests per second.")
    ] = ()
    power_limit: Annotated[
        tuple[float, ...], ListForm.WORDS, Key("The GPU power limits to measure, in watts.")
    ] = ()
    rows: Annotated[tuple[RowConfig, ...], Key("Combinations that are listed one by one.")] = ()
    model: Annotated[str | None, Key("The model to ask for, if the server has several.")] = None
    probe: Annotated[ProbeConfig, Key("The requests to send. The plan sets the load.")] = (
        ProbeConfig()
    )
    level: Annotated[RunLength, Key("When each row's run stops.")] = RunLength()
    energy: Annotated[
        EnergyConfig | None, Key("Where to read GPU energy. Default: NVML, if the server has GPUs.")
    ] = None
    row_timeout: Annotated[Seconds, Key("The longest that one row's run may take.")] = Seconds(
        3600.0
    )

    def __post_init__(self) -> None:
        self.require(
            not (self.rate and self.concurrency), "rate", "cannot be set together with concurrency"
        )
        self.require(
            not (self.probe.rate or self.probe.concurrency), "probe", "takes its load from the plan"
        )
        self.require(all(self.settings.values()), "settings", "has a setting with no values")
        self.require_positive("row_timeout")
        TargetConfig(url="server", energy=self.energy)
        axes = (*self.settings.values(), self.rate or self.concurrency, self.power_limit, self.rows)
        self.require(
            math.prod(len(axis) or 1 for axis in axes) <= MAX_ROWS,
            "settings",
            f"make over {MAX_ROWS:,} rows",
        )
        for row in self.expanded():
            self.require(
                self.server.gpus or not row.power_limit, "power_limit", "needs server.gpus"
            )
            self.probe_for(row)

    def expanded(self) -> list[RowConfig]:
        """Each explicit row, crossed with whatever it leaves open. Settings change least often."""
        loads = [RowConfig(rate=rate) for rate in self.rate] or [
            RowConfig(concurrency=n) for n in self.concurrency or (1,)
        ]
        rows = []
        for own in self.rows or (RowConfig(),):
            open_settings = {k: v for k, v in self.settings.items() if k not in own.settings}
            limits = (own.power_limit,) if own.power_limit else self.power_limit or (None,)
            for values in itertools.product(*open_settings.values()):
                settings = own.settings | dict(zip(open_settings, values, strict=True))
                for limit, load in itertools.product(
                    limits, [own] if own.rate or own.concurrency else loads
                ):
                    rows.append(replace(load, settings=settings, power_limit=limit))
        return rows

    @property
    def power_limits(self) -> list[float]:
        """Every limit that some row sets."""
        return sorted({row.power_limit for row in self.expanded() if row.power_limit})

    def probe_for(self, row: RowConfig) -> ProbeConfig:
        return self.probe.at(row.rate, row.concurrency)

    def curve_of(self, row: RowConfig) -> str:
        """The name of the row's curve, whose rows differ only in load and settings tied to it."""
        moving = {name for own in self.rows if own.rate or own.concurrency for name in own.settings}
        fixed = [f"{name}={value}" for name, value in row.settings.items() if name not in moving]
        return " ".join([*fixed, *([f"{row.power_limit:g} W"] if row.power_limit else [])])
