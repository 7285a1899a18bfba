"""Replies in every dialect, decoded on a scripted clock."""

import json
import struct

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tritonclient.grpc import service_pb2

from benchd.backends.error_messages import error_text
from benchd.backends.llamacpp import NativeReply
from benchd.backends.openai import OpenAiReply
from benchd.backends.triton import HttpReply
from benchd.backends.triton_grpc import GrpcReply
from benchd.backends.triton_model import ModelConfig
from benchd.config.probe import ProbeConfig
from benchd.config.probe_sections import Slo
from benchd.core.record import Outcome
from benchd.core.request import Request
from benchd.load.figures import RecentFigures, figures_of
from benchd.load.stalls import LoopStalls, Stalls
from benchd.transport.failure import Failure
from benchd.transport.sse import MAX_EVENT_BYTES, EventParser
from benchd.transport.timing import Timing
from tests.helpers import one
from tests.scripted import DATA, Answer, capture, chat, sse, usage

CASES = {case["name"]: case for case in json.loads((DATA / "streams.json").read_text())}
PROMPT = "name a river"


def triton(kind=HttpReply, **config):
    return kind(msgspec.convert(config, ModelConfig), ProbeConfig(), Request(PROMPT, 8))


def play(reply, writes, status=200, then="end"):
    """What the record would say of these (milliseconds, bytes), with a timeout of 2 s."""
    timing = Timing(0.0)
    timing.connected = timing.sent = timing.send_returned = ended = 0.0
    outcome, error = {"end": "ok", "reset": "bad_stream", "hang": "timeout"}[then], None
    try:
        if not isinstance(reply, GrpcReply):
            reply.head(status, {})
        for milliseconds, data in writes:
            ended = milliseconds / 1000
            (reply.message if isinstance(reply, GrpcReply) else reply.feed)(ended, data)
        if then == "end":
            reply.end(ended)
    except Failure as failure:
        outcome, error = failure.outcome, failure.message
    ended = 2.0 if then == "hang" else ended
    figures = figures_of(
        Outcome(outcome),
        timing,
        reply,
        ended,
        loop_stalls=LoopStalls(Stalls(), Stalls()),
        clock_jump=0,
        slo=Slo(tpot=1.0),
        recent=RecentFigures(),
    )
    return {
        "outcome": outcome,
        "error": error,
        "ttft_ms": figures.ttft and round(figures.ttft * 1000, 6),
        "tpot_ms": figures.tpot and round(figures.tpot * 1000, 6),
        "buffered": figures.buffered,
        "good": figures.good,
        "input_tokens": reply.input_tokens,
        "output_tokens": reply.tokens()[0],
        "source": reply.tokens()[1],
    }


def check(found, **expected):
    assert {key: found[key] for key in expected} == expected


def ten_ms_apart(body):
    return [(10 * n, event + b"\n\n") for n, event in enumerate(body.split(b"\n\n"), 1)]


@pytest.mark.parametrize("name", CASES)
def test_known_hard_cases(name):
    case = CASES[name]
    writes = [(at, text.encode("latin-1")) for at, text in case["writes"]]
    check(play(OpenAiReply(), writes, case["status"], case["then"]), **case["expect"])


@pytest.mark.parametrize("name", CASES)
async def test_known_hard_cases_over_a_socket(name, server):
    case, expected = CASES[name], CASES[name]["expect"]
    server.answer = Answer(
        [text.encode("latin-1") for _, text in case["writes"]], then=case["then"]
    )
    record = await one(server.url, timeout=0.2 if case["then"] == "hang" else 60)
    assert record.outcome == expected["outcome"]
    assert record.output_tokens == expected.get("output_tokens", record.output_tokens)


CAPTURES = [
    ("vllm/chat_stream", OpenAiReply, "ok", None, 8, 10),
    ("vllm/chat_stream_usage", OpenAiReply, "ok", 36, 8, 10),
    ("vllm/chat_stream_continuous_usage", OpenAiReply, "ok", 36, 8, 10),
    ("vllm/completions_stream_usage", OpenAiReply, "ok", 3, 8, 10),
    ("vllm/stream_interval_4", OpenAiReply, "ok", 3, 12, round(30 / 11, 6)),
    ("vllm/eos_natural", OpenAiReply, "ok", 42, 2, None),
    ("vllm/eos_ignore_eos", OpenAiReply, "ok", 42, 16, 10),
    ("vllm/multibyte", OpenAiReply, "ok", 28, 16, 10),
    ("vllm/error_mid_stream", OpenAiReply, "server_error", None, 15, None),
    ("vllm/too_long_chat", OpenAiReply, "rejected", None, 0, None),
    ("vllm/unknown_model", OpenAiReply, "rejected", None, 0, None),
    ("vllm/chat_nonstream", OpenAiReply, "bad_stream", None, 0, None),
    ("llamacpp/chat_stream_usage", OpenAiReply, "ok", 36, 8, 10),
    ("llamacpp/completions_stream_usage", OpenAiReply, "ok", 3, 8, 10),
    ("llamacpp/error_mid_stream", OpenAiReply, "server_error", None, 4, None),
    ("llamacpp/too_long_chat", OpenAiReply, "rejected", None, 0, None),
    ("llamacpp/native_completion", NativeReply, "ok", 3, 8, 10),
    ("llamacpp/native_multibyte", NativeReply, "ok", 28, 16, 5),
    ("llamacpp/native_too_long", NativeReply, "rejected", None, 0, None),
    ("triton/s_ensemble", triton, "ok", None, 8, 10),
    ("triton/s_vllm", triton, "ok", None, 8, 10),
    ("triton/s_multibyte", triton, "ok", None, 2, 10),
    ("triton/s_fail_early", triton, "server_error", None, 0, None),
    ("triton/s_fail_mid", triton, "server_error", None, 3, None),
    ("triton/dead_stub", triton, "server_error", None, 0, None),
    ("triton/s_unknown_model", triton, "rejected", None, 0, None),
]


@pytest.mark.parametrize(("name", "reply", "outcome", "tokens_in", "tokens_out", "tpot"), CAPTURES)
def test_replies_of_real_servers(name, reply, outcome, tokens_in, tokens_out, tpot):
    answer = capture(name)
    found = play(reply(), ten_ms_apart(answer.body), answer.status)
    check(found, outcome=outcome, input_tokens=tokens_in, output_tokens=tokens_out, tpot_ms=tpot)


@given(st.sampled_from(CAPTURES), st.sampled_from([b"\n", b"\r\n", b"\r"]), st.data())
def test_any_split_of_the_same_bytes_decodes_alike(row, newline, data):
    name, reply, *_ = row
    answer = capture(name)
    body = answer.body.replace(b"\n", newline)
    cuts = [0, *sorted(data.draw(st.lists(st.integers(0, len(body)), max_size=60))), len(body)]
    pieces = [(5, body[a:b]) for a, b in zip(cuts, cuts[1:], strict=False)]  # noqa: RUF007
    assert play(reply(), pieces, answer.status) == play(reply(), [(5, answer.body)], answer.status)


@given(
    st.lists(
        st.sampled_from([b"data:", b"data: ", b"error:", b"data: {}\n\n", b" ", b":", b"\n", b"\r"])
    )
)
def test_events_do_not_depend_on_where_any_bytes_are_split(parts):
    def events(chunks):
        parser = EventParser()
        return [event for chunk in chunks for event in parser.feed(chunk)] + parser.finish()

    whole = b"".join(parts)
    assert events([whole]) == events(parts) == events([bytes([byte]) for byte in whole])


def test_event_framing():
    stream = b"\xef\xbb\xbfdata:a\n\n: note\nid: 1\n\ndata: b\ndata:c\n\nevent: error\ndata: 1\n\n"
    assert EventParser().feed(stream) == [b"a", b"b\nc", b'{"error":"1"}']


def test_an_endless_line_is_refused():
    parser = EventParser()
    with pytest.raises(Failure, match="limit of 4 MiB"):
        for _ in range(MAX_EVENT_BYTES // 1000 + 1):
            parser.feed(b"x" * 1000)


def grpc_message(text=None, final=False, error="", tokens=None):
    message = service_pb2.ModelStreamInferResponse(error_message=error)
    response = message.infer_response
    response.parameters["triton_final_response"].bool_param = final
    if text is not None:
        response.outputs.add(name="text_output", datatype="BYTES")
        response.raw_output_contents.append(struct.pack("<I", len(text)) + text.encode())
    if tokens is not None:
        response.outputs.add(name="num_output_tokens", datatype="UINT32")
        response.raw_output_contents.append(struct.pack("<I", tokens))
    return message.SerializeToString()


# For each dialect: a new reply, a chunk of text, an error, and the proper end.
DIALECTS = {
    "chat": (
        OpenAiReply,
        lambda text: sse(chat(text)),
        lambda words: sse({"error": {"message": words}}),
        sse(chat("", "length"), "[DONE]"),
    ),
    "completions": (
        OpenAiReply,
        lambda text: sse({"choices": [{"text": text}]}),
        lambda words: sse({"error": words}),
        sse({"choices": [{"text": "", "finish_reason": "stop"}]}),
    ),
    "llamacpp": (
        NativeReply,
        lambda text: sse({"content": text}),
        lambda words: b'error: {"message": "%s"}\n\n' % words.encode(),
        sse({"content": "", "stop": True}),
    ),
    "triton": (
        triton,
        lambda text: sse({"text_output": text}),
        lambda words: sse({"error": words, "text_output": "N/A"}),
        b"",
    ),
    "triton-grpc": (
        lambda: triton(GrpcReply),
        grpc_message,
        lambda words: grpc_message("N/A", error=words),
        grpc_message(final=True),
    ),
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_each_kind_of_hard_case_in_each_dialect(dialect):
    reply, text, error, end = DIALECTS[dialect]

    def says(writes, then="end", **expected):
        check(play(reply(), writes, then=then), **expected)

    empty_first = [(5, text("")), (300, text("a")), (340, text("b")), (900, end)]
    says(empty_first, outcome="ok", ttft_ms=300, tpot_ms=40, output_tokens=2, source="chunks")
    says([(80, text("a")), (80, end)], outcome="ok", ttft_ms=80, tpot_ms=None, output_tokens=1)
    says([(80, text("a")), (80, text("b")), (80, end)], outcome="ok", tpot_ms=None)
    says([(5, text("a")), (8, error("died")), (9, end)], outcome="server_error", error="died")
    says([(5, error("died"))], outcome="server_error", output_tokens=0, ttft_ms=None)
    says([(5, error("Maximum queue size of 4 has been reached"))], outcome="overloaded")
    says([(5, end)], outcome="bad_stream")
    says([(5, text("")), (6, end)], outcome="bad_stream")
    says([(5, b"data: {nonsense\n\n")], outcome="bad_stream")
    says([(5, text(""))], then="hang", outcome="timeout", ttft_ms=2000)
    says([(5, text("a"))], then="hang", outcome="timeout", ttft_ms=5, tpot_ms=None)
    if end:
        says([(5, text("a"))], outcome="bad_stream")


@pytest.mark.parametrize("dialect", ["triton", "triton-grpc"])
@pytest.mark.parametrize(
    ("chunks", "tokens", "ttft"),
    [
        ([PROMPT, " a", " b"], 2, 20),
        ([PROMPT + " a", " b"], 2, 10),
        ([" a", " a b", " a b c", " a b c"], 3, 10),
        ([PROMPT, PROMPT + " a", PROMPT + " a b", PROMPT + " a b"], 2, 20),
        ([" the", " the", " the"], 3, 10),
        ([" a", " an", " b", " b"], 4, 10),
    ],
)
def test_only_new_text_from_triton_counts(dialect, chunks, tokens, ttft):
    reply, text, _, end = DIALECTS[dialect]
    writes = [(10 * n, text(chunk)) for n, chunk in enumerate(chunks, 1)] + [(99, end)]
    check(play(reply(), writes), outcome="ok", output_tokens=tokens, ttft_ms=ttft, tpot_ms=10)


def test_a_model_that_says_it_accumulates_is_believed():
    reply = triton(parameters={"accumulate_tokens": {"string_value": "True"}})
    writes = ten_ms_apart(sse(*({"text_output": text} for text in ("a", "a", "ab"))))
    check(play(reply, writes), output_tokens=2, tpot_ms=20)


def test_tritons_counts_are_summed_and_say_what_the_first_chunk_held():
    writes = [(10, grpc_message("abc", tokens=3)), (50, grpc_message("de", True, tokens=2))]
    check(play(triton(GrpcReply), writes), output_tokens=5, source="server", tpot_ms=20)


def test_a_running_count_places_tokens_that_have_no_text():
    chunks = [("", None), ("；", None), ("a", None), ("", "length")]  # noqa: RUF001
    events = [chat(*chunk, usage={"completion_tokens": n}) for n, chunk in enumerate(chunks, 1)]
    check(play(OpenAiReply(), ten_ms_apart(sse(*events))), ttft_ms=20, tpot_ms=10, output_tokens=4)


@pytest.mark.parametrize(
    ("status", "body", "outcome"),
    [
        (200, sse({"choices": [{"delta": {"tool_calls": [{}]}, "finish_reason": "x"}]}), "ok"),
        (
            200,
            sse({"choices": [{"delta": {"tool_calls": []}, "finish_reason": "x"}]}),
            "bad_stream",
        ),
        (200, sse(chat("a", "stop")) + b"data: [DONE]", "ok"),
        (200, sse(chat("a", "stop"), "[DONE]", "after the end"), "ok"),
        (200, sse(chat("a"), "[DONE]"), "ok"),
        (200, sse(chat("a", "abort"), "[DONE]"), "server_error"),
        (200, sse(chat("a", "stop"), usage(1, -5)), "bad_stream"),
        (200, b'data: {"choices":[{"delta":{"content":"\xff"}}]}\n\n', "bad_stream"),
        (200, b'data: {"error":' + b"[" * 100_000 + b"\n\n", "bad_stream"),
        (200, sse({"error": {"message": "later", "code": 429}}), "overloaded"),
        (200, b'{"error": {"message": "died"}}', "server_error"),
        (200, b"<html>Sign in</html>", "bad_stream"),
        (200, b"event: ping\ndata: 2026-12-31\n\n" + sse(chat("a", "stop")), "ok"),
        (200, b"event: error\ndata: Model is overloaded\n\n", "overloaded"),
        (200, sse({"object": "error", "message": "out of memory"}, "[DONE]"), "server_error"),
        (429, b"", "overloaded"),
        (503, b"<html>", "overloaded"),
        (500, b'{"error": "Maximum queue size of 2 has been reached"}', "overloaded"),
        (502, b"Bad Gateway", "server_error"),
        (401, b"{}", "rejected"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_outcomes(status, body, outcome):
    check(play(OpenAiReply(), [(1, body)], status), outcome=outcome)


@pytest.mark.parametrize(
    ("reason", "outcome"), [("length", "ok"), ("abort", "server_error"), ("None", "bad_stream")]
)
def test_tritons_finish_reason_is_heeded(reason, outcome):
    body = sse(*({"text_output": "a", "finish_reason": said} for said in ("None", reason)))
    check(play(triton(), ten_ms_apart(body)), outcome=outcome)


@pytest.mark.parametrize(
    ("body", "text"),
    [
        ([{"error": {"message": "No such field"}}], "No such field"),
        ({"error": {"message": "Failed", "metadata": {"raw": "Too long"}}}, "Failed: Too long"),
    ],
)
def test_the_reason_inside_a_gateways_error(body, text):
    assert error_text(json.dumps(body).encode()) == text
