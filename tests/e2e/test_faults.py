"""Faults with the real parts: servers and a collector that are killed, and a disk that is full."""

import contextlib
import json
import subprocess

import psutil
import pytest

from benchd.core.files import replace_file
from tests.daemons import Live, probed
from tests.e2e import parts
from tests.helpers import ended, eventually, free_port, started
from tests.test_faults import eager_daemon, survives_a_full_disk


def kill(process):
    for each in (*psutil.Process(process.pid).children(recursive=True), process):
        each.kill()
    process.wait()


async def test_servers_and_the_collector_are_killed_and_come_back(server, tmp_path, monkeypatch):
    llama, triton, otlp = free_port(), parts.free_ports(3), parts.free_ports(2)
    monkeypatch.setenv("TRITON_MODELS", "ensemble")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{otlp + 1}")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "1")
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "200")
    live, light = Live(tmp_path), {"interval": "300ms", "input_tokens": 40, "output_tokens": 8}
    group = {"group": "triton", "file_sd": "triton.json", "refresh": "200ms"}
    live.write(
        targets=[probed("llama", f"127.0.0.1:{llama}", **light), probed("other", server.url)],
        discovery=[group | {"url": "grpc://{address}", "probes": [light]}],
    )
    (tmp_path / "triton.json").write_text(json.dumps([{"targets": [f"127.0.0.1:{triton + 1}"]}]))
    victims = [{"target": "llama"}, {"group": "triton"}]
    flags = f"--listen={live.port}", "--state-dir", live.state, "--records", live.records

    async with started("run", live.file, *flags) as daemon:
        for life in range(2):
            (tmp_path / "collector.log").write_bytes(b"")
            async with contextlib.AsyncExitStack() as stack:
                processes = [
                    await stack.enter_async_context(part(tmp_path, port))
                    for part, port in (
                        (parts.llamacpp, llama),
                        (parts.triton, triton),
                        (parts.collector, otlp),
                    )
                ]
                for victim in victims:
                    await live.sees("ok", **victim)
                await eventually(lambda: "Trace ID" in (tmp_path / "collector.log").read_text())
                if life:
                    await live.reaches(1, "target_events_total", event="restart", target="llama")
                    replace_file(tmp_path / "triton.json", b"[]")
                    await live.reaches(0, "discovered_targets")
                    await live.order("/api/pause")
                    await live.reaches(0, "in_flight_requests")
                    counted = await live.value("requests_total", target="llama")
                for process in processes:
                    kill(process)
            if not life:
                for victim in victims:
                    await live.sees("unreachable", **victim)
                await live.rises("export_dropped_total", 1, output="traces")
        daemon.terminate()
        assert (await ended(daemon))[0] == 0

    assert live.outcomes("other") == {"ok": len(server.measured)}
    assert live.outcomes("llama").total() == counted
    expected = {"ok", "unreachable", "bad_stream", "cancelled"}
    assert live.outcomes(f"triton/127.0.0.1:{triton + 1}").keys() <= expected
    assert live.outcomes("llama").keys() <= {*expected, "overloaded"}  # its 503 while it loads


async def test_a_real_disk_fills(server, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", disk]).returncode:
        pytest.skip("cannot mount a small disk here")

    def fill():
        with contextlib.suppress(OSError), (disk / "filler").open("ab", buffering=0) as filler:
            while filler.write(bytes(4096)):
                pass

    try:
        (live := Live(disk)).write(targets=[probed("t", server.url)])
        async with eager_daemon(live):
            await survives_a_full_disk(live, server, fill, (disk / "filler").unlink)
    finally:
        subprocess.run(["umount", disk], check=True)
