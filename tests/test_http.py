"""The HTTP transport, against real sockets."""

import asyncio
import errno
import itertools
import socket
import sys

import pytest

from benchd.config.probe_sections import Slo
from benchd.config.url import Address
from benchd.transport import dial, poller
from benchd.transport.failure import Failure
from benchd.transport.tuning import TransportTuning
from tests.helpers import bench, free_port, one
from tests.scripted import Answer, ScriptedServer, chat, fine, page, sse

WHOLE = sse(chat("a"), chat("b", "length"), "[DONE]")


@pytest.mark.parametrize("load", [{"concurrency": 300}, {"rate": 1000}])
async def test_no_hidden_connection_limit(server, load):
    everyone = asyncio.Barrier(300)

    async def once_all_are_open(request):
        await everyone.wait()
        return fine(request)

    server.answer = once_all_are_open
    run, records = await bench(server.url, requests=300, **load)
    assert run.requests["ok"] == 300
    assert sorted(record.in_flight for record in records) == list(range(300))


async def test_failures_count_against_the_good_fraction_and_are_never_retried(server):
    server.answer = lambda r: fine(r) if r is server.measured[0] else page({}, 503)
    run, _ = await bench(server.url, requests=10, concurrency=10, slo=Slo(ttft=60))
    assert (run.good_fraction, run.requests["overloaded"], len(server.measured)) == (0.1, 9, 10)
    assert sum(run.histograms["duration_seconds"].counts) <= 1


@pytest.mark.parametrize("reuse", [False, True])
async def test_a_server_that_closes_though_it_offered_keep_alive(server, reuse):
    server.answer = server.calibration = Answer(WHOLE, then="close")
    run, _ = await bench(
        server.url,
        requests=40,
        target={"reuse_connections": reuse},
        transport={"keep_alive_proof": 0},
    )
    assert run.requests["ok"] == len({r.prompt for r in server.measured}) == 40
    assert len(server.measured) == 40


@pytest.mark.parametrize(("reuse", "connections"), [(False, 23), (True, 2)])
async def test_connections_are_fresh_unless_asked(server, reuse, connections):
    await bench(
        server.url,
        requests=20,
        target={"reuse_connections": reuse},
        transport={"keep_alive_proof": 0},
    )
    assert server.connections == connections  # with detection and calibration


@pytest.mark.parametrize(
    ("answer", "outcome", "message"),
    [
        (Answer(b"HTTP/1.0 200 OK\r\n\r\n" + WHOLE, raw=True), "ok", None),
        (Answer(b"HTTP/1.1 100 Go\r\n\r\nHTTP/1.1 200 OK\r\n\r\n" + WHOLE, raw=True), "ok", None),
        (Answer(WHOLE, then="hang"), "ok", None),
        (Answer(b"HTTP/1.1 200 OK\r\nContent-Length: 999\r\n\r\n", raw=True), "bad_stream", "lost"),
        (Answer(b"SSH-2.0-OpenSSH\r\n", raw=True), "bad_stream", "not valid HTTP"),
        (Answer(b"", raw=True), "unreachable", "no reply"),
        (Answer(headers={"X": "x" * 400_000}), "bad_stream", "headers are over the limit"),
        (page({"error": "a\x1b[31m\nb" + "c" * 9999}, 500), "server_error", "HTTP 500: a?[31m bc"),
        (Answer(b'{"error": "full"}', 503, then="reset"), "overloaded", "HTTP 503: full"),
    ],
    ids=range(9),
)
async def test_odd_replies(server, answer, outcome, message):
    server.answer = answer
    record = await one(server.url)
    assert record.outcome == outcome
    assert record.error is None if message is None else message in record.error
    assert len(record.error or "") <= 400


async def test_an_endless_stream_is_refused(server):
    server.answer = Answer([sse(chat("a" * 1000))] * 2000, then="hang")
    assert (
        "over the limit of 1 MiB"
        in (await one(server.url, transport={"max_reply_bytes": 1 << 20})).error
    )


async def test_long_prompts_and_long_streams(server):
    record = await one(server.url, input_tokens=1_000_000, output_tokens=5000)
    assert (record.outcome, record.input_tokens, record.output_tokens) == ("ok", 1_000_000, 5000)


async def test_no_redirect_is_followed(server):
    async with ScriptedServer() as elsewhere:
        moved = Answer(status=307, headers={"Location": f"{elsewhere.url}/v1?key=hunter2"})
        server.answer = moved
        record = await one(server.url)
        assert record.outcome == "rejected" and "hunter2" not in record.error
        server.pages["/v1/models"] = moved
        assert f"redirects to {elsewhere.url}/v1," in (await one(server.url)).error
        assert elsewhere.connections == 0


async def test_a_closed_port_is_unreachable():
    record = await one(f"127.0.0.1:{free_port()}")
    assert record.outcome == "unreachable" and "connection refused" in record.error


async def test_too_few_file_descriptors_are_not_the_servers_fault(server, monkeypatch):
    def exhausted(dialer, info):
        raise OSError(errno.EMFILE, "Too many open files")

    def exhaust(request):
        monkeypatch.setattr(dial.Dialer, "_new_socket", exhausted)
        return fine(request)

    server.answer = exhaust
    run, records = await bench(server.url, requests=3)
    assert (len(records), run.skipped["resources"], run.good_fraction) == (1, 2, 1)


async def test_a_name_spreads_over_its_addresses_and_a_bad_one_is_named(server, monkeypatch):
    async with ScriptedServer() as other:

        def look_up(host, port, type, flags):
            if flags or host != "replicas":
                raise socket.gaierror
            ports = server.port, other.port
            return [(socket.AF_INET, type, 6, "", ("127.0.0.1", port)) for port in ports]

        monkeypatch.setattr(socket, "getaddrinfo", look_up)
        await bench("http://replicas", requests=10)
        assert len(server.measured) == len(other.measured) == 5
        assert "the name typo does not resolve" in (await one("http://typo")).error


async def test_connecting_starts_afresh_when_a_host_does_not_answer(server, monkeypatch):
    real, calls = dial.aiohappyeyeballs.start_connection, itertools.count()

    async def silent_at_first(*arguments, **options):
        return await (real(*arguments, **options) if next(calls) else asyncio.Future())

    monkeypatch.setattr(dial.aiohappyeyeballs, "start_connection", silent_at_first)
    with await dial.Dialer(
        Address("http", "127.0.0.1", server.port), TransportTuning(redial_after=0.05)
    ).connect() as sock:
        assert sock.getpeername()[1] == server.port


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux stamps TCP packets")
async def test_the_result_names_its_clock(server):
    await one(server.url)  # the kernel starts stamping a moment after it is first asked
    assert (await bench(server.url))[0].clock == "kernel"
    run, _ = await bench(server.url, transport={"kernel_timestamps": False})
    assert (run.clock, run.requests["ok"]) == ("monotonic", 1)


async def test_a_host_that_answered_quickly_is_dialled_without_a_race(server, monkeypatch):
    real, races = dial.aiohappyeyeballs.start_connection, []
    monkeypatch.setattr(dial, "HAPPY_EYEBALLS_DELAY", 600)
    monkeypatch.setattr(
        dial.aiohappyeyeballs, "start_connection", lambda *a, **k: races.append(a) or real(*a, **k)
    )
    with socket.create_server(("127.0.0.1", 0), backlog=0) as listener:
        address = Address("http", "127.0.0.1", listener.getsockname()[1])
        dialer = dial.Dialer(address, TransportTuning(redial_after=600))
        with await dialer.connect():
            # The queue of connections is full, so this one must wait for its SYN to be sent again.
            waiting = asyncio.create_task(dialer.connect())
            await asyncio.sleep(0)
            listener.accept()[0].close()
            with await waiting as sock:
                assert sock.getpeername() == listener.getsockname()
    with pytest.raises(Failure, match="connection refused"):
        await dialer.connect()
    assert len(races) == 1


async def test_a_run_works_without_epoll(server, monkeypatch):
    monkeypatch.setattr(poller, "EpollPoller", poller.Poller)
    options = {"target": {"reuse_connections": True}, "transport": {"keep_alive_proof": 0}}
    run, _ = await bench(server.url, requests=20, concurrency=4, **options)
    assert run.requests["ok"] == 20


@pytest.mark.parametrize("reuse", [False, True])
async def test_batched_streams_lose_no_token(server, reuse):
    async def rest():
        await asyncio.sleep(0.005)
        return sse(chat("a"), chat("a", "length"), "[DONE]")

    server.answer = Answer([sse(chat("a")), rest])
    transport = {"batch_from_streams": 0, "keep_alive_proof": 0}
    _, records = await bench(
        server.url, 40, 0, {"reuse_connections": reuse}, transport, concurrency=8
    )
    assert [(record.outcome, record.output_tokens) for record in records] == [("ok", 3)] * 40
