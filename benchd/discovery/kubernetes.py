"""The pods that a label selects and that are ready for requests."""

import asyncio
import os
from pathlib import Path
from urllib.parse import quote

import msgspec
from msgspec import Struct, field

from benchd.backends.reply import error_text
from benchd.config.discovery import DiscoveredTarget, Kubernetes, Listing
from benchd.config.target import Auth, TargetConfig, TlsConfig
from benchd.core.errors import UserError
from benchd.core.json_limits import DECODE_ERRORS, OverLimit, check_json
from benchd.core.tasks import read_in_thread
from benchd.transport.credentials import endpoint_of, read_secret
from benchd.transport.endpoint import Endpoint
from benchd.transport.failure import Failure, OutOfResources
from benchd.transport.http import HttpClient

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
TIMEOUT = 10.0  # seconds
MAX_LIST_BYTES = 64 << 20


class _Port(Struct, rename="camel"):
    container_port: int
    name: str = ""
    protocol: str = "TCP"


class _Container(Struct):
    ports: list[_Port] = []


class _Spec(Struct, rename="camel"):
    containers: list[_Container] = []


class _Metadata(Struct, rename="camel"):
    name: str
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


def ready_pods(page: bytes | bytearray, port: str | None) -> Listing:
    """Parses the API's list of pods. Raises UserError."""
    try:
        check_json(page)
        pods = msgspec.json.decode(page, type=_PodList).items or []
    except OverLimit as error:
        raise UserError(f"the Kubernetes API's list of pods {error}") from None
    except DECODE_ERRORS as error:
        raise UserError(f"the Kubernetes API's response is not a list of pods: {error}") from None
    found, problem = [], None
    for pod in filter(_is_serving, pods):
        name, status = pod.metadata.name, pod.status
        if number := _port_of(pod, port):
            node = _bracketed(status.host_ip) or None
            found.append(DiscoveredTarget(name, f"{_bracketed(status.pod_ip)}:{number}", node))
        else:
            missing = f"no port named {port}" if port else "no TCP port"
            problem = f"pod {name} declares {missing}; set kubernetes.port to a port number"
    return Listing(found, problem)


def _is_serving(pod: _Pod) -> bool:
    """As a Service sees it. A pod that loads its model or is on its way out would only fail."""
    ready = _Condition("Ready", "True") in pod.status.conditions
    return ready and bool(pod.status.pod_ip) and pod.metadata.deletion_timestamp is None


def _port_of(pod: _Pod, wanted: str | None) -> int | None:
    if wanted and wanted.isdigit():
        return int(wanted)
    ports = [port for each in pod.spec.containers for port in each.ports if port.protocol == "TCP"]
    named = [port for port in ports if port.name == (wanted or "http")]
    if named:
        return named[0].container_port
    return ports[0].container_port if ports and not wanted else None


def _bracketed(ip: str) -> str:
    return f"[{ip}]" if ":" in ip else ip


class Pods:
    """Lists pods through the Kubernetes API. `service_account` holds the pod's own credentials."""

    def __init__(self, config: Kubernetes, service_account: Path) -> None:
        self._config, self._service_account = config, service_account

    async def list(self) -> Listing:
        """Raises UserError."""
        endpoint, namespace = await read_in_thread(self._endpoint_and_namespace)
        # Version 0 comes from the API server's cache, and so costs etcd nothing.
        query = f"labelSelector={quote(self._config.selector)}&resourceVersion=0"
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
            raise UserError(f"the Kubernetes API returned HTTP {page.status}: {message}")
        return await read_in_thread(lambda: ready_pods(page.body, self._config.port))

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
