"""Receivers, their payloads, and the daemon and `benchd check` sending to them."""

import json
import os
import re

import pytest
from aiohttp import web

from benchd.config.notify import ReceiverConfig, parse_external_url
from benchd.config.yaml_reader import load_config
from benchd.core.errors import UserError
from benchd.core.files import replace_file
from benchd.notify import alertmanager, slack
from benchd.notify.message import Message, trial_message
from benchd.notify.receiver import NotifyTuning
from benchd.notify.webhook import DeliveryError, read_webhooks
from benchd.transport.listener import serving
from tests.daemons import QUICK, probed
from tests.helpers import cli, cli_streams, eventually, free_port
from tests.on_call import OnCall
from tests.scripted import ScriptedServer, fine, page
from tests.webhooks import SECRET, webhook

PROMPT = QUICK._replace(
    check_states_every=0.02,
    recover_after=0.01,
    drain_timeout=1,
    notify=NotifyTuning(0.1, 2, least_calm=0.2, first_retry=0.02, longest_retry=0.05),
)


@pytest.fixture
async def hook():
    async with webhook() as running:
        yield running


def opened(url, **more):
    [only] = read_webhooks((ReceiverConfig(url=url, **more),))
    return only


@pytest.mark.parametrize(
    ("receivers", "problem"),
    [
        ("[{url: hooks.example/s3cret}]", "url must start with http:// or https://"),
        ("[{url: 'http://h:s3cret/'}]", "url has a bad host or port"),
        ("[{url: 'http://h/s3cret x'}]", "url must be ASCII without spaces"),
        ("[{url: 'http://h/', format: teams}]", "format must be one of alertmanager, slack"),
        ("[{url: 'http://h/', min_severity: info}]", "must be one of warning, critical"),
        ("[{url: 'http://h/', after: 2d}]", "after must be 1d or less"),
        ("[{format: slack}]", "needs url"),
        ("[{url: 'http://h/s3cret'}, {url: 'http://h/s3cret'}]", "has one url twice"),
        ("[{url: {env: A}, name: '2'}, {url: {env: B}}]", "has two named '2'"),
    ],
)
def test_a_bad_receiver_is_refused_without_its_url(tmp_path, receivers, problem):
    (tmp_path / "c.yaml").write_text(f"targets: [url: a]\nnotify: {receivers}")
    with pytest.raises(UserError, match=f"c.yaml:2: .*{problem}") as refused:
        load_config(tmp_path / "c.yaml")
    assert "s3cret" not in str(refused.value)


@pytest.mark.parametrize("url", ["benchd", "http://u:p@h/", "http://h/?a", "http://h/|<!here>"])
def test_a_bad_external_url_is_refused(url):
    with pytest.raises(ValueError, match="must"):
        parse_external_url(url)


def test_slacks_own_url_needs_no_format():
    assert opened("https://hooks.slack.com/services/x").format == "slack"
    assert opened("https://example.invalid/hooks.slack.com").format == "alertmanager"


def message_of(count, text):
    [report] = trial_message(1e9).reports
    report = report._replace(headline=text, gist=text, details=[text] * 30, link="http://b/#/x")
    return Message("b", [report] * count, "http://b")


@pytest.mark.parametrize("count", [1, 3, 4, 1000])
@pytest.mark.parametrize("repeats", [1, 100])
def test_in_slack_a_servers_text_stays_text_and_fits_one_message(count, repeats):
    nasty = "<!channel> @here <@U1> ``` <http://evil.invalid|click> &lt; " * repeats
    text = slack.payload(message_of(count, nasty))["text"]
    link = "http://b/#/x" if count == 1 else "http://b/"
    assert re.findall(r"<.*?>", text) == [f"<{link}|Open the status page>"]
    assert not re.search(r"@\w|&(?!amp;|lt;|gt;)", text) and len(text) <= 4000
    shown, more = text.count("```") / 2, re.search(r"and ([\d,]+) more", text)
    assert shown >= 1 and shown + (int(more[1].replace(",", "")) if more else 0) == count


def test_a_long_list_of_alerts_says_how_many_are_left_out():
    payload = alertmanager.payload(message_of(600, "a"), "1")
    assert (len(payload["alerts"]), payload["truncatedAlerts"]) == (500, 100)


async def test_the_url_and_the_headers_are_sent_as_written(hook):
    url = f"{hook.base}/v1/a@b?sp=%2Ftriggers%2Frun&sig=a%2Bb"
    await opened(url, headers={"Authorization": "Bearer k"}).send(trial_message(1e9))
    [request] = hook.requests
    assert hook.base + request.raw_path == url and request.headers["Authorization"] == "Bearer k"
    assert request.content_type == "application/json"


async def test_the_proxy_of_the_environment_is_used(hook, monkeypatch):
    for name in ("no_proxy", "NO_PROXY", "HTTP_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", hook.base)
    await opened(f"http://127.0.0.1:{free_port()}/x").send(trial_message(1e9))
    assert len(hook.messages) == 1
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with pytest.raises(DeliveryError, match="cannot connect: "):
        await opened(f"http://127.0.0.1:{free_port()}/x").send(trial_message(1e9))


async def test_a_login_comes_from_the_url_and_never_from_netrc(hook, monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("default login me password mine")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    for url in (hook.url, hook.url.replace("://", "://u:p%40@")):
        await opened(url).send(trial_message(1e9))
    assert [each.headers.get("Authorization") for each in hook.requests] == [None, "Basic dTpwQA=="]


async def test_a_failure_says_why_and_never_shows_the_url(hook, pki):
    async def failure(url, timeout=10):
        with pytest.raises(DeliveryError) as failed:
            await opened(url).send(trial_message(1e9), timeout)
        assert not re.search("s3cret|T0123", str(failed.value))
        return failed.value

    for hook.status in (404, 429, 302):
        refusal = await failure(hook.url)
        assert str(refusal).startswith(f"HTTP {hook.status}: no_service") and refusal.wait == 7
    assert len(hook.requests) == 3
    closed = f"http://127.0.0.1:{free_port()}/{SECRET}"
    assert str(await failure(closed)) == "cannot connect: connection refused"
    async with serving(web.Application(), "127.0.0.1", 0, pki()) as untrusted:
        assert "certificate is not trusted" in str(await failure(f"{untrusted}/{SECRET}"))
    hook.may_answer.clear()
    assert str(await failure(hook.url, 0.05)) == "no answer within 0.05 s"


async def test_an_outage_is_told_once_across_a_restart_and_then_its_end(
    daemon, server, hook, caplog
):
    options = {"tuning": PROMPT, "external_url": "https://ops.example/benchd"}
    targets = [probed("a/b", server.url) | {"labels": {"team": "search"}}]
    server.answer = page({"error": "<!channel> out of memory"}, 500)
    async with webhook() as chat:
        notify = [{"url": hook.url, "after": 0}, {"url": chat.url, "format": "slack", "after": 0}]
        async with daemon(options, targets=targets, notify=notify) as live:
            await live.reaches(2, "notifications_sent_total")
        async with daemon(options, targets=targets, notify=notify[::-1]) as live:
            await live.sees("server_error", 5)
            assert await live.value("notifications_sent_total") == 0
            server.answer = fine
            await hook.has(2)
            await chat.has(2)
            shown = await live.page() + json.dumps(await live.status())
    assert "s3cret" not in shown + caplog.text + (live.state / "state.json").read_text()
    firing, resolved = hook.messages
    assert (firing["status"], resolved["status"]) == ("firing", "resolved")
    assert firing["groupKey"] == resolved["groupKey"]
    [alert] = firing["alerts"]
    assert (
        alert["labels"]
        == firing["commonLabels"]
        == {
            "alertname": "BenchdTargetDown",
            "severity": "critical",
            "job": "benchd",
            "instance": "ops.example",
            "target": "a/b",
            "team": "search",
        }
    )
    link = "https://ops.example/benchd/#/probe/a%2Fb/default"
    assert alert["generatorURL"] == link and "out of memory" in alert["annotations"]["description"]
    down, recovered = (each["text"] for each in chat.messages)
    assert down.startswith(":red_circle: *a/b is down* (critical)") and f"<{link}|" in down
    assert "&lt;!channel&gt; out of memory" in down and "*a/b has recovered*" in recovered


async def test_a_receiver_that_fails_or_hangs_holds_up_nothing_and_is_retried(daemon, server, hook):
    server.answer, hook.status = page({}, 500), 503
    async with webhook() as hung, webhook() as well:
        hung.may_answer.clear()
        named = {"hung": hung, "failing": hook, "well": well}
        notify = [{"url": each.url, "name": name, "after": 0} for name, each in named.items()]
        targets = [probed("t", server.url, rate=50)]
        async with daemon({"tuning": PROMPT}, targets=targets, notify=notify) as live:
            await well.has(1)
            await live.rises("notification_failures_total", receiver="failing")
            await live.sees("server_error", 10)
            [problem] = (await live.status())["problems"]
            assert problem.startswith("cannot notify receiver failing: HTTP 503")
            assert await live.value("notification_failures_total", receiver="well") == 0
            hook.status = 200
            await live.reaches(1, "notifications_sent_total", receiver="failing")
            assert len(hung.requests) == 1 and hung.messages == []
            hung.may_answer.set()
            await live.reaches(3, "notifications_sent_total")
            assert (await live.status())["problems"] == []
    assert len(hook.messages) == len(well.messages) == len(hung.messages) == 1


async def test_a_reload_adds_and_removes_receivers_and_a_rotated_url_repeats_nothing(
    daemon, server, hook, tmp_path
):
    server.answer, targets = page({}, 500), [probed("t", server.url)]
    notify = [{"url": {"file": "hook"}, "after": 0}]
    async with daemon({"tuning": PROMPT}, targets=targets) as live:
        live.write(targets=[probed("other", server.url)], notify=notify)
        status, answer = await live.order("/-/reload")
        assert status == 500 and "receiver 1: " in json.dumps(answer)
        assert await live.value("paused", target="other") is None
        (tmp_path / "hook").write_text(f"{hook.base}/old\n")
        await live.reload(targets=targets, notify=notify)
        await hook.has(1)
        loaded = await live.value("config_last_reload_success_timestamp_seconds")
        replace_file(tmp_path / "hook", f"{hook.base}/new".encode())

        async def is_reread():
            return await live.value("config_last_reload_success_timestamp_seconds") > loaded

        await eventually(is_reread)
        await live.sees("server_error")
        server.answer = fine
        await hook.has(2)
        await live.reload(targets=targets)
        assert await live.value("notifications_sent_total") is None
    sent = [(r.path, m["status"]) for r, m in zip(hook.requests, hook.messages, strict=True)]
    assert sent == [("/old", "firing"), ("/new", "resolved")]
    assert hook.messages[0]["externalURL"] == live.url


async def test_a_kill_right_after_a_message_does_not_repeat_it(daemon, server, hook):
    server.answer, notify = page({}, 500), [{"url": hook.url, "after": 0}]
    tuning = PROMPT._replace(save_every=3600)
    async with daemon({"tuning": tuning}, targets=[probed("t", server.url)], notify=notify) as live:
        await eventually((live.state / "state.json").exists)
        [incidents] = json.loads((live.state / "state.json").read_text())["state"][
            "incidents"
        ].values()
        assert len(hook.messages) == 1 and incidents["target t"]["news"] is None


async def test_a_problem_of_benchd_itself_is_a_warning():
    call = OnCall(min_severity="warning")
    call.own_problems = ["cannot read \udcff"]
    await call.run(16)
    call.restart()
    assert call.headlines == ["benchd needs attention"]


async def test_check_sends_a_test_message_only_when_asked(server, hook, tmp_path):
    config = tmp_path / "c.yaml"
    config.write_text(f"targets: [url: '{server.url}']\nnotify: [url: {{env: HOOK}}]")
    status, output = await cli("check", config, "--offline")
    assert status == 2 and "receiver 1: the environment variable HOOK is empty" in output
    env = os.environ | {"HOOK": hook.url}
    status, output = await cli("check", config, env=env)
    assert status == 0 and "receiver 1 (alertmanager): valid" in output and not hook.requests
    status, out, err = await cli_streams("check", config, "--test-notify", "--json", "-", env=env)
    assert status == 0 and "accepted a test message" in err
    assert json.loads(out)["receivers"][0]["sent"]
    assert [each["status"] for each in hook.messages] == ["firing", "resolved"]
    hook.status = 404
    status, output = await cli("check", server.url, "--notify", hook.url, "--notify-format=slack")
    assert status == 1 and "(slack): the test message failed: HTTP 404: no_service" in output
    assert "s3cret" not in output


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        (["localhost:1", "--notify", "s3cret"], "--notify must start with http://"),
        (["localhost:1", "--notify-after=1m"], "--notify-after needs --notify"),
        (["c.yaml", "--notify-env=HOOK"], "work only with a URL"),
    ],
)
async def test_bad_flags(flags, problem):
    status, output = await cli("run", *flags)
    assert status == 2 and problem in output and "s3cret" not in output


async def test_each_notify_flag_adds_a_receiver(server):
    async with ScriptedServer() as one, ScriptedServer() as other:
        for each in (one, other):
            each.pages["/hook"] = page({})
        hooks = (f"--notify={each.url}/hook" for each in (one, other))
        assert (await cli("check", server.url, *hooks, "--notify-format=slack"))[0] == 0
        assert len(one.received) == len(other.received) == 1


async def test_a_url_in_place_of_its_file_is_not_shown(tmp_path):
    text = "targets: [{url: '127.0.0.1:1'}]\nnotify: [{url: {file: 'http://127.0.0.1:1/S3CRET'}}]"
    (tmp_path / "c.yaml").write_text(text)
    status, output = await cli("check", tmp_path / "c.yaml", "--offline")
    assert status == 2 and "not a URL" in output and "S3CRET" not in output
