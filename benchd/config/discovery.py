"""A group whose targets are found while benchd runs, and how each is made from its template."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from benchd.config.section import Invalid, Seconds, Section, check_name
from benchd.config.target import PLACEHOLDER, Auth, TargetConfig, Template, TlsConfig
from benchd.config.url import parse_url

# Nothing but a host and a port, so that a source can add neither a login nor a path.
_ADDRESS = re.compile(r"([A-Za-z0-9_.-]{1,253}|\[[0-9A-Fa-f:.]{2,45}\])(:[0-9]{1,5})?")


class DiscoveredTarget(NamedTuple):
    name: str
    address: str
    node: str | None = None  # the host that a pod runs on
    labels: Mapping[str, str] = {}


class Listing(NamedTuple):
    found: list[DiscoveredTarget]
    problem: str | None  # with a part of the source


class Kubernetes(Section, frozen=True):
    selector: str
    namespace: str | None = None
    port: str | None = None  # a number or a name
    api: str | None = None
    auth: Auth = Auth()
    tls: TlsConfig = TlsConfig()

    def __post_init__(self) -> None:
        self.require(self.selector.strip(), "selector", "must name a label, such as app=vllm")
        self.require(
            self.namespace is None or re.fullmatch(r"[a-z0-9-]{1,63}", self.namespace),
            "namespace",
            "must be the name of one namespace",
        )
        port = self.port or "http"
        self.require(
            re.fullmatch(r"[a-z0-9-]{1,15}", port) and not (port.isdigit() and int(port) >> 16),
            "port",
            "must be a number, or the name of a container's port",
        )
        if self.api is None:
            for key, usual in (("auth", Auth()), ("tls", TlsConfig())):
                self.require(getattr(self, key) == usual, key, "applies only with api")
            return
        self.require(self.namespace, "namespace", "is needed with api")
        self.require("://" in self.api, "api", "must start with https:// or http://")
        try:
            TargetConfig(url=self.api, auth=self.auth, tls=self.tls)
        except Invalid as error:
            raise Invalid(error.key.replace("url", "api"), error.problem) from None
        self.require(not parse_url(self.api)[0].grpc, "api", "must start with https:// or http://")

    def __repr__(self) -> str:
        return "Kubernetes()"  # the URL may hold a password


class FileSd(Section, frozen=True):
    files: tuple[Path, ...]
    match: dict[str, str] = {}

    def __post_init__(self) -> None:
        self.require(self.files, "files", "cannot be empty")
        for path in self.files:
            self.require(
                path.suffix.lower() in (".json", ".yaml", ".yml"),
                "files",
                "must end in .json, .yaml or .yml",
            )


class GroupConfig(Template, frozen=True, kw_only=True):
    group: str
    kubernetes: Kubernetes | None = None
    file_sd: FileSd | None = None
    url: str = "http://{address}"
    refresh: Seconds = Seconds(10.0)
    max_targets: int = 250

    def __post_init__(self) -> None:
        check_name(self, self.group, "group")
        self.require("/" not in self.group, "group", "cannot hold a slash")
        self.require(self.kubernetes or self.file_sd, "kubernetes", "or file_sd is needed")
        self.require_at_most_one("kubernetes", "file_sd")
        self.require_positive("refresh", "max_targets")
        self.require(
            re.match(r"(\w+://)?([^/]*@)?\{(address|host)\}", self.url),
            "url",
            "must have {address} or {host} as its host, as in https://{address}",
        )
        pages = {"metrics": self.metrics, "energy": self.energy and self.energy.source}
        for key, url in (pages | {"url": self.url}).items():
            rest = PLACEHOLDER.sub("", url or "")
            self.require("{" not in rest, key, "can hold only {address}, {host} and {node}")
            self.require(self.kubernetes or "{node}" not in (url or ""), key, "has no {node} here")
        self.example()

    def example(self) -> TargetConfig:
        """What every target of the group is like, to be checked before any is found."""
        return self.target(DiscoveredTarget("example", "host.invalid:8000", "node.invalid"))

    def target(self, found: DiscoveredTarget) -> TargetConfig:
        """Raises ValueError."""
        address, node = _ADDRESS.fullmatch(found.address), _ADDRESS.fullmatch(found.node or "none")
        if not (address and node):
            raise ValueError(
                "address is not HOST:PORT; a scheme or path belongs in the group's url"
            )
        places = {"address": address[0], "host": address[1], "node": node[0]}

        def filled(url: str) -> str:
            return PLACEHOLDER.sub(lambda name: places[name[1]], url)

        keys = {key: getattr(self, key) for key in Template.__struct_fields__}
        keys |= {"labels": {**found.labels, **self.labels}}
        if self.metrics:
            keys["metrics"] = filled(self.metrics)
        if self.energy:
            keys["energy"] = replace(self.energy, source=filled(self.energy.source))
        name = f"{self.group}/{found.name}"
        return TargetConfig(url=filled(self.url), name=name, group=self.group, **keys)
