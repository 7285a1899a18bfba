"""What only the real servers can show."""

import json

import pytest
import trustme

from benchd.config.probe_sections import Slo
from benchd.config.target import Auth, TargetConfig, TlsConfig
from benchd.load.target import Target
from benchd.scrape.scraper import Scraper
from tests.e2e import parts
from tests.helpers import (
    bench,
    bench_on_time,
    cli,
    eventually,
    free_port,
    get,
    one,
    scraped,
    started,
)


async def test_llamacpp(tmp_path, monkeypatch):
    monkeypatch.setenv("KEY", "sesame")
    async with parts.llamacpp(tmp_path, port := free_port(), "--api-key", "sesame"):
        url, keyed = f"http://127.0.0.1:{port}", {"auth": Auth(token_env="KEY")}
        assert "check the token" in (await one(url)).error
        assert "does not list" in (await one(url, target=keyed | {"model": "other"})).error
        assert (
            "context size" in (await one(url, target=keyed, input_tokens=1500, api="native")).error
        )

        run, _ = await bench(url, 12, target=keyed | {"reuse_connections": True}, output_tokens=2)
        assert run.requests["ok"] == 12

        settings = {"target": keyed, "api": "completions", "input_tokens": 200, "output_tokens": 2}
        _, cold = await bench(url, 3, **settings)
        _, warm = await bench(url, 3, prefix_tokens=150, **settings)
        assert {record.input_tokens for record in cold + warm} == {200}
        assert all(record.cached_tokens <= 2 for record in cold)
        assert all(150 <= record.cached_tokens <= 152 for record in warm)


@pytest.mark.parametrize("scheme", ["http", "grpc"])
async def test_triton_failures(tmp_path, scheme):
    async with parts.triton(tmp_path, port := parts.free_ports(3)):
        url, model = f"{scheme}://127.0.0.1:{port + (scheme == 'grpc')}", {"model": "vllm_model"}
        assert "one of ensemble, vllm_model" in (await one(url)).error
        for after in (0, 3):
            record = await one(url, target=model, extra={"fail_after": after})
            assert (record.outcome, record.output_tokens) == ("server_error", after)
            assert "a staged failure" in record.error
        full = {"fail_after": 0, "fail_with": "Maximum queue size of 1 has been reached"}
        assert (await one(url, target=model, extra=full)).outcome == "overloaded"

        record = await one(url, target={"model": "ensemble"}, extra={"stop": ["a", "b"]})
        assert (record.outcome, record.output_tokens) == ("ok", 3)
        record = await one(url, target={"model": "ensemble"}, output_tokens=9999, timeout=0.5)
        assert record.outcome == "timeout"
        await eventually(lambda: scraped(port + 2, "stand_in_total", what="cancelled"))

        run, records = await bench(url, 300, target=model, concurrency=300, output_tokens=100)
        assert (run.requests["ok"], run.output_tokens) == (300, 30_000)
        assert max(record.in_flight for record in records) == 299


async def test_triton_over_mutual_tls(tmp_path):
    ca = trustme.CA()
    ca.cert_pem.write_to_path(tmp_path / "ca.pem")
    for name in ("triton.test", "client"):
        ca.issue_cert(name).private_key_and_cert_chain_pem.write_to_path(tmp_path / name)
    flags = "--grpc-use-ssl=1", "--grpc-use-ssl-mutual=1", f"--grpc-root-cert={tmp_path}/ca.pem"
    flags += tuple(f"--grpc-server-{part}={tmp_path}/triton.test" for part in ("cert", "key"))
    async with parts.triton(tmp_path, port := parts.free_ports(3), *flags):
        right = {
            "ca_file": tmp_path / "ca.pem",
            "cert_file": tmp_path / "client",
            "server_name": "triton.test",
        }
        for missing in (None, *right):
            target = {
                "model": "ensemble",
                "tls": TlsConfig(**{k: v for k, v in right.items() if k != missing}),
            }
            record = await one(f"grpcs://127.0.0.1:{port + 1}", target=target)
            assert record.outcome == ("unreachable" if missing else "ok")


async def test_the_daemon_outlives_a_grpc_server(tmp_path):
    port, triton = free_port(), parts.free_ports(3)
    url = f"grpc://127.0.0.1:{triton + 1}"

    async def rises(outcome):
        async def count():
            return await scraped(port, "benchd_requests_total", outcome=outcome) + 1

        before = await eventually(count)

        async def has_risen():
            return await count() > before + 3

        await eventually(has_risen)

    async with started("run", "--target", url, "--model=ensemble", "--rate=10", f"--listen={port}"):
        for _ in range(2):
            await rises("unreachable")
            async with parts.triton(tmp_path, triton):
                await rises("ok")
                assert (await cli("check", "--target", url, "--model=vllm_model"))[0] == 0


async def test_llamacpps_own_figures_and_its_restart(tmp_path):
    port, llama = free_port(), free_port()

    async def reads(name, value, **labels):
        async def has_it():
            return await scraped(port, name, **labels) == value

        await eventually(has_it)

    async with started(
        "run", "--target", f"127.0.0.1:{llama}", "--concurrency=6", f"--listen={port}"
    ):
        for restarts in range(2):
            async with parts.llamacpp(tmp_path, llama):
                await reads("benchd_server_running_requests", 4)
                await reads("benchd_server_waiting_requests", 2)
                await reads("benchd_target_events_total", restarts, event="restart")
            await reads("benchd_server_running_requests", None)


async def test_a_default_nginx_buffers_the_stream(tmp_path):
    port, front = free_port(), free_port()
    relay = f"proxy_pass http://127.0.0.1:{port}/;"
    locations = {"/on/": relay, "/off/": f"{relay} proxy_buffering off;"}
    async with started("simulate", f"--listen={port}"), parts.nginx(tmp_path, front, locations):
        await eventually(parts.answers(f"http://127.0.0.1:{port}/v1/models"))
        for tokens in (16, 32, 128):
            url, settings = f"http://127.0.0.1:{front}", {"output_tokens": tokens}
            held, _ = await bench_on_time(f"{url}/on", 5, slo=Slo(tpot=10.0), **settings)
            # A stall of this test can make one burst look like its own.
            assert held.buffered_requests >= 4 and held.good_fraction <= 0.2
            assert held.chunk_gap_count <= (5 - held.buffered_requests) * tokens
            passed, _ = await bench_on_time(f"{url}/off", 5, slo=Slo(tpot=10.0), **settings)
            assert (passed.buffered_requests, passed.good_fraction) == (0, 1)


async def test_llamacpps_router_has_metrics_for_each_model_and_a_scrape_loads_none(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("LLAMA_CACHE", str(tmp_path / "cache"))
    (models := tmp_path / "models").mkdir()
    for name in "ab":
        (models / f"{name}.gguf").symlink_to(parts.RIG / "smol-q8.gguf")
    url = f"http://127.0.0.1:{(port := free_port())}"
    command = [parts.RIG / "llamacpp/bin/llama-server", "--models-dir", models, "--port", port]
    command += ["--host", "127.0.0.1", "--metrics", "--offline", "-t", 1, "-c", 512]
    async with parts.running(command, tmp_path / "log", parts.answers(f"{url}/health")):
        status, output = await cli("check", "--target", url, "--model=a", "--output-tokens=2")
        assert status == 0 and "server metrics: input_tokens, output_tokens" in output

        samples, target = [], Target(TargetConfig(url=url, model="b"))
        await target.detect()
        await Scraper([target], samples.append).poll()
        await target.close()
        listed = json.loads((await get(f"{url}/v1/models"))[1])["data"]
    assert samples == []
    assert {each["id"]: each["status"]["value"] for each in listed} == {
        "a": "loaded",
        "b": "unloaded",
    }
