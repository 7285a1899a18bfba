"""The chart in a real control plane, whose pods run from the real image."""

import contextlib
import json

import pytest
from aiohttp import web

from benchd.simulator.engine import Settings, SimulatedEngine
from benchd.simulator.server import application
from benchd.transport.listener import serving
from tests.e2e.deploy.cluster import NAMESPACE, Cluster, Node
from tests.e2e.deploy.tools import inside
from tests.helpers import cli, eventually, free_port, get, total

PROBES = [{"interval": "500ms", "output_tokens": 2}]


@pytest.fixture
async def cluster(tmp_path):
    async with Cluster(tmp_path).running() as running:
        yield running


@pytest.fixture
def node(cluster, docker):
    return Node(cluster, docker)


@contextlib.asynccontextmanager
async def model_server(revoked=()):
    """Yields its port, and the path and headers of each request that it has had."""
    seen = []

    @web.middleware
    async def note(request, handler):
        seen.append((request.path, dict(request.headers)))
        if request.headers.get("Authorization") in revoked:
            raise web.HTTPUnauthorized
        return await handler(request)

    app = application(SimulatedEngine(Settings(slots=16)))
    app.middlewares.append(note)
    async with serving(app, "127.0.0.1", 0) as address:
        yield address.port, seen


def set_ready(cluster, pod, ready):
    conditions = [{"type": "Ready", "status": str(ready)}]
    address = {"podIP": "127.0.0.1", "podIPs": [{"ip": "127.0.0.1"}]}
    cluster.set_status(pod, "serving", phase="Running", conditions=conditions, **address)


def add_pod(cluster, name, app, port):
    container = {"name": "llm", "image": "llm", "ports": [{"name": "api", "containerPort": port}]}
    spec = {"containers": [container], "nodeName": "gpu"}  # on a node, it takes time to end
    cluster.apply("Pod", name, "serving", {"app": app}, spec=spec)
    set_ready(cluster, name, True)


def group(name, **more):
    source = {"selector": f"app={name}", "namespace": "serving", "port": "api"}
    return {"group": name, "kubernetes": source, "refresh": "1s", "probes": PROBES, **more}


class Daemon:
    def __init__(self, node, pod, scheme="http", **access):
        address = f"127.0.0.1:{free_port()}"
        self.url, self.access = f"{scheme}://{address}", access
        self.container = node.start(pod, f"--listen={address}")

    async def value(self, name, **labels):
        status, page = await get(f"{self.url}/metrics", **self.access)
        return total(page, name, **labels) if status == 200 else None

    async def served(self, target):
        return await self.value("benchd_requests_total", target=target, outcome="ok")

    async def targets(self):
        status, page = await get(f"{self.url}/api/status", **self.access)
        assert status == 200
        return {probe["target"] for probe in json.loads(page)["probes"]}

    async def comes_to_watch(self, *names):
        async def watches():
            found = await self.targets()
            return found == set(names) and all([await self.served(name) for name in names])

        await eventually(watches)


def rights(cluster, token, namespace):
    asked = "auth", "can-i", "--list", "--no-headers", "--namespace", namespace, "--token", token
    return {" ".join(line.split()) for line in cluster.kubectl(*asked).splitlines()}


async def test_a_daemon_follows_pods_and_its_files_with_least_rights(cluster, node):
    issued = cluster.ca.issue_cert("127.0.0.1")
    pems = {"tls.crt": issued.cert_chain_pems[0], "tls.key": issued.private_key_pem}
    cluster.apply("Secret", "tls", stringData={k: v.bytes().decode() for k, v in pems.items()})
    cluster.apply("Secret", "web", stringData={"password": "open sesame"})
    cluster.apply("Secret", "llm", stringData={"token": "first key"})
    values = {"web": {"tlsSecret": "tls", "passwordSecret": "web"}, "secrets": ["llm"]}
    values["flags"] = ["--records=/var/lib/benchd/records.jsonl", "--records-limit=512MiB"]
    values["dashboards"] = {"enabled": True}
    groups = [group("open"), group("locked", auth={"token_file": "/secrets/llm/token"})]
    cluster.install("canary", config={"discovery": groups}, **values)
    [pod] = await cluster.pods(1)
    [claim] = cluster.list("persistentvolumeclaims")
    assert claim["metadata"]["name"] == "state-benchd-canary-0"
    refused = cluster.attempt("run", "root", "--image=any", "--dry-run=server")
    assert "violates PodSecurity" in refused.stderr

    login = {"Authorization": "Bearer open sesame"}
    daemon = Daemon(node, pod, "https", ssl=cluster.trust(), headers=login)
    await eventually(lambda: daemon.value("benchd_discovery_up", group="open"))
    for kind in ("startupProbe", "livenessProbe", "readinessProbe"):
        probe = pod["spec"]["containers"][0][kind]["httpGet"]
        url = daemon.url.replace("https", probe["scheme"].lower()) + probe["path"]
        assert (await get(url, ssl=cluster.trust()))[0] == 200
    assert (await get(f"{daemon.url}/metrics", ssl=cluster.trust()))[0] == 401

    tokens = [token] = node.tokens()
    nobody = cluster.kubectl("create", "token", "default").strip()
    for namespace, more in {"serving": {"pods [] [] [list]"}, NAMESPACE: set()}.items():
        assert rights(cluster, token, namespace) == rights(cluster, nobody, namespace) | more

    revoked = set()
    async with model_server() as (port, seen), model_server(revoked) as (locked_port, seen_locked):
        for name, app in {"a": "open", "b": "open", "c": "other"}.items():
            add_pod(cluster, name, app, port)
        add_pod(cluster, "d", "locked", locked_port)
        await daemon.comes_to_watch("open/a", "open/b", "locked/d")
        set_ready(cluster, "a", False)
        await daemon.comes_to_watch("open/b", "locked/d")
        set_ready(cluster, "a", True)
        cluster.kubectl("delete", "pod", "b", "--namespace=serving", "--wait=false")
        await daemon.comes_to_watch("open/a", "locked/d")
        assert cluster.get("pod", "b", "--namespace=serving")["metadata"]["deletionTimestamp"]
        assert await daemon.served("open/b") is None

        # New values and a new key reach the same process, and the pod's template stays as it is.
        before = await daemon.served("open/a")
        cluster.apply("Secret", "llm", stringData={"token": "second key"})
        cluster.install("canary", config={"discovery": [*groups, group("other")]}, **values)
        assert cluster.get("statefulset", "benchd-canary")["metadata"]["generation"] == 1
        node.refresh()
        tokens = tokens + node.tokens()
        await daemon.comes_to_watch("open/a", "other/c", "locked/d")
        assert await daemon.served("open/a") >= before
        revoked.add("Bearer first key")  # until then, the daemon keeps the key that works
        await eventually(lambda: seen_locked[-1][1].get("Authorization") == "Bearer second key")
        assert await daemon.value("benchd_requests_total", outcome="rejected") == 0

        async def goes_on_without_the_api():
            up = await daemon.value("benchd_discovery_up")
            return up == 0 and await daemon.served("open/a") > before + 3

        cluster.api.kill()
        cluster.api.wait()
        before = await daemon.served("open/a")
        await eventually(goes_on_without_the_api)
        assert await daemon.targets() == {"open/a", "other/c", "locked/d"}
        async with cluster.api_server():
            set_ready(cluster, "c", False)
            await daemon.comes_to_watch("open/a", "locked/d")

        for order in (["pause", "--for=30m"], ["resume"]):
            inside(daemon.container, "benchd", *order)
    assert {headers.get("Authorization") for _, headers in seen} == {None}
    keys = {headers.get("Authorization") for _, headers in seen_locked}
    assert keys == {"Bearer first key", "Bearer second key"}
    assert not [token for token in tokens if token in repr(seen + seen_locked)]


async def test_shards_share_the_groups_and_a_job_splits_a_run(cluster, node, tmp_path):
    async with model_server() as (port, _):
        url = f"http://127.0.0.1:{port}"
        targets = [
            {"name": f"{name}{replica}", "group": name, "url": url, "probes": PROBES}
            for name in "abcdef"
            for replica in (1, 2)
        ]
        cluster.install("canary", shards=2, config={"targets": targets})
        daemons = [Daemon(node, pod) for pod in await cluster.pods(2)]
        first, second = [await eventually(daemon.targets) for daemon in daemons]
        assert sorted([*first, *second]) == [target["name"] for target in targets]
        assert not {name[0] for name in first} & {name[0] for name in second}
        assert node.tokens() == []
        for daemon in daemons:
            daemon.container.kill()

    async with model_server() as (port, _):
        flags = ["--rate=30", "--requests=31", "--output-tokens=3"]
        job = {"url": f"http://127.0.0.1:{port}", "flags": flags, "parts": 3}
        cluster.install("big", job=job | {"startDelaySeconds": 5})
        pods = [pod for pod in await cluster.pods(5) if "job-name" in pod["metadata"]["labels"]]
        parts = [node.start(pod) for pod in pods]
        await eventually(lambda: not node.docker.containers.list(), patience=120)
    files = [tmp_path / f"part-{index}.json" for index in range(3)]
    for part, file in zip(parts, files, strict=True):
        assert part.wait()["StatusCode"] == 0
        [line] = [line for line in part.logs().splitlines() if line.startswith(b"{")]
        file.write_bytes(line)
    status, output = await cli("report", *files, "--json", tmp_path / "whole.json")
    assert status == 0, output
    [whole] = json.loads((tmp_path / "whole.json").read_text())["runs"]
    assert (whole["requests"]["ok"], whole["output_tokens"]) == (31, 93)
    assert (
        f"--start-at={whole['split']['start_at']:.0f}" in pods[0]["spec"]["containers"][0]["args"]
    )
    assert (await cli("report", *files[:2]))[0] == 2

    # A part that fails is not run again, and the others are left to finish.
    cluster.set_status(pods[0]["metadata"]["name"], phase="Failed")
    await eventually(lambda: cluster.list("jobs")[0]["status"].get("failedIndexes") == "0")
    assert cluster.list("jobs")[0]["status"]["active"] == 2 and len(cluster.list("pods")) == 5
