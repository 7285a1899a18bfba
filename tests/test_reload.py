"""The configuration, its secrets and its certificates change under a running daemon."""

import asyncio
import signal
import threading

import pytest
import trustme

from benchd.config.target import TargetConfig
from benchd.core.files import replace_file
from benchd.daemon import reload
from benchd.daemon.state import StateDirectory
from benchd.load.redetection import DetectionTurns, keep_detected
from benchd.load.target import Target, TargetTuning
from tests.daemons import QUICK, Live, probed
from tests.helpers import ended, eventually, get, read_lines, started
from tests.scripted import Answer, ScriptedServer, fine, page
from tests.test_baselines import regressed_state

WORKS = "config_last_reload_successful"


def two_probes(url, **second):
    probes = [{"name": "a", "interval": "20ms"}, {"name": "b", "interval": "20ms", **second}]
    return {"name": "t", "url": url, "probes": probes}


async def test_what_stays_is_not_disturbed_and_what_goes_loses_its_series(daemon, server):
    def hang_for_b(request):
        return Answer(then="hang") if request.body["max_tokens"] == 7 else fine(request)

    server.answer, server.pages["/metrics"] = hang_for_b, Answer(b"vllm:num_requests_running 1\n")
    server.pages["/v1/models"] = page({"data": [{"id": "m", "owned_by": "vllm"}]})
    first = two_probes(server.url, output_tokens=7)
    async with daemon(targets=[first, probed("gone", server.url)]) as live:
        await live.sees("ok", 10, target="t", probe="a")
        await live.reaches(1, "server_running_requests", target="gone")
        await live.reaches(1, "in_flight_requests", probe="b")
        before = await live.value("requests_total", target="t", probe="a")

        await live.reload(targets=[first, probed("new", server.url)])
        assert await live.value("requests_total", target="t", probe="a") >= before
        assert await live.value("in_flight_requests", probe="b") == 1
        await live.sees("ok", target="new")
        assert 'target="gone"' not in await live.page()
        assert await live.value("requests_total", outcome="cancelled") == 0

        await live.reload(targets=[first | {"probes": first["probes"][:1]}])
        await live.sees("ok", target="t")
        assert 'probe="b"' not in await live.page()
    of_b = [line for line in read_lines(live.records) if line.get("probe") == "b"]
    assert [line.get("outcome") or line["event"] for line in of_b] == ["cancelled", "removed"]


async def test_a_changed_probe_or_label_keeps_its_counts(daemon, server):
    async with daemon(targets=[probed("t", server.url)]) as live:
        await live.sees("ok", 30)
        changed = probed("t", server.url, interval="1h", output_tokens=3) | {"labels": {"a": "b"}}
        await live.reload(targets=[changed])
        await eventually(lambda: server.measured[-1].body["max_tokens"] == 3)
        assert await live.value("requests_total", a="b") == await live.value("requests_total") >= 30
        await live.reaches(1, "target_info", a="b")


async def test_a_baseline_lasts_until_its_workload_changes(daemon, server):
    slow = probed("t", server.url, name="p", interval="1h")
    async with daemon(prepare=lambda live: regressed_state(live.state), targets=[slow]) as live:
        await live.reload(targets=[slow, probed("u", server.url)])
        await live.sees("ok", target="u")
        assert await live.value("regression_active", target="t") == 1
        await live.reload(targets=[probed("t", server.url, name="p", interval="2h")])
        await live.reaches(1, "baseline_learning", target="t", signal="ttft")


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("targets: [{url: x, rat: 1}]", "unknown key 'rat'"),
        ("", "is empty"),
        ("targets: [{url: x, metrics: 'http://{host}:1'}]", "only under discovery"),
        ("targets: [{url: x, energy: 'http://{node}:1'}]", "only under discovery"),
        ('discovery: [{group: g, file_sd: "a\\0b/*.json"}]', "not a valid file name"),
        ("targets: [{url: x, auth: {token_file: none}}]", "cannot read"),
        ("targets: [{url: x, probes: [{dataset: none.json}]}]", "none.json"),
        ("discovery: [{group: g, file_sd: a.json, auth: {token_env: NONE}}]", "NONE"),
    ],
)
async def test_a_bad_file_leaves_the_load_running(daemon, server, caplog, text, reason):
    async with daemon(targets=[probed("t", server.url)]) as live:
        since = await live.value("config_last_reload_success_timestamp_seconds")
        replace_file(live.file, text.encode())
        await live.reaches(0, WORKS)
        status, answer = await live.order("/-/reload")
        assert status == 500 and reason in answer["error"]
        assert reason in (await live.status())["problems"][0]
        await live.sees("ok", target="t")
        assert await live.value("config_last_reload_success_timestamp_seconds") == since
        assert caplog.text.count("cannot reload") == 1
        live.write(targets=[probed("t", server.url)])
        await live.reaches(1, WORKS)
        assert await live.value("requests_total", outcome="cancelled") == 0


async def test_a_file_that_was_missing_is_waited_for(daemon, server, tmp_path):
    options = {"tuning": QUICK._replace(retry_reload_after=0.05)}
    async with daemon(options, targets=[probed("t", server.url)]) as live:
        live.write(targets=[probed("u", server.url) | {"auth": {"token_file": "late"}}])
        await live.reaches(0, WORKS)
        (tmp_path / "late").write_text("secret")
        await live.sees("ok", target="u")


async def test_a_configmap_is_swapped(daemon, server, tmp_path):
    def publish(version, target):
        (tmp_path / version).mkdir()
        Live(tmp_path / version).write(targets=[probed(target, server.url)])
        (tmp_path / "..data_tmp").symlink_to(version)
        (tmp_path / "..data_tmp").replace(tmp_path / "..data")

    publish("..1", "old")
    (tmp_path / "benchd.yaml").symlink_to("..data/benchd.yaml")
    async with daemon() as live:
        await live.sees("ok", target="old")
        publish("..2", "new")
        await live.sees("ok", target="new")


async def test_secrets_rotate_but_not_to_a_server_that_they_may_not_be_for(
    daemon, server, tmp_path
):
    def rotate(number):
        for name in ("token", "key"):
            replace_file(tmp_path / name, f"{name}-number-{number}\n".encode())

    def sends(number):
        headers = server.measured[-1].headers if server.measured else {}
        sent = headers.get("authorization"), headers.get("x-key")
        return sent == (f"Bearer token-number-{number}", f"key-number-{number}")

    rotate(1)
    target = probed("t", server.url, interval="20ms", headers={"X-Key": {"file": "key"}})
    (tmp_path / "fragile").write_text("for now")
    fragile = probed("u", server.url, interval="1h") | {"auth": {"token_file": "fragile"}}
    options = {"tuning": QUICK._replace(keep_secret_for=0)}
    async with daemon(
        options, targets=[target | {"auth": {"token_file": "token"}}, fragile]
    ) as live:
        await eventually(lambda: sends(1))
        rotate(2)
        await eventually(lambda: sends(2))
        (tmp_path / "fragile").unlink()
        await live.reaches(0, WORKS)
        rotate(3)
        await eventually(lambda: sends(3))
        server.answer = page({"error": "neither token-number-2 nor token-number-3"}, 401)
        await live.sees("rejected")
        assert await live.value("requests_total", outcome="cancelled") == 0
        live.file.write_text("targets: [{url: another-server, tpyo: 1}]")
        rotate(4)
        assert (await live.order("/-/reload"))[0] == 500
        await live.sees("rejected")
        assert sends(3)
    assert "neither <secret> nor <secret>" in live.records.read_text()


async def test_a_new_ca_and_client_certificate_are_picked_up(daemon, pki, tmp_path):
    files = {name: (tmp_path / name).read_bytes() for name in ("ca.pem", "client.pem")}
    (other := trustme.CA()).cert_pem.write_to_path(tmp_path / "ca.pem")
    other.issue_cert("client").private_key_and_cert_chain_pem.write_to_path(tmp_path / "client.pem")
    async with ScriptedServer(pki(mutual=True)) as server:
        tls = {"ca_file": "ca.pem", "cert_file": "client.pem"}
        async with daemon(targets=[probed("t", server.url) | {"tls": tls}]) as live:
            await live.sees("unreachable", 1)
            replace_file(tmp_path / "client.pem", files["client.pem"][:200])
            await live.reaches(0, WORKS)
            for name, content in files.items():
                replace_file(tmp_path / name, content)
            await live.sees("ok")


async def test_sighup_and_the_command(server, tmp_path):
    live = Live(tmp_path)
    live.write(targets=[probed("t", server.url)])
    run = "run", live.file, f"--listen={live.port}", "--state-dir", live.state
    async with started(*run) as process:
        stamp = "config_last_reload_success_timestamp_seconds"
        await eventually(lambda: live.value(stamp))
        assert (await get(f"{live.url}/-/reload", method="POST"))[0] == 401
        first = await live.value(stamp)
        process.send_signal(signal.SIGHUP)

        async def has_reloaded():
            return await live.value(stamp) > first

        await eventually(has_reloaded)
        assert await live.command("reload") == (0, "Reloaded.\n")
        live.file.write_text("target: []")
        status, output = await live.command("reload")
        assert status == 2 and "benchd.yaml:1: unknown key 'target'" in output
        process.terminate()
        assert (await ended(process))[0] == 0


async def test_an_edited_dataset_is_another_workload_but_one_saved_anew_is_not(
    daemon, server, tmp_path
):
    def workloads():
        return {line["workload"] for line in read_lines(live.records) if "workload" in line}

    (rows := tmp_path / "rows.jsonl").write_text('{"prompt": "one"}\n')
    async with daemon(
        targets=[probed("t", server.url, interval="20ms", dataset="rows.jsonl")]
    ) as live:
        replace_file(rows, b'\xef\xbb\xbf{ "prompt" : "one" }\r\n\r\n')
        await live.order("/-/reload")
        await live.sees("ok")
        await eventually(workloads)
        replace_file(rows, b'{"prompt": "two"}\n')
        await eventually(lambda: len(workloads()) > 1)
    assert len(workloads()) == 2


async def test_an_unforeseen_error_only_refuses_the_reload(daemon, server, monkeypatch):
    async with daemon(targets=[probed("t", server.url)]) as live:
        monkeypatch.setattr(reload, "load_config", lambda path: {}["hunter2"])
        assert await live.order("/-/reload") == (
            500,
            {
                "error": "benchd hit an unexpected KeyError while loading the configuration "
                "or its targets"
            },
        )
        await live.sees("ok")


@pytest.mark.parametrize("turns", range(5))
async def test_detection_can_be_cancelled_just_as_it_is_woken(server, turns):
    tuning = TargetTuning(retry_detection_after=0)
    target = Target(TargetConfig(url=server.url), tuning=tuning)
    detecting = asyncio.create_task(keep_detected(target, print, tuning, DetectionTurns()))
    for _ in range(5):
        await asyncio.sleep(0)
    target.suspect_change()
    for _ in range(turns):
        await asyncio.sleep(0)
    detecting.cancel()
    for _ in range(20):
        await asyncio.sleep(0)
    assert detecting.cancelled()


async def test_a_probe_whose_dataset_is_gone_sends_nothing_in_its_place(daemon, server, tmp_path):
    (rows := tmp_path / "rows.txt").write_text("one\ntwo\n")
    async with daemon(
        targets=[probed("t", server.url, interval="20ms", dataset="rows.txt")]
    ) as live:
        await live.sees("ok")
        rows.rename(tmp_path / "away")
        await live.rises("skipped_requests_total", 1, reason="resources")
        sent = len(server.measured)
        await live.rises("skipped_requests_total", 2, reason="resources")
        assert len(server.measured) == sent
        assert "t/default sends no requests: cannot read" in str((await live.status())["problems"])
        (tmp_path / "away").rename(rows)
        await live.sees("ok")


async def test_a_disk_that_hangs_is_reported_and_blocks_no_request(daemon, server, monkeypatch):
    options = {"tuning": QUICK._replace(save_timeout=0.05)}
    monkeypatch.setattr(StateDirectory, "save", lambda *_: answers.wait())
    answers = threading.Event()
    async with daemon(options, targets=[probed("t", server.url)]) as live:
        assert "does not answer" in (await live.order("/api/pause"))[1]["not_stored"]
        answers.set()
        await live.reaches(1, "state_last_save_successful")
