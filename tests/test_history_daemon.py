"""The history of a running daemon: what it records, and what it survives."""

import contextlib
import json
import os
import sqlite3
import threading

import pytest

from benchd.history.writer import HistoryWriter
from tests.daemons import QUICK, ShiftedClock, probed
from tests.helpers import cli, eventually, get

ONE_PROBE = {"target": "t", "probe": "default", "since": "1h"}


async def history(live, **query):
    status, text = await get(f"{live.url}/api/history", params=query)
    return status, json.loads(text)


async def view(live, **query):
    status, content = await history(live, **ONE_PROBE | query)
    assert status == 200, content
    return content


async def test_every_request_is_counted_once_through_reads_and_a_restart(daemon, server):
    for _ in range(2):
        async with daemon(targets=[probed("t", server.url)]) as live:
            for _ in range(3):  # each read writes the open interval early
                await live.sees("ok")
                await view(live)
    async with daemon(targets=[probed("other", server.url)]) as live:
        seen = await view(live)
    assert seen["total"]["requests"] == live.outcomes("t")["ok"] >= 18
    assert seen["total"]["good_share"] == 1 and seen["total"]["signals"]["ttft"]["p50"] > 0
    kinds = [event["kind"] for event in reversed(seen["events"]) if not event["target"]]
    assert kinds == ["daemon_started", "daemon_stopped"] * 2 + ["daemon_started"]
    assert (live.state / "history.db").stat().st_mode & 0o077 == 0


async def test_the_time_between_two_runs_is_a_gap(daemon, server):
    options = {"clock": (clock := ShiftedClock()), "tuning": QUICK._replace(history_step=1)}
    async with daemon(options, targets=[probed("t", server.url)]) as live:
        await live.sees("ok", 10)
    clock.shift(1800)
    async with daemon(options) as live:
        await live.sees("ok", 10)

        async def view_with_this_run():
            seen = await view(live)
            last_quarter = seen["states"][-len(seen["states"]) // 4 :]
            return seen if any(last_quarter) else None  # once a state was sampled

        seen = await eventually(view_with_this_run)
    observed = [time for time, states in zip(seen["times"], seen["states"], strict=True) if states]
    assert observed[-1] - observed[0] >= 1790 and len(observed) <= 6
    assert sum(value is not None for value in seen["signals"]["ttft"]["p50"]) <= 6


async def test_failures_are_kept_with_their_message(daemon):
    async with daemon(targets=[probed("t", "127.0.0.1:1")]) as live:
        await live.sees("unreachable")
    count = live.outcomes("t")["unreachable"]
    async with daemon(targets=[probed("other", "127.0.0.1:1")]) as live:
        seen = await view(live)
    [failure] = seen["failures"]
    assert (failure["outcome"], failure["count"]) == ("unreachable", count)
    assert "refused" in failure["error"] and seen["total"]["good_share"] == 0


@pytest.mark.parametrize("kept_bytes", [0, 4096])
async def test_a_damaged_file_is_set_aside_and_the_load_goes_on(daemon, server, kept_bytes):
    async with daemon(targets=[probed("t", server.url)]) as live:
        await live.sees("ok")
    whole = (path := live.state / "history.db").read_bytes()
    path.write_bytes(damaged := whole[:kept_bytes] + b"\xff" * (len(whole) - kept_bytes))
    async with daemon() as live:
        await live.sees("ok")
        await live.reaches(1, "state_damaged_files")
        assert (await view(live))["total"]["requests"] >= 3
        assert "history.db.damaged-" in (await live.status())["problems"][0]
    assert [each.read_bytes() for each in live.state.glob("*.damaged-*")] == [damaged]


async def test_the_file_of_a_later_release_is_left_alone(daemon, server):
    def prepare(live):
        live.state.mkdir()
        connection = sqlite3.connect(live.state / "history.db")
        connection.execute("PRAGMA user_version = 2")
        connection.close()
        live.before = (live.state / "history.db").read_bytes()

    async with daemon(None, prepare, targets=[probed("t", server.url)]) as live:
        await live.reaches(0, "history_last_write_successful")
        await live.sees("ok")
        assert "from a newer benchd" in (await live.status())["problems"][0]
        assert (await history(live))[0] == 503
    assert (live.state / "history.db").read_bytes() == live.before


async def test_what_cannot_be_written_waits_and_is_not_lost(daemon, server):
    def prepare(live):
        (live.state / "history.db").mkdir(parents=True)

    options = {"tuning": QUICK._replace(history_step=1)}
    async with daemon(options, prepare, targets=[probed("t", server.url)]) as live:
        await live.reaches(0, "history_last_write_successful")
        await live.sees("ok", 10)
        os.rmdir(live.state / "history.db")
        await live.reaches(1, "history_last_write_successful")
    async with daemon(targets=[probed("other", server.url)]) as live:
        assert (await view(live))["total"]["requests"] == live.outcomes("t")["ok"]


async def test_a_disk_that_hangs_stops_neither_the_load_nor_the_exit(daemon, server, monkeypatch):
    released, calls = threading.Event(), []
    monkeypatch.setattr(HistoryWriter, "write", lambda *_: calls.append(1) or released.wait())
    tuning = QUICK._replace(history_step=1, save_timeout=0.2, final_save_timeout=0.1)
    try:
        async with daemon({"tuning": tuning}, targets=[probed("t", server.url)]) as live:
            await live.reaches(0, "history_last_write_successful")
            await live.sees("ok", 10)
            error = {"error": "cannot read the history: the disk does not answer"}
            assert await history(live) == (503, error)
        assert len(calls) == 1  # threads do not pile up
    finally:
        released.set()


async def test_damage_that_only_a_view_meets_is_repaired_too(daemon, server):
    async with daemon(targets=[probed("t", server.url)]) as live:
        await view(live)
        with contextlib.closing(sqlite3.connect(live.state / "history.db")) as database, database:
            database.execute("UPDATE probes SET target = x'ff'")
        assert (await history(live))[0] == 503
        await live.reaches(1, "state_damaged_files")
        await live.sees("ok")
        assert (await view(live))["total"]["requests"] >= 3


async def test_the_history_can_be_turned_off_and_on_by_a_reload(daemon, server):
    targets, options = [probed("t", server.url)], {"tuning": QUICK._replace(history_step=1)}
    async with daemon(options, targets=targets, history=0) as live:
        await live.sees("ok")
        assert await history(live) == (404, {"error": "this daemon keeps no history"})
        assert not (live.state / "history.db").exists()
        await live.reload(targets=targets, history="7d")
        await eventually((live.state / "history.db").exists)


async def test_a_mistaken_query_says_what_is_wrong(daemon, server):
    async with daemon(targets=[probed("t", server.url)]) as live:
        for query, error in (
            ({"since": "yesterday"}, "since must be a duration such as 90m"),
            ({"until": "2026-13-01"}, "until must be a duration"),
            ({"since": "9999-01-01"}, "since must be in the past"),
            ({"target": "t"}, "give both target and probe"),
            ({"from": "1h"}, "there is no parameter 'from'"),
        ):
            status, content = await history(live, **query)
            assert status == 400 and error in content["error"]
        assert len((await view(live, since="99999999d"))["times"]) <= 361


@pytest.mark.parametrize("length", ["30", "401d"])
async def test_a_retention_out_of_range_is_refused(length):
    status, output = await cli("run", "127.0.0.1:1", "--listen=0", "--history", length)
    assert status == 2 and "must be 0, or from 1h to 400d" in output
