"""Finding each pod's dcgm-exporter in a real control plane, with the chart's rights."""

import json

import pytest

from tests.e2e.deploy.cluster import Cluster
from tests.helpers import cli
from tests.scripted import Answer, ScriptedServer
from tests.test_energy import dcgm


def add_pod(cluster, name, namespace, labels, node, **spec):
    cluster.apply("Pod", name, namespace, labels, spec=spec)
    ready = [{"type": "Ready", "status": "True"}]
    addresses = {"podIP": "127.0.0.1", "podIPs": [{"ip": "127.0.0.1"}]}
    addresses |= {"hostIP": node, "hostIPs": [{"ip": node}]}
    cluster.set_status(name, namespace, phase="Running", conditions=ready, **addresses)


def container(name, port):
    return {"name": name, "image": name, "ports": [{"name": name, "containerPort": port}]}


@pytest.mark.parametrize(
    ("namespace", "labels", "keys"),
    [
        ("gpu-operator", {"app": "nvidia-dcgm-exporter"}, {}),
        ("gpus", {"app.kubernetes.io/name": "dcgm-exporter"}, {"dcgm_exporter": "gpus"}),
    ],
    ids=["the GPU operator", "the exporter's chart"],
)
async def test_each_pod_gets_its_own_gpus_from_its_own_node(tmp_path, namespace, labels, keys):
    async with (
        Cluster(tmp_path).running() as cluster,
        ScriptedServer() as server,
        ScriptedServer() as first,
        ScriptedServer() as second,
    ):
        cluster.kubectl("create", "namespace", namespace)
        cluster.attempt("create", "serviceaccount", "default", "--namespace", namespace)
        nodes = {"127.0.0.2": (first, "ab"), "127.0.0.3": (second, "c")}
        for node, (exporter, pods) in nodes.items():
            metrics = [container("metrics", exporter.port)]
            add_pod(cluster, f"exporter-{pods}", namespace, labels, node, containers=metrics)
            text = dcgm(1, f"GPU-free-{pods}")
            for name in pods:
                text += dcgm(1, f"GPU-{name}", more=f',namespace="serving",pod="{name}"')
                sidecar = container("http", server.port) | {"restartPolicy": "Always"}
                spec = {"containers": [container("engine", 1)], "initContainers": [sidecar]}
                add_pod(cluster, name, "serving", {"app": "llm"}, node, **spec)
            exporter.pages["/metrics"] = Answer(text.encode())

        source = {"selector": "app=llm", "namespace": "serving", **keys}
        config = {"discovery": [{"group": "g", "kubernetes": source, "energy": "dcgm-exporter"}]}
        cluster.install("canary", config=config)
        (tmp_path / "token").write_text(cluster.kubectl("create", "token", "benchd-canary"))
        source |= {
            "api": cluster.url,
            "auth": {"token_file": "token"},
            "tls": {"ca_file": "ca.pem"},
        }
        (tmp_path / "benchd.yaml").write_text(json.dumps(config))
        status, output = await cli("check", tmp_path / "benchd.yaml")
    assert status == 0, output
    energy = [line.strip() for line in output.splitlines() if "energy" in line]
    assert energy == ["energy: GPU-a", "energy: GPU-b", "energy: GPU-c"]
