"""The daemon's web port: authentication, TLS and the status as JSON."""

import base64
import contextlib
import json
import socket
import ssl

import aiohttp
import pytest
import trustme
from aiohttp import web

from benchd.cli.options import ADDRESS
from benchd.core.files import replace_file
from benchd.daemon.auth import WebAuth
from benchd.transport.listener import serving
from tests.daemons import probed
from tests.helpers import cli, eventually, free_port, get

ADMIN_PATHS = ("/-/reload", "/api/pause", "/api/resume", "/api/baseline/accept")


def basic(password):
    return {"Authorization": "Basic " + base64.b64encode(f"anyone:{password}".encode()).decode()}


def issue(folder):
    """A certificate from a new CA, and a client that trusts it."""
    ca, context = trustme.CA(), ssl.create_default_context()
    replace_file(
        folder / "web.pem", ca.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.bytes()
    )
    ca.configure_trust(context)
    return context


async def test_the_password_reads_and_only_the_token_changes(daemon, server, tmp_path):
    (password := tmp_path / "password").write_text("sésame:1\r\n", encoding="utf-8-sig")
    options = {"auth": WebAuth(password_file=password)}
    async with daemon(options, targets=[probed("t", server.url)]) as live:
        token = (live.state / "token").read_text()

        async def status(path, headers, method="GET"):
            return (await get(live.url + path, headers=headers, method=method))[0]

        wrong = [
            {},
            basic(""),
            basic("sésame"),
            {"Authorization": "Basic é"},
            {"Authorization": "Bearer"},
        ]
        right = [basic("sésame:1"), {"Authorization": "bearer sésame:1"}]
        for path in ("/", "/status.js", "/metrics", "/api/status", "/api/history"):
            assert [await status(path, each) for each in wrong + right] == [401] * 5 + [200] * 2
        async with aiohttp.ClientSession() as session:  # the page's own requests open no dialog
            for headers in ({}, {"X-Requested-With": "fetch"}):
                async with session.get(live.url, headers=headers) as refusal:
                    challenges = "WWW-Authenticate" in refusal.headers
                    assert refusal.status == 401 and challenges == (not headers)
        for path in ADMIN_PATHS:
            assert {
                await status(path, each, "POST") for each in (*wrong, *right, basic(token))
            } == {401}
            assert await status(path, {"Authorization": f"Bearer {token}"}) == 405
        assert await status("/-/healthy", {}) == await status("/-/ready", {}) == 200
        assert "t/default" in (await live.command("baseline", "show"))[1]

        replace_file(password, b"new")

        async def takes_the_new_one():
            return await status("/metrics", basic("new")) == 200

        await eventually(takes_the_new_one)
        assert await status("/metrics", right[0]) == 401


async def test_the_status_keeps_the_fields_of_version_0_1_0_and_says_why(daemon, server):
    targets = [probed("up", server.url), probed("gone", "127.0.0.1:1")]
    async with daemon(targets=targets) as live:
        await live.sees("ok")
        await live.sees("unreachable")
        status = await live.status()
        brief = json.loads((await get(f"{live.url}/api/status?points=false"))[1])
    released = "v version time state empty_groups problems probes past_alarms failures"
    of_probe = "target group probe labels state paused_until backing_off backend model version"
    assert status.keys() >= set(released.split())
    gone, up = status["probes"]
    assert up.keys() >= {*of_probe.split(), "signals", "ttft", "energy"}
    assert up.keys() - brief["probes"][1].keys() == {"ttft"}
    assert {state: n for state, n in status["counts"].items() if n} == {"down": 1, "learning": 1}
    assert "refused" in gone["reason"] and 0 <= status["time"] - gone["since"] < 60


async def test_tls_and_its_renewal(daemon, server, tmp_path):
    first = issue(tmp_path)

    def over_tls(live):
        live.url, live.client = live.url.replace("http:", "https:"), {"ssl": first}

    options = {"auth": WebAuth(cert_file=tmp_path / "web.pem")}
    async with daemon(options, over_tls, targets=[probed("t", server.url)]) as live:
        with pytest.raises(aiohttp.ClientError):
            await get(f"http://127.0.0.1:{live.port}/metrics")
        assert (await live.command("pause"))[0] == 0
        (tmp_path / "web.pem").write_text("half of a file")
        await live.reaches(0, "config_last_reload_successful")
        live.client = {"ssl": issue(tmp_path)}
        await live.reaches(1, "config_last_reload_successful")
        assert await live.command("resume") == (0, "t/default: resumed\n")


async def test_a_daemon_without_a_token_takes_no_admin_request(daemon, server):
    async with daemon({"folder": None}, targets=[probed("t", server.url)]) as live:
        for path in ADMIN_PATHS:
            for given in ("Bearer ", "Bearer None"):
                assert (
                    await get(live.url + path, method="POST", headers={"Authorization": given})
                )[0] == 401


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        (["--web-key-file", __file__], "needs --web-cert-file"),
        (["--web-cert-file", __file__], "not a PEM certificate"),
        (["--web-password-file", "/dev/null"], "is empty"),
        (["--records-limit", "1GB"], "needs --records"),
        (["--shard", "3/3"], "such as 0/3 to 2/3"),
    ],
)
async def test_mistakes(flags, error):
    status, output = await cli("run", "--target=127.0.0.1:1", "--listen=0", *flags)
    assert status == 2 and error in output


async def test_an_address_without_a_host_is_served_over_ipv4_and_ipv6():
    hosts = ["127.0.0.1"]
    with contextlib.suppress(OSError), socket.create_server(("::1", 0), family=socket.AF_INET6):
        hosts.append("[::1]")
    port = free_port()
    async with serving(web.Application(), *ADDRESS.parse(f":{port}")) as address:
        assert (address.host, address.port) == ("0.0.0.0", port)
        for host in hosts:
            assert (await get(f"http://{host}:{port}/"))[0] == 404
