"""Fuzzes benchd's own parsers, guided by coverage. It needs `pip install atheris`.

    python -m benchmarks.fuzz HARNESS [SECONDS]

A harness takes any bytes, and raises only if it has found a fault. The input that did so is left
in the current folder as crash-*. tests/test_fuzz.py runs the same harnesses without atheris.
"""

import contextlib
import importlib.util
import sys

_GUIDED = __name__ == "__main__" and importlib.util.find_spec("atheris")
if _GUIDED:
    import atheris

with atheris.instrument_imports(include=["benchd"]) if _GUIDED else contextlib.nullcontext():
    import asyncio
    import io
    import itertools
    import json
    import math
    import random
    import re
    import tempfile
    import zlib
    from functools import cache, partial
    from pathlib import Path

    import msgspec
    from tritonclient.grpc import service_pb2

    from benchd.backends import (
        detect,
        llamacpp,
        messages,
        openai,
        pooling,
        responses,
        tgi,
        triton,
        triton_grpc,
    )
    from benchd.backends.dialect import Server
    from benchd.backends.reply import ReplyOptions
    from benchd.backends.table import dialect_for
    from benchd.backends.triton_model import ModelConfig
    from benchd.cli.main import benchd
    from benchd.config import distributions, hours, url
    from benchd.config.discovery import FileSd, GroupConfig
    from benchd.config.plan import Plan
    from benchd.config.probe import ProbeConfig
    from benchd.config.root import Config
    from benchd.config.shard import parse_shard
    from benchd.config.yaml_reader import load
    from benchd.core import json_limits as nesting
    from benchd.core import units
    from benchd.core.errors import UserError
    from benchd.core.request import Request
    from benchd.core.text import without_credentials
    from benchd.discovery import file_sd, kubernetes
    from benchd.load.pace import pace_of
    from benchd.results import result_files, schema
    from benchd.results.builder import runs_from_records
    from benchd.results.records_file import RecordsReader
    from benchd.results.thresholds import FIGURES, parse_threshold
    from benchd.scrape import gpu_metrics, page, server_metrics
    from benchd.transport import exchange
    from benchd.transport.credentials import endpoint_of
    from benchd.transport.failure import MAX_RETRY_AFTER, Failure, retry_after
    from benchd.transport.http import WholeReply
    from benchd.transport.poller import Poller
    from benchd.transport.sse import EventParser
    from benchd.transport.timing import Timing
    from benchd.workload.calibration import fit
    from benchd.workload.source import RequestSource
    from tests import runs
    from tests.scripted import DATA, capture, chat, sse, usage

ROOT = Path(__file__).parent.parent
REQUEST = Request("name a river", 8)
HARNESSES = {}


def harness(seeds):
    """`seeds` gives valid inputs to start from."""

    def register(check):
        HARNESSES[check.__name__] = check, cache(seeds)
        return check

    return register


# Most formats are decoded in C, where coverage shows nothing, so whole values are changed too.
_VALUE = re.compile(rb'"(?:[^"\\\n]|\\.)*"|[\w.+-]+')
_ODD = [
    *b"0 1 2 -1 0.0 -0.5 1e-320 1e-29 1e308 1e999 1e11 9e17 2147483648 NaN null true false".split(),
    *b'[] {} [[]] [1,2] [0,-1] ["a"] {"a":1} "" "a" "nan" "-inf" "1" "\\ud800" "\\u0000"'.split(),
    *b"&a *a <<: ~ \xff \xd9\xa3 \xc2\xb2 \r \n".split(b" "),
    *(b"9" * n for n in (18, 400, 5000)),
    b"0." + b"0" * 400 + b"1",
    b"[" * 2000,
]


def mutated(data, rng, seeds):
    for _ in range(rng.choice((1, 1, 2, 4))):
        start, end = rng.choice([found.span() for found in _VALUE.finditer(data)] or [(0, 0)])
        other, move = rng.choice(seeds), rng.random()
        if move < 0.5:
            new = rng.choice(_ODD)
        elif move < 0.7:
            new = rng.choice(_VALUE.findall(other) or [b""])
        elif move < 0.8:  # every one like it
            data = data.replace(data[start:end] or b"0", rng.choice(_ODD[:13]))
            continue
        elif move < 0.9:
            start = end = data.rfind(b"\n", 0, start) + 1
            new = rng.choice(other.splitlines(keepends=True) or [b""])
        else:
            new, end = b"", end + rng.randrange(40)
        data = data[:start] + new + data[end:]
    return data


def splits(data):
    """Whole, in a few pieces, and in small ones."""
    rng = random.Random(zlib.crc32(data))
    few = sorted(rng.randrange(len(data) + 1) for _ in range(4))
    for cuts in ([], few, range(0, len(data), 1 + len(data) // 64)):
        yield [data[a:b] for a, b in itertools.pairwise([0, *cuts, len(data)]) if a < b]


def same_however_split(read, data):
    first, *others = map(read, splits(data))
    assert all(other == first for other in others), (first, others)


def sound(*figures):
    assert all(each is None or 0 <= each < math.inf for each in figures), figures


@cache
def _folder():
    return tempfile.TemporaryDirectory(prefix="benchd-fuzz-")


def saved(name, data):
    (path := Path(_folder().name) / name).write_bytes(data)
    return path


def command(*arguments):
    quiet = io.StringIO()
    with contextlib.redirect_stdout(quiet), contextlib.redirect_stderr(quiet):
        benchd([str(each) for each in arguments], standalone_mode=False)


def captures(*patterns):
    paths = sorted(path for pattern in patterns for path in DATA.glob(f"{pattern}.txt"))
    return [capture(str(path.relative_to(DATA).with_suffix(""))).body for path in paths]


def lines(*items):
    return "".join(json.dumps(item) + "\n" for item in items).encode()


@harness(
    lambda: [b"\xef\xbb\xbfdata:a\r\n\r\n: x\nevent: error\ndata: 1\r\rerror: {}\n\n", sse({})]
)
def events(data):
    def read(pieces):
        parser = EventParser()
        return [event for piece in pieces for event in parser.feed(piece)] + parser.finish()

    same_however_split(read, data)


@harness(lambda: [b'{"a\\"[": [1, {"b": ["]\\\\", [[], {}]]}], "c": "{,"}'])
def json_limits(data):
    """Against the standard library's decoder, at the depth where the answer changes."""

    def depth(value):
        return 1 + max(map(depth, value), default=0) if isinstance(value, list) else 0

    with contextlib.suppress(nesting.OverLimit):
        nesting.check_json(data, 1)
    try:
        own = depth(json.loads(data.decode(), object_pairs_hook=lambda kv: [v for _, v in kv]))
    except (ValueError, RecursionError):
        return
    for total in (nesting.MAX_DEPTH, nesting.MAX_DEPTH + 1):
        around, refused = max(0, total - own), False
        try:
            nesting.check_json(b"[" * around + data + b"]" * around)
        except nesting.OverLimit:
            refused = True
        assert refused == (own + around > nesting.MAX_DEPTH)


def played(new_reply, pieces, status=200, streamed=True):
    reply, failure = new_reply(ReplyOptions(REQUEST.output_tokens, streamed, keep_text=True)), None
    try:
        if reply.is_json:
            reply.head(status, {})
        for at, piece in enumerate(pieces):
            (reply.feed if reply.is_json else reply.message)(at, piece)
        reply.end(len(pieces))
        list(reply.decode())
    except Failure as error:
        failure = error.outcome, error.message
    counts = reply.tokens()[0], reply.input_tokens, reply.cached_tokens, reply.chunks
    sound(*counts)
    if reply.output_times:
        sound(pace_of(reply, reply.output_times[0] - 1, 0).seconds)
    assert all(type(count) is int for count in (*counts, *reply.token_ids) if count is not None)
    assert isinstance(reply.finish_reason, str | None)
    return failure, counts, reply.texts, reply.token_ids, reply.finish_reason


def triton_replies(kind):
    ids = {"input": [{"name": "input_ids"}, {"name": "request_output_len"}]}
    whole = {"parameters": {"accumulate_tokens": {"string_value": "true"}}}
    request = msgspec.structs.replace(REQUEST, token_ids=(1, 2))
    return [
        partial(kind, msgspec.convert(model, ModelConfig), ProbeConfig(), request)
        for model in ({}, ids, whole)
    ]


def reply_harness(name, new_replies, seeds):
    def check(data):
        for new_reply in new_replies:
            same_however_split(partial(played, new_reply), data)
            played(new_reply, [data], streamed=False)
        played(new_replies[0], [data], status=400)

    HARNESSES[name] = check, cache(seeds)


_TGI_END = {"finish_reason": "length", "generated_tokens": 2, "tokens": [{"id": 1}]}
_OTHER = {"choices": [{"index": 1, "delta": {"reasoning": "a"}, "finish_reason": "stop"}]}
reply_harness(
    "openai",
    [openai.OpenAiReply, partial(openai.OpenAiReply, choices=2)],
    lambda: [
        *captures("vllm/c*", "*/error_mid_stream", "*/too_long_chat"),
        sse(chat("a"), _OTHER, chat("b", "stop"), usage(3, 2, 1), "[DONE]"),
    ],
)
reply_harness("responses", [responses.ResponsesReply], lambda: captures("*/responses_*"))
reply_harness("messages", [messages.MessagesReply], lambda: captures("*/messages_*"))
_BATCH = msgspec.structs.replace(REQUEST, more_prompts=("and a lake",))
reply_harness(
    "pooling",
    [partial(kind, _BATCH, fields={}) for kind in (pooling.EmbeddingsReply, pooling.RerankReply)],
    lambda: [*captures("ollama/embeddings", "*/rerank", "*/embeddings_base64"), b"[[1], [2]]"],
)
reply_harness("llamacpp", [llamacpp.NativeReply], lambda: captures("llamacpp/native_*"))
reply_harness(
    "tgi",
    [tgi.TgiReply],
    lambda: [
        sse({"token": {"id": 1, "text": "a"}}, {"token": {"special": True}, "details": _TGI_END}),
        lines({"generated_text": "a", "details": _TGI_END | {"input_length": 1}}),
    ],
)
reply_harness(
    "triton",
    triton_replies(triton.HttpReply),
    lambda: [
        *captures("triton/s_*", "triton/dead_stub"),
        sse({"output_ids": [1, 2, 3, 1, 2, 4], "sequence_length": [3, 3], "batch_index": 0}),
    ],
)


def grpc_message(**outputs):
    message = service_pb2.ModelStreamInferResponse()
    for name, (datatype, raw) in outputs.items():
        message.infer_response.outputs.add(name=name, datatype=datatype)
        message.infer_response.raw_output_contents.append(raw)
    return message.SerializeToString()


@harness(
    lambda: [
        grpc_message(text_output=("BYTES", b"\1\0\0\0a"), **{name: (datatype, raw)})
        for name in triton.TritonResponse.__struct_fields__[1:]
        for datatype, raw in (("INT32", b"\2\0\0\0"), ("INT8", b"\1\2"))
    ]
)
def grpc(data):
    for new_reply in triton_replies(triton_grpc.GrpcReply):
        for datatype in (b"INT32", b"BYTES"):  # the same length, so the message stays valid
            played(new_reply, [data.replace(b"INT32", datatype)] * 2)
        played(new_reply, [data.replace(b"INT8", b"FP16")] * 2)


class _Socket:
    def __init__(self, pieces):
        self._pieces = iter(pieces)

    def recvmsg(self, *_):
        return next(self._pieces, b""), [], 0, None


@cache
def run():
    return asyncio.new_event_loop().run_until_complete


@harness(
    lambda: [
        b"HTTP/1.1 103 A\r\nLink: b\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}",
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1;a\r\nx\r\n0\r\nA: b\r\n\r\n",
        b"HTTP/1.1 302 A\r\nLocation: /a?b\r\nConnection: close\r\n\r\n",
        b"HTTP/1.1 101 A\r\nConnection: upgrade\r\nUpgrade: h2c\r\n\r\nHTTP/1.0 500 A\r\n\r\nx",
    ]
)
def http(data):
    async def read(pieces):
        reply = WholeReply(1 << 20)
        channel = exchange.Channel(_Socket(pieces), None, Poller(asyncio.get_running_loop()))
        open_one = exchange.Exchange(channel, reply, Timing(0))
        while not open_one._ended.done():
            open_one.read()
        try:
            await open_one._ended
        except Failure as failure:
            return failure.outcome, failure.message
        return reply.status, reply.headers, reply.body

    same_however_split(lambda pieces: run()(read(pieces)), data)


@harness(lambda: [b"1.5", b"Wed, 21 Oct 2026 07:28:00 GMT\nWednesday, 21-Oct-26 07:27:00 +0100"])
def waits(data):
    asked, _, date = data.partition(b"\n")
    assert 0 <= (retry_after({b"retry-after": asked, b"date": date}) or 0) <= MAX_RETRY_AFTER


class _Pages:
    """Answers each request with the next line, which starts with its status."""

    def __init__(self, data):
        self._lines = iter(data.split(b"\n"))

    async def fetch(self, path, body=None):
        line, found = next(self._lines, b"404"), WholeReply(1 << 20)
        found.status, found.body = int(line[:3]) if line[:3].isdigit() else 200, line[3:]
        return found


def _detections():
    def pages(*bodies):
        return b"".join(b"200" + body.strip() + b"\n" for body in bodies)

    index = b'{"name":"triton","version":"2"}', b'[{"name":"m"}]'
    return [
        pages(*captures("vllm/models", "vllm/version")),
        pages(b'{"data":[{"id":"m","owned_by":"m","aliases":["a*"]}]}', b'{"router":"a"}'),
        *(b"404\n" + pages(*index, config) for config in captures("triton/*_config")),
    ]


@harness(_detections)
def detection(data):
    for model in (None, "m"):
        with contextlib.suppress(Failure, UserError):
            server = run()(detect.detect_http(_Pages(data), None, model))
            for over_grpc in (False, True):
                probe = ProbeConfig(extra={"stop": "a", "temperature": 0})
                found = msgspec.structs.replace(server, grpc=over_grpc)
                dialect_for(found, probe).encode(REQUEST)


_WANTED = page.series_pattern([*server_metrics.NAMES, *gpu_metrics.NAMES])


def _metrics():
    blocks = b'nv_trt_llm_kv_cache_block_metrics{kv_cache_block_type="%s"} 2\n'
    pages = (path.read_bytes() for path in sorted(DATA.glob("*/metrics.txt")))
    return [
        *(b"\n".join(_WANTED.findall(text)) for text in pages),
        blocks % b"used" + blocks % b"max",
        "".join(f'{name}{{UUID="a",GPU_I_ID="1"}} 4 1\n' for name in gpu_metrics.NAMES).encode(),
    ]


@harness(_metrics)
def metrics(data):
    def read(pieces):
        reader = page.PageReader(_WANTED)
        try:
            for piece in pieces:
                reader.feed(0, piece)
            found = reader.finish()
        except Failure as failure:
            return failure.message
        if state := server_metrics.server_state(found, Server("vllm", "m")):
            sound(*msgspec.structs.astuple(state))
        for reading in gpu_metrics.readings_of(found):
            sound(*reading.figures.values())
            gpu_metrics.throttles(reading.figures.get("throttle_bits", 0))
        return found

    same_however_split(read, data)


_EVERY_KEY = b"""x-a: &a {rate: 1, timeout: 5s, arrival: gamma, burstiness: 2}
alarm: {block: 15s, learning: 10m}
discovery: [{group: g, kubernetes: {selector: a=b, port: "80"}, metrics: "{node}:1"}]
targets:
- url: https://me:pw@host:1/v1?a=b
  energy: {source: nvml, gpus: "0,1", idle_watts: 5}
  labels: {a: "b"}
  headers: {A: {env: B}}
  tls: {ca_file: "~/a", server_name: "a"}
  probes:
  - {<<: *a, name: "a", images: 8x8, audio: 1s, models: {"a": 1}, extra: {"a": [1, {npy: "b"}]}}
  - {stages: "1..2:1m", input_tokens: "lognormal(9,2)", tokenizer: "t", active_hours: Mon 1-2}
  - {name: c, prompt: "a", expect: {pattern: "a{1}", text: "a"}, cancel: {after: 1s}, seed: 1}
  - {name: d, dataset: "a", speed: 1, max_in_flight: 1, api: chat, slo: {ttft: 1s}}
"""


@harness(lambda: [_EVERY_KEY, *map(Path.read_bytes, sorted(ROOT.glob("examples/*.yaml")))])
def configuration(data):
    path, probes = saved("benchd.yaml", data), []
    with contextlib.suppress(UserError):
        probes += [probe for target in load(path, Config).targets for probe in target.probes]
    with contextlib.suppress(UserError):
        plan = load(path, Plan)
        probes += map(plan.probe_for, plan.expanded()[:4])
    for probe in probes:
        sound(probe.in_flight_cap(), probe.pace, probe.input_lengths.draw(random.Random(0)))
        msgspec.json.encode(probe.workload())


@harness(lambda: [b"https://me:p%40@[::1]:80/a b/v1?key=1#a", "grpc://bücher.example".encode()])
def urls(data):
    text = data.decode(errors="surrogateescape")  # as an argument arrives
    without_credentials(text)
    for is_page in (False, True):
        with contextlib.suppress(ValueError):
            address, _ = url.parse_url(text, is_page)
            # It goes into a request's head as it is.
            assert re.fullmatch(r"[!-~]+", f"{address}?{address.query}"), address


@harness(
    lambda: [
        *b"1h30m 0.5ms 5% 1.5GiB 1/3 ttft.p95<500ms good_fraction>=99% requests>1".split(),
        *b"lognormal(9,2) uniform(1,2) histogram(1-2:3,4-5:0.5) 1..10:1m,5:30s".split(),
        b"Mon-Fri,Sun 22:00-06:30 Europe/Berlin",
    ]
)
def quantities(data):
    text = data.decode(errors="surrogateescape")
    for figures in (
        lambda: [units.parse_duration(text)],
        lambda: [units.parse_fraction(text)],
        lambda: [units.parse_size(text)],
        lambda: parse_shard(text),
        lambda: [hours.parse_hours(text).include(1e9)],
        lambda: [(found := distributions.parse_lengths(text)).mean, found.draw(random.Random(0))],
        lambda: itertools.chain(*distributions.parse_stages(text)),
        lambda: [min(map(abs, parse_threshold(text)[1:]))],
    ):
        with contextlib.suppress(ValueError):
            sound(*figures())


def made(listed):
    """Whatever a source lists, credentials go to the host that it names and to no other place."""
    group = GroupConfig(group="g", file_sd=FileSd((Path("a.json"),)), url="http://{address}/a")
    for found in sorted({each.name: each for each in listed}.values()):
        try:
            address = endpoint_of(target := group.target(found)).address
        except ValueError:
            continue
        assert address.path == "/a" and address.host.lower() in found.address.lower(), address
        msgspec.json.encode(target.series_labels)


@harness(
    lambda: [
        b'[{"targets": ["a:1", "[::1]:2"], "labels": {"team": "b", "__scheme__": "c"}}]',
        b"- targets: [a.b:1, '10.0.0.1']\n  labels: &a {team: b, job: c}\n- labels: *a\n",
    ]
)
def target_files(data):
    for name in ("targets.json", "targets.yaml"):
        with contextlib.suppress(UserError):
            made(file_sd.read_targets(saved(name, data), {}))


def _pods():
    ports = [{"containerPort": 80, "name": "http", "protocol": "TCP"}]
    ready = [{"type": "Ready", "status": "True"}]
    status = {"podIP": "10.0.0.1", "hostIP": "::1", "conditions": ready}
    pod = {"metadata": {"name": "a"}, "spec": {"containers": [{"ports": ports}]}, "status": status}
    return [lines({"items": [pod, pod | {"metadata": {"name": "b", "deletionTimestamp": "1"}}]})]


@harness(_pods)
def pods(data):
    for port in (None, "80", "web"):
        with contextlib.suppress(UserError):
            made(kubernetes.ready_pods(data, port)[0])


def _datasets():
    turns = [{"from": "human", "value": "a <image>"}, {"from": "gpt", "value": "b"}]
    messages = [{"role": "system", "content": [{"text": "a"}]}, {"role": "user", "content": "b"}]
    entry = {"text_input": ["a"], "a": {"content": [1, 2], "shape": [1, 2]}, "b": {"b64": "AAAA"}}
    entry |= {"sampling_parameters": '{"max_tokens": 2}', "input_ids": {"b64": "AQAAAA=="}}
    tool, call = {"name": "f", "parameters": {}}, {"name": "f", "arguments": {"a": 1}}
    blocks = [{"type": "tool_use", "id": "b", "name": "f"}, {"type": "tool_result", "content": "a"}]
    called = [
        *messages,
        {"role": "assistant", "content": blocks[:1], "tool_calls": [{"id": "a", "function": call}]},
        {"role": "tool", "tool_call_id": "a", "name": "f", "content": "b"},
        {"role": "user", "content": blocks[1:]},
    ]
    trained = [{"from": "function_call", "value": json.dumps(call)}, {"from": "observation"}]
    items = [*messages, {"type": "function_call", **call}, {"type": "function_call_output"}]
    return [
        b"a prompt\nanother\n",
        lines([{"conversations": turns}, {"conversations": turns, "image": "a.png"}, "a"]),
        lines({"messages": messages, "max_tokens": 2, "stop": "a", "seed": 1}, {"input_ids": [1]}),
        lines({"instruction": "a", "input": "b", "output": "c"}, {"prompt": "a", "min_tokens": 1}),
        lines({"timestamp": 1, "input_length": 9, "output_length": 2, "hash_ids": [1, 2]}) * 2,
        lines({"messages": called, "tools": [tool], "tool_choice": {"name": "f"}, "system": "a"}),
        lines({"conversations": [*turns[:1], *trained, *turns], "tools": json.dumps([tool])}),
        lines({"url": "/v1/responses", "body": {"input": items, "instructions": "a", "top_p": 1}}),
        lines({"query": "a", "documents": ["b", {"text": "c"}]}, {"texts": [{"contents": ["a"]}]}),
        lines({"turns": ["a", {"text": "b", "delay": 1, "role": "user"}]}, {"prompt_0": "a"}),
        lines({"session_id": 1, "timestamp": 0.5, "text": "a", "extra": {"n": 1}}) * 2,
        lines({"session_id": 1, "input_length": 9, "delay": 1, "hash_ids": [1]}) * 2,
        lines({"prompt": "a", "history": [["b", "c"]], "image": "data:;base64,/9j/"}),
        lines({"metadata": 1, "samples": [{"input_ids": [1], "output_len": 2}]}),
        b"id,messages,top_p\n1,\"[{'role': 'user', 'content': 'a\\n'}\n ]\",0.5\n",
        b'prompt;max_tokens;timestamp\n"a\nb";2;1\n',
        b"1, 2, 3, 4, 5\n6,7,8,9,10\n",
        lines({"data": [entry], "validation_data": [{"text_output": "a", "output_ids": [1]}]}),
        b"TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:15:46.68+01:00,3,4\n1.5,1,2\n",
        b'Timestamp;Request tokens;Response tokens\n"5,5";1.234;2,0\n',
    ]


_PLAIN = {"name": "m", "model_transaction_policy": {"decoupled": True}} | {
    "input": [
        {"name": name, "data_type": kind, "optional": True, "dims": dims}
        for name, kind, dims in (
            ("text_input", "TYPE_STRING", [1]),
            ("max_tokens", "TYPE_INT32", [1]),
            ("a", "TYPE_INT32", [-1, -1]),
            ("b", "TYPE_UINT8", [-1]),
            ("seed", "TYPE_UINT64", [1]),
            ("stop_words_list", "TYPE_INT32", [2, -1]),
        )
    ]
}
_SERVERS = [
    Server("vllm", "m"),
    *(Server("triton", "m", "", rpc, msgspec.convert(_PLAIN, ModelConfig)) for rpc in (0, 1)),
]


@harness(_datasets)
def datasets(data):
    for keys in ({}, {"turns": "all", "max_input_tokens": 99}, {"api": "rerank", "batch_size": 2}):
        _read_dataset(ProbeConfig(dataset=saved("dataset", data), **keys))


def _read_dataset(probe):
    with contextlib.suppress(UserError):
        source = RequestSource(probe)
        for planned in itertools.islice(source.planned, 3):
            if (planned.row.input_tokens or 0) < 10_000:  # or making the prompt takes long
                request = source.content(planned, fit(64, {})).request
                sound(request.output_tokens, abs(planned.row.at or 0))
                for server in _SERVERS:
                    with contextlib.suppress(UserError):
                        dialect_for(server, probe).encode(request)


def reported(path, results):
    for each in results.runs:
        sound(*(figure.read(each) for figure in FIGURES.values()))
    command("report", path, "--html", path.with_suffix(".html"), "--csv", path.with_suffix(".csv"))


def _records():
    """Short blocks, so that so few requests make a baseline and then an alarm."""
    event = {"kind": "event", "time": 0, "target": "t"}
    gpu = {"uuid": "a", "targets": ["t"], "power_limit_watts": 9, "sm_clock_hertz": 9}
    sample = {"kind": "sample", "time": 1, "source": "server", "targets": ["t"], "gpus": [gpu]}
    state = {"waiting": 1, "requests": 2, "output_tokens": 3, "ttft_seconds": 1, "first_tokens": 2}
    request = {"target": "t", "probe": "p", "outcome": "ok", "in_flight": 0, "output_tokens": 2}
    request |= {"group": "g", "workload": "w"}
    requests = [
        request | {"time": 9 * n, "ttft_seconds": 0.1 if n < 9 else 0.9, "tpot_seconds": 0.01}
        for n in range(30)
    ]
    diagnostic = {"kind": "diagnostic", "target": "t", "probe": "p", "outcome": "ok"}
    diagnostic |= {"round_trip_seconds": 0.01, "minimal_seconds": 0.05, "repeated_seconds": 0.04}
    diagnostic |= {"extra_words": 32, "extra_tokens": 33, "minimal_tokens": 6}
    requests[12] |= {"outcome": "timeout", "duration_seconds": 2, "input_tokens": 3, "error": "a"}
    return [
        lines(
            event | {"event": "started", "settings": {"block": 1, "learning_blocks": 4}},
            event | {"event": "detected", "backend": "vllm", "model": "m", "version": "1"},
            sample | {"server": state},
            *requests[:14],
            *(diagnostic | {"time": 120 + n, "long_seconds": 0.2 + n // 6} for n in range(16)),
            sample | {"server": state | {"requests": 9}, "time": 99},
            event | {"event": "skipped", "probe": "p", "reason": "in_flight_cap", "count": 1},
            *requests[14:],
            *(
                event | {"event": what, "probe": "p", "time": 300, "until": 400}
                for what in ("paused", "resumed", "baseline_accepted", "removed")
            ),
        )
    ]


@harness(_records)
def records(data):
    path = saved("records.jsonl", data)
    with contextlib.suppress(UserError):
        command("replay", path, "--json", alarms := path.with_suffix(".alarms"))
        for alarm in json.loads(alarms.read_bytes())["alarms"]:
            sound(alarm["ratio"] + alarm["onset"] + alarm["raised_at"])  # JSON has NaN as null
        reported(path, schema.Results(runs=runs_from_records(RecordsReader(path))))


@cache
def _results():
    watts = {"joules_per_output_token": 1.0, "watts_error": 0.1, "basis_tokens": 9}
    whole = runs.run(
        100,
        sigma=0,
        energy=schema.Energy(gpus=["a"], basis="server", **watts),
        saturation=schema.Saturation("queueing", 2, 1, 1),
        scaling=schema.Scaling(
            ideal_output_tokens_per_second=9, measured_over_ideal=1, knee=True, saturated=False
        ),
        row=schema.PlanRow("a", {"b": "c"}, 9, "d", "e"),
    )
    windows = [msgspec.structs.replace(window, requests=50) for window in whole.windows[:2]]
    short = msgspec.structs.replace(whole, windows=windows)
    shards = [
        msgspec.structs.replace(short, split=schema.Split(2, n, 1), rate=1, offered_per_second=1)
        for n in range(2)
    ]
    one = schema.Results(runs=[short], search=schema.Search(0.9, 1, 1, 2))
    return [msgspec.json.encode(each) for each in (one, schema.Results(runs=shards))]


@harness(_results)
def results(data):
    path, base = saved("new.json", data), saved("base.json", _results()[0])
    for pair in ((base, path), (path, base), (path, path)):
        with contextlib.suppress(UserError):
            command("compare", *pair)
    with contextlib.suppress(UserError):
        reported(path, result_files.read_results(path))


@harness(lambda: [b'{"a": {"OP tokens/sec": 900, "Avg. latency (ms)": 1, "Total requests": 5}}'])
def references(data):
    with contextlib.suppress(UserError):
        for _, low, high in result_files.read_reference(
            saved("reference.json", data), None, 0.1, 1
        ):
            assert low <= high


def main(name=None, seconds="60"):
    if name not in HARNESSES or not _GUIDED:
        sys.exit(f"{__doc__}\nThe harnesses: {', '.join(HARNESSES)}")
    check, seeds = HARNESSES[name]

    def mutator(data, size, seed):
        rng = random.Random(seed)
        return (
            mutated(data, rng, seeds())[:size] if rng.random() < 0.6 else atheris.Mutate(data, size)
        )

    for number, seed in enumerate(seeds()):
        corpus = Path(_folder().name) / "corpus"
        corpus.mkdir(exist_ok=True)
        (corpus / str(number)).write_bytes(seed)
    options = [f"-max_total_time={seconds}", "-max_len=32768", "-timeout=10", "-rss_limit_mb=1024"]
    atheris.Setup([sys.argv[0], str(corpus), *options], check, custom_mutator=mutator)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
