"""The Compose file, read by Compose, and run with those of its parts that can be had."""

import json
import shutil
from pathlib import Path
from urllib.parse import quote

import yaml

from benchd.scrape.gpu_metrics import _SERIES
from tests.e2e.deploy.tools import BASE, IMAGE, ROOT, compose, fetch, inside, run, services
from tests.e2e.parts import RIG
from tests.helpers import eventually

FILES = ROOT / "deploy/compose"


def read(name):
    return yaml.safe_load((FILES / name).read_text())


def mounted(service, path):
    """The file of the repository that a container sees at a path."""
    [found] = [
        Path(volume["source"]) / Path(path).relative_to(volume["target"])
        for volume in service["volumes"]
        if volume["type"] == "bind" and Path(path).is_relative_to(volume["target"])
    ]
    return found


def test_ports_are_on_loopback_images_are_pinned_and_mounted_files_exist():
    found = services("--profile=gpu")
    assert found.keys() - services().keys() == {"dcgm-exporter"}
    ports = [port for service in found.values() for port in service.get("ports", ())]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
    assert len({port["published"] for port in ports}) == len(ports)
    for service in found.values():
        assert "build" in service or service["image"].rpartition(":")[2].count(".") >= 2
        for volume in service.get("volumes", ()):
            if volume["type"] == "bind":
                assert volume["read_only"] and Path(volume["source"]).exists()


def test_a_real_server_is_not_charged_with_the_simulators_energy():
    def flags(**env):
        return services(**env)["benchd"]["command"][2:]

    simulated = ["--target=http://simulator:8000", "--energy=http://simulator:8000/dcgm/metrics"]
    assert flags() == flags(BENCHD_TARGET="") == simulated
    url = "http://host.docker.internal:8000/llm?a=1&b=2"
    assert flags(BENCHD_TARGET=url) == [f"--target={url}"]
    more = {"BENCHD_TOKEN": "hunter2", "BENCHD_FLAGS": "--prompt 'Say hi'"}
    assert flags(BENCHD_TARGET=url, **more)[1:] == [
        "--token-env=BENCHD_TOKEN",
        "--prompt",
        "Say hi",
    ]
    assert flags(BENCHD_TARGET=url, BENCHD_NOTIFY="https://hooks.example/s3cret")[1:] == [
        "--notify-env=BENCHD_NOTIFY",
        "--web-external-url=http://127.0.0.1:9788",
    ]


def test_the_parts_that_cannot_run_here_name_each_other():
    found, tempo, collector = services("--profile=gpu"), read("tempo.yaml"), read("collector.yaml")

    def address(name, receiver, protocol):
        listening = receiver["receivers"]["otlp"]["protocols"][protocol]["endpoint"]
        assert name in found
        return listening.replace("0.0.0.0", name)

    endpoint = found["benchd"]["environment"]["OTEL_EXPORTER_OTLP_ENDPOINT"]
    assert endpoint == f"http://{address('collector', collector, 'http')}"
    [exporter] = collector["service"]["pipelines"]["traces"]["exporters"]
    sent_to = collector["exporters"][exporter]["endpoint"]
    assert sent_to == address("tempo", tempo["distributor"], "grpc")
    for name in ("collector", "tempo"):
        assert mounted(found[name], found[name]["command"][0].split("=")[1]).stem == name

    sources = {source["uid"]: source for source in read("grafana-datasources.yaml")["datasources"]}
    [link] = sources["prometheus"]["jsonData"]["exemplarTraceIdDestinations"]
    linked = sources[link["datasourceUid"]]["url"]
    assert linked == f"http://tempo:{tempo['server']['http_listen_port']}"
    grafana, [provider] = found["grafana"], read("grafana-dashboards.yaml")["providers"]
    assert mounted(grafana, provider["options"]["path"]) == ROOT / "dashboards"
    home = grafana["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]
    assert mounted(grafana, home).is_file()

    dcgm = found["dcgm-exporter"]
    lines = mounted(dcgm, dcgm["environment"]["DCGM_EXPORTER_COLLECTORS"]).read_text().splitlines()
    asked = {line.split(",")[0] for line in lines if not line.startswith("#")}
    known = {name: figure for name, (figure, _) in _SERIES.items() if name.startswith("DCGM")}
    assert {known[name] for name in asked} == set(known.values())


def test_promtool_and_amtool():
    assert run("promtool", "check", "config", FILES / "prometheus.yaml").count("rules found") == 2
    config = mounted(services()["alertmanager"], "/etc/alertmanager/alertmanager.yaml")
    assert "SUCCESS" in run("amtool", "check-config", config)


def override(names):
    """The engine has no bridge, so all share the simulator's loopback, and nothing is published.

    Debian's Prometheus and Alertmanager take the places of the images, with the file's own flags
    and mounts. Another collector does too, with flags of its own.
    """

    def stand_in(program, *flags):
        return {"image": BASE, "entrypoint": ["/it", *flags], "volumes": [f"{program}:/it:ro"]}

    rotel = next(path for path in (RIG / "collector").rglob("rotel-agent") if path.is_file())
    listen = ["start", "--exporter=blackhole", "--otlp-http-endpoint=127.0.0.1:4318"]
    own = {
        "simulator": {"image": IMAGE, "build": "RESET"},
        "benchd": {"image": IMAGE, "build": "RESET", "extra_hosts": "RESET"},
        "prometheus": stand_in(shutil.which("prometheus")),
        "alertmanager": stand_in(shutil.which("prometheus-alertmanager")),
        "collector": stand_in(rotel, *listen)
        | {"command": ["--debug-log=traces", "--debug-log-verbosity=detailed"]},
    }
    own["alertmanager"]["volumes"].append("/usr/share/prometheus:/usr/share/prometheus:ro")
    for service in own.values():
        service |= {"network_mode": "service:simulator", "ports": "RESET"}
    own["simulator"] |= {"network_mode": "none", "extra_hosts": dict.fromkeys(names, "127.0.0.1")}
    return yaml.dump({"services": own}).replace("RESET", "!reset null")


async def test_up(engine, docker, tmp_path):
    names = ["simulator", "benchd", "prometheus", "alertmanager", "collector"]
    (tmp_path / "override.yaml").write_text(override(names))

    def stack(*arguments, **env):
        compose("-f", tmp_path / "override.yaml", *arguments, DOCKER_HOST=engine.host, **env)

    def container(name):
        return docker.containers.get(f"benchd-{name}-1")

    prometheus = read("grafana-datasources.yaml")["datasources"][0]
    [link] = prometheus["jsonData"]["exemplarTraceIdDestinations"]

    def api(path):
        page = fetch(container("simulator"), f"{prometheus['url']}/api/v1/{path}")
        return json.loads(page)["data"] if page else {}

    def query(expression):
        return api(f"query?query={quote(expression)}").get("result")

    stack("up", "--detach", *names)
    await eventually(lambda: query('benchd_requests_total{job="benchd",outcome="ok"} > 0'), 120)
    await eventually(lambda: query("benchd_gpu_energy_joules_total"))
    assert query('sum(benchd_requests_total{outcome="unreachable"}) == 0')
    assert {"benchd-energy", "benchd-targets"} <= {own["name"] for own in api("rules")["groups"]}
    [alertmanager] = api("alertmanagers")["activeAlertmanagers"]
    assert fetch(container("simulator"), alertmanager["url"]).startswith("[")

    def an_exemplar_has_its_trace():
        found = api("query_exemplars?query=benchd_ttft_seconds_bucket")
        traces = [one["labels"][link["name"]] for series in found for one in series["exemplars"]]
        collected = container("collector").logs().decode()
        return any(trace in collected for trace in traces)

    await eventually(an_exemplar_has_its_trace)

    # To benchd, the simulator under another name is a real server.
    token = inside(container("benchd"), "cat", "/var/lib/benchd/token")
    stack("up", "--detach", "benchd", BENCHD_TARGET="http://localhost:8000", BENCHD_TOKEN="secret")
    served = 'benchd_requests_total{outcome="ok",probe="default",target="localhost:8000"}'
    await eventually(lambda: query(f"{served} > 1"), 120)
    assert query("benchd_gpu_energy_joules_total") == []
    assert inside(container("benchd"), "cat", "/var/lib/benchd/token") == token
