import asyncio
import json
from types import SimpleNamespace
from urllib.parse import quote

import pytest

from benchd.config.discovery import DiscoveredTarget, FileSd, GroupConfig, Kubernetes
from benchd.config.shard import Shard
from benchd.config.target import Auth
from benchd.config.yaml_reader import load_config
from benchd.core.errors import UserError
from benchd.core.files import replace_file
from benchd.daemon.state import StateDirectory
from benchd.discovery import kubernetes
from benchd.discovery.group import Group
from benchd.discovery.kubernetes import Pods
from tests.daemons import QUICK, probed
from tests.helpers import cli, eventually, read_lines
from tests.scripted import Answer, ScriptedServer, page
from tests.test_energy import dcgm

BRISK = {"refresh": "20ms", "probes": [{"interval": "20ms"}]}


def pod(name, port=8000, ready=True, ip="127.0.0.1", ports=None, **metadata):
    conditions = [{"type": "Ready", "status": str(ready), "reason": "x"}]
    return {
        "metadata": {"name": name, **metadata},
        "spec": {"containers": [{"ports": ports or [{"containerPort": port}]}]},
        "status": {"podIP": ip, "hostIP": "127.0.0.2", "conditions": conditions},
    }


def listed(*pods, port=None):
    return kubernetes.ready_pods(json.dumps({"items": pods}).encode(), port)


def write_targets(path, *addresses, **labels):
    replace_file(path, json.dumps([{"targets": addresses, "labels": labels}]).encode())


async def refreshed_group(*files, **keys):
    group = Group(
        GroupConfig(group="g", file_sd=FileSd(files=files, match=keys.pop("match", {})), **keys)
    )
    await group.refresh()
    return group


def test_only_pods_that_serve_are_targets():
    pods = pod("a"), pod("loading", ready=False), pod("new", ip=""), pod("b", ip="::1")
    found, problem = listed(*pods, pod("leaving", deletionTimestamp="2027-01-01T00:00:00Z"))
    assert found == [
        DiscoveredTarget("a", "127.0.0.1:8000", "127.0.0.2"),
        DiscoveredTarget("b", "[::1]:8000", "127.0.0.2"),
    ]
    assert problem is None


@pytest.mark.parametrize(("asked", "number"), [(None, 8000), ("grpc", 8001), ("9", 9), ("x", None)])
def test_a_pods_port(asked, number):
    ports = [{"containerPort": 8001, "name": "grpc"}, {"containerPort": 8000, "name": "http"}]
    found, problem = listed(pod("a", ports=ports), port=asked)
    assert [each.address for each in found] == ([f"127.0.0.1:{number}"] if number else [])
    assert bool(problem) is not bool(number)


@pytest.mark.parametrize(
    ("asked", "own", "number"),
    [("http", [], 80), (None, [8000], 80), ("setup", [8000], None), ("admin", [], 15000)],
)
def test_a_named_port_may_be_on_a_sidecar_but_not_on_an_init_container(asked, own, number):
    def ports(**named):
        return [{"name": name, "containerPort": port} for name, port in named.items()]

    sidecar = {"restartPolicy": "Always", "ports": ports(admin=15000, http=80)}
    spec = {
        "initContainers": [{"ports": ports(setup=1, http=2)}, sidecar],
        "containers": [{"ports": [{"containerPort": port} for port in own]}],
    }
    found, _ = listed(pod("a") | {"spec": spec}, port=asked)
    assert [each.address for each in found] == ([f"127.0.0.1:{number}"] if number else [])


def test_a_page_that_is_no_list_does_not_empty_the_group():
    with pytest.raises(UserError, match="not a list of pods"):
        kubernetes.ready_pods(b'{"kind":"Status"}', None)
    with pytest.raises(UserError, match="2,000,000 values"):
        listed({"metadata": {"name": "a"}, "spec": {"containers": [{}] * 1_100_000}})


async def test_files_in_both_formats_fill_the_template(tmp_path):
    write_targets(tmp_path / "a.json", "a:1", " [::1]:2 ", team="x", job="j", __scheme__="http")
    (tmp_path / "b.yml").write_text(
        "- targets: [b:3, a:1]\n  labels: {team: x, v: 1.10}\n- targets: [c:4]"
    )
    keys = {"url": "https://{address}/v1", "metrics": "{host}:9000", "labels": {"v": "own"}}
    group = await refreshed_group(
        tmp_path / "*.json", tmp_path / "b.yml", match={"team": "x"}, **keys
    )
    assert [(t.name, t.url, t.metrics, t.labels) for t in group.targets()] == [
        ("g/[::1]:2", "https://[::1]:2/v1", "[::1]:9000", {"team": "x", "v": "own"}),
        ("g/a:1", "https://a:1/v1", "a:9000", {"team": "x", "v": "own"}),
        ("g/b:3", "https://b:3/v1", "b:9000", {"team": "x", "v": "own"}),
    ]
    assert group.problem is None


@pytest.mark.parametrize(
    "address", ["u:hunter2@b:1", "http://b:1", "b:1/hunter2", "b:99999", "b\n:1", ""]
)
async def test_a_file_can_give_only_a_host_and_a_port(tmp_path, address):
    write_targets(tmp_path / "t.json", "a:1", address)
    group = await refreshed_group(tmp_path / "t.json")
    assert [target.name for target in group.targets()] == ["g/a:1"]
    assert "left out" in group.problem and "hunter2" not in group.problem


@pytest.mark.parametrize("text", ["", '[{"targets": ["a:1"', "{}", '[{"target": ["a:1"]}]', None])
async def test_a_file_that_goes_bad_keeps_its_targets_and_holds_up_no_other(tmp_path, text):
    bad, good = tmp_path / "bad.json", tmp_path / "good.json"
    write_targets(bad, "a:1")
    write_targets(good, "b:1")
    group = await refreshed_group(bad, good)
    bad.unlink() if text is None else bad.write_text(text)
    write_targets(good, "c:1")
    for _ in range(2):
        await group.refresh()
        assert [each.name for each in group.found] == ["a:1", "c:1"] and "bad.json" in group.problem
    bad.write_text("[]")
    await group.refresh()
    assert [each.name for each in group.found] == ["c:1"] and group.problem is None


async def test_too_many_targets_are_refused_whole(tmp_path):
    write_targets(tmp_path / "t.json", "a:1")
    group = await refreshed_group(tmp_path / "t.json")
    write_targets(tmp_path / "t.json", *(f"a:{port}" for port in range(1, 252)))
    await group.refresh()
    assert len(group.found) == 1 and "251 targets, and max_targets is 250" in group.problem


@pytest.mark.parametrize(
    ("keys", "error"),
    [
        ("", "kubernetes or file_sd is needed"),
        ("file_sd: t.txt", "must end in .json"),
        ("file_sd: t.json, url: 'http://one:8000'", "url must have {address} or {host}"),
        ("file_sd: t.json, metrics: 'http://{pod}:1'", "can hold only"),
        ("file_sd: t.json, energy: 'http://{node}:9400'", "has no {node}"),
        ("file_sd: t.json, labels: {group: x}", "reserved 'group'"),
        ("file_sd: t.json, energy: dcgm-exporter", "only with kubernetes"),
        ("kubernetes: {selector: a, dcgm_exporter: gpus}", "without energy: dcgm-exporter"),
        ("kubernetes: {selector: ''}", "selector must name a label"),
        ("kubernetes: {selector: a, namespace: '*'}", "one namespace"),
        ("kubernetes: {selector: a, api: 'https://k'}", "namespace is needed"),
        ("kubernetes: {selector: a, auth: {token_file: t}}", "applies only with api"),
    ],
)
def test_mistakes(tmp_path, keys, error):
    (tmp_path / "c.yaml").write_text(f"discovery: [{{group: g, {keys}}}]")
    with pytest.raises(UserError, match=r"c\.yaml:1: ") as refusal:
        load_config(tmp_path / "c.yaml")
    assert error in str(refusal.value)


async def test_pods_come_and_go_and_each_token_goes_to_its_own(
    daemon, server, pki, tmp_path, monkeypatch
):
    for name, text in {"token": "of-the-cluster", "namespace": "ns", "key": "of-the-model"}.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "ca.pem").rename(tmp_path / "ca.crt")
    options = {"service_account": tmp_path}
    async with (
        ScriptedServer(pki()) as api,
        ScriptedServer() as exporter,
        ScriptedServer() as other,
    ):
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
        monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(api.port))

        def publish(*names, status=200):
            pods = {"items": [pod(name, server.port) for name in names], "message": "forbidden"}
            query = "labelSelector=app%20in%20%28x%2C%20y%29&resourceVersion=0"
            api.pages[f"/api/v1/namespaces/ns/pods?{query}"] = page(pods, status)

        publish("a")
        group = {
            "group": "g",
            "kubernetes": {"selector": "app in (x, y)"},
            "auth": {"token_file": "key"},
        }
        group |= {"energy": f"http://{{host}}:{exporter.port}", **BRISK}
        async with daemon(options, discovery=[group], targets=[probed("t", other.url)]) as live:
            await live.sees("ok", target="g/a", group="g")
            (tmp_path / "token").write_text("of-the-cluster-2")
            publish(status=403)
            await live.reaches(0, "discovery_up")
            await live.sees("ok", target="g/a")
            assert "HTTP 403: forbidden" in (await live.status())["problems"][0]
            for number in range(12):
                publish(f"b{number}", f"b{number + 1}")
                await live.sees("ok", 1, target=f"g/b{number + 1}")
            assert await live.value("discovered_targets") == 2 and await live.value("discovery_up")
            publish()
            await live.reaches(0, "discovered_targets")
            assert 'target="g/' not in await live.page()
            status = await live.status()
            assert (status["state"], status["empty_groups"]) == ("silent", ["g"])
            await live.order("/api/pause", target="g")
            assert await live.value("group_paused") and not (await live.status())["empty_groups"]

    def tokens(receiver):
        return {request.headers.get("authorization") for request in receiver.received}

    assert tokens(api) == {"Bearer of-the-cluster", "Bearer of-the-cluster-2"}
    assert (tokens(server), tokens(exporter), tokens(other)) == (
        {"Bearer of-the-model"},
        {None},
        {None},
    )
    watch = StateDirectory(live.state).load().detector
    assert (list(watch.targets), len(watch.workloads)) == (["t"], 2)


async def test_a_new_sources_credentials_never_reach_the_old_ones_targets(daemon, server, tmp_path):
    write_targets(tmp_path / "old.json", f"127.0.0.1:{server.port}")
    (tmp_path / "key").write_text("for-the-new")
    async with daemon(discovery=[{"group": "g", "file_sd": "old.json", **BRISK}]) as live:
        await live.sees("ok", 10)
        await live.reload(discovery=[{"group": "g", "file_sd": "o*.json", **BRISK}])
        assert await live.value("requests_total") >= 10
        new = {"group": "g", "file_sd": "missing.json", "auth": {"token_file": "key"}, **BRISK}
        await live.reload(discovery=[new])
        await live.reaches(0, "discovery_up")
        assert await live.value("discovered_targets") == 0
        await live.reload(targets=[probed("t", server.url)])
        await live.sees("ok")
        assert 'group="g"' not in await live.page()
    assert not any("authorization" in request.headers for request in server.received)


async def test_churn_leaves_no_task_behind(daemon, server, tmp_path):
    file = tmp_path / "t.json"
    write_targets(file)
    async with daemon(discovery=[{"group": "g", "file_sd": "t.json", **BRISK}]) as live:
        await live.reaches(1, "discovery_up")
        series, tasks = len((await live.page()).splitlines()), len(asyncio.all_tasks())
        for number in range(10):
            write_targets(
                file, f"127.0.0.1:{server.port}", f"localhost:{server.port}", n=str(number)
            )
            await live.sees("ok", 1, n=str(number))
        write_targets(file)
        await live.reaches(0, "discovered_targets")
        assert len((await live.page()).splitlines()) == series
        await eventually(lambda: len(asyncio.all_tasks()) <= tasks)


async def test_each_group_has_exactly_one_shard(daemon, server, tmp_path):
    write_targets(tmp_path / "t.json")
    targets = [
        probed(f"t{n}", server.url, interval="1h") | {"group": f"g{n % 4}"} for n in range(8)
    ]
    discovery = [{"group": f"g{n}", "file_sd": "t.json"} for n in range(4)]
    taken = []
    for number in range(3):
        async with daemon(
            {"shard": Shard(number, 3)}, targets=targets, discovery=discovery
        ) as live:
            groups = {probe["group"] for probe in (await live.status())["probes"]}
            assert (await live.page()).count("benchd_paused{") == 2 * len(groups)
            assert (await live.page()).count("benchd_discovered_targets{") == len(groups)
            assert await live.value("shards", shard=str(number)) == 3
            taken += groups
    assert sorted(taken) == ["g0", "g1", "g2", "g3"]


async def test_check_looks_for_the_targets(server, tmp_path):
    (config := tmp_path / "c.yaml").write_text("discovery: [{group: g, file_sd: t.json}]")
    assert await cli("check", config, "--offline") == (0, "the group g: valid, with default\n")
    status, output = await cli("check", config)
    assert status == 1 and "g: no targets; cannot read" in output
    write_targets(tmp_path / "t.json", f"127.0.0.1:{server.port}")
    status, output = await cli("check", config)
    assert status == 0 and "g: 1 target\n" in output and "default: ok" in output


async def test_replicas_share_one_pool_of_rows(daemon, server, tmp_path):
    (tmp_path / "rows.txt").write_text("".join(f"row {n}\n" for n in range(5000)))
    write_targets(tmp_path / "t.json", f"127.0.0.1:{server.port}", f"localhost:{server.port}")
    probes = [{"interval": "20ms", "dataset": "rows.txt", "repeat": True}]
    async with daemon(discovery=[{"group": "g", "file_sd": "t.json", "probes": probes}]) as live:
        for host in ("127.0.0.1", "localhost"):
            await live.sees("ok", target=f"g/{host}:{server.port}")
    assert len({request.prompt for request in server.measured}) == len(server.measured)


async def test_a_list_that_is_put_back_after_one_that_could_not_start_is_applied(
    daemon, server, tmp_path
):
    first, second = f"127.0.0.1:{server.port}", f"localhost:{server.port}"
    write_targets(file := tmp_path / "t.json", first)
    (token := tmp_path / "token").write_text("secret")
    group = {"group": "g", "file_sd": "t.json", "auth": {"token_file": "token"}, **BRISK}
    no_reloads = QUICK._replace(check_files_every=3600)
    async with daemon({"tuning": no_reloads}, discovery=[group]) as live:
        await live.sees("ok")
        token.unlink()
        write_targets(file, second)
        await live.reaches(0, "discovery_up")
        write_targets(file, first)
        token.write_text("secret")
        await live.sees("ok", target=f"g/{first}")


async def test_a_pods_probes_go_on_whatever_becomes_of_its_nodes_exporter(daemon, server):
    async with ScriptedServer() as api, ScriptedServer() as first, ScriptedServer() as second:

        def publish(namespace, selector, *pods, status=200):
            query = f"labelSelector={quote(selector)}&resourceVersion=0"
            api.pages[f"/api/v1/namespaces/{namespace}/pods?{query}"] = page(
                {"items": pods}, status
            )

        def publish_exporter(exporter, watts):
            own = dcgm(1, more=',namespace="ns",pod="a"', POWER_USAGE=watts)
            exporter.pages["/metrics"] = Answer((own + dcgm(1, "GPU-b", 1, POWER_USAGE=7)).encode())
            ports = [{"name": "metrics", "containerPort": exporter.port}]
            publish(*operators, pod("exporter", ports=ports, ready=False))

        operators = "gpu-operator", "app=nvidia-dcgm-exporter"
        publish("ns", "app=llm", pod("a", server.port, namespace="ns"))
        publish("gpu-operator", "app.kubernetes.io/name=dcgm-exporter")
        publish(*operators)
        source = {"selector": "app=llm", "namespace": "ns", "api": api.url}
        group = {"group": "g", "kubernetes": source, "energy": "dcgm-exporter", **BRISK}
        async with daemon(discovery=[group]) as live:
            await live.sees("ok", target="g/a")
            assert "no dcgm-exporter on the node of pod a" in (await live.status())["problems"][0]
            publish_exporter(first, 100)
            await live.reaches(100, "gpu_power_watts")

            publish(*operators, status=403)
            await live.reaches(0, "discovery_up")
            assert await live.value("telemetry_up", source="energy") == 1
            publish_exporter(second, 200)
            await eventually(lambda: second.received)
            await live.sees("ok", target="g/a")
    # It started once without an exporter and once with, and not again for the second one.
    assert [line.get("event") for line in read_lines(live.records)].count("started") == 2


@pytest.mark.parametrize(("refuses", "seconds"), [(True, 0), (False, 301)])
async def test_an_apis_token_is_kept_until_it_is_refused_or_old(server, tmp_path, refuses, seconds):
    accepted, clock = {"Bearer old", "Bearer new"}, SimpleNamespace(monotonic=lambda: 0)
    server.pages["/api/v1/namespaces/n/pods?labelSelector=a&resourceVersion=0"] = lambda request: (
        page({"items": []}, 200 if request.headers["authorization"] in accepted else 401)
    )
    auth = Auth(token_file=tmp_path / "token")
    pods = Pods(Kubernetes(selector="a", namespace="n", api=server.url, auth=auth), tmp_path, clock)

    async def token_sent(in_file):
        (tmp_path / "token").write_text(in_file)
        await pods.list()
        return server.received[-1].headers["authorization"]

    assert await token_sent("old") == await token_sent("new") == "Bearer old"
    accepted -= {"Bearer old"} if refuses else set()
    clock.monotonic = lambda: seconds
    assert await token_sent("new") == "Bearer new"
