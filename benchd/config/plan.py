"""A plan: a server to start, and the settings, loads and power limits to run it with."""

import itertools
import math
import re
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from benchd.config.probe import ProbeConfig
from benchd.config.run_length import RunLength
from benchd.config.section import Seconds, Secret, Section
from benchd.config.target import EnergyConfig, TargetConfig

Preset = Literal["vllm", "tgi", "llamacpp", "triton"]
MAX_ROWS = 10_000
_NAME = re.compile(r"-{0,2}[A-Za-z][\w.-]*")


class Mount(Section, frozen=True):
    source: Path
    target: str
    writable: bool = False

    def __post_init__(self) -> None:
        self.require(self.target.startswith("/"), "target", "must be an absolute path")


class ServerConfig(Section, frozen=True):
    preset: Preset
    image: str
    model: str | None = None  # a name on Hugging Face
    model_path: Path | None = None  # or a file or folder of this host
    revision: str | None = None
    gpus: tuple[str, ...] = ()
    args: tuple[str, ...] = ()
    env: dict[str, str | Secret] = {}
    mounts: tuple[Mount, ...] = ()
    cache: Path | None = None
    shm_size: str | None = None
    host_network: bool = False
    ready_timeout: Seconds = Seconds(1200.0)

    def __post_init__(self) -> None:
        self.require_at_most_one("model", "model_path")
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
    settings: dict[str, str] = {}
    concurrency: int | None = None
    rate: float | None = None
    power_limit: float | None = None

    def __post_init__(self) -> None:
        ProbeConfig(rate=self.rate, concurrency=self.concurrency)
        self.require_positive("power_limit")
        for name in self.settings:
            self.require(
                _NAME.fullmatch(name), "settings", f"has a name that is no flag's: {name!r}"
            )


class Plan(Section, frozen=True):
    server: ServerConfig
    settings: dict[str, tuple[str, ...]] = {}
    concurrency: tuple[int, ...] = ()
    rate: tuple[float, ...] = ()
    power_limit: tuple[float, ...] = ()
    rows: tuple[RowConfig, ...] = ()
    model: str | None = None  # the name to ask for, where the server has several
    probe: ProbeConfig = ProbeConfig()
    level: RunLength = RunLength()
    energy: EnergyConfig | None = None
    row_timeout: Seconds = Seconds(3600.0)

    def __post_init__(self) -> None:
        self.require(
            not (self.rate and self.concurrency), "rate", "cannot be set together with concurrency"
        )
        self.require(
            not (self.probe.rate or self.probe.concurrency), "probe", "takes its load from the plan"
        )
        self.require(all(self.settings.values()), "settings", "has one with no values")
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

    def probe_for(self, row: RowConfig) -> ProbeConfig:
        return self.probe.at(row.rate, row.concurrency)

    def curve_of(self, row: RowConfig) -> str:
        """Rows with the same answer differ in load alone, or in settings that move with it."""
        moving = {name for own in self.rows if own.rate or own.concurrency for name in own.settings}
        fixed = [f"{name}={value}" for name, value in row.settings.items() if name not in moving]
        return " ".join([*fixed, *([f"{row.power_limit:g} W"] if row.power_limit else [])])
