"""Each shortcut on a request's path gives what the general way does."""

import asyncio
import json
import random
from itertools import pairwise

import pytest

from benchd.backends.dialect import Server
from benchd.backends.openai import OpenAiReply
from benchd.backends.reply import ReplyOptions
from benchd.backends.table import dialect_for
from benchd.config.probe import ProbeConfig
from benchd.load.stalls import StallMonitor
from benchd.load.template import RequestTemplate
from benchd.load.timeouts import Timeouts
from benchd.transport.failure import Failure
from benchd.transport.sse import EventParser
from benchd.transport.timing import Timing
from benchd.workload.calibration import fit
from benchd.workload.source import RequestSource
from tests.helpers import LoopClock, bench, in_virtual_time
from tests.scripted import DATA, capture, chat, page, sse

ODD_EVENTS = [
    chat(""),
    chat(None),
    chat(["a"]),
    chat("a", "stop"),
    chat("a", error={"message": "no"}),
    chat("a", usage={"completion_tokens": 0}),
    chat("a", usage={"completion_tokens": 900}),
    chat("a", usage={"completion_tokens": -1}),
    chat("a", timings={"predicted_n": 900}),
    {"choices": [{"index": 1, "delta": {"content": "b"}}]},
    {"choices": [{"delta": {"content": "a"}}, {"index": 1, "delta": {"content": "b"}}]},
    {"choices": [{"delta": {"reasoning": "b"}}]},
    {"choices": [{"delta": {"content": "a"}, "text": "other"}]},
    {"choices": [{"delta": {"content": "a", "tool_calls": [{"function": {"name": "f"}}]}}]},
    {"choices": [{"message": {"content": "b"}}]},
    {"choices": [{"text": "b"}]},
    {"choices": []},
    {"message": "no"},
    chat("a", deep=json.loads("[" * 300 + "]" * 300)),
    "[DONE]",
    "{",
]


def decoded(reads):
    reply = OpenAiReply(ReplyOptions(100, keep_text=True))
    reply.head(200, {})
    try:
        for data in reads:
            reply.feed(1.0, data)
    except Failure as failure:
        return failure.message, reply.texts
    fields = "texts other_texts output_times output_chars running_counts complete finish_reason"
    return [getattr(reply, name) for name in fields.split()], reply.tokens(), reply.tool_calls()


@pytest.mark.parametrize(
    "plain",
    [
        lambda n: chat(f"é{n}"),
        lambda n: chat("a", usage={"prompt_tokens": 5, "completion_tokens": 2 * n}),
        lambda n: chat("a", timings={"predicted_n": n}),
        lambda n: {"choices": [{"index": 0, "text": f"a{n}", "finish_reason": None}]},
    ],
)
def test_events_decoded_together_are_as_if_decoded_one_by_one(plain, monkeypatch):
    in_bulk, bulk = [], OpenAiReply.plain_output
    monkeypatch.setattr(OpenAiReply, "plain_output", lambda *a: in_bulk.append(r := bulk(*a)) or r)
    for odd in [plain(99), *ODD_EVENTS]:
        for place in (1, 5, 11):
            events = [sse(odd if n == place else plain(n + 1)) for n in range(12)]
            assert decoded([events[0], b"".join(events[1:])]) == decoded(events), (odd, place)
    assert any(in_bulk) and not all(in_bulk)


@pytest.mark.parametrize(
    "name", sorted(p.relative_to(DATA) for p in DATA.glob("*/*stream*.txt")), ids=str
)
def test_real_streams_give_the_same_events_however_they_are_cut(name):
    body, rng = capture(name.with_suffix("")).body, random.Random(1)

    def events(cuts):
        parser, edges = EventParser(), [0, *cuts, len(body)]
        parts = (body[a:b] for a, b in pairwise(edges))
        return [event for part in parts for event in parser.feed(part)] + parser.finish()

    byte_by_byte = events(range(1, len(body)))
    assert events([]) == byte_by_byte
    assert events(sorted(rng.choices(range(len(body) + 1), k=3))) == byte_by_byte


@pytest.mark.parametrize(
    "api", ["chat", "completions", "native", "responses", "messages", "embeddings"]
)
@pytest.mark.parametrize("is_busy", [False, True])
def test_a_template_gives_what_encoding_would(api, is_busy):
    probe = ProbeConfig(api=api, input_tokens=40)
    source, encode = RequestSource(probe), dialect_for(Server("llamacpp", "m"), probe).encode
    example = source.content(source.first, fit(40, {})).request
    template = RequestTemplate.of(example, encode(example), is_busy)
    made = [template.next() for _ in range(200)]
    assert all(body == encode(request) for request, body in made)
    assert len({request.prompt[:29] for request, _ in made}) == 200
    assert {tuple(map(len, request.prompt.split(" "))) for request, _ in made} == {(4,) * 40}


@pytest.mark.parametrize(
    "varies",
    [
        {"input_tokens": "uniform(40,90)"},
        {"output_tokens": "uniform(1,50)"},
        {"models": {"a": 1, "b": 1}},
    ],
)
async def test_requests_that_vary_come_from_no_template(server, varies):
    server.pages["/v1/models"] = page({"data": [{"id": "a"}, {"id": "b"}]})
    await bench(server.url, 30, target={"model": "a"}, **varies)
    bodies = (request.body for request in server.measured)
    assert len({(len(str(b["messages"])), b["max_tokens"], b["model"]) for b in bodies}) > 1


def test_each_request_times_out_at_its_own_time_and_no_other_is_touched():
    async def request(timeouts, delay, takes):
        await asyncio.sleep(delay)
        loop = asyncio.get_running_loop()
        timeouts.start(timing := Timing(loop.time(), LoopClock()))
        try:
            await asyncio.sleep(takes)
        except asyncio.CancelledError:
            return timeouts.stop(timing) and round(loop.time() - timing.started, 6)
        assert not timeouts.stop(timing)
        await asyncio.sleep(100)
        return None

    async def scenario():
        timeouts, rng = Timeouts(10, StallMonitor()), random.Random(1)
        plans = [(rng.uniform(0, 300), rng.choice([1, 9.99, 10.01, 99])) for _ in range(200)]
        ends = await asyncio.gather(*(request(timeouts, *plan) for plan in plans))
        assert ends == [10 if takes > 10 else None for _, takes in plans]

    in_virtual_time(scenario())


def test_a_cancellation_that_comes_with_the_timeout_is_not_swallowed():
    async def scenario():
        timeouts, task = Timeouts(10, StallMonitor()), asyncio.current_task()
        timeouts.start(timing := Timing(0, LoopClock()))
        with pytest.raises(asyncio.CancelledError):
            await asyncio.sleep(20)
        task.cancel()
        assert not timeouts.stop(timing)
        with pytest.raises(asyncio.CancelledError):
            await asyncio.sleep(0)

    in_virtual_time(scenario())
