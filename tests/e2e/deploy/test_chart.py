"""The chart, as Helm renders it."""

import json
import re

import pytest
import yaml

import benchd
from tests.e2e.deploy.tools import CHART, ROOT, attempt, run
from tests.e2e.parts import RIG
from tests.helpers import cli

LEAST = {"image": "benchd:1", "config": {"targets": [{"url": "http://127.0.0.1:8000"}]}}
MOST = LEAST | {
    "shards": 3,
    "web": {"tlsSecret": "certificate", "passwordSecret": "password"},
    "persistence": {"storageClass": "fast"},
    "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
    "prometheusRule": {"enabled": True, "runbookPrefix": "https://git.example/"},
    "dashboards": {"enabled": True},
    "job": {"url": "http://llm:8000", "flags": ["--rate=5"]},
    "env": [{"name": "OTEL_EXPORTER_OTLP_ENDPOINT", "value": "http://collector:4317"}],
    "secrets": ["llm.key"],
    "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}],
    "volumeMounts": [{"name": "data", "mountPath": "/data"}],
    "imagePullSecrets": [{"name": "pull"}],
    "podLabels": {"team": "search"},
    "nodeSelector": {"pool": "cpu"},
    "tolerations": [{"operator": "Exists"}],
    "priorityClassName": "high",
}
# The models drop a field that they do not know, so what comes back must be what went in.
OPERATOR = """
import json, sys
from cloudcoil.models.prometheus_operator import v1
given = json.load(sys.stdin)
model = getattr(v1, given["kind"]).model_validate(given)
print(model.model_dump_json(by_alias=True, exclude_unset=True))
"""


def render(values, release="canary", chart=CHART):
    command = "helm", "template", release, chart, "--namespace=watch", "--values=-"
    return [own for own in yaml.safe_load_all(run(*command, input=json.dumps(values))) if own]


def of_kind(objects, kind):
    return [own for own in objects if own["kind"] == kind]


@pytest.mark.parametrize("values", [MOST, LEAST | {"persistence": {"enabled": False}}])
def test_linters(values, tmp_path):
    run("helm", "lint", "--strict", CHART, "--values=-", input=json.dumps(values))
    objects = render(values)
    built_in = [own for own in objects if not own["apiVersion"].startswith("monitoring")]
    (tmp_path / "all.yaml").write_text(yaml.dump_all(built_in))
    said = run("kubernetes-validate", "--strict", "-k", "1.29", tmp_path / "all.yaml")
    assert said.count("passed for resource") == len(built_in)
    for own in objects:
        if own not in built_in:
            python = RIG / "operator_schema/bin/python"
            assert json.loads(run(python, "-c", OPERATOR, input=json.dumps(own))) == own


def test_by_default_it_has_no_rights_and_no_token():
    objects = render(LEAST)
    kinds = sorted(own["kind"] for own in objects)
    assert kinds == ["ConfigMap", "Service", "ServiceAccount", "StatefulSet"]
    [daemon] = of_kind(objects, "StatefulSet")
    assert daemon["spec"]["template"]["spec"]["automountServiceAccountToken"] is False


def test_a_role_is_made_only_where_this_cluster_is_asked_for_pods():
    sources = [{}, {"namespace": "a"}, {"namespace": "a"}, {"namespace": "b", "api": "https://far"}]
    discovery = [{"kubernetes": {"port": 8000, **source}} for source in sources]
    objects = render(LEAST | {"config": {"discovery": [*discovery, {"file_sd": {"files": ["f"]}}]}})
    assert sorted(own["metadata"]["namespace"] for own in of_kind(objects, "Role")) == [
        "a",
        "watch",
    ]


@pytest.mark.parametrize(
    ("energy", "exporter", "namespaces"),
    [
        ("dcgm-exporter", None, {"gpu-operator"}),
        ({"source": "dcgm-exporter"}, "gpus", {"gpus"}),
        ("dcgm-exporter", {"namespace": "gpus"}, {"gpus"}),
        ("dcgm-exporter", {"selector": "a=b"}, {"gpu-operator"}),
        ("http://{node}:9400", None, set()),
    ],
)
def test_the_exporters_namespace_gets_a_role_if_it_is_searched(energy, exporter, namespaces):
    source = {"selector": "app=llm"} | ({"dcgm_exporter": exporter} if exporter else {})
    objects = render(LEAST | {"config": {"discovery": [{"kubernetes": source, "energy": energy}]}})
    found = {own["metadata"]["namespace"] for own in of_kind(objects, "Role")}
    assert found == {"watch"} | namespaces


@pytest.mark.parametrize(
    ("web", "url"),
    [
        ({}, "http://benchd-canary-$(SHARD).benchd-canary.watch.svc:9788"),
        ({"externalUrl": "https://ops.example/$(SHARD)"}, "https://ops.example/$(SHARD)"),
    ],
)
def test_notifications_link_to_the_pod_or_to_the_given_url(web, url):
    [daemon] = of_kind(render(LEAST | {"web": web}), "StatefulSet")
    assert (
        f"--web-external-url={url}" in daemon["spec"]["template"]["spec"]["containers"][0]["args"]
    )


def test_the_daemon_listens_on_whichever_ip_version_the_cluster_has():
    [daemon] = of_kind(render(LEAST), "StatefulSet")
    assert "--listen=:9788" in daemon["spec"]["template"]["spec"]["containers"][0]["args"]


@pytest.mark.parametrize(
    ("values", "said"),
    [
        ({"image": "benchd:1"}, "set config for the daemon, or job.url"),
        (LEAST | {"image": ""}, "set image"),
        (LEAST | {"replicas": 2}, "replicas"),
        (LEAST | {"web": {"tlsSecrets": "typo"}}, "tlsSecrets"),
        (LEAST | {"shards": 0}, "shards"),
    ],
)
def test_bad_values_are_refused(values, said):
    done = attempt("helm", "template", CHART, "--values=-", input=json.dumps(values))
    assert done.returncode and said in done.stderr


def test_names_say_benchd_differ_and_leave_room_for_a_revisions_hash():
    releases = ["benchd", "llm.prod", "x" * 52 + "a", "x" * 52 + "b", "benchd" + "x" * 47]
    names = {of_kind(render(LEAST, own), "StatefulSet")[0]["metadata"]["name"] for own in releases}
    assert len(names) == len(releases)
    assert all(re.fullmatch(r"benchd[a-z0-9-]{0,46}", name) for name in names)


def test_the_package_holds_the_repositorys_rules_and_dashboards(tmp_path):
    run("helm", "package", CHART, "--destination", tmp_path)
    objects = render(MOST, chart=tmp_path / f"benchd-{benchd.__version__}.tgz")
    boards = {
        name: json.loads(text)
        for own in objects
        if "grafana_dashboard" in own["metadata"]["labels"]
        for name, text in own["data"].items()
    }
    files = ROOT.glob("dashboards/*.json")
    assert boards == {f"benchd-{path.name}": json.loads(path.read_text()) for path in files}
    expected = []
    for name in ("recording", "alerts"):
        text = (ROOT / f"deploy/rules/{name}.yaml").read_text()
        expected += yaml.safe_load(text.replace(" docs/", " https://git.example/docs/"))["groups"]
    assert of_kind(objects, "PrometheusRule")[0]["spec"]["groups"] == expected


async def test_the_documented_values_give_a_valid_configuration(tmp_path):
    [text] = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/deployment.md").read_text(), re.S)
    [config] = of_kind(render(yaml.safe_load(text)), "ConfigMap")[:1]
    (tmp_path / "llm").mkdir()
    (tmp_path / "llm/token").write_text("secret")
    file = tmp_path / "benchd.yaml"
    file.write_text(config["data"]["benchd.yaml"].replace("/secrets/", f"{tmp_path}/"))
    status, output = await cli("check", file, "--offline")
    assert status == 0, output
