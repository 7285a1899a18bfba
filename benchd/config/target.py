"""A target's keys: where it is, how to be let in, and what else to read."""

import re
from pathlib import Path
from typing import Literal

import msgspec

from benchd.config.probe import ProbeConfig
from benchd.config.section import (
    Headers,
    Invalid,
    Section,
    check_headers,
    check_name,
    check_unique,
    is_text,
)
from benchd.config.url import parse_url

Backend = Literal["vllm", "llamacpp", "triton", "tgi", "openai"]

MAX_LABELS, MAX_LABEL_CHARS = 64, 1024
PLACEHOLDER = re.compile(r"\{(address|host|node)\}")
_LABEL_NAME = re.compile(r"(?!__)[a-zA-Z_][a-zA-Z0-9_]{0,127}")
OWN_LABELS = {
    *("target", "group", "probe", "outcome", "reason", "signal", "cause", "since", "gpu"),
    *("source", "event", "basis", "backend", "model", "version"),
    *("le", "quantile", "job", "instance"),
}


def _check_page(url: str, key: str, alternative: str) -> None:
    try:
        if not re.search(r"[:./]", url) or parse_url(url, page=True)[0].grpc:
            raise ValueError(f"must be {alternative} or the URL of a metrics page")
    except ValueError as error:
        raise Invalid(key, str(error)) from None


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


class TlsConfig(Section, frozen=True):
    ca_file: Path | None = None
    cert_file: Path | None = None
    key_file: Path | None = None
    server_name: str | None = None

    def __post_init__(self) -> None:
        self.require(self.cert_file or not self.key_file, "key_file", "needs cert_file")


class EnergyConfig(Section, frozen=True):
    source: str  # `nvml`, or the URL of a metrics page
    gpus: tuple[str, ...] = ()
    idle_watts: float | None = None

    def __post_init__(self) -> None:
        self.require_positive("idle_watts")
        if self.source.strip().lower() == "nvml":
            msgspec.structs.force_setattr(self, "source", "nvml")
        else:
            _check_page(PLACEHOLDER.sub("host.invalid", self.source), "source", "nvml")

    def __repr__(self) -> str:
        return "EnergyConfig()"  # the URL may hold a password


class Template(Section, frozen=True):
    """The keys that a target has in common with a group of discovered ones."""

    backend: Backend | None = None
    model: str | None = None
    labels: dict[str, str] = {}
    auth: Auth = Auth()
    tls: TlsConfig = TlsConfig()
    headers: Headers = {}
    reuse_connections: bool = False
    metrics: str | None = None
    energy: EnergyConfig | None = None
    probes: tuple[ProbeConfig, ...] = (ProbeConfig(),)

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"  # a URL may hold a password


class TargetConfig(Template, frozen=True, kw_only=True):
    url: str
    name: str = ""
    group: str | None = None

    def __post_init__(self) -> None:
        try:
            address, login = parse_url(self.url)
        except ValueError as error:
            raise Invalid("url", str(error)) from None
        if not self.name:
            msgspec.structs.force_setattr(self, "name", address.authority + address.path)
        check_name(self, self.name)
        if self.group is not None:
            check_name(self, self.group, "group")
        self.require(
            not address.grpc or self.backend in (None, "triton"), "backend", "over gRPC is triton"
        )
        pages = self.metrics or "", self.energy.source if self.energy else ""
        for key, url in zip(("metrics", "energy"), pages, strict=True):
            self.require(not PLACEHOLDER.search(url), key, "can have a {name} only under discovery")
        uses_tls = address.secure or any(page.startswith("https:") for page in pages)
        self.require(uses_tls or self.tls == TlsConfig(), "tls", "needs https:// or grpcs://")
        self.require(not login or self.auth == Auth(), "auth", "clashes with the URL's user name")
        if self.metrics and self.metrics.lower() in ("off", "false", "no"):
            msgspec.structs.force_setattr(self, "metrics", "off")
        elif self.metrics:
            _check_page(self.metrics, "metrics", "off")
        self.require(len(self.labels) <= MAX_LABELS, "labels", f"are over {MAX_LABELS}")
        for label, value in self.labels.items():
            self.require(_LABEL_NAME.fullmatch(label), "labels", f"has a bad name: {label[:40]!r}")
            self.require(label not in OWN_LABELS, "labels", f"cannot use the reserved {label!r}")
            self.require(
                len(value) <= MAX_LABEL_CHARS and is_text(value),
                "labels",
                f"must each be text of up to {MAX_LABEL_CHARS:,} characters",
            )
        check_headers(self, self.headers)
        self.require(self.probes, "probes", "cannot be empty")
        check_unique(self, "probes", [probe.name for probe in self.probes])

    @property
    def series_labels(self) -> dict[str, str]:
        return {"target": self.name, **({"group": self.group} if self.group else {}), **self.labels}
