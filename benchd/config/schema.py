"""The configuration's keys, their defaults, and what makes them valid."""

import hashlib
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, NewType

import msgspec
from msgspec import Struct

from benchd.config.url import parse_url
from benchd.record import AlarmSettings

Seconds = NewType("Seconds", float)
Fraction = NewType("Fraction", float)
Backend = Literal["vllm", "llamacpp", "triton", "openai"]
Api = Literal["chat", "completions", "native"]
Arrival = Literal["poisson", "steady"]

DEFAULT_INTERVAL = Seconds(2.0)
MAX_TOKENS = 10_000_000
MAX_LOAD = 100_000

_LABEL_NAME = re.compile(r"(?!__)[a-zA-Z_][a-zA-Z0-9_]*")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_HEADER_NAME = re.compile(r"[A-Za-z0-9_.-]+")
_OWN_LABELS = {
    *(
        "target",
        "probe",
        "outcome",
        "reason",
        "signal",
        "cause",
        "gpu",
        "source",
        "event",
        "basis",
        "since",
    ),
    *("backend", "model", "version", "le", "quantile", "job", "instance"),
}
_OWN_HEADERS = {"content-length", "transfer-encoding", "accept-encoding", "x-benchd"}
_OWN_FIELDS = {
    *("model", "messages", "prompt", "text_input", "stream", "stream_options", "echo"),
    *("max_tokens", "max_completion_tokens", "n_predict", "n", "exclude_input_in_output"),
}


class Invalid(ValueError):
    """A bad value, with the key that holds it so that its place can be shown."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"{key} {problem}")
        self.key = key
        self.problem = problem


class Section(Struct, frozen=True, kw_only=True):
    def require(self, holds: object, key: str, problem: str) -> None:
        if not holds:
            raise Invalid(key, problem)

    def require_positive(self, *keys: str, at_most: float = math.inf) -> None:
        for key in keys:
            if (value := getattr(self, key)) is not None:
                self.require(0 < value < math.inf, key, "must be more than 0")
                self.require(value <= at_most, key, f"must be {at_most:,} or less")

    def require_at_most_one(self, *keys: str) -> None:
        given = [key for key in keys if getattr(self, key) is not None]
        if len(given) > 1:
            raise Invalid(given[1], f"cannot be set together with {given[0]}")


def _check_page(url: str, key: str, alternative: str) -> None:
    try:
        if not re.search(r"[:./]", url) or parse_url(url, page=True)[0].grpc:
            raise ValueError(f"must be {alternative} or the URL of a metrics page")
    except ValueError as error:
        raise Invalid(key, str(error)) from None


def _check_name(section: Section, name: str) -> None:
    section.require(name.strip() and not _CONTROL.search(name), "name", "must be a line of text")


def _check_headers(section: Section, headers: Iterable[str]) -> None:
    for name in headers:
        # The name is not echoed: a mistyped one may be the whole header, secret included.
        section.require(_HEADER_NAME.fullmatch(name), "headers", "has a name that is not valid")
        section.require(name.lower() not in _OWN_HEADERS, "headers", f"cannot set {name}")


def _check_unique(section: Section, key: str, names: list[str]) -> None:
    section.require(names, key, "cannot be empty")
    seen: set[str] = set()
    for name in names:
        section.require(name not in seen, key, f"has two named {name!r}; give each its own name")
        seen.add(name)


class Secret(Section, frozen=True):
    """A value kept out of the configuration."""

    env: str | None = None
    file: Path | None = None

    def __post_init__(self) -> None:
        self.require(self.env or self.file, "env", "or file is needed")
        self.require_at_most_one("env", "file")


Headers = dict[str, str | Secret]


class Auth(Section, frozen=True):
    token_file: Path | None = None
    token_env: str | None = None
    username: str | None = None
    password_file: Path | None = None
    password_env: str | None = None

    def __post_init__(self) -> None:
        self.require_at_most_one("token_file", "token_env", "username")
        self.require_at_most_one("password_file", "password_env")
        has_password = bool(self.password_file or self.password_env)
        self.require(self.username or not has_password, "username", "is needed with a password")
        self.require(
            has_password or not self.username, "username", "needs password_file or password_env"
        )


class Tls(Section, frozen=True):
    ca_file: Path | None = None
    cert_file: Path | None = None
    key_file: Path | None = None
    server_name: str | None = None

    def __post_init__(self) -> None:
        self.require(self.cert_file or not self.key_file, "key_file", "needs cert_file")


class Slo(Section, frozen=True):
    ttft: Seconds | None = None
    tpot: Seconds | None = None
    duration: Seconds | None = None

    def __post_init__(self) -> None:
        self.require_positive("ttft", "tpot", "duration")


class EnergyConfig(Section, frozen=True):
    source: str  # `nvml`, or the URL of a metrics page
    gpus: tuple[str, ...] = ()
    idle_watts: float | None = None

    def __post_init__(self) -> None:
        self.require_positive("idle_watts")
        if self.source.strip().lower() == "nvml":
            msgspec.structs.force_setattr(self, "source", "nvml")
        else:
            _check_page(self.source, "source", "nvml")

    def __repr__(self) -> str:
        return "EnergyConfig()"  # the URL may hold a password


class ProbeConfig(Section, frozen=True):
    name: str = "default"
    rate: float | None = None
    arrival: Arrival | None = None
    max_in_flight: int | None = None
    concurrency: int | None = None
    interval: Seconds | None = None
    api: Api | None = None
    input_tokens: int = 64
    prefix_tokens: int = 0
    output_tokens: int = 16
    timeout: Seconds = Seconds(60.0)
    slo: Slo = Slo()
    extra: dict[str, Any] = {}
    headers: Headers = {}

    def __post_init__(self) -> None:
        _check_name(self, self.name)
        self.require_positive("rate", "concurrency", "max_in_flight", at_most=MAX_LOAD)
        self.require_positive("input_tokens", "output_tokens", at_most=MAX_TOKENS)
        self.require_positive("timeout")
        self.require_at_most_one("rate", "concurrency")
        self.require_at_most_one("rate", "interval")
        for key in ("arrival", "max_in_flight"):
            self.require(self.rate or getattr(self, key) is None, key, "applies only with a rate")
        self.require(
            0 <= self.prefix_tokens < self.input_tokens,
            "prefix_tokens",
            "is a part of input_tokens, so it must be less than that",
        )
        for field in self.extra:
            self.require(field not in _OWN_FIELDS, "extra", f"cannot set {field}: benchd sets it")
        _check_headers(self, self.headers)

    @property
    def users(self) -> int:
        return self.concurrency or 1

    @property
    def pace(self) -> float:
        """The time between one user's starts. A probe that names no load at all is gentle."""
        if self.interval is not None:
            return self.interval
        return 0.0 if self.concurrency or self.rate else DEFAULT_INTERVAL

    @property
    def in_flight_cap(self) -> int:
        return self.max_in_flight or math.ceil((self.rate or 0) * self.timeout)

    def at(self, rate: float | None, concurrency: int | None) -> "ProbeConfig":
        """The same probe as one level of a sweep, and named for it."""
        name = f"{rate:g} req/s" if rate else f"{concurrency} user{'s' * (concurrency != 1)}"
        load: dict[str, Any] = {"name": name, "rate": rate, "concurrency": concurrency}
        return ProbeConfig(**msgspec.structs.asdict(self) | load)

    def workload(self) -> dict[str, Any]:
        """The settings that shape latency: figures compare only where these are the same."""
        load = (
            {"rate": self.rate, "arrival": self.arrival or "poisson"}
            if self.rate
            else {"concurrency": self.users, "interval": self.pace}
        )
        return load | {
            "api": self.api or "chat",
            "input_tokens": self.input_tokens,
            "prefix_tokens": self.prefix_tokens,
            "output_tokens": self.output_tokens,
            "extra": self.extra,
        }

    def fingerprint(self) -> str:
        return hashlib.sha256(msgspec.json.encode(self.workload(), order="sorted")).hexdigest()[:12]


class TargetConfig(Section, frozen=True):
    url: str
    name: str = ""
    backend: Backend | None = None
    model: str | None = None
    group: str | None = None
    labels: dict[str, str] = {}
    auth: Auth = Auth()
    tls: Tls = Tls()
    headers: Headers = {}
    reuse_connections: bool = False
    metrics: str | None = None
    energy: EnergyConfig | None = None
    probes: tuple[ProbeConfig, ...] = (ProbeConfig(),)

    def __post_init__(self) -> None:
        try:
            address, login = parse_url(self.url)
        except ValueError as error:
            raise Invalid("url", str(error)) from None
        if not self.name:
            msgspec.structs.force_setattr(self, "name", address.authority + address.path)
        _check_name(self, self.name)
        self.require(
            not address.grpc or self.backend in (None, "triton"), "backend", "over gRPC is triton"
        )
        pages = self.metrics or "", self.energy.source if self.energy else ""
        uses_tls = address.secure or any(page.startswith("https:") for page in pages)
        self.require(uses_tls or self.tls == Tls(), "tls", "needs https:// or grpcs://")
        self.require(not login or self.auth == Auth(), "auth", "clashes with the URL's user name")
        if self.metrics and self.metrics.lower() in ("off", "false", "no"):
            msgspec.structs.force_setattr(self, "metrics", "off")
        elif self.metrics:
            _check_page(self.metrics, "metrics", "off")
        for label in self.labels:
            self.require(_LABEL_NAME.fullmatch(label), "labels", f"has a bad name: {label!r}")
            self.require(label not in _OWN_LABELS, "labels", f"cannot use the reserved {label!r}")
        _check_headers(self, self.headers)
        _check_unique(self, "probes", [probe.name for probe in self.probes])

    def __repr__(self) -> str:
        return f"TargetConfig({self.name})"  # the URL may hold a password


class AlarmConfig(Section, frozen=True):
    block: Seconds = Seconds(15.0)
    learning: Seconds = Seconds(600.0)
    min_slowdown: float = 1.15

    def __post_init__(self) -> None:
        self.require_positive("block", "learning")
        blocks = self.learning / self.block
        self.require(16 <= blocks <= 6000, "learning", "must be from 16 to 6,000 blocks long")
        self.require(1 < self.min_slowdown < 100, "min_slowdown", "is a ratio, such as 1.15")

    def settings(self) -> AlarmSettings:
        return AlarmSettings(self.block, round(self.learning / self.block), self.min_slowdown)


class Config(Section, frozen=True):
    targets: tuple[TargetConfig, ...]
    alarm: AlarmConfig = AlarmConfig()

    def __post_init__(self) -> None:
        _check_unique(self, "targets", [target.name for target in self.targets])
