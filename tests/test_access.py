"""TLS, credentials, and keeping secrets out of every output."""

import base64
import json
from pathlib import Path
from urllib.parse import quote

import pytest

from benchd.config.section import Secret
from benchd.config.target import Auth, TargetConfig, TlsConfig
from benchd.core.errors import UserError
from benchd.transport.credentials import endpoint_of
from tests.daemons import probed
from tests.helpers import cli, one
from tests.scripted import Answer, ScriptedServer, chat, page, sse


async def test_certificates_are_verified(pki, tmp_path):
    trusting = TlsConfig(ca_file=tmp_path / "ca.pem")
    async with ScriptedServer(pki()) as server:
        assert "not trusted" in (await one(server.url)).error
        assert not server.received
        record = await one(server.url, target={"tls": trusting}, output_tokens=3000)
        assert (record.outcome, record.output_tokens) == ("ok", 3000)
    async with ScriptedServer(pki("llm.test")) as server:
        assert "mismatch" in (await one(server.url, target={"tls": trusting})).error
        named = TlsConfig(ca_file=tmp_path / "ca.pem", server_name="llm.test")
        assert (await one(server.url, target={"tls": named})).outcome == "ok"


async def test_client_certificates(pki, tmp_path):
    async with ScriptedServer(pki(mutual=True)) as server:
        record = await one(server.url, target={"tls": TlsConfig(ca_file=tmp_path / "ca.pem")})
        assert record.outcome == "unreachable" and "client certificate" in record.error
        mutual = TlsConfig(ca_file=tmp_path / "ca.pem", cert_file=tmp_path / "client.pem")
        assert (await one(server.url, target={"tls": mutual})).outcome == "ok"


async def test_credentials_and_headers_are_sent(server, tmp_path, monkeypatch):
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbfs3cret\r\n")
    monkeypatch.setenv("KEY", "k3y")
    target = {"auth": Auth(token_file=tmp_path / "token"), "headers": {"X-Key": Secret(env="KEY")}}
    await one(server.url, target=target, headers={"user-agent": "mine"}, extra={"seed": 1})
    sent = {(r.headers["authorization"], r.headers["x-key"]) for r in server.received}
    assert sent == {("Bearer s3cret", "k3y")}
    assert (server.measured[0].headers["user-agent"], server.measured[0].body["seed"]) == (
        "mine",
        1,
    )

    await one(server.url.replace("//", "//me:p%40ss@"))
    assert server.measured[1].headers["authorization"] == "Basic bWU6cEBzcw=="
    await one(server.url, target={"auth": Auth(username="me", password_env="KEY")})
    assert server.measured[2].headers["authorization"] == "Basic bWU6azN5"


async def test_a_server_that_echoes_secrets_gets_none_into_any_output(server, tmp_path):
    server.answer = lambda request: page({"error": f"hunter2 {request}"}, 500)
    server.pages = {"/v1/models?key=abcd+ef/gh==": server.pages["/v1/models"]}
    url = server.url.replace("//", "//me:hunter2@") + "?key=abcd+ef/gh=="
    files = "--json", tmp_path / "result", "--records", tmp_path / "records"
    status, output = await cli("bench", url, "--requests=1", "--header=X-Key: 0123456789", *files)
    everything = output + (tmp_path / "result").read_text() + (tmp_path / "records").read_text()
    assert status == 1 and "Basic <secret>" in output
    for secret in ("hunter2", "abcd", "0123456789", base64.b64encode(b"me:hunter2").decode()):
        assert secret not in everything


async def test_a_plain_header_garbles_no_name(server, tmp_path):
    server.pages["/v1/models"] = page({"data": [{"id": "simulated", "owned_by": "vllm"}]})
    server.pages["/version"] = page({"version": "0.11.0-a"})
    headers = "X-Team: platform team a", "X-Routing-Key: simulated", "X-Key: max length"
    files = "--json", tmp_path / "result", "--records", tmp_path / "records"
    flags = [f"--header={header}" for header in headers]
    status, output = await cli("bench", server.url, "--requests=1", *flags, *files)
    everything = output + (tmp_path / "result").read_text() + (tmp_path / "records").read_text()
    assert status == 0 and "simulated on vllm 0.11.0-a" in output and "secret" not in everything


async def test_an_escaped_token_reaches_no_output_of_the_daemon_or_of_check(
    daemon, server, tmp_path, caplog
):
    caplog.set_level("INFO")
    (tmp_path / "token").write_text(token := "sk/open+'sesame\"")
    echo = f"{quote(token).lower()} {json.dumps(token).replace('/', chr(92) + '/')} {token!r}"
    server.pages["/v1/models"] = page({"data": [{"id": f"m {echo}"}]})
    target = probed("t", server.url, interval="20ms", prompt="Hello", expect={"text": "Hi"})
    async with daemon(targets=[target | {"auth": {"token_file": "token"}}]) as live:
        server.answer = Answer(sse(chat(echo, echo), "[DONE]"))
        await live.sees("wrong_output")
        server.answer = Answer(echo.encode(), 500)
        await live.sees("server_error")
        outputs = [await live.page(), str(await live.status()), (await cli("check", live.file))[1]]
    for output in (*outputs, caplog.text, live.records.read_text()):
        assert "<secret>" in output and "sesame" not in output


@pytest.mark.parametrize(
    "arguments",
    [
        ["run", "me:hunter2@localhost"],
        ["run", "me:hunter2@localhost:1", "--rate=0"],
        ["compare", "me:hunter2@localhost:1", "http://me:hunter2@localhost:port"],
        ["bench", "http://me:hunter2@localhost:port"],
        ["bench", "http://me:1/hunter2@localhost"],
        ["bench", "localhost:1", "http://localhost:1/?key=hunter2"],
        ["bench", "localhost:1", "--header", "Authorization Bearer hunter2"],
        ["bench", "localhost:1", "--token-env", "hunter2"],
    ],
)
async def test_a_mistake_does_not_echo_a_secret(arguments):
    status, output = await cli(*arguments)
    assert status == 2 and "hunter2" not in output


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"auth": Auth(token_env="NOT_SET")}, "variable NOT_SET is empty or not set"),
        ({"headers": {"X": "a\r\nInjected: 1"}}, "must be one line"),
        ({"tls": TlsConfig(ca_file=Path(__file__))}, "holds no PEM certificate"),
    ],
)
def test_unusable_credentials_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        endpoint_of(TargetConfig(url="https://localhost", **settings))
