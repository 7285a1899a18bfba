"""From a slowdown, through a real Prometheus and a real Alertmanager, to a webhook."""

import contextlib
import json
import re
import shutil
from datetime import UTC, datetime
from pathlib import Path

import yaml
from aiohttp import web

from benchd.notify import alertmanager as own_format
from benchd.notify.message import trial_message
from benchd.transport.listener import serving
from tests.e2e import parts
from tests.helpers import eventually, free_port, get, started

DEPLOY = Path(__file__).parents[2] / "deploy"
RULES = [str(DEPLOY / "rules" / name) for name in ("recording.yaml", "alerts.yaml")]


@contextlib.asynccontextmanager
async def alertmanager(folder, to_slack=False):
    """The shipped configuration with shorter waits. Yields its address and what it has sent."""
    sent = {"pages": [], "warnings": [], "slack": []}

    async def receive(request):
        sent[request.match_info["receiver"]].append(await request.json())
        return web.Response(text="ok")

    app = web.Application()
    app.router.add_post("/{receiver}", receive)
    async with serving(app, "127.0.0.1", 0) as webhook:
        config = yaml.safe_load((DEPLOY / "alertmanager.yaml").read_text())
        config["route"] |= {"group_wait": "3s", "group_interval": "1s"}
        *receivers, slack = config["receivers"]
        (folder / "slack-url").write_text(f"{webhook}/slack")
        slack["slack_configs"][0]["api_url_file"] = str(folder / "slack-url")
        for receiver in receivers:
            receiver["webhook_configs"][0]["url"] = f"{webhook}/{receiver['name']}"
            if to_slack:
                receiver["slack_configs"] = slack["slack_configs"]
        for name in config["templates"]:
            shutil.copy(DEPLOY / name, folder)
        (folder / "alertmanager.yaml").write_text(yaml.dump(config))
        address = f"127.0.0.1:{free_port()}"
        command = [
            "prometheus-alertmanager",
            f"--config.file={folder}/alertmanager.yaml",
            f"--storage.path={folder}/alertmanager",
            f"--web.listen-address={address}",
            "--cluster.listen-address=",
        ]
        ready = parts.answers(f"http://{address}/-/ready")
        async with parts.running(command, folder / "alertmanager.log", ready):
            yield address, sent


def configuration(url):
    probes = [{"name": name, "interval": "200ms", "output_tokens": 4} for name in ("a", "b")]
    target = {"name": "llm", "url": url, "labels": {"team": "search"}, "probes": probes}
    return yaml.dump({"targets": [target], "alarm": {"block": "1s", "learning": "16s"}})


async def test_a_slowdown_pages_once_and_resolves(tmp_path):
    async with contextlib.AsyncExitStack() as stack:
        start = stack.enter_async_context
        address, sent = await start(alertmanager(tmp_path))
        alerting = {"alertmanagers": [{"static_configs": [{"targets": [address]}]}]}
        port, server = free_port(), f"127.0.0.1:{free_port()}"
        query = await start(parts.prometheus(tmp_path, port, rule_files=RULES, alerting=alerting))
        await start(started("simulate", "--listen", server))
        await eventually(parts.answers(f"http://{server}/metrics"))
        (tmp_path / "benchd.yaml").write_text(configuration(f"http://{server}"))
        await start(started("run", tmp_path / "benchd.yaml", f"--listen=127.0.0.1:{port}"))

        async def deploy(**settings):
            url, change = f"http://{server}/simulator", {"restart": True, **settings}
            assert (await get(url, method="POST", json=change))[0] == 200

        healthy = 'count(benchd_regression_active{signal!="prefill"} == 0) == 4'
        await eventually(lambda: query(healthy), patience=180)
        assert sent["pages"] == []

        await deploy(prefill_ms=4)
        await eventually(lambda: sent["pages"], patience=180)
        both = 'count(benchd_regression_active{signal="ttft"} == 1) == 2'
        await eventually(lambda: query(both), patience=180)
        await deploy(prefill_ms=1)
        await eventually(lambda: sent["pages"][-1]["status"] == "resolved", patience=180)

    assert [page["status"] for page in sent["pages"]] == ["firing", "resolved"]
    [alert] = sent["pages"][0]["alerts"]
    assert alert["labels"] == {
        "alertname": "BenchdLatencyRegression",
        "severity": "critical",
        "job": "benchd",
        "instance": f"127.0.0.1:{port}",
        "target": "llm",
        "team": "search",
    }
    summary = alert["annotations"]["summary"]
    said = r"TTFT of probe [ab] is ×(\S+) its baseline since the restart; cause: slower_prefill;"
    assert (found := re.search(said + r" onset: 20\d\d-", summary)), summary
    assert float(found[1]) > 1.5


async def test_alertmanager_groups_and_inhibits(tmp_path):
    def alert(name, severity, instance, target=None):
        labels = {"alertname": f"Benchd{name}", "severity": severity, "instance": instance}
        labels |= {"job": "benchd"} | ({"target": target} if target else {})
        return {"labels": labels, "startsAt": datetime.now(UTC).isoformat()}

    alerts = [
        alert("TargetDown", "critical", "well", "down"),
        alert("ProbeSilent", "critical", "well", "down"),
        alert("LatencyRegression", "warning", "well", "down"),
        alert("LatencyRegression", "warning", "well", "slow"),
        alert("ProbeSilent", "critical", "stuck", "one"),
        alert("ProbeSilent", "critical", "stuck", "two"),
        alert("Silent", "critical", "dead"),
        alert("Late", "warning", "dead"),
        alert("SloBurn", "critical", "dead", "three"),
    ]
    async with alertmanager(tmp_path) as (address, sent):
        url = f"http://{address}/api/v2/alerts"
        assert (await get(url, method="POST", json=alerts))[0] == 200
        await eventually(lambda: len(sent["pages"]) >= 3 and sent["warnings"])
        held = json.loads((await get(url, params={"active": "false"}))[1])

    def name(alert):
        return f"{alert['labels']['alertname']} {alert['labels'].get('target', '')}".strip()

    def told(receiver):
        return sorted(sorted(map(name, message["alerts"])) for message in sent[receiver])

    assert told("pages") == [
        ["BenchdProbeSilent one", "BenchdProbeSilent two"],
        ["BenchdSilent"],
        ["BenchdTargetDown down"],
    ]
    assert told("warnings") == [["BenchdLatencyRegression slow"]]
    assert sorted(map(name, held)) == [
        "BenchdLate",
        "BenchdLatencyRegression down",
        "BenchdProbeSilent down",
        "BenchdSloBurn three",
    ]


def posted(target, summary, severity="critical", **more):
    labels = {"alertname": "BenchdTargetDown", "severity": severity, "job": "benchd"}
    return {
        "labels": labels | {"instance": "i", "group": "llm", "target": target},
        "annotations": {"summary": summary, "runbook_url": "https://git.example/runbook.md#x"},
        "startsAt": "2020-01-01T00:00:00Z",
        **more,
    }


async def test_the_slack_template_gives_a_text_in_which_a_servers_words_stay_words(tmp_path):
    nasty = "since model <!channel> @here ``` & <http://evil.invalid|x>"
    async with alertmanager(tmp_path, to_slack=True) as (address, sent):

        async def message_about(*alerts):
            url, count = f"http://{address}/api/v2/alerts", len(sent["slack"])
            assert (await get(url, method="POST", json=alerts))[0] == 200
            await eventually(lambda: len(sent["slack"]) > count)
            return sent["slack"][-1]["attachments"][0]

        firing = await message_about(posted("<@U1>", nasty))
        ended = await message_about(posted("<@U1>", nasty, endsAt=datetime.now(UTC).isoformat()))
        many = await message_about(*(posted(f"t{n}", "slow", "warning") for n in range(25)))
    assert firing["text"] == (
        "*BenchdTargetDown* (critical), since 2020-01-01 00:00:00Z "
        "<https://git.example/runbook.md#x|Runbook>\n```since model &lt;!channel&gt; @\u200bhere "
        "''' &amp; &lt;http://evil.invalid|x&gt;```\n"
    )
    assert firing["title"] == firing["fallback"] == "&lt;@\u200bU1&gt;: 1 firing"
    assert [each["color"] for each in (firing, ended, many)] == ["danger", "good", "warning"]
    assert "(resolved)" in ended["text"] and ended["title"].endswith(": 1 resolved")
    assert many["title"] == "llm: 25 firing" and many["text"].count("```slow```") == 10
    assert many["text"].endswith("These are the first 10 of 25.\n")


async def test_benchds_own_payload_has_the_shape_of_alertmanagers(tmp_path):
    def shape(mapping):
        return {key: type(value) for key, value in mapping.items()}

    own = own_format.payload(trial_message(datetime.now(UTC).timestamp()), "pages")
    [alert] = own["alerts"]
    async with alertmanager(tmp_path) as (address, sent):
        url = f"http://{address}/api/v2/alerts"
        assert (await get(url, method="POST", json=[alert]))[0] == 200
        [real] = await eventually(lambda: sent["warnings"])
    assert shape(own) == shape(real) and own["version"] == real["version"]
    [echoed] = real["alerts"]
    assert len(alert.pop("fingerprint")) == len(echoed.pop("fingerprint"))
    starts = [datetime.fromisoformat(each.pop("startsAt")) for each in (alert, echoed)]
    assert alert == echoed and starts[0] == starts[1]
