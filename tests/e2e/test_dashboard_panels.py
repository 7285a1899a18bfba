"""What the panels would show, on a Prometheus that scrapes several daemons and other programs."""

import contextlib
import json
import platform
import re
import signal

from benchd import __version__
from benchd.simulator.engine import Settings, SimulatedEngine
from benchd.simulator.server import application
from benchd.transport.listener import serving
from tests.e2e import parts
from tests.e2e.grafana import shown
from tests.e2e.test_alerting import RULES
from tests.e2e.test_dashboards import BOARDS, checks
from tests.helpers import cli, eventually, free_port, started
from tests.scripted import Answer, ScriptedServer, page

FLEET, TARGET, ENERGY, HEALTH = (
    next(board for board in BOARDS if board["uid"] == f"benchd-{name}")
    for name in ("fleet", "target", "energy", "health")
)
SHARED = "08000"  # a target of two daemons, with a name that a unit would turn into a number
QUICK_ALARM = {"block": "500ms", "learning": "10s"}


class Matching(str):
    """Equal to any text that it matches as a regular expression."""

    def __eq__(self, text):
        return bool(re.fullmatch(str(self), text))


def stats(board, panels):
    """The text and colour of each stat. One with several values has them all."""
    titles = [panel["title"] for panel in board["panels"] if panel["type"] == "stat"]
    return {
        title: ", ".join(f"{each['text']} {each['colour']}" for each in panels[title])
        for title in titles
    }


def texts(values):
    return {each["name"]: each["text"] for each in values}


class Site:
    """Three daemons in two jobs, a program that is up and one that is down."""

    def __init__(self, folder, stack):
        self._folder, self._start = folder, stack.enter_async_context
        self.east, self.west, self.lost = (f"127.0.0.1:{free_port()}" for _ in range(3))

    async def start_prometheus(self):
        other = await self._start(ScriptedServer())
        process = "cpu_seconds_total resident_memory_bytes open_fds max_fds start_time_seconds"
        metrics = "".join(f"process_{name} 1\n" for name in process.split())
        other.pages["/metrics"] = Answer(metrics.encode())
        others = [f"127.0.0.1:{port}" for port in (other.port, free_port())]
        jobs = {"pods": [self.east, self.lost, *others], "canary": [self.west], "node": others}
        scrapes = [{"job_name": job, "static_configs": [{"targets": jobs[job]}]} for job in jobs]
        server = parts.prometheus(self._folder, 0, rule_files=RULES, scrape_configs=scrapes)
        self.query = await self._start(server)

    async def simulator(self, **settings):
        engine = SimulatedEngine(Settings(slots=64, **settings))
        return engine, str(await self._start(serving(application(engine), "127.0.0.1", 0)))

    async def daemon(self, address, targets, **config):
        folder = self._folder / address
        folder.mkdir()
        (folder / "benchd.yaml").write_text(json.dumps({"targets": targets, **config}))
        flags = f"--listen={address}", f"--state-dir={folder}"
        process = await self._start(started("run", folder / "benchd.yaml", *flags))
        await eventually(parts.answers(f"http://{address}/-/ready"))
        return process

    async def state_codes_are(self, codes):
        async def are_so():
            found = await self.query("probe:benchd_state:code")
            return sorted(int(series["value"][1]) for series in found) == codes

        await eventually(are_so, patience=120)


async def test_with_no_daemon_nothing_looks_healthy(tmp_path):
    async with contextlib.AsyncExitStack() as stack:
        await (site := Site(tmp_path, stack)).start_prometheus()
        await eventually(lambda: site.query("count(up) == 7"))
        for board in BOARDS:
            panels = await shown(board, site.query, target=".+")
            filled = [title for title, values in panels.items() if values]
            assert stats(board, panels) == dict.fromkeys(filled, "No data purple")


async def test_the_panels_of_several_daemons_beside_other_programs(tmp_path):
    async with contextlib.AsyncExitStack() as stack:
        site = Site(tmp_path, stack)
        east, west, lost = site.east, site.west, site.lost
        (slowing, url), (hanging, hanging_url) = await site.simulator(), await site.simulator()
        _, healthy_url = await site.simulator()
        _, broken_url = await site.simulator(fault="error")
        receiver = await stack.enter_async_context(ScriptedServer())
        receiver.answer = page({}, 500)

        def target(name, url, **probe):
            return {"name": name, "url": url, "probes": [{"interval": "500ms", **probe}]}

        energy = {"energy": {"source": f"{url}/dcgm/metrics", "idle_watts": 60}}
        shared = {"name": SHARED, "url": url, "probes": [{"rate": 10, "output_tokens": 4}]} | energy
        await site.daemon(east, [shared, target("resting", healthy_url)], alarm=QUICK_ALARM)
        reloading = await site.daemon(
            west,
            [
                target(SHARED, url) | energy,
                target("broken", broken_url),
                target("hung", hanging_url),
                target("strict", healthy_url, slo={"ttft": "1ms"}),
            ],
            notify=[{"name": "pager", "url": receiver.url, "after": "1s"}],
        )
        doomed = await site.daemon(lost, [target("forgotten", healthy_url)])
        await site.start_prometheus()
        await cli("pause", "resting", f"--state-dir={tmp_path / east}")
        await eventually(lambda: site.query(f'benchd_build_info{{instance="{lost}"}}'))
        await eventually(lambda: site.query('benchd_last_success_timestamp_seconds{target="hung"}'))
        doomed.kill()
        (tmp_path / west / "benchd.yaml").write_text("targets: 1")
        reloading.send_signal(signal.SIGHUP)
        hanging.change(fault="hang")

        await site.state_codes_are([-1, 0, 1, 2, 4, 4, 5])
        before = await shown(FLEET, site.query, target=".+")
        slowing.change(prefill_ms=5.0, version="2", restart=True)
        await eventually(lambda: site.query("signal:benchd_regression_ratio:active"), patience=120)
        await site.state_codes_are([-1, 1, 2, 3, 4, 4, 5])
        fleet = await shown(FLEET, site.query, target=".+")
        one_job = await shown(FLEET, site.query, target=".+", job="canary")
        one_target = await shown(TARGET, site.query, target=SHARED)
        energy = await shown(ENERGY, site.query, target=".+")
        has_failed = "increase(benchd_notification_failures_total[5s]) > 0"
        await eventually(lambda: site.query(has_failed), patience=120)
        health = await shown(HEALTH, site.query)
        instances = set()
        for expr, api in {check for board in BOARDS for check in checks(board)}:
            if api == "query":
                instances |= {each["metric"].get("instance") for each in await site.query(expr)}

    assert stats(FLEET, fleet) == {
        "Ok": "0 text",
        "Learning": "1 text",
        "Paused": "1 text",
        "Failing": "1 red",
        "Regressed": "1 red",
        "Stalled": "1 red",
        "Down or silent": "2 red",
        "Daemons down": "1 red",
    }
    changes = {"Ok": "1 text", "Regressed": "0 green"}
    assert stats(FLEET, before) == stats(FLEET, fleet) | changes and before["Active alarms"] == []
    changes = {"Paused": "0 text", "Regressed": "0 green", "Down or silent": "1 red"}
    assert stats(FLEET, one_job) == stats(FLEET, fleet) | changes | {"Daemons down": "0 green"}
    assert texts(fleet["State of each probe"]) == {
        f"{SHARED} default · {east}": "regressed",
        f"resting default · {east}": "paused",
        f"{SHARED} default · {west}": "learning",
        f"broken default · {west}": "down",
        f"hung default · {west}": "stalled",
        f"strict default · {west}": "failing",
        f"forgotten default · {lost}": "silent",
    }
    [alarm] = [row for row in fleet["Active alarms"] if row["signal"] == "ttft"]
    assert " ".join(alarm) == "target probe signal severity cause since instance times baseline"
    assert (alarm["target"], alarm["instance"]) == (SHARED, east)
    assert 1.15 < float(ratio := alarm["times baseline"]) < 10 and ratio == Matching(r"\d\.\d\d")
    assert texts(fleet["Good requests"])[f"strict default · {west}"] == "0%"

    assert stats(HEALTH, health) == {
        "Daemons down": "1 red",
        "Late requests": Matching(r"[\d.]+% (green|red)"),
        "Failing sources": "0 green",
        "Failed reloads": "1 red",
        "Storage problems": "0 green",
    }
    running = {"version": __version__, "python": platform.python_version()}
    running["uptime"] = Matching(r"[\d.]+ (s|mins?)")
    assert {row.pop("instance"): row for row in health["Daemons"]} == {
        east: {"job": "pods", **running},
        west: {"job": "canary", **running},
        lost: {"job": "pods", "version": "-", "python": "-", "uptime": "down"},
    }
    assert texts(health["Memory"]) == dict.fromkeys((east, west), Matching(r"[\d.]+ MiB"))
    assert texts(health["Targets"]) == {"no group": "5"}
    failures = {f"{west} pager": Matching(r"0\.0*[1-9]\d* ops/s")}
    assert texts(health["Failed notifications"]) == failures
    assert instances == {east, west, lost, None}

    assert {each["name"] for each in one_target["TTFT"] if each["dashed"]} == {
        f"default baseline · {east}",
        f"default threshold · {east}",
    }
    assert texts(one_target["TTFT"])[f"default baseline · {east}"] == Matching(r"[\d.]+ ms")
    assert set(texts(one_target["Preemptions"])) == {
        f"preemptions · {east}",
        f"preemptions · {west}",
    }
    limit = {"name": f"GPU-00000000-simulated limit · {east}", "text": "400 W", "dashed": True}
    assert limit in energy["Power"]
    for board, panels in ((FLEET, fleet), (TARGET, one_target), (ENERGY, energy), (HEALTH, health)):
        for title in (panel["title"] for panel in board["panels"] if panel["type"] == "timeseries"):
            names = [each["name"] for each in panels[title]]
            assert len(set(names)) == len(names) and "Value" not in names, title
