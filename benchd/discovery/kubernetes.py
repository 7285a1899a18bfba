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

ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
TIMEOUT = 10.0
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
    """No I/O. Raises UserError."""
    try:
        check_json(page)
        pods = msgspec.json.decode(page, type=_PodList).items or []
    except OverLimit as error:
        raise UserError(f"its list of pods {error}") from None
    except DECODE_ERRORS as error:
        raise UserError(f"its answer is not a list of pods: {error}") from None
    found, problem = [], None
    for pod in filter(_is_serving, pods):
        name, status = pod.metadata.name, pod.status
        if number := _port_of(pod, port):
            node = _bracketed(status.host_ip) or None
            found.append(DiscoveredTarget(name, f"{_bracketed(status.pod_ip)}:{number}", node))
        else:
            problem = f"the pod {name} declares no port {port or 'at all'}; set port to a number"
    return Listing(found, problem)


def _is_serving(pod: _Pod) -> bool:
    """As a Service sees it. A pod that loads its model or is on its way out would only fail."""
    ready = _Condition("Ready", "True") in pod.status.conditions
    return ready and bool(pod.status.pod_ip) and pod.metadata.deletion_timestamp is None


def _port_of(pod: _Pod, asked: str | None) -> int | None:
    if asked and asked.isdigit():
        return int(asked)
    ports = [port for each in pod.spec.containers for port in each.ports if port.protocol == "TCP"]
    named = [port for port in ports if port.name == (asked or "http")]
    return next((port.container_port for port in (named if asked else named or ports)), None)


def _bracketed(ip: str) -> str:
    return f"[{ip}]" if ":" in ip else ip


class Pods:
    def __init__(self, config: Kubernetes) -> None:
        self._config = config

    async def list(self) -> Listing:
        """Raises UserError."""
        endpoint, namespace = await read_in_thread(self._access)
        # Version 0 comes from the API server's cache, and so costs etcd nothing.
        query = f"labelSelector={quote(self._config.selector)}&resourceVersion=0"
        path = f"/api/v1/namespaces/{quote(namespace)}/pods?{query}"
        try:
            async with asyncio.timeout(TIMEOUT):
                page = await HttpClient(endpoint).fetch(path, limit=MAX_LIST_BYTES)
        except TimeoutError:
            raise UserError(f"the Kubernetes API gave no answer within {TIMEOUT:g} s") from None
        except (Failure, OutOfResources) as error:
            raise UserError(f"the Kubernetes API: {endpoint.printable(str(error))}") from None
        if page.status != 200:
            words = endpoint.printable(error_text(bytes(page.body)))
            raise UserError(f"the Kubernetes API answers HTTP {page.status}: {words}")
        return await read_in_thread(lambda: ready_pods(page.body, self._config.port))

    def _access(self) -> tuple[Endpoint, str]:
        """Read each time: Kubernetes replaces a pod's token within the hour."""
        config = self._config
        url, auth, tls = config.api, config.auth, config.tls
        if url is None:  # the pod's own token goes to its own cluster, and nowhere else
            if not (host := os.environ.get("KUBERNETES_SERVICE_HOST")):
                raise UserError("benchd is not in a cluster; set kubernetes.api and its auth")
            url = f"https://{_bracketed(host)}:{os.environ.get('KUBERNETES_SERVICE_PORT', 443)}"
            auth, tls = Auth(token_file=ACCOUNT / "token"), TlsConfig(ca_file=ACCOUNT / "ca.crt")
        endpoint = endpoint_of(TargetConfig(url=url, name="the Kubernetes API", auth=auth, tls=tls))
        return endpoint, config.namespace or read_secret(None, ACCOUNT / "namespace")
