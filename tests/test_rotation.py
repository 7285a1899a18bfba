"""A secret's file changes under a running daemon."""

import asyncio

import pytest

from benchd.config.target import Auth, TargetConfig
from benchd.core.files import replace_file
from benchd.daemon.secret_rotation import SecretRotation, read_offer
from benchd.daemon.tuning import DaemonTuning
from benchd.load.target import Target
from benchd.transport.failure import refusal
from benchd.transport.refusal import refuses_secret
from tests.daemons import QUICK, probed
from tests.helpers import LoopClock, eventually, in_virtual_time, read_lines
from tests.scripted import Answer, ScriptedServer, fine, page
from tests.test_discovery import BRISK, write_targets

TOKEN = {"auth": {"token_file": "token"}}
UNWATCHED = {"tuning": QUICK._replace(check_files_every=3600)}


class Lock:
    """Makes a scripted server refuse every key but `key`."""

    def __init__(self, server, header="authorization", pages=("/v1/models", "/metrics")):
        self.key, self._header = "old-secret", header
        server.pages["/v1/models"] = page({"data": [{"id": "m", "owned_by": "vllm"}]})
        server.pages["/metrics"] = Answer(b"vllm:num_requests_running 1\n")
        server.answer = server.calibration = self.guarding(fine)
        for path in pages:
            server.pages[path] = self.guarding(server.pages[path])

    def guarding(self, answer):
        def guarded(request):
            if request.headers.get(self._header, "").removeprefix("Bearer ") != self.key:
                return page({"error": "no"}, 401)
            return answer(request) if callable(answer) else answer

        return guarded


def tokens(server):
    return {each.headers["authorization"].removeprefix("Bearer ") for each in server.received}


def failures(live):
    lines = read_lines(live.records)
    return [x for x in lines if x.get("error") or x.get("outcome", "ok") not in ("ok", "cancelled")]


@pytest.fixture(autouse=True)
def write_token(tmp_path):
    def write(text):
        replace_file(tmp_path / "token", text.encode())

    write("old-secret")
    return write


async def test_each_server_gets_only_its_own_token_if_the_url_follows(daemon, server, write_token):
    Lock(server)
    server.pages["/metrics"] = page({}, 403)  # for everyone, which is no refusal of the token
    async with ScriptedServer() as new, daemon(targets=[probed("t", server.url) | TOKEN]) as live:
        await live.sees("ok")
        write_token("new-secret")
        await live.reload(targets=[probed("t", server.url) | TOKEN | {"labels": {"a": "b"}}])
        await live.sees("ok", 10)
        await live.reload(targets=[probed("t", new.url) | TOKEN])
        await eventually(lambda: new.measured)
    assert (tokens(server), tokens(new)) == ({"old-secret"}, {"new-secret"})
    assert not failures(live)


@pytest.mark.parametrize("is_noticed", [True, False])
@pytest.mark.parametrize("where", ["token", "header of a probe"])
async def test_a_rotation_counts_no_failure(daemon, server, write_token, where, is_noticed):
    probe = {"concurrency": 4, "interval": "20ms"}
    if where == "token":
        lock, target = Lock(server), probed("t", server.url, **probe) | TOKEN
    else:
        lock = Lock(server, "x-key", pages=())
        target = probed("t", server.url, **probe, headers={"X-Key": {"file": "token"}})
    async with daemon(UNWATCHED, targets=[target]) as live:
        for key in ("new-secret", "third-secret"):
            await live.reaches(1, "server_running_requests")
            write_token(key)
            if is_noticed:
                await live.order("/-/reload")
                await live.sees("ok")
            lock.key = key
            await live.sees("ok", 20)
        assert await live.value("requests_total", outcome="cancelled") == 0
    assert not failures(live)


async def test_a_scrape_that_is_refused_first_is_repeated(daemon, server, write_token):
    lock = Lock(server, pages=["/metrics"])
    async with daemon(UNWATCHED, targets=[probed("t", server.url, interval="1h") | TOKEN]) as live:
        await live.reaches(1, "server_running_requests")
        await live.reaches(1, "requests_total", outcome="ok")
        write_token("new-secret")
        lock.key = "new-secret"
        server.pages["/metrics"] = lock.guarding(Answer(b"vllm:num_requests_running 2\n"))
        await live.reaches(2, "server_running_requests")
    assert not failures(live)


async def test_a_detection_that_is_refused_first_is_repeated(server, tmp_path, write_token):
    class Supervisor:
        async def refused(self, target):
            target.use_endpoint(read_offer(target.config, {}, None).latest.endpoint)
            target.note_new_secrets()

    config = TargetConfig(url=server.url, auth=Auth(token_file=tmp_path / "token"))
    target = Target(config, supervisor=Supervisor())
    write_token("new-secret")
    Lock(server).key = "new-secret"
    await target.detect(timeout=60)
    assert (target.server.model, target.problem) == ("m", None)


async def test_a_new_replica_gets_the_groups_secret_and_calibrates(
    daemon, server, tmp_path, write_token, caplog
):
    write_targets(tmp_path / "t.json", first := f"127.0.0.1:{server.port}")
    group = {"group": "g", "file_sd": "t.json", **TOKEN, **BRISK}
    async with (
        ScriptedServer() as old,
        ScriptedServer() as new,
        daemon(UNWATCHED, discovery=[group]) as live,
    ):
        Lock(new, pages=()).key = "new-secret"
        await live.sees("ok")
        write_token("new-secret")
        write_targets(tmp_path / "t.json", first, *(f"127.0.0.1:{s.port}" for s in (old, new)))
        for each in (server, old, new):
            await live.sees("ok", target=f"g/127.0.0.1:{each.port}")
    assert tokens(server) == tokens(old) == {"old-secret"}
    assert not failures(live) and "calibration failed" not in caplog.text


async def test_a_secret_waits_while_an_edit_is_rejected(daemon, server, write_token):
    lock, target = Lock(server), probed("t", server.url) | TOKEN
    async with daemon(targets=[target]) as live:
        write_token("new-secret")
        await live.order("/-/reload")
        replace_file(live.file, b"targets: [{url: another-server, tpyo: 1}]")
        assert (await live.order("/-/reload"))[0] == 500
        lock.key = "new-secret"
        await live.sees("rejected")
        assert tokens(server) == {"old-secret"}
        await live.reload(targets=[target])
        await live.sees("ok")


async def test_a_refusal_waits_for_an_edit_that_has_not_been_loaded(daemon, server, write_token):
    lock = Lock(server, pages=())
    options = {"tuning": UNWATCHED["tuning"]._replace(catch_up_timeout=600)}
    async with (
        ScriptedServer() as new,
        daemon(options, targets=[probed("t", server.url) | TOKEN]) as live,
    ):
        await live.sees("ok")
        write_token("new-secret")
        live.write(targets=[probed("t", new.url) | TOKEN])
        lock.key, sent = None, len(server.measured)
        await eventually(lambda: len(server.measured) > sent)
        await live.order("/-/reload")
        await eventually(lambda: new.measured)
    assert tokens(server) == {"old-secret"} and not failures(live)
    assert sum(live.outcomes("t").values()) >= len(server.measured) + 1


def test_a_secret_that_works_is_kept_for_five_minutes(tmp_path, write_token):
    async def sent_each_minute():
        clock, sent = LoopClock(), []
        config = TargetConfig(url="127.0.0.1:1", auth=Auth(token_file=tmp_path / "token"))
        target = Target(config, clock)
        rotation = SecretRotation(
            lambda target, access: target.use_endpoint(access.endpoint),
            None,
            clock,
            DaemonTuning().keep_secret_for,
        )
        rotation.offer(target, read_offer(config, {}, None))
        write_token("new-secret")
        for _ in range(6):  # reloads that change nothing do not prolong the wait
            rotation.offer(target, read_offer(config, {}, rotation.state_of(config)))
            rotation.end_expired_waits()
            sent.append(target.endpoint.headers["Authorization"])
            await asyncio.sleep(60)
        return sent

    assert in_virtual_time(sent_each_minute()) == ["Bearer old-secret"] * 5 + ["Bearer new-secret"]


@pytest.mark.parametrize(
    ("status", "message", "is_refusal"),
    [
        (403, "", True),
        (503, "This protocol is restricted, expecting header 'triton-grpc-protocol-key'", True),
        (400, "Invalid API Key", True),
        (400, "the prompt is too long", False),
        (429, "too many requests for this API key", False),
    ],
)
def test_what_counts_as_a_refusal(status, message, is_refusal):
    assert refuses_secret(refusal(status, message)) == is_refusal
