import contextlib
import logging

import pytest

from benchd.core.record import Outcome
from benchd.daemon.transitions import Health
from tests.daemons import probed
from tests.helpers import (
    cli,
    ended,
    eventually,
    free_port,
    get,
    read_lines,
    scraped,
    started,
)
from tests.scripted import Answer, ScriptedServer, fine, page


@pytest.fixture
def running(daemon):
    @contextlib.asynccontextmanager
    async def run(timeout=60, **urls):
        probes = [{"rate": 50, "timeout": timeout}]
        targets = [{"url": url, "name": name, "probes": probes} for name, url in urls.items()]
        async with daemon(targets=targets) as live:
            yield live.port

    return run


async def counted(port, outcome, at_least=5, **labels):
    async def enough():
        return await scraped(port, "benchd_requests_total", outcome=outcome, **labels) >= at_least

    await eventually(enough)


async def test_it_starts_while_a_target_is_down_and_disturbs_no_other(running, server, caplog):
    caplog.set_level(logging.INFO, "benchd")
    later = free_port()
    async with running(down=f"127.0.0.1:{later}", fine=server.url) as port:
        await counted(port, "unreachable", target="down")
        for path in ("/", "/-/healthy", "/-/ready"):
            assert (await get(f"http://127.0.0.1:{port}{path}"))[0] == 200
        async with ScriptedServer(port=later):
            await counted(port, "ok", target="down")
            await counted(port, "ok", target="fine")
            assert (
                await scraped(port, "benchd_requests_total", target="fine", outcome="unreachable")
                == 0
            )
            lines = [message for message in caplog.messages if message.startswith("down")]
    assert [line.split(":")[0] for line in lines] == [
        "down/default is failing (unreachable)",
        "down is openai, serving m",
        "down/default is up",
    ]


async def test_a_server_that_is_healthy_but_hangs_shows_as_timeouts(running, server):
    server.answer = server.calibration = Answer(then="hang")
    async with running(t=server.url, timeout=0.2) as port:
        await counted(port, "timeout")
        assert await scraped(port, "benchd_ttft_seconds_count") >= 5
        assert await scraped(port, "benchd_ttft_seconds_bucket", le="0.005") == 0
        assert await scraped(port, "benchd_last_success_timestamp_seconds") is None


async def test_it_follows_a_new_model_and_makes_up_for_a_failed_calibration(running, server):
    server.calibration = lambda r: fine(r) if server.measured else page({}, 503)
    async with running(t=server.url) as port:
        await eventually(lambda: server.measured and len(server.measured[-1].prompt.split()) == 34)
        server.pages["/v1/models"] = page({"data": [{"id": "new"}]})
        await eventually(lambda: server.measured[-1].body["model"] == "new")
        assert await scraped(port, "benchd_target_info") == 1
        assert await scraped(port, "benchd_target_events_total", event="new_model") == 1
        assert await scraped(port, "benchd_target_info", model="new") == 1


async def test_load_goes_on_while_a_second_calibration_hangs(running, server):
    server.calibration = lambda _: Answer(then="hang") if server.measured else page({}, 503)
    async with running(t=server.url, timeout=3600) as port:
        await counted(port, "ok", 10)


async def test_a_strict_server_that_was_down_at_first_is_still_understood(running, server):
    def strict(request):
        return page({}, 400) if "ignore_eos" in request.body else fine(request)

    server.answer, server.calibration = (
        strict,
        lambda r: strict(r) if server.measured else page({}, 503),
    )
    async with running(t=server.url) as port:
        await counted(port, "ok")


async def test_a_detection_that_hangs_does_not_hide_the_servers_return(daemon, server):
    tuning = {"quick_detection_timeout": 0.05, "slow_detection_timeout": 3600}
    answers = [page({}, 503), Answer(then="hang")]
    listing, server.pages["/v1/models"] = (
        server.pages["/v1/models"],
        lambda _: answers.pop(0) if answers else listing,
    )
    async with daemon(targets=[probed("t", server.url)], tuning=tuning) as live:
        await live.sees("ok")


async def test_sigterm_ends_it_cleanly_with_every_request_recorded(server, tmp_path, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{free_port()}")
    server.answer = lambda r: fine(r) if len(server.measured) < 4 else Answer(then="hang")
    run = "run", "--target", server.url, "--concurrency=1", "--listen=127.0.0.1:0"
    async with started(*run, "--records", tmp_path / "r.jsonl", "--records-limit=10MB") as process:
        await eventually(lambda: len(server.measured) == 4)
        status, output = await cli(*run)
        assert status == 2 and "another benchd is using the state directory" in output
        process.terminate()
        assert (await ended(process))[0] == 0
    outcomes = [line["outcome"] for line in read_lines(tmp_path / "r.jsonl") if "kind" not in line]
    assert outcomes == ["ok", "ok", "ok", "cancelled"]


async def test_a_port_in_use_is_explained(server):
    status, output = await cli("run", "--target", server.url, f"--listen=127.0.0.1:{server.port}")
    assert status == 2 and "address already in use" in output


async def test_the_demo_says_that_it_is_one_and_keeps_no_state(tmp_path):
    port = free_port()
    async with started("demo", f"--listen=127.0.0.1:{port}") as process:
        await counted(port, "ok", 1, simulated="true")
        await eventually(lambda: scraped(port, "benchd_gpu_energy_joules_total"))
        await eventually(lambda: scraped(port, "benchd_server_output_tokens_total"))
        process.terminate()
        status, output = await ended(process)
    assert status == 0 and "the server is simulated" in output and not list(tmp_path.iterdir())


def test_a_flapping_probe_is_logged_once_a_minute_at_most():
    health, pattern = Health(), [Outcome.OK] * 5 + [Outcome.TIMEOUT] * 5
    lines = sum(health.changes_to(pattern[n % 10], n / 10) for n in range(1790))
    assert lines == 7
