"""Requests through an HTTP proxy, and what the proxy and the server each get to see."""

import asyncio
import base64
import contextlib
import os
from urllib.parse import urlsplit

import grpc
import pytest
import trustme

from benchd.config.section import Invalid, Secret
from benchd.config.server_pair import targets_from
from benchd.config.target import Auth, TargetConfig, TlsConfig
from benchd.config.url import parse_url
from benchd.core.errors import UserError
from benchd.load.target import Target
from benchd.transport.credentials import endpoint_of, page_endpoint, secret_files
from benchd.transport.failure import Failure
from benchd.transport.grpc import GrpcClient
from benchd.transport.proxy_variables import proxy_variable
from benchd.transport.refusal import refuses_secret
from tests.helpers import cli, free_port, one
from tests.scripted import ScriptedServer, page

LOGIN = "me:p%40ss-word"
BASIC = "Basic " + base64.b64encode(b"me:p@ss-word").decode()


class ScriptedProxy:
    """Connects to loopback whatever the host, so a name that it is given need not resolve."""

    def __init__(self):
        self.heads, self.reply, self.delay = [], None, 0.0

    async def serve(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
            self.heads.append(head := (await reader.readuntil(b"\r\n\r\n")).decode())
            if self.reply is not None:
                writer.write(self.reply)
                return
            method, target, rest = head.split(" ", 2)
            url = urlsplit(f"//{target}" if method == "CONNECT" else target)
            from_server, to_server = await asyncio.open_connection("127.0.0.1", url.port)
            if method == "CONNECT":
                await asyncio.sleep(self.delay)
                writer.write(b"HTTP/1.0 200 Connection established\r\n\r\n")
            else:
                to_server.write(f"{method} {url.path} {rest}".encode())
            await asyncio.gather(copy(reader, to_server), copy(from_server, writer))


async def copy(reader, writer):
    with contextlib.closing(writer):
        while data := await reader.read(65536):
            writer.write(data)


@pytest.fixture(autouse=True)
def no_proxy_variables(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
async def proxy():
    scripted = ScriptedProxy()
    async with await asyncio.start_server(scripted.serve, "127.0.0.1", 0) as listener:
        scripted.authority = f"127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        scripted.url = f"http://{LOGIN}@{scripted.authority}"
        yield scripted


async def test_plain_http_is_forwarded_and_the_proxy_resolves_the_name(server, proxy):
    url = f"http://llm.invalid:{server.port}"
    record = await one(url, target={"proxy": proxy.url})
    assert (record.outcome, record.clock) == ("ok", "kernel")
    starts = {head.split(" HTTP/")[0] for head in proxy.heads}
    assert starts >= {f"GET {url}/v1/models", f"POST {url}/v1/chat/completions"}
    assert all(f"Proxy-Authorization: {BASIC}\r\n" in head for head in proxy.heads)


@pytest.mark.usefixtures("stalls_ignored")
async def test_a_tunnel_keeps_each_sides_secrets_and_is_connect_time(
    proxy, pki, tmp_path, monkeypatch
):
    monkeypatch.setenv("KEY", "sesame")
    proxy.delay, tls = 0.05, TlsConfig(ca_file=tmp_path / "ca.pem")
    target = {"proxy": proxy.url, "tls": tls, "auth": Auth(token_env="KEY")}
    async with ScriptedServer(pki("llm.invalid")) as server:
        server.pages = {"/v1/models?key=sesame": server.pages["/v1/models"]}
        record = await one(f"https://llm.invalid:{server.port}?key=sesame", target=target)
    assert (record.outcome, record.clock) == ("ok", "kernel") and record.connect_seconds >= 0.05
    for head in proxy.heads:
        assert head.startswith(f"CONNECT llm.invalid:{server.port} ") and BASIC in head
        assert "sesame" not in head
    assert not any("proxy-authorization" in request.headers for request in server.received)


@pytest.mark.parametrize("scheme", ["http", "https", "grpc"])
@pytest.mark.parametrize(
    ("status", "problem"),
    [(407, "refuses the login"), (403, "refuses access to"), (502, "cannot reach")],
)
async def test_a_proxys_refusal_is_called_the_proxys(proxy, scheme, status, problem):
    proxy.reply = b"HTTP/1.1 %d No\r\nServer: squid/6\r\nContent-Length: 0\r\n\r\n" % status
    named = {"backend": "triton" if scheme == "grpc" else "openai", "model": "m"}
    target = Target(TargetConfig(url=f"{scheme}://llm.invalid:1", proxy=proxy.url, **named))
    await target.detect(30)
    await target.close()
    assert target.problem.message.startswith(f"the proxy {proxy.authority} {problem}")
    assert (target.server, target.problem.outcome) == (None, "unreachable")
    assert refuses_secret(target.problem) == (status == 407)


async def test_other_failures_on_the_way(server, proxy):
    through = {"proxy": proxy.url}
    server.answer = page({"error": "not your model"}, 403)
    server.answer.headers["Content-Type"] = "application/json"
    assert "not your model" in (await one(server.url, target=through)).error
    proxy.reply = b"HTTP/1.1 502 Bad Gateway\r\nContent-Length: 0\r\n\r\n"
    assert "or from the server behind it" in (await one(server.url, target=through)).error
    for proxy.reply in (b"", b"SSH-2.0\r\n\r\n", b"HTTP/1.1 200 OK\r\n" + b"a" * 100_000):
        assert (await one("https://llm.invalid", target=through)).error.startswith("the proxy")
    error = (await one(server.url, target={"proxy": f"127.0.0.1:{free_port()}"})).error
    assert error.startswith("cannot connect to the proxy")


async def test_the_login_is_in_no_output(server, proxy, tmp_path):
    server.answer = lambda request: page({"error": f"p@ss-word {request.headers}"}, 500)
    files = "--json", tmp_path / "result", "--records", tmp_path / "records"
    _, output = await cli("bench", server.url, "--requests=1", "--proxy", proxy.url, *files)
    everything = output + (tmp_path / "result").read_text() + (tmp_path / "records").read_text()
    assert "<secret>" in output and "ss-word" not in everything and BASIC[6:] not in everything


@pytest.mark.parametrize("secure", [False, True])
async def test_grpc_uses_the_proxy_only_when_told_to(proxy, tmp_path, monkeypatch, secure):
    async def answer(request, context):
        return repr(context.invocation_metadata()).encode()

    server, methods = grpc.aio.server(), {"M": grpc.unary_unary_rpc_method_handler(answer)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("S", methods)])
    if secure:
        (ca := trustme.CA()).cert_pem.write_to_path(tmp_path / "ca.pem")
        issued = ca.issue_cert("llm.invalid", "localhost")
        pair = issued.private_key_pem.bytes(), issued.cert_chain_pems[0].bytes()
        port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([pair]))
    else:
        port = server.add_insecure_port("127.0.0.1:0")

    async def call(host, server_name=None, **keys):
        tls = (
            TlsConfig(ca_file=tmp_path / "ca.pem", server_name=server_name)
            if secure
            else TlsConfig()
        )
        url = f"{'grpcs' if secure else 'grpc'}://{host}:{port}"
        client = GrpcClient(endpoint_of(TargetConfig(url=url, tls=tls, **keys)))
        try:
            return await client.call("/S/M", b"")
        finally:
            await client.close()

    await server.start()
    try:
        monkeypatch.setenv("https_proxy", proxy.url)
        assert await call("localhost") and not proxy.heads
        assert b"Basic" not in await call("llm.invalid", proxy="env")
        monkeypatch.setenv("no_proxy", "*,invalid,127.0.0.1")
        assert await call("other.invalid", "llm.invalid", proxy=proxy.url)
        hosts = [head.split()[1] for head in proxy.heads if BASIC in head]
        assert hosts == [f"llm.invalid:{port}", f"other.invalid:{port}"]
        if secure:
            with pytest.raises(Failure, match="through the proxy"):
                await call("not-on-the-certificate.invalid", proxy=proxy.url)
    finally:
        await server.stop(0)


@pytest.mark.parametrize("scheme", ["http", "grpc"])
async def test_a_failed_connection_mentions_the_variables(proxy, monkeypatch, scheme):
    url = f"{scheme}://127.0.0.1:{free_port()}"
    assert "proxy" not in (await one(url)).error.lower()
    monkeypatch.setenv("HTTP_PROXY", proxy.url)
    error = (await one(url)).error
    assert "HTTP_PROXY is set" in error and "--proxy env" in error and "ss-word" not in error
    assert "PROXY" not in (await one(url, target={"proxy": "off"})).error
    monkeypatch.setenv("NO_PROXY", "127.0.0.0/8")
    assert "NO_PROXY exempts" in (await one(url, target={"proxy": "env"})).error
    assert not proxy.heads


@pytest.mark.parametrize(
    ("no_proxy", "url", "is_exempt"),
    [
        ("*", "a.test", True),
        ("x, .Test", "a.test", True),
        ("*.a.test", "b.a.test", True),
        ("a.test", "ba.test", False),
        ("a.test:80", "a.test", True),
        ("a.test:80", "a.test:81", False),
        ("10.0.0.0/8", "10.1.2.3", True),
        ("10.0.0.0/8,::1", "11.1.2.3", False),
        ("::1", "[::1]", True),
        ("[::1]:81", "[::1]:81", True),
    ],
)
def test_no_proxy(monkeypatch, no_proxy, url, is_exempt):
    monkeypatch.setenv("http_proxy", "proxy.test:3128")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert proxy_variable(parse_url(url)[0]) == (None if is_exempt else "http_proxy")


def test_metrics_pages_follow_the_target_unless_they_are_local(monkeypatch):
    def route(page_url, proxy):
        target = TargetConfig(url="llm.test", proxy=proxy)
        return str(page_endpoint(target, endpoint_of(target), page_url).proxy)

    monkeypatch.setenv("http_proxy", "usual.test:1")
    monkeypatch.setenv("no_proxy", "gpu.test")
    assert route("llm.test:9", "env") == "the proxy usual.test:1"
    assert route("gpu.test", "own.test:2") == "the proxy own.test:2"
    assert route("gpu.test", "env") == route("localhost:9400", "own.test:2") == "None"
    assert route("llm.test", None) == "None"


async def test_a_proxy_in_a_file_can_be_replaced_while_it_runs(server, proxy, tmp_path):
    (file := tmp_path / "proxy").write_text(f"127.0.0.1:{free_port()}")
    config = TargetConfig(url=server.url, proxy=Secret(file=file))
    target = Target(config)
    file.write_text(proxy.url)
    target.use_endpoint(endpoint_of(config))
    await target.detect()
    assert target.server and proxy.heads and secret_files(config) == {file}


def test_each_server_of_a_comparison_may_have_its_own():
    def proxies(**options):
        return [target.proxy for target in targets_from("a:1", "b:1", options)]

    assert proxies(proxy="p:1") == ["p:1", "p:1"]
    assert proxies(proxy="p:1", new_proxy="off") == ["p:1", "off"]


def test_a_bad_proxy_is_refused_without_being_quoted(monkeypatch):
    for bad in ("socks5://me:hunter2@a:1", "me:hunter2@a:1/b", "me:hunter2/@a", "yes"):
        with pytest.raises(Invalid) as raised:
            TargetConfig(url="a", proxy=bad)
        assert "hunter2" not in str(raised.value)
    with pytest.raises(Invalid, match="login in its URL"):
        TargetConfig(url="a", proxy="p:1", headers={"Proxy-Authorization": BASIC})
    monkeypatch.setenv("ALL_PROXY", "socks5://a:1")
    with pytest.raises(UserError, match="ALL_PROXY must start with http://"):
        endpoint_of(TargetConfig(url="a", proxy="env"))
