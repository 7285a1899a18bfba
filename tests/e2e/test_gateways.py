"""Real servers behind a real reverse proxy, forward proxy and gateway, and the real Ollama."""

import contextlib
import socket

import aiohttp
import pytest
import trustme

from benchd import aio
from benchd.config.target import Auth, TlsConfig
from tests.e2e import parts
from tests.helpers import bench, bench_on_time, eventually, free_port, get, one, started

KEYED = {"auth": Auth(token_env="KEY")}
COMPRESSING = "gzip on; gzip_types *; gzip_min_length 0;"


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("KEY", "sk-sesame")


def figures(record):
    return record.outcome, record.input_tokens, record.output_tokens, record.error


async def measured(url, **options):
    """The figures of two requests, through the Python API, which lets the URL select the API."""
    run = await aio.bench(url, requests=2, concurrency=1, warmup=0, **options)
    assert not run.errors and run.calibration_note is None
    return run.settings["api"], run.input_tokens, run.output_tokens, run.ttft_seconds is not None


@contextlib.asynccontextmanager
async def tinyproxy(folder, *directives):
    """Yields its host and port, and its log."""
    port, log = free_port(), folder / "tinyproxy.log"
    lines = f"Port {port}", "Listen 127.0.0.1", "LogLevel Connect", *directives, ""
    (config := folder / "tinyproxy.conf").write_text("\n".join(lines))

    async def listens():
        with socket.socket() as sock:
            return sock.connect_ex(("127.0.0.1", port)) == 0

    async with parts.running(["tinyproxy", "-d", "-c", config], log, listens) as process:
        yield f"127.0.0.1:{port}", log
        process.terminate()


@contextlib.asynccontextmanager
async def nginx_with_tls(folder, upstream):
    """Yields its URL, and the settings that trust it."""
    port, ca = free_port(), trustme.CA()
    ca.cert_pem.write_to_path(folder / "ca.pem")
    ca.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
    tls = (
        f"listen 127.0.0.1:{port} ssl; ssl_certificate {folder}/server.pem; "
        f"ssl_certificate_key {folder}/server.pem;"
    )
    relay = f"if ($http_proxy_authorization) {{ return 418; }} proxy_pass {upstream};"
    async with parts.nginx(folder, free_port(), {"/": f"{relay} proxy_buffering off;"}, tls):
        yield f"https://127.0.0.1:{port}", TlsConfig(ca_file=folder / "ca.pem")


@pytest.mark.usefixtures("stalls_ignored")
async def test_nginx_with_a_prefix_a_key_and_a_closed_list(tmp_path):
    port, front = free_port(), free_port()
    to_v1 = f"proxy_pass http://127.0.0.1:{port}/v1/; proxy_buffering off;"
    locations = {
        "/team/": f'if ($http_authorization != "Bearer sk-sesame") {{ return 401; }} '
        f"proxy_pass http://127.0.0.1:{port}/; proxy_buffering off;",
        "/api/v3/": f"if ($arg_key != s3cret) {{ return 403; }} {to_v1}",
        "/openai/deployments/smol/": f"if ($http_api_key != sk-sesame) {{ return 401; }} {to_v1}",
        "/openai/deployments/smol/models": "return 403;",
        "/": "return 404;",
    }
    async with parts.llamacpp(tmp_path, port), parts.nginx(tmp_path, front, locations):
        url = f"http://127.0.0.1:{front}"
        assert "check the token" in (await one(f"{url}/team")).error
        for path, target, backend in (
            ("/team", KEYED, "llamacpp"),
            ("/api/v3?key=s3cret", {}, "llamacpp"),
            ("/openai/deployments/smol/chat/completions?api-version=1", KEYED, "openai"),
        ):
            run, [record] = await bench(url + path, target=target, output_tokens=8)
            assert figures(record) == ("ok", 64, 8, None)
            assert (run.backend, run.model) == (backend, "smol") and "s3cret" not in repr(run)
        assert await measured(f"{url}/api/v3/completions?key=s3cret") == (
            "completions",
            128,
            32,
            True,
        )
        wrong = await one(f"{url}/team", target=KEYED | {"backend": "openai", "model": "other"})
        assert "does not list the model other" in wrong.error


async def test_nginx_buffering_and_gzip(tmp_path):
    port, front = free_port(), free_port()
    relay, unbuffered = f"proxy_pass http://127.0.0.1:{port}/;", "proxy_buffering off;"
    locations = {
        "/gzip/": f"{relay} {unbuffered} {COMPRESSING}",
        "/asked/": f"if ($http_accept_encoding$request_method = identityPOST) {{ return 406; }} "
        f"{relay} {unbuffered} {COMPRESSING}",
        "/unasked/": f"proxy_pass http://127.0.0.1:{front}/gzip/; {unbuffered} "
        "proxy_http_version 1.1; proxy_set_header Accept-Encoding gzip;",
        "/buffered/": f"{relay} {COMPRESSING}",
    }
    async with started("simulate", f"--listen={port}"), parts.nginx(tmp_path, front, locations):
        await eventually(parts.answers(f"http://127.0.0.1:{port}/v1/models"))
        url = f"http://127.0.0.1:{front}"
        body = {"model": "simulated", "prompt": "a", "max_tokens": 2, "stream": True}
        for path, asked in (("asked", "gzip"), ("unasked", "identity")):
            options = {"json": body, "headers": {"Accept-Encoding": asked}}
            async with aiohttp.request("POST", f"{url}/{path}/v1/completions", **options) as reply:
                assert (reply.status, reply.headers["Content-Encoding"]) == (200, "gzip")
        for path, probe in (("asked", {"compression": True}), ("unasked", {})):
            run, records = await bench_on_time(f"{url}/{path}", 3, output_tokens=32, **probe)
            assert {figures(each) for each in records} == {("ok", 64, 32, None)}
            # Only chunks that were decoded as they arrived have times of their own.
            assert run.buffered_requests == 0 and all(each.tpot_seconds for each in records)
        run, records = await bench_on_time(f"{url}/buffered", 5, output_tokens=32, compression=True)
        assert {figures(each) for each in records} == {("ok", 64, 32, None)}
        assert sum(each.tpot_seconds is None for each in records) >= 4


async def test_tinyproxy_forwards_http_and_tunnels_tls(tmp_path, monkeypatch):
    direct = f"http://127.0.0.1:{(port := free_port())}"
    async with (
        parts.llamacpp(tmp_path, port, "--api-key", "sk-sesame"),
        nginx_with_tls(tmp_path, direct) as (secure, tls),
        tinyproxy(tmp_path, "BasicAuth me hunter2") as (proxy, log),
    ):
        for url, target in ((direct, KEYED), (secure, KEYED | {"tls": tls})):
            through = target | {"proxy": f"me:hunter2@{proxy}", "reuse_connections": True}
            _, records = await bench(url, 3, target=through, output_tokens=8)
            assert {figures(each) for each in records} == {("ok", 64, 8, None)}
            assert all(each.clock == "kernel" and not each.buffered for each in records)
            for login, problem in (("", "wants a login"), ("me:wrong@", "refuses the login")):
                error = (await one(url, target=target | {"proxy": login + proxy})).error
                assert error.startswith(f"the proxy {proxy} {problem}")
        assert f"POST {direct}/v1/chat/completions" in log.read_text()
        assert f"CONNECT {secure.removeprefix('https://')}" in log.read_text()

        monkeypatch.setenv("all_proxy", f"http://me:hunter2@{proxy}")
        monkeypatch.setenv("no_proxy", "other.test")
        checked = await aio.check(direct, proxy="env", token_env="KEY")
        assert checked.passed and checked.targets[0].samples[0].server.output_tokens > 0
        assert f"GET {direct}/metrics" in log.read_text()
        for scheme in ("http", "https"):
            error = (
                await one(f"{scheme}://127.0.0.1:{free_port()}", target={"proxy": "env"})
            ).error
            assert error.startswith(f"the proxy {proxy} cannot reach")


async def test_tinyproxy_tunnels_grpc_to_triton(tmp_path):
    port = parts.free_ports(3)
    rules = "BasicAuth me hunter2", f"ConnectPort {port + 1}"
    async with parts.triton(tmp_path, port), tinyproxy(tmp_path, *rules) as (proxy, log):
        url = f"grpc://127.0.0.1:{port + 1}"
        target = {"model": "vllm_model", "proxy": f"me:hunter2@{proxy}"}
        run, _ = await bench(url, 20, target=target, concurrency=5)
        assert (run.requests["ok"], run.output_tokens) == (20, 320)
        assert f"CONNECT 127.0.0.1:{port + 1}" in log.read_text()
        assert "wants a login" in (await one(url, target=target | {"proxy": proxy})).error
        barred = await one(f"grpc://127.0.0.1:{port}", target=target)
        assert barred.error.startswith(f"the proxy {proxy} refuses access")
        whole = f"http://127.0.0.1:{port}/v2/models/ensemble/generate_stream"
        run, _ = await bench(whole, target={"proxy": target["proxy"]})
        assert (run.model, run.requests["ok"], run.output_tokens) == ("ensemble", 1, 16)


@pytest.mark.usefixtures("stalls_ignored")
async def test_litellm(tmp_path):
    chat_port, embed_port, port = free_port(), free_port(), free_port()
    chat, embed = f"http://127.0.0.1:{chat_port}", f"http://127.0.0.1:{embed_port}"
    routes = (
        ("chat", "openai/smol", f"{chat}/v1"),
        ("claude", "anthropic/smol", chat),
        ("embed", "openai/minilm", f"{embed}/v1"),
    )
    config = {
        "model_list": [
            {"model_name": name, "litellm_params": {"model": model, "api_base": at, "api_key": "a"}}
            for name, model, at in routes
        ],
        "general_settings": {"master_key": "sk-sesame"},
    }
    embedding = [parts.SERVE, "embeddings", embed_port]
    async with (
        parts.llamacpp(tmp_path, chat_port),
        parts.running(embedding, tmp_path / "embed.log", parts.answers(f"{embed}/health")),
        parts.litellm(tmp_path, port, config),
    ):
        url = f"http://127.0.0.1:{port}"
        wrong_key = {"headers": {"Authorization": "Bearer sk-wrong"}}
        assert "check the token" in (await one(url, target=wrong_key)).error
        assert "one of chat, claude, embed" in (await one(url, target=KEYED)).error
        for path, model, expected in (
            ("/v1", "chat", ("chat", 128, 32, True)),
            ("/chat/completions", "chat", ("chat", 128, 32, True)),
            ("/v1/responses", "chat", ("responses", 128, 32, True)),
            ("/v1/embeddings", "embed", ("embeddings", 128, 0, False)),
        ):
            assert await measured(url + path, model=model, token_env="KEY") == expected
        # This API cannot force a length.
        api, inputs, outputs, _ = await measured(
            f"{url}/v1/messages", model="claude", token_env="KEY"
        )
        assert (api, inputs) == ("messages", 128) and 2 <= outputs <= 32
        unknown = await aio.check(url, backend="openai", model="chit", token_env="KEY")
        [probe] = unknown.targets[0].probes
        assert "Invalid model name" in probe.record.error and "one of chat" in " ".join(probe.notes)


async def test_ollama(tmp_path):
    async with parts.ollama(tmp_path, port := free_port()):
        url = f"http://127.0.0.1:{port}"
        for path, selected in (("/v1", "chat"), ("/v1/completions", "completions")):
            api, inputs, outputs, _ = await measured(url + path, model="smol")
            assert (api, inputs) == (selected, 128) and 2 <= outputs <= 32  # it forces no length
        await get(f"{url}/api/delete", method="DELETE", json={"model": "smol"})
        assert '"data":null' in (await get(f"{url}/v1/models"))[1]
        assert "has no models" in (await one(url)).error
