"""The pods that a label selects and that are ready for requests, and their nodes' GPU exporters."""

import asyncio
import contextlib
import functools
import os
from pathlib import Path
from urllib.parse import quote

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from benchd.backends.error_messages import error_text
from benchd.config.discovery import DcgmExporter, DiscoveredTarget, Kubernetes, Listing
from benchd.config.target import Auth, TargetConfig, TlsConfig
from benchd.core.clock import SYSTEM_CLOCK, Clock
from benchd.core.errors import UserError
from benchd.core.json_limits import DECODE_ERRORS, OverLimit, check_json
from benchd.core.tasks import read_in_thread
from benchd.transport.credentials import KEEP_SECRET_FOR, endpoint_of, read_secret
from benchd.transport.endpoint import Endpoint
from benchd.transport.failure import Failure, OutOfResources
from benchd.transport.http import HttpClient

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
TIMEOUT = 10.0  # seconds
MAX_LIST_BYTES = 64 << 20
# The labels of dcgm-exporter's pods under the GPU operator, and under the exporter's own chart.
EXPORTER_SELECTORS = ("app=nvidia-dcgm-exporter", "app.kubernetes.io/name=dcgm-exporter")
EXPORTER_PORT_NAME, EXPORTER_PORT = "metrics", 9400


class _Refused(UserError):
    """The API does not accept the token."""


class _Port(Struct, rename="camel"):
    container_port: int
    name: str = ""
    protocol: str = "TCP"


class _Container(Struct, rename="camel"):
    ports: list[_Port] = []
    restart_policy: str = ""


class _Spec(Struct, rename="camel"):
    containers: list[_Container] = []
    init_containers: list[_Container] = []


class _Metadata(Struct, rename="camel"):
    name: str
    namespace: str = ""
    deletion_timestamp: str | None = None


class _Condition(Struct):
    type: str
    status: str


class _Status(Struct, rename={"pod_ip": "podIP", "host_ip": "hostIP"}):
    pod_ip: str = ""
    host_ip: str = ""
    conditions: list[_Condition] = []


class _Pod(Struct):
    metadata: _Metadata
    spec: _Spec = field(default_factory=_Spec)
    status: _Status = field(default_factory=_Status)


class _PodList(Struct):
    items: list[_Pod] | None


def _pods_in(page: bytes | bytearray) -> list[_Pod]:
    try:
        check_json(page)
        return msgspec.json.decode(page, type=_PodList).items or []
    except OverLimit as error:
        raise UserError(f"the Kubernetes API's list of pods {error}") from None
    except DECODE_ERRORS as error:
        raise UserError(f"the Kubernetes API's response is not a list of pods: {error}") from None


def ready_pods(page: bytes | bytearray, port: str | None) -> Listing:
    """Parses the API's list of pods. Raises UserError."""
    found, problem = [], None
    for pod in filter(_is_serving, _pods_in(page)):
        name, status = pod.metadata.name, pod.status
        if number := _port_of(pod, port):
            node = _bracketed(status.host_ip) or None
            address = f"{_bracketed(status.pod_ip)}:{number}"
            found.append(DiscoveredTarget(name, address, node, namespace=pod.metadata.namespace))
        else:
            missing = f"no port named {port}" if port else "no TCP port"
            problem = f"pod {name} declares {missing}; set kubernetes.port to a port number"
    return Listing(found, problem)


def exporters_by_node(page: bytes | bytearray) -> dict[str, str]:
    """The address of the exporter on each node. Raises UserError."""
    # An exporter answers long before it is called ready, so readiness only breaks a tie.
    return {
        _bracketed(pod.status.host_ip): (
            f"{_bracketed(pod.status.pod_ip)}:{_port_of(pod, EXPORTER_PORT_NAME) or EXPORTER_PORT}"
        )
        for pod in sorted(_pods_in(page), key=_is_serving)
        if pod.status.pod_ip and pod.metadata.deletion_timestamp is None
    }


def _is_serving(pod: _Pod) -> bool:
    """As a Service sees it. A pod that loads its model or is on its way out would only fail."""
    ready = _Condition("Ready", "True") in pod.status.conditions
    return ready and bool(pod.status.pod_ip) and pod.metadata.deletion_timestamp is None


def _port_of(pod: _Pod, wanted: str | None) -> int | None:
    if wanted and wanted.isdigit():
        return int(wanted)
    ports = _tcp_ports(pod.spec.containers)
    # A Service finds a name on a sidecar too. A sidecar's first port is seldom the server's.
    sidecars = [each for each in pod.spec.init_containers if each.restart_policy == "Always"]
    named = [port for port in ports + _tcp_ports(sidecars) if port.name == (wanted or "http")]
    if named:
        return named[0].container_port
    return ports[0].container_port if ports and not wanted else None


def _tcp_ports(containers: list[_Container]) -> list[_Port]:
    return [port for each in containers for port in each.ports if port.protocol == "TCP"]


def _bracketed(ip: str) -> str:
    return f"[{ip}]" if ":" in ip else ip


class Pods:
    """Lists pods through the Kubernetes API. `service_account` holds the pod's own credentials."""

    def __init__(
        self, config: Kubernetes, service_account: Path, clock: Clock = SYSTEM_CLOCK
    ) -> None:
        self._config, self._service_account, self._clock = config, service_account, clock
        self._working: tuple[Endpoint, float] | None = None  # and when it last was the newest
        self._exporters: dict[str | None, str] = {}  # by node

    async def list(self) -> Listing:
        """Raises UserError."""
        endpoint, namespace = await read_in_thread(self._endpoint_and_namespace)
        endpoint, page = await self._fetch_pods(endpoint, namespace)
        listing = await read_in_thread(lambda: ready_pods(page, self._config.port))
        if exporter := self._config.dcgm_exporter:
            return await self._with_exporters(listing, endpoint, exporter)
        return listing

    async def _fetch_pods(
        self, newest: Endpoint, namespace: str
    ) -> tuple[Endpoint, bytes | bytearray]:
        """A new token may be for another `api` that is about to be configured. So the one that
        works is kept for KEEP_SECRET_FOR seconds, unless it is refused."""
        now, selector = self._clock.monotonic(), self._config.selector
        if self._config.api and self._working:
            working, since = self._working
            if working.headers != newest.headers and now - since < KEEP_SECRET_FOR:
                kept = replace(working, security=newest.security)
                with contextlib.suppress(_Refused):
                    return kept, await self._fetch(kept, namespace, selector)
        page = await self._fetch(newest, namespace, selector)
        self._working = newest, now
        return newest, page

    async def _with_exporters(
        self, listing: Listing, endpoint: Endpoint, config: DcgmExporter
    ) -> Listing:
        """Never fails: the pods must be probed whether or not their energy can be read."""
        nodes, problem = {each.node for each in listing.found}, None
        try:
            listed = await self._list_exporters(endpoint, config) if nodes else {}
        except UserError as error:
            listed, problem = {}, f"cannot list dcgm-exporter's pods: {error}"
        # A node keeps its last exporter until it has another. Meanwhile it is a source that fails.
        self._exporters = {
            node: address
            for node in nodes
            if (address := listed.get(node or "") or self._exporters.get(node))
        }
        found = [each._replace(exporter=self._exporters.get(each.node)) for each in listing.found]
        if not problem and (alone := [each.name for each in found if not each.exporter]):
            problem = (
                f"the namespace {config.namespace} has no dcgm-exporter on the node of pod "
                f"{alone[0]}; set kubernetes.dcgm_exporter to the exporter's namespace"
            )
        return Listing(found, listing.problem or problem)

    async def _list_exporters(self, endpoint: Endpoint, config: DcgmExporter) -> dict[str, str]:
        for selector in (config.selector,) if config.selector else EXPORTER_SELECTORS:
            page = await self._fetch(endpoint, config.namespace, selector)
            if exporters := await read_in_thread(functools.partial(exporters_by_node, page)):
                return exporters
        return {}

    async def _fetch(self, endpoint: Endpoint, namespace: str, selector: str) -> bytes | bytearray:
        # Version 0 comes from the API server's cache, and so costs etcd nothing.
        query = f"labelSelector={quote(selector)}&resourceVersion=0"
        path = f"/api/v1/namespaces/{quote(namespace)}/pods?{query}"
        try:
            async with asyncio.timeout(TIMEOUT):
                page = await HttpClient(endpoint).fetch(path, limit=MAX_LIST_BYTES)
        except TimeoutError:
            raise UserError(f"the Kubernetes API did not respond within {TIMEOUT:g} s") from None
        except (Failure, OutOfResources) as error:
            reason = endpoint.printable(str(error))
            raise UserError(f"cannot reach the Kubernetes API: {reason}") from None
        if page.status != 200:
            message = endpoint.printable(error_text(bytes(page.body)))
            kind = _Refused if page.status in (401, 403) else UserError
            raise kind(f"the Kubernetes API returned HTTP {page.status}: {message}")
        return page.body

    def _endpoint_and_namespace(self) -> tuple[Endpoint, str]:
        """Read each time: Kubernetes replaces a pod's token within the hour."""
        config = self._config
        url, auth, tls = config.api, config.auth, config.tls
        if url is None:  # the pod's own token goes to its own cluster, and nowhere else
            if not (host := os.environ.get("KUBERNETES_SERVICE_HOST")):
                raise UserError(
                    "benchd is not running in a Kubernetes cluster; "
                    "set kubernetes.api and kubernetes.auth"
                )
            url = f"https://{_bracketed(host)}:{os.environ.get('KUBERNETES_SERVICE_PORT', 443)}"
            auth = Auth(token_file=self._service_account / "token")
            tls = TlsConfig(ca_file=self._service_account / "ca.crt")
        endpoint = endpoint_of(TargetConfig(url=url, name="the Kubernetes API", auth=auth, tls=tls))
        return endpoint, config.namespace or read_secret(None, self._service_account / "namespace")
