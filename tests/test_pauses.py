import time
from datetime import datetime

import pytest

from benchd.config.hours import parse_hours
from benchd.config.probe import ProbeConfig
from tests.daemons import ShiftedClock, probed
from tests.helpers import read_lines
from tests.scripted import Answer, ScriptedServer, page


def at(text):
    return datetime.fromisoformat(text).timestamp()


@pytest.mark.parametrize(
    ("hours", "inside", "outside"),
    [
        ("Mon-Fri 08:00-18:00", "2027-01-01T17:59Z", "2027-01-01T18:00Z"),
        ("mon – fri 8-18", "2027-01-04T08:00Z", "2027-01-02T12:00Z"),  # noqa: RUF001
        ("Saturday, Sunday", "2027-01-03T23:59Z", "2027-01-04T00:00Z"),
        ("Fri 22:00-06:00", "2027-01-02T05:59Z", "2027-01-01T05:00Z"),
        ("Sun-Tue 00:00-24:00", "2027-01-05T23:59Z", "2027-01-06T00:00Z"),
        ("09:00-10:00 Europe/Berlin", "2027-01-04T08:30Z", "2027-07-05T08:30Z"),
        ("Mon 00:00-01:00 America/Port-au-Prince", "2027-01-04T05:30Z", "2027-01-04T00:30Z"),
    ],
)
def test_hours(hours, inside, outside):
    assert parse_hours(hours).include(at(inside)) and not parse_hours(hours).include(at(outside))


@pytest.mark.parametrize(
    "hours",
    [
        "",
        "weekdays",
        "Mon-",
        "9-9",
        "8-25",
        "08:60-09:00",
        "9am-5pm",
        "8-18 Mars/Base",
        "8-18 ../x",
    ],
)
def test_bad_hours(hours):
    with pytest.raises(ValueError, match="active_hours must"):
        ProbeConfig(active_hours=("Mon", hours))


def test_hours_are_no_part_of_the_workload():
    assert ProbeConfig(active_hours=("Mon",)).fingerprint() == ProbeConfig().fingerprint()


async def test_a_paused_target_is_sent_nothing_at_all(daemon, server):
    server.pages["/v1/models"] = page({"data": [{"id": "m", "owned_by": "vllm"}]})
    server.pages["/metrics"] = Answer(b"vllm:num_requests_running 1\n")
    async with ScriptedServer() as other:
        targets = [probed("t", server.url, rate=50) | {"group": "g"}, probed("u", other.url)]
        async with daemon(targets=targets) as live:
            await live.reaches(1, "server_running_requests")
            status, output = await live.command("pause", "g", "--for", "2h")
            assert status == 0 and output.startswith("t/default: paused until 20")
            assert await live.value("paused") == await live.value("paused", target="t") == 1
            expiry = await live.value("pause_expiry_timestamp_seconds")
            assert expiry == pytest.approx(time.time() + 7200, abs=300)
            await live.sees("ok", 10, target="u")
            connections = server.connections
            await live.rises("skipped_requests_total", 20, reason="paused")
            assert server.connections == connections
            assert await live.value("server_running_requests") is None
            assert (await live.status())["state"] == "paused"

            status, output = await live.command("resume", "t")
            assert status == 2 and "a wider pause still holds" in output
            assert await live.command("resume", "g") == (0, "t/default: resumed\n")
            await live.sees("ok", target="t")
            await live.reaches(1, "server_running_requests")
    assert live.outcomes("t").keys() <= {"ok", "cancelled"}


async def test_a_pause_outlasts_a_restart_and_then_expires(daemon, server):
    async with daemon(targets=[probed("t", server.url)]) as live:
        assert (await live.order("/api/pause"))[0] == 200
    server.received.clear()
    async with daemon({"clock": (clock := ShiftedClock())}) as live:
        await live.reload(targets=[probed("t", server.url), probed("later", server.url)])
        await live.rises("skipped_requests_total", 1, reason="paused", target="later")
        assert await live.value("paused") == 2 and not server.received
        clock.shift(3601)
        await live.sees("ok", target="later")
        assert await live.value("paused") == 0
    assert "unreachable" not in live.outcomes("later")
    events = [
        x["event"] for x in read_lines(live.records) if x.get("target") == "later" and "event" in x
    ]
    assert [event for event in events if event in ("paused", "resumed")] == ["paused", "resumed"]


async def test_a_probe_is_paused_outside_its_hours(daemon, server):
    clock = ShiftedClock()
    clock.set(at("2027-01-04T07:00Z"))
    probes = [{"name": "day", "active_hours": "Mon-Fri 08:00-18:00"}, {"interval": "20ms"}]
    async with daemon({"clock": clock}, targets=[{"url": server.url, "probes": probes}]) as live:
        await live.sees("ok")
        assert await live.value("requests_total", probe="day") == 0
        assert await live.value("paused", probe="day") == 1
        assert await live.value("pause_expiry_timestamp_seconds") is None
        clock.set(at("2027-01-04T08:00Z"))
        await live.sees("ok", 1, probe="day")


@pytest.mark.parametrize(
    ("body", "error"),
    [
        ({"target": "x"}, "the daemon has t default"),
        ({"seconds": 0}, "up to 30 days"),
        ({"seconds": 1e9}, "up to 30 days"),
        ({"targets": "t"}, "unknown field"),
    ],
)
async def test_a_bad_request_pauses_nothing(daemon, server, body, error):
    async with daemon(targets=[probed("t", server.url)]) as live:
        status, answer = await live.order("/api/pause", **body)
        assert status == 400 and error in answer["error"] and await live.value("paused") == 0
