"""A group whose targets are found while benchd runs, and how each is made from its template."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, NamedTuple

from msgspec.structs import force_setattr, replace

from benchd.config.keys import Key, ListForm, Seconds
from benchd.config.section import Invalid, Section, check_name
from benchd.config.target import (
    DCGM_EXPORTER,
    PLACEHOLDER,
    Auth,
    EnergyConfig,
    TargetConfig,
    Template,
    TlsConfig,
)
from benchd.config.url import parse_url

# Nothing but a host and a port, so that a source can add neither a login nor a path.
_ADDRESS = re.compile(r"([A-Za-z0-9_.-]{1,253}|\[[0-9A-Fa-f:.]{2,45}\])(:[0-9]{1,5})?")
_NAMESPACE = re.compile(r"[a-z0-9-]{1,63}")


class DiscoveredTarget(NamedTuple):
    """One server that a discovery source lists."""

    name: str
    address: str
    node: str | None = None  # the host that a pod runs on
    labels: Mapping[str, str] = {}
    namespace: str = ""  # of a pod
    exporter: str | None = None  # the address of the dcgm-exporter on a pod's node


class Listing(NamedTuple):
    """All that a discovery source lists at one moment."""

    found: list[DiscoveredTarget]
    problem: str | None  # with a part of the source


class DcgmExporter(Section, frozen=True):
    """Where the pods of dcgm-exporter are."""

    namespace: Annotated[str, Key("The exporter's namespace.")] = "gpu-operator"
    selector: Annotated[
        str | None,
        Key("A label selector. Default: the labels of the GPU operator or the exporter's chart."),
    ] = None

    @staticmethod
    def short_key(text: str) -> str:
        return "namespace"

    def __post_init__(self) -> None:
        self.require(
            _NAMESPACE.fullmatch(self.namespace), "namespace", "must be the name of one namespace"
        )
        self.require(
            self.selector is None or self.selector.strip(), "selector", "must name a label"
        )


class Kubernetes(Section, frozen=True):
    """Discovery of the ready pods that match a label selector."""

    selector: Annotated[str, Key("A label selector, such as app=vllm.")]
    namespace: Annotated[
        str | None, Key("The pods' namespace. Default: the one that benchd runs in.")
    ] = None
    port: Annotated[
        str | None,
        Key(
            "The number or name of the pods' port. Default: the port named http, or else the first."
        ),
    ] = None
    api: Annotated[
        str | None, Key("The URL of the Kubernetes API, when benchd runs outside the cluster.")
    ] = None
    auth: Annotated[Auth, Key("The credentials for `api`.")] = Auth()
    tls: Annotated[TlsConfig, Key("The certificates for `api`.")] = TlsConfig()
    dcgm_exporter: Annotated[
        DcgmExporter | None,
        Key("Where to look for `energy: dcgm-exporter`. Default: the GPU operator's namespace."),
    ] = None

    def __post_init__(self) -> None:
        self.require(self.selector.strip(), "selector", "must name a label, such as app=vllm")
        self.require(
            self.namespace is None or _NAMESPACE.fullmatch(self.namespace),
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
    """Discovery from files in the format of Prometheus's `file_sd_configs`."""

    files: Annotated[
        tuple[Path, ...],
        ListForm.ONE_OR_MANY,
        Key("The JSON or YAML files. The last part of each path may be a pattern."),
    ]
    match: Annotated[dict[str, str], Key("Take only the entries that have these labels.")] = {}

    @staticmethod
    def short_key(text: str) -> str:
        return "files"

    def __post_init__(self) -> None:
        self.require(self.files, "files", "cannot be empty")
        for path in self.files:
            self.require(
                path.suffix.lower() in (".json", ".yaml", ".yml"),
                "files",
                "must end in .json, .yaml or .yml",
            )


class GroupConfig(Template, frozen=True, kw_only=True):
    """A group of replicas: where they are discovered, and the template for each one's target."""

    group: Annotated[str, Key("The group's name, which is the `group` label.")]
    kubernetes: Annotated[Kubernetes | None, Key("Discover Kubernetes pods.")] = None
    file_sd: Annotated[FileSd | None, Key("Discover the targets in Prometheus file_sd files.")] = (
        None
    )
    url: Annotated[str, Key("Each target's URL, with {address} or {host} as its host.")] = (
        "http://{address}"
    )
    refresh: Annotated[Seconds, Key("How often the source is read.")] = Seconds(10.0)
    max_targets: Annotated[int, Key("A source that lists more targets than this is refused.")] = 250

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
        self._settle_exporter()
        self.example()

    def _settle_exporter(self) -> None:
        """Afterwards, `kubernetes.dcgm_exporter` is set exactly if exporters are to be found."""
        wanted = self.energy is not None and self.energy.source == DCGM_EXPORTER
        if self.kubernetes is None:
            self.require(not wanted, "energy", f"can be {DCGM_EXPORTER} only with kubernetes")
        elif self.kubernetes.dcgm_exporter:
            self.require(wanted, "kubernetes", f"has dcgm_exporter without energy: {DCGM_EXPORTER}")
        elif wanted:
            force_setattr(
                self, "kubernetes", replace(self.kubernetes, dcgm_exporter=DcgmExporter())
            )

    def example(self) -> TargetConfig:
        """What every target of the group is like, to be checked before any is found."""
        found = DiscoveredTarget("example", "host.invalid:8000", "node.invalid")
        return self.target(found._replace(exporter="exporter.invalid:9400"))

    def target(self, found: DiscoveredTarget) -> TargetConfig:
        """Raises ValueError."""
        address, node = _ADDRESS.fullmatch(found.address), _ADDRESS.fullmatch(found.node or "none")
        if not (address and node and _ADDRESS.fullmatch(found.exporter or "none")):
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
            keys["energy"] = _energy_of(
                found, replace(self.energy, source=filled(self.energy.source))
            )
        name = f"{self.group}/{found.name}"
        return TargetConfig(url=filled(self.url), name=name, group=self.group, **keys)


def _energy_of(found: DiscoveredTarget, energy: EnergyConfig) -> EnergyConfig | None:
    if found.namespace:
        energy = replace(energy, pod=f"{found.namespace}/{found.name}")
    if energy.source != DCGM_EXPORTER:
        return energy
    return replace(energy, source=f"http://{found.exporter}/metrics") if found.exporter else None
