"""The alarm inside the daemon: its metrics, its state directory and its commands."""

import json
import time

import msgspec
import pytest

from benchd.alarm.detector import RegressionDetector
from benchd.alarm.replay import replay
from benchd.config.probe import ProbeConfig
from benchd.core.errors import UserError
from benchd.daemon.state import State, StateDirectory, encode_state
from tests.daemons import ShiftedClock, probed
from tests.helpers import cli, ended, eventually, free_port, get, read_lines, scraped, started
from tests.histories import HOUR, START, history, step
from tests.scripted import Answer


def regressed_state(folder, target="t"):
    """As a daemon would have left it an hour into a slowdown."""
    detector, workload, shift = (
        RegressionDetector(),
        ProbeConfig(interval=3600.0).fingerprint(),
        time.time() - START - 2 * HOUR,
    )
    records = history(2 * HOUR, 1, step(2, HOUR), target=target, workload=workload)
    replay((msgspec.structs.replace(r, time=r.time + shift) for r in records), detector)
    folder.mkdir()
    StateDirectory(folder).save(encode_state(State(detector)))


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


async def test_an_alarm_ends_if_its_target_was_removed_while_benchd_was_down(server, daemon):
    clock = ShiftedClock()
    clock.shift(2 * HOUR)
    async with daemon(
        {"clock": clock},
        prepare=lambda live: regressed_state(live.state, "gone"),
        targets=[probed("a", server.url)],
    ) as live:

        async def endings():
            return [line["ending"] for line in read_lines(live.records) if "ending" in line]

        assert await eventually(endings) == ["removed"]
        await live.sees("ok")


async def test_a_probe_whose_requests_fail_is_not_accepted(server, daemon):
    server.answer = Answer(status=500)
    target = probed("t", server.url, name="p", interval="1h")
    async with daemon(prepare=lambda live: regressed_state(live.state), targets=[target]) as live:
        await live.reaches(1, "requests_total", outcome="server_error")
        status, output = await live.command("baseline", "accept")
        assert status == 1 and "t/p: not accepted" in output
        assert await live.value("regression_active", signal="ttft") == 1


async def test_show_says_why_a_probe_is_down(server, daemon):
    server.answer = Answer(status=500)
    async with daemon(targets=[probed("t", server.url, name="p", interval="20ms")]) as live:
        await live.reaches(5, "requests_total", outcome="server_error")
        _, output = await live.command("baseline", "show")
    state, reason, *_ = output.splitlines()
    assert state == "t/p: down" and "HTTP 500" in reason


async def test_a_command_with_no_daemon_says_so(tmp_path):
    status, output = await cli("baseline", "show", f"--listen={free_port()}")
    assert status == 2 and "no benchd answers" in output
    status, output = await cli("pause")
    assert status == 2 and "no daemon has used" in output


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[: len(text) // 2],
        lambda text: b"",
        lambda text: bytes(len(text)),
        lambda text: text.replace(b'"age":', b'"age":1', 1),  # still valid JSON
        lambda text: b'{"v":1}',
    ],
)
def test_a_damaged_file_is_set_aside_and_never_overwritten(tmp_path, caplog, damage):
    regressed_state(state := tmp_path / "s")
    folder, file = StateDirectory(state), state / "state.json"
    assert folder.load().detector.targets
    file.write_bytes(damaged := damage(file.read_bytes()))
    assert folder.load() == State() and "set aside" in caplog.text
    folder.save(encode_state(State()))
    assert [aside.read_bytes() for aside in folder.damaged()] == [damaged]


def test_a_file_that_was_only_laid_out_anew_is_whole(tmp_path):
    regressed_state(state := tmp_path / "s")
    file, before = state / "state.json", StateDirectory(state).load()
    laid_out = msgspec.json.format(file.read_text()).replace("\n", "\r\n")
    file.write_text(laid_out, encoding="utf-8-sig")
    assert StateDirectory(state).load() == before


def test_a_newer_file_is_left_alone(tmp_path):
    (tmp_path / "state.json").write_text('{"v":3}')
    with pytest.raises(UserError, match="newer benchd"):
        StateDirectory(tmp_path).load()


def test_a_damaged_token_is_replaced(tmp_path):
    (tmp_path / "token").write_bytes(bytes(43))
    with (folder := StateDirectory(tmp_path)).claimed():
        assert len(folder.read_token()) == 43 and folder.read_token().isprintable()
    assert len(folder.damaged()) == 1
