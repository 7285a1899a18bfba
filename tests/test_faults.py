"""After each fault: every attempt is counted once, as the right outcome, another target is
untouched, and the daemon recovers by itself."""

import asyncio
import contextlib
import itertools
import json
import random
import resource
import socket
import sys
import threading
from collections import Counter
from datetime import UTC, datetime

import pytest
from aiohttp import web

from benchd.core.record import Outcome
from benchd.daemon.state import StateDirectory
from benchd.export.rotation import DEFAULT_LIMIT
from benchd.transport.listener import serving
from tests.daemons import Live, probed
from tests.helpers import eventually, free_port
from tests.scripted import Answer, ScriptedServer, chat, sse
from tests.test_otlp import Collector


async def settle(live, servers, unsent="unreachable"):
    """Stops the load. The servers and the metrics must then agree on the number of requests."""
    await live.order("/api/pause")
    await live.reaches(0, "in_flight_requests")
    counts = {}
    for name, server in servers.items():
        each = {
            o.value: await live.value("requests_total", target=name, outcome=o) for o in Outcome
        }
        counts[name] = +Counter(each)
        prompts = [request.prompt for request in server.measured]
        assert len(set(prompts)) == len(prompts) == counts[name].total() - counts[name][unsent]
    return counts


@pytest.fixture
def survives(daemon):
    async def run(server, fault, outcome, error, target=None, timeout=60):
        async with ScriptedServer() as other:
            victim = probed("t", server.url, interval="20ms", timeout=timeout) | (target or {})
            async with daemon(targets=[victim, probed("other", other.url)]) as live:
                await live.sees("ok", target="t")
                async with fault:
                    await live.sees(outcome, target="t")
                    await live.sees("ok", target="other")
                    status = await live.status()
                await live.sees("ok", target="t")
                states = {probe["target"]: probe["state"] for probe in status["probes"]}
                assert states == {"t": "down", "other": "learning"}
                assert any(error in failure["error"] for failure in status["failures"])
                unsent = outcome if error == "no connection" else "unreachable"
                counts = await settle(live, {"t": server, "other": other}, unsent)
        assert counts == {name: live.outcomes(name) for name in counts}
        assert counts["other"].keys() == {"ok"}
        return counts["t"]

    return run


async def drop():
    await asyncio.sleep(0.005)
    return b":"


TOKEN = sse(chat("a"))
BAD_ANSWERS = {
    "stall before the reply": (Answer(then="hang"), "timeout", "no output"),
    "stall within it": (Answer(TOKEN, then="hang"), "timeout", "no end"),
    "reset": (Answer(TOKEN, then="reset"), "bad_stream", "connection was lost"),
    "drip": (Answer(itertools.repeat(drop)), "timeout", "no output"),
    "endless line": (Answer(itertools.repeat(b"x" * 65536)), "bad_stream", "over the limit"),
    "endless stream": (Answer(itertools.repeat(TOKEN * 1000)), "bad_stream", "limit"),
}


@pytest.mark.parametrize("name", BAD_ANSWERS)
async def test_a_server_that_answers_badly(survives, server, name):
    answer, outcome, error = BAD_ANSWERS[name]

    @contextlib.asynccontextmanager
    async def fault():
        healthy, server.answer = server.answer, answer
        yield
        server.answer = healthy

    counts = await survives(
        server, fault(), outcome, error, timeout=0.5 if outcome == "timeout" else 60
    )
    assert counts.keys() == {"ok", outcome}


async def test_a_server_that_restarts(survives, server):
    @contextlib.asynccontextmanager
    async def fault():
        await server.__aexit__()
        yield
        await server.__aenter__()

    counts = await survives(server, fault(), "unreachable", "connection refused")
    assert counts.keys() == {"ok", "unreachable"}


@pytest.mark.parametrize("hangs", [False, True])
async def test_a_name_that_stops_resolving(survives, server, monkeypatch, hangs):
    look_up, working = socket.getaddrinfo, threading.Event()

    def resolver(host, port, flags=0, **options):
        if host != "model.test":
            return look_up(host, port, flags=flags, **options)
        if flags or not working.wait(60 if hangs else 0):
            raise socket.gaierror(socket.EAI_AGAIN, "no answer")
        return look_up("127.0.0.1", port, **options)

    @contextlib.asynccontextmanager
    async def fault():
        working.clear()
        yield
        working.set()

    working.set()
    monkeypatch.setattr(socket, "getaddrinfo", resolver)
    outcome, error = ("timeout", "no connection") if hangs else ("unreachable", "does not resolve")
    named = {"url": f"model.test:{server.port}"}
    counts = await survives(server, fault(), outcome, error, named, timeout=0.5 if hangs else 60)
    assert counts.keys() == {"ok", outcome}


async def test_a_certificate_that_expires(survives, pki):
    past = {
        "not_before": datetime(2020, 1, 1, tzinfo=UTC),
        "not_after": datetime(2021, 1, 1, tzinfo=UTC),
    }
    context, expired = pki(), pki(**past)

    @contextlib.asynccontextmanager
    async def fault():
        context.sni_callback = lambda tls, *_: setattr(tls, "context", expired)
        yield
        context.sni_callback = None

    async with ScriptedServer(context) as server:
        counts = await survives(
            server, fault(), "unreachable", "has expired", {"tls": {"ca_file": "ca.pem"}}
        )
    assert counts.keys() == {"ok", "unreachable"}


async def test_a_collector_that_dies(daemon, server, monkeypatch):
    collector, port = Collector(), free_port()

    def collecting():
        app = web.Application()
        app.router.add_post("/v1/{signal}", collector.receive)
        return serving(app, "127.0.0.1", port)

    settings = {"EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}", "EXPORTER_OTLP_TIMEOUT": "1"}
    settings |= {
        "TRACES_SAMPLER": "always_on",
        "BSP_SCHEDULE_DELAY": "50",
        "METRIC_EXPORT_INTERVAL": "100",
    }
    for name, value in settings.items():
        monkeypatch.setenv(f"OTEL_{name}", value)

    def traces():
        return len({span.trace_id for span in collector.spans})

    async with daemon(targets=[probed("t", server.url)]) as live:
        async with collecting():
            await eventually(traces)
        for output in ("traces", "metrics"):
            await live.rises("export_dropped_total", 1, output=output)
        await live.sees("ok")
        before, collector.metrics = traces(), {}
        async with collecting():
            await eventually(lambda: traces() > before and collector.metrics)
            counts = await settle(live, {"t": server})

            async def none_is_unaccounted_for():
                dropped = await live.value("export_dropped_total", output="traces")
                return traces() + dropped >= counts["t"].total()

            await eventually(none_is_unaccounted_for)
            await live.reload(targets=[probed("u", server.url)])
            await eventually(lambda: "'t'" not in str(collector.metrics).replace('"', "'"))
    assert counts == {"t": live.outcomes("t")} and counts["t"].keys() == {"ok"}


EAGER_DAEMON = """
import sys
from pathlib import Path

from benchd.cli import process
from benchd.config.yaml_reader import load_config
from benchd.daemon.daemon import Options, run_daemon
from benchd.daemon.reload import ConfigSource
from benchd.daemon.state import StateDirectory
from benchd.daemon.tuning import DaemonTuning

config, state, records = map(Path, sys.argv[1:4])
port, limit = map(int, sys.argv[4:])
folder = StateDirectory(state)
tuning = DaemonTuning(stagger=0, save_every=0.002, flush_records_every=0.002, history_step=1)
options = Options(("127.0.0.1", port), None, folder, records, limit, tuning=tuning)
options = options._replace(history=state / "history.db")
with folder.claimed():
    process.run(lambda stop: run_daemon(ConfigSource(load_config(config)), options, stop))
"""


@contextlib.asynccontextmanager
async def eager_daemon(live, records_limit=DEFAULT_LIMIT):
    """A process of its own that writes all the time."""
    arguments = map(str, (live.file, live.state, live.records, live.port, records_limit))
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-c", EAGER_DAEMON, *arguments, stderr=asyncio.subprocess.PIPE
    )
    try:
        await eventually(lambda: live.value("requests_total"))
        yield process
    finally:
        process.kill()
        assert b"Traceback" not in (await process.communicate())[1]


def requests_in(*paths):
    """Those that were written whole, and how many lines were torn."""
    whole, torn = [], 0
    for line in (line for path in paths for line in path.read_bytes().splitlines()):
        try:
            whole.append(json.loads(line))
        except ValueError:
            torn += 1
    return [line for line in whole if "kind" not in line], torn


async def survives_a_full_disk(live, server, fill, make_room):
    await eventually(lambda: requests_in(live.records)[0] and (live.state / "state.json").exists())

    async def stays_full():
        fill()  # again and again, since the daemon frees a little as it replaces its state
        saved = await live.value("state_last_save_successful")
        saved += await live.value("history_last_write_successful")
        return not saved and await live.value("export_dropped_total", output="records") > 10

    await eventually(stays_full)
    earlier, state = live.records.read_bytes(), (live.state / "state.json").read_bytes()
    await live.sees("ok", 10)
    assert len((await live.status())["problems"]) == 3
    assert "a restart would undo this" in (await live.command("resume"))[1]
    assert (live.state / "state.json").read_bytes() == state and StateDirectory(
        live.state
    ).load().detector.targets
    make_room()
    await live.reaches(1, "state_last_save_successful")
    await live.reaches(1, "history_last_write_successful")
    await eventually(lambda: live.records.stat().st_size > len(earlier) + 2000)
    total = (await settle(live, {"t": server}))["t"]
    assert total.keys() == {"ok"} and not (await live.status())["problems"]
    dropped = await live.value("export_dropped_total", output="records")
    await eventually(lambda: len(requests_in(live.records)[0]) + dropped >= total["ok"])
    written, torn = requests_in(live.records)
    assert live.records.read_bytes().startswith(earlier) and torn <= 1
    assert len({line["time"] for line in written}) == len(written) < total["ok"]


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
async def test_a_disk_that_fills(server, tmp_path):
    (live := Live(tmp_path)).write(targets=[probed("t", server.url)])
    async with eager_daemon(live) as process:

        def allow(size):
            resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

        await survives_a_full_disk(
            live, server, lambda: allow(100), lambda: allow(resource.RLIM_INFINITY)
        )


async def test_a_daemon_that_is_killed_again_and_again(server, tmp_path):
    (live := Live(tmp_path)).write(targets=[probed("t", server.url, concurrency=4)])
    rng, kept = random.Random(1), []
    for _ in range(6):
        async with eager_daemon(live, records_limit=10_000_000):
            await live.sees("ok", rng.randrange(20, 200))
            assert await live.value("state_damaged_files") == 0
        written, _ = requests_in(*sorted(tmp_path.glob("records.jsonl*"), reverse=True))
        assert written[: len(kept)] == kept and len(written) > len(kept)
        assert (
            StateDirectory(live.state).load().detector.targets
            and not StateDirectory(live.state).damaged()
        )
        kept = written
    assert len({line["time"] for line in kept}) == len(kept) <= len(server.measured)
    assert {line["outcome"] for line in kept} == {"ok"}
