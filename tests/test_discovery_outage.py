"""While discovery fails, an address may pass to another service."""

import contextlib

import pytest
from msgspec.structs import replace

from benchd.core.record import Outcome
from benchd.load.server_loss import loss_in_stream
from tests.helpers import event, eventually, record
from tests.scripted import Answer, ScriptedServer, fine, page
from tests.test_discovery import BRISK, refreshed_group, write_targets
from tests.test_prometheus import DETAIL

GROUP = {"group": "g", "file_sd": "t.json", "auth": {"token_file": "token"}, **BRISK}


@pytest.fixture
def outage(daemon, server, tmp_path):
    @contextlib.asynccontextmanager
    async def run(pod, **keys):
        """A daemon that has found `server` and `pod`, and whose source has then gone bad."""
        (tmp_path / "token").write_text("of-the-group")
        write_targets(tmp_path / "t.json", *(f"127.0.0.1:{each.port}" for each in (server, pod)))
        async with daemon(discovery=[GROUP | keys]) as live:
            await live.sees("ok", target=f"g/127.0.0.1:{pod.port}")
            (tmp_path / "t.json").unlink()
            await live.reaches(0, "discovery_up")
            yield live

    return run


async def test_a_service_that_takes_over_an_address_is_sent_nothing(outage, server, tmp_path):
    pod = await ScriptedServer().__aenter__()
    async with outage(pod) as live:
        await pod.__aexit__()
        await live.reaches(1, "discovered_targets")
        async with ScriptedServer(port=pod.port) as successor:
            await live.reload(discovery=[GROUP | {"labels": {"a": "b"}}])
            await live.sees("ok", 20, target=f"g/127.0.0.1:{server.port}")
            assert not successor.connections and f":{pod.port}" not in await live.page()
            write_targets(tmp_path / "t.json", f"127.0.0.1:{pod.port}")
            await live.sees("ok", target=f"g/127.0.0.1:{pod.port}")


@pytest.mark.parametrize(
    ("listing", "keys", "reason"),
    [
        (page({"data": [{"id": "stranger"}]}), {}, "it serves another model"),
        (page({"data": [{"id": "stranger"}]}), {"model": "m"}, "it serves another model"),
        (Answer(b"<html>"), {}, "no inference server answers there"),
        (page({}, 401), {}, "it refuses access"),
    ],
)
async def test_an_address_that_changes_hands_unseen_is_dropped(
    outage, caplog, listing, keys, reason
):
    async with ScriptedServer() as pod, outage(pod, **keys) as live:
        pod.pages["/v1/models"] = listing
        await live.reaches(1, "discovered_targets")
    assert (
        f"dropped g/127.0.0.1:{pod.port}, which discovery cannot confirm: {reason}" in caplog.text
    )
    assert "stranger" not in live.records.read_text()


async def test_a_server_that_only_fails_stays(outage):
    async with ScriptedServer() as pod, outage(pod) as live:
        pod.answer = pod.pages["/v1/models"] = page({}, 500)
        before = len(pod.received)
        await eventually(lambda: sum(r.path == "/v1/models" for r in pod.received[before:]) > 2)
        await live.sees("server_error")
        pod.answer = fine
        await live.sees("ok", target=f"g/127.0.0.1:{pod.port}")


async def test_an_unconfirmed_target_does_not_return_from_a_pause(outage):
    async with ScriptedServer() as pod, outage(pod) as live:
        await live.order("/api/pause", target=f"g/127.0.0.1:{pod.port}")
        await live.order("/api/resume")
        await live.reaches(1, "discovered_targets")


async def test_a_loss_counts_from_the_last_confirmation(tmp_path):
    files = bad, good = tmp_path / "bad.json", tmp_path / "good.json"
    write_targets(bad, "back:1", "gone:1", "twice:1")
    write_targets(good, "down:1", "twice:1")
    group = await refreshed_group(*files)
    group.note_lost("g/back:1", "why")
    await group.refresh()
    for name in ("gone:1", "down:1", "twice:1"):
        group.note_lost(f"g/{name}", "why")
    assert not group.drop_lost()
    bad.unlink()
    await group.refresh()
    assert group.drop_lost() == {"g/gone:1": "why"}
    await group.refresh()
    assert [each.name for each in group.found] == ["back:1", "down:1", "twice:1"]
    assert not group.drop_lost()


async def test_a_source_that_fails_whole_confirms_nothing(tmp_path):
    write_targets(tmp_path / "t.json", "a:1", "b:1")
    group = await refreshed_group(tmp_path / "t.json", max_targets=2)
    write_targets(tmp_path / "t.json", "a:1", "b:1", "c:1")
    await group.refresh()
    group.note_lost("g/a:1", "why")
    assert group.drop_lost() == {"g/a:1": "why"}
    await group.refresh()
    assert [each.name for each in group.found] == ["b:1"]


def test_a_silent_address_and_a_restart_are_losses_but_a_slow_answer_is_not():
    def timeout(sent_after):
        return record(outcome=Outcome.TIMEOUT, detail=replace(DETAIL, sent_after=sent_after))

    assert loss_in_stream(timeout(None)) == ("t", "it could not be reached")
    assert loss_in_stream(event("restart")) == ("t", "its server has restarted")
    assert loss_in_stream(timeout(0.001)) is None
