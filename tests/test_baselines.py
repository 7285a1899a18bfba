"""The alarm inside the daemon: its metrics, its state folder and its commands."""

import json
import time

import msgspec
import pytest

from benchd.analysis.alarm.replay import replay
from benchd.analysis.alarm.watch import Watch
from benchd.config.probe import ProbeConfig
from benchd.daemon.state import StateFolder
from benchd.record import UserError
from tests.helpers import cli, ended, eventually, free_port, get, read_lines, scraped, started
from tests.histories import HOUR, START, history, step


def regressed_state(folder, target="t"):
    """As a daemon would have left it an hour into a slowdown."""
    watch, workload, shift = (
        Watch(),
        ProbeConfig(interval=3600.0).fingerprint(),
        time.time() - START - 2 * HOUR,
    )
    records = history(2 * HOUR, 1, step(2, HOUR), target=target, workload=workload)
    replay((msgspec.structs.replace(r, time=r.time + shift) for r in records), watch)
    folder.mkdir()
    StateFolder(folder).save(msgspec.json.encode(watch))


async def test_an_alarm_survives_restarts_until_it_is_accepted(server, tmp_path):
    port, state, config = free_port(), tmp_path / "s", tmp_path / "c.yaml"
    regressed_state(state)
    config.write_text(
        f"targets: [{{name: t, url: '{server.url}', probes: [{{name: p, interval: 1h}}]}}]"
    )
    run = "run", config, f"--listen={port}", "--state-dir", state, "--records", tmp_path / "r.jsonl"

    async def gauge(name, signal="ttft", **labels):
        return await scraped(port, f"benchd_{name}", signal=signal, **labels)

    async with started(*run) as daemon:
        await eventually(lambda: scraped(port, "benchd_requests_total"))
        assert (
            await gauge("regression_active") == await gauge("regression_info", cause="unknown") == 1
        )
        assert await gauge("regression_ratio") == pytest.approx(2, rel=0.1)
        assert await gauge("regression_onset_timestamp_seconds") == pytest.approx(
            time.time() - HOUR, abs=300
        )
        assert (
            await gauge("baseline_learning", "tpot"),
            await gauge("regression_active", "tpot"),
        ) == (1, None)
        assert "t/p: regressed" in (await cli("baseline", "show", "--state-dir", state))[1]

        assert (state / "token").stat().st_mode & 0o777 == 0o600
        for headers in ({}, {"Authorization": "Bearer guess"}):
            url = f"http://127.0.0.1:{port}/api/baseline/accept"
            assert (await get(url, method="POST", headers=headers))[0] == 401
        status, output = await cli("baseline", "accept", "x", "--state-dir", state)
        assert status == 2 and "the daemon has t p" in output and await gauge("regression_active")
        assert (await cli("baseline", "accept", "--state-dir", state))[0] == 0
        daemon.kill()  # the order is stored by the time that it is confirmed
        await ended(daemon)
    async with started(*run) as daemon:
        await eventually(lambda: scraped(port, "benchd_requests_total"))
        assert (await gauge("regression_active"), await gauge("regression_info")) == (0, None)
        assert await gauge("baseline_seconds") == pytest.approx(0.4, rel=0.1)
        report = json.loads((await get(f"http://127.0.0.1:{port}/api/status"))[1])
        assert report["state"] == "ok" and len(report["probes"][0]["ttft"]) == 128
        daemon.terminate()
        await ended(daemon)
    assert "started" in [line.get("event") for line in read_lines(tmp_path / "r.jsonl")]


async def test_a_command_with_no_daemon_says_so(tmp_path):
    status, output = await cli("baseline", "show", f"--listen={free_port()}")
    assert status == 2 and "no benchd answers" in output


def test_a_damaged_file_is_set_aside_and_a_newer_one_is_left_alone(tmp_path, caplog):
    (tmp_path / "baselines.json").write_text('{"v":1,"watch":{"targets":')
    assert StateFolder(tmp_path).load() == Watch() and "set aside" in caplog.text
    [aside] = tmp_path.glob("baselines.json.damaged-*")
    assert aside.read_text().endswith('"targets":')
    (tmp_path / "baselines.json").write_text('{"v":2}')
    with pytest.raises(UserError, match="newer benchd"):
        StateFolder(tmp_path).load()
