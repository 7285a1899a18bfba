"""Streams whose middle is left unread under heavy load, against real sockets."""

import asyncio
import gzip
import json
import math
import random
import socket
import sys
from collections import Counter
from types import SimpleNamespace

import pytest
from pytest import approx

from benchd.config.probe_sections import Expect
from benchd.results.report.notes import notes_on
from benchd.transport import deferral, deferred_stream, exchange
from benchd.transport.timing import Timing
from benchd.transport.tuning import TransportTuning
from tests.helpers import bench, eventually, one
from tests.scripted import Answer, chat, sse

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux stamps TCP packets")

EAGER = {"defer_from_requests": 0, "timed_first": 0}
TOKEN, LAST = sse(chat("a")), sse(chat("a", "length"))
DONE = sse("[DONE]")


@pytest.fixture
async def streams(server, monkeypatch, stalls_ignored):
    """The exchanges that have had their first output. None is sampled, or read by the timer."""
    await one(server.url)  # the kernel starts stamping a moment after it is first asked
    taken, take = [], deferral.Deferral.take
    monkeypatch.setattr(deferral.Deferral, "take", lambda *a: taken.append(a[1]) or take(*a))
    monkeypatch.setattr(deferral, "UNSEEDED", SimpleNamespace(random=lambda: 0.99))
    monkeypatch.setattr(deferral, "READ_EVERY", 2400)
    for margin in ("LOOSE_SECONDS", "TIGHT_SECONDS"):  # the tests' tokens take no time
        monkeypatch.setattr(deferred_stream, margin, 0)
    monkeypatch.setattr(deferral.Deferral, "_has_seen_ending", True)
    return taken


def heavy(server, requests=1, target=None, **probe):
    probe = {"output_tokens": 100, "timeout": 3600} | probe
    target = {"backend": "vllm", **(target or {})}
    return bench(server.url, requests, target=target, transport=EAGER, **probe)


def when(condition, data):
    async def part():
        await eventually(condition)
        return data

    return part


def mark_of(stream):
    return stream.sock.getsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT)


def in_full(streams, tokens=100):
    """Each of the last two tokens comes only once all before it were read."""
    return Answer(
        [
            TOKEN,
            when(lambda: streams and streams[-1].chunks() == 1, TOKEN * (tokens - 2)),
            when(lambda: streams[-1].chunks() == tokens - 1, LAST),
            when(lambda: streams[-1].chunks() == tokens, DONE),
        ]
    )


@pytest.mark.parametrize("tokens", [9, 100, 50_000])
async def test_the_last_token_is_timed_by_itself_however_long_the_stream(server, streams, tokens):
    """The longest is far more than a socket holds, and no timer reads it."""
    server.answer = in_full(streams, tokens)
    run, [record] = await heavy(server, output_tokens=tokens)
    assert (record.outcome, record.output_tokens) == ("ok", tokens)
    assert (record.detail.gap_weight, record.detail.chunk_gaps) == (0, [])
    assert (run.chunk_gap_streams, run.streams) == (0, 1)
    last_token = record.ttft_seconds + record.tpot_seconds * (tokens - 1)
    assert record.ttft_seconds < last_token < record.duration_seconds


async def test_the_middle_takes_few_reads(server, streams, monkeypatch):
    reads, read = Counter(), exchange.Exchange.read
    monkeypatch.setattr(exchange.Exchange, "read", lambda self: reads.update([self]) or read(self))

    async def token():
        for _ in range(3):  # in which a stream that is not deferred is read
            await asyncio.sleep(0)
        return TOKEN

    server.answer = Answer([*[token] * 99, LAST + DONE])
    await heavy(server)
    await heavy(server, time_every_chunk=True)
    assert reads[streams[0]] <= 16 and max(reads.values()) >= 99


async def test_every_chunk_is_timed_if_asked_and_under_light_load(server, streams):
    server.answer = Answer([TOKEN * 99, LAST + DONE])
    _, [asked] = await heavy(server, time_every_chunk=True)
    server.answer = in_full(streams)
    _, [light] = await bench(server.url, output_tokens=100, target={"backend": "vllm"})
    for record in (asked, light):
        assert record.detail.gap_weight == 1 and record.detail.chunk_gaps


async def test_an_early_end_keeps_its_own_time_and_ends_the_deferring(server, streams, monkeypatch):
    monkeypatch.setattr(deferral, "READ_EVERY", 0.3)
    loop, written = asyncio.get_running_loop(), []

    async def rest():
        await eventually(lambda: len(streams) > len(written))
        loop.call_soon(lambda: written.append(loop.time()))
        return TOKEN * 2 + sse(chat("", "stop")) + DONE

    server.answer = Answer([TOKEN, rest])
    run, (missed, following) = await heavy(server, 2)
    assert run.missed_streams == 1 and "1 stream ended sooner" in " ".join(notes_on(run))
    assert (missed.outcome, missed.output_tokens, missed.tpot_seconds) == ("ok", 3, None)
    assert streams[0].timing.sent + missed.duration_seconds <= written[0] + 0.001
    assert following.lag_seconds > 0  # the user was kept waiting, and that is benchd's fault
    assert following.detail.gap_weight == 1 and following.tpot_seconds


async def test_a_lost_connection_wakes_a_deferred_stream(server, streams):
    server.answer = Answer([TOKEN, when(lambda: streams, TOKEN)], then="reset")
    _, [record] = await heavy(server)
    assert (record.outcome, record.detail.gap_weight) == ("bad_stream", 0)


async def test_a_stream_is_not_left_unread_near_its_timeout(server, streams):
    marks = []
    server.answer = Answer(
        [TOKEN, when(lambda: streams and not marks.append(mark_of(streams[0])), LAST)]
    )
    _, [record] = await heavy(server, timeout=800)
    assert (record.outcome, marks) == ("ok", [1])


async def test_a_kept_connection_has_no_mark_left(server, streams, monkeypatch):
    monkeypatch.setattr(deferral, "READ_EVERY", 0.05)
    server.answer = Answer(
        [TOKEN, when(lambda: len(streams) == len(server.measured) - 1, LAST + DONE)]
    )
    target, transport = {"backend": "vllm", "reuse_connections": True}, {"keep_alive_proof": 0}
    run, _ = await bench(server.url, 2, 0, target, EAGER | transport, output_tokens=100)
    assert run.requests["ok"] == 2 and streams[0].sock is streams[1].sock
    assert streams[0].timing.ended_unread


async def test_a_server_that_is_not_known_to_force_lengths_must_show_that_it_does(
    server, streams, monkeypatch
):
    server.answer = in_full(streams, 10)
    monkeypatch.setattr(deferral, "FIRST_TRUST_AFTER", 2)  # and eight times that if users wait
    _, records = await heavy(server, 18, {"backend": "openai"}, output_tokens=10)
    assert [record.detail.gap_weight for record in records] == [1] * 16 + [0] * 2


@pytest.mark.parametrize(
    "probe",
    [{"extra": {"stop": ["x"]}}, {"expect": Expect(finish_reason="stop")}, {"output_tokens": 8}],
)
async def test_answers_that_may_end_soon_are_not_deferred(server, streams, probe):
    server.answer = Answer([TOKEN, when(lambda: True, sse(chat("a", "stop")) + DONE)])
    _, [record] = await heavy(server, **probe)
    assert (record.outcome, record.detail.gap_weight) == ("ok", 1)


def separately(*parts):
    """Each in a packet of its own."""

    def later(data):
        async def part():
            await asyncio.sleep(0.0001)
            return data

        return part

    return Answer([later(data) for data in parts])


def counted(*counts):
    return [sse(chat("a", usage={"completion_tokens": count})) for count in counts]


@pytest.mark.parametrize(
    ("parts", "is_steady"),
    [
        (counted(*range(1, 100)), True),
        (counted(*range(1, 30), *range(31, 100)), False),  # two tokens in a chunk
        ([*counted(*range(1, 30)), b"".join(counted(30, 31)), *counted(*range(32, 100))], False),
    ],
)
async def test_only_a_steady_server_gets_a_mark_near_the_end(
    server, streams, monkeypatch, parts, is_steady
):
    """The last has two chunks in a packet, as a server with Nagle's algorithm has."""
    monkeypatch.setattr(deferred_stream, "FIRST_STEADY_AFTER", 1)
    reads, read = Counter(), exchange.Exchange.read
    monkeypatch.setattr(exchange.Exchange, "read", lambda self: reads.update([self]) or read(self))
    server.answer = separately(*parts, *counted(100), sse(chat("", "length")) + DONE)
    run, _ = await heavy(server, 2)
    assert run.requests["ok"] == 2 and (reads[streams[1]] <= 8) == is_steady


def test_the_end_of_an_unsteady_stream_is_read_as_it_comes_for_longer_than_an_ack_is_delayed():
    for seconds in (0.001, 0.01, 0.1):
        habits = deferred_stream.StreamHabits()
        habits.note(100, 100, 100 * seconds, was_steady=False)
        for left in filter(habits.unread_bytes, range(1000)):
            assert (left - habits.unread_bytes(left)) * seconds >= 0.08
        assert habits.unread_bytes(1000)


async def test_a_last_token_that_did_not_pass_the_mark_gives_no_tpot(server, streams):
    """What follows it does, and would lend it its time."""
    trailer = sse(chat("", "length", padding="a" * 9000)) + DONE
    first, last = counted(1, 100)
    server.answer = Answer([first, when(lambda: streams, last), when(lambda: True, trailer)])
    _, [record] = await heavy(server)
    assert (record.outcome, record.output_tokens, record.tpot_seconds) == ("ok", 100, None)


@pytest.mark.parametrize(
    ("ending", "then", "outcome"),
    [
        (sse({"error": "no"}), "hang", "server_error"),
        (sse("{no"), "hang", "bad_stream"),
        (TOKEN, "end", "bad_stream"),
    ],
)
async def test_a_failure_in_a_deferred_stream_has_its_own_time(
    server, streams, monkeypatch, ending, then, outcome
):
    monkeypatch.setattr(deferral, "READ_EVERY", 0.2)
    server.answer = Answer([TOKEN, when(lambda: streams, ending)], then=then)
    _, [record] = await heavy(server)
    timing = streams[0].timing
    assert record.outcome == outcome and timing.ended_unread
    assert record.duration_seconds == approx(timing.received - timing.sent, abs=1e-8)


async def test_a_lost_connection_has_the_time_of_its_loss(server, streams):
    lost_after = []

    async def silence():
        await eventually(lambda: streams)
        await asyncio.sleep(0.02)
        lost_after.append(asyncio.get_running_loop().time())
        raise ConnectionError  # which closes it

    server.answer = Answer([TOKEN, silence])
    _, [record] = await heavy(server)
    assert record.outcome == "bad_stream"
    assert streams[0].timing.sent + record.duration_seconds >= lost_after[0]


async def test_a_later_close_does_not_add_to_an_early_ends_duration(server, streams, monkeypatch):
    loop, close, closed = asyncio.get_running_loop(), asyncio.StreamWriter.close, []

    def close_later(writer):
        if streams:
            closed.append(loop.call_later(0.2, close, writer).when())
        else:
            close(writer)

    monkeypatch.setattr(asyncio.StreamWriter, "close", close_later)
    server.answer = Answer([TOKEN, when(lambda: streams, LAST + DONE)], then="close")
    _, [record] = await heavy(server)
    ended = streams[0].timing.sent + record.duration_seconds
    assert record.outcome == "ok" and ended < closed[-1] - 0.15


async def test_a_steady_streams_last_token_does_not_take_the_time_of_what_follows(
    server, streams, monkeypatch
):
    monkeypatch.setattr(deferred_stream, "SMALLEST_LIKELY_TOKEN_BYTES", 1000)  # too far a mark
    trailer = sse(chat("", "length", padding="a" * 9000)) + DONE
    server.answer = Answer(
        [TOKEN, when(lambda: streams, TOKEN), *separately(*[TOKEN] * 7, trailer).body]
    )
    _, [record] = await heavy(server, output_tokens=9)
    assert (record.outcome, record.output_tokens, record.tpot_seconds) == ("ok", 9, None)


async def test_output_that_passes_the_mark_has_its_time_though_a_token_is_still_due(
    server, streams, monkeypatch
):
    """As when the last token has no text."""
    monkeypatch.setattr(deferred_stream, "LOOSE_TOKENS", 1)
    large = sse(chat("a", padding="a" * 9000))
    ending = when(lambda: streams[0].chunks() == 9, sse(chat("", "length")) + DONE)
    server.answer = separately(*[TOKEN] * 2, *[large] * 7)
    server.answer.body.append(ending)
    run, [record] = await heavy(server, output_tokens=10)
    assert record.detail.gap_weight == 0 and record.tpot_seconds and not run.missed_streams


async def test_a_compressed_stream_is_never_steady(server, streams, monkeypatch):
    """Its chunks differ too much in size to aim at one of them."""
    monkeypatch.setattr(deferred_stream, "FIRST_STEADY_AFTER", 1)
    reads, read = Counter(), exchange.Exchange.read
    monkeypatch.setattr(exchange.Exchange, "read", lambda self: reads.update([self]) or read(self))
    server.answer = separately(*map(gzip.compress, [*[TOKEN] * 99, LAST, DONE]))
    server.answer.headers["Content-Encoding"] = "gzip"
    run, _ = await heavy(server, 2)
    assert run.requests["ok"] == 2 and 8 < reads[streams[1]] < 30


async def test_a_burst_is_seen_before_any_stream_has_ended(monkeypatch):
    monkeypatch.setattr(deferral, "UNSEEDED", SimpleNamespace(random=lambda: 0.99))
    policy, stream = deferral.Deferral(TransportTuning(**EAGER), 1e9, trusted=True), fake_stream()
    marks, chunks = [], 1
    stream.sock.setsockopt = lambda *option: marks.append((chunks, option[-1]))
    stream.chunks, stream.tokens_left = lambda: chunks, lambda: 100 - chunks
    stream.timing.kernel, stream.timing.received, stream.is_compressed = True, 1.0, False
    deferred = policy.take(stream)
    for gap in [0.0003] * 11 + [0.03]:
        deferred.was_read()
        chunks += 1
        stream.bytes_read += 100
        stream.timing.received += gap
    deferred.was_read()
    assert marks == [(13, 87 * 100 // 2)]
    policy._reads.clear()


async def test_the_first_early_end_releases_every_deferred_stream(server, streams):
    """No timer would read the second."""
    ending = sse(chat("a", "stop")) + DONE

    def answer(request):
        is_first = len(server.measured) == 2
        padding = sse(chat("a", padding="a" * 9000)) if is_first else b""
        return Answer([TOKEN, when(lambda: len(streams) == 2, padding + ending)])

    server.answer = answer
    run, _ = await heavy(server, 2, concurrency=2)
    assert run.requests["ok"] == 2


def fake_stream():
    sock = SimpleNamespace(getsockopt=lambda *_: b"")
    return SimpleNamespace(
        sock=sock, timing=Timing(0), bytes_read=0, tokens_left=lambda: 100, chunks=lambda: 1
    )


async def test_the_weights_add_up_to_the_streams_at_every_load(monkeypatch):
    monkeypatch.setattr(deferral, "UNSEEDED", random.Random(1))
    policy, weights = deferral.Deferral(TransportTuning(), 60, trusted=True), {}
    for policy.open_requests, count in ((5000, 128), (63, 100), (64, 50_000), (5000, 100_000)):
        drawn = [fake_stream() for _ in range(count)]
        for stream in drawn:
            policy.take(stream)
        weights = Counter(stream.timing.gap_weight for stream in drawn)
        assert sum(weight * n for weight, n in weights.items()) == approx(count, rel=0.08)
        assert (weights.keys() == {1}) == (count <= 128)
    assert weights.keys() == {0, deferral.MOST_WEIGHT}
    policy._reads.clear()


async def test_a_short_run_does_not_rest_on_a_few_streams(monkeypatch):
    monkeypatch.setattr(deferral, "UNSEEDED", random.Random(1))
    policy = deferral.Deferral(TransportTuning(), 60, trusted=True)
    policy.open_requests, drawn = 200, [fake_stream() for _ in range(700)]
    for stream in drawn:
        policy.take(stream)
    weights = [stream.timing.gap_weight for stream in drawn]
    assert sum(weights) ** 2 / sum(weight**2 for weight in weights) > 50  # the effective size
    policy._reads.clear()


async def test_trust_takes_longer_to_regain_each_time(monkeypatch):
    monkeypatch.setattr(deferral, "UNSEEDED", SimpleNamespace(random=lambda: 0.99))
    policy, needed = deferral.Deferral(TransportTuning(**EAGER), 60, trusted=True), []
    for _ in range(4):
        assert policy.take(fake_stream())
        policy.note_ending(was_usual=False)
        policy.note_ending(was_usual=False)
        needed.append(0)
        while not policy.is_trusted:
            policy.note_ending(was_usual=True)
            needed[-1] += 1
    assert needed == [128, 1024, 8192, 8192]
    policy._reads.clear()


async def test_rows_with_stop_words_are_not_deferred_and_the_others_are(server, streams, tmp_path):
    rows = [{"prompt": "a", "extra": {"stop": ["x"]}}, {"prompt": "b"}]
    (dataset := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    short = Answer([TOKEN, when(lambda: True, sse(chat("a", "stop")) + DONE)])
    server.answer = lambda asked: short if "stop" in asked.body else in_full(streams)
    _, records = await heavy(server, 4, dataset=dataset)
    found = Counter((each.output_tokens, each.detail.gap_weight) for each in records)
    assert found == {(2, 1): 2, (100, 0): 2}
    assert all(asked.body["ignore_eos"] for asked in server.measured)


@pytest.mark.parametrize(("tokens", "is_backlog"), [(100, False), (2000, True)])
async def test_a_read_of_nearly_all_that_a_socket_holds_is_noted(
    server, streams, tokens, is_backlog
):
    server.answer = Answer([TOKEN, when(lambda: streams, TOKEN * (tokens - 2) + LAST + DONE)])
    await heavy(server, output_tokens=tokens, timeout=800)
    assert (streams[0].timing.backlog_from < math.inf) == is_backlog
