"""Each shape of Triton model, `check --deep` and the examples, on the real servers."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy

from benchd.config.probe_sections import Cancel, Expect
from tests.e2e import parts
from tests.helpers import cli, eventually, free_port, one, one_on_time, scraped
from tests.test_datasets import saved, talk
from tests.test_workloads import EXAMPLES

TOKENIZER = str(parts.RIG / "smol")
MODELS = sorted(path.stem for path in (parts.SERVE.parent / "triton").glob("*.pbtxt"))


def urls(port):
    return f"http://127.0.0.1:{port}", f"grpc://127.0.0.1:{port + 1}"


async def test_the_tensorrt_llm_family(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_MODELS", " ".join(MODELS))
    async with parts.triton(tmp_path, port := parts.free_ports(3)):
        for url in urls(port):
            for model in MODELS:
                await answers_rightly(url, model)
            await counts_beams_and_adapters(url)
        grpc, bls = urls(port)[1], {"model": "tensorrt_llm_bls"}
        assert (await one(grpc, target=bls, batch_size=3, output_tokens=5)).output_tokens == 15

        numpy.save(tmp_path / "lora.npy", numpy.arange(6).reshape(2, 3))
        extra = {"lora_weights": {"npy": str(tmp_path / "lora.npy")}}
        assert (await one(grpc, target=bls, extra=extra)).outcome == "ok"
        assert await scraped(port + 2, "stand_in_total", what="weights") == 15

        record = await one(grpc, target=bls, output_tokens=9999, cancel=Cancel(tokens=3))
        assert record.outcome == "cancelled"
        await eventually(lambda: scraped(port + 2, "stand_in_total", what="cancelled"))


async def answers_rightly(url, model):
    raw = model == "tensorrt_llm"
    own = {"target": {"model": model}, "tokenizer": TOKENIZER if raw else None}
    right = Expect(token_ids=(1000, 1001, 1002)) if raw else Expect(text="t0 t1 t2")
    for stream in (True, False):
        record = await one_on_time(
            url, stream=stream, prompt="Count.", output_tokens=3, expect=right, **own
        )
        assert (record.outcome, record.error) == ("ok", None), (url, model, stream)
        assert (record.ttft_seconds is not None) == stream
    assert (await one(url, output_tokens=7, **own)).output_tokens == 7, (url, model)


async def counts_beams_and_adapters(url):
    for model in ("tensorrt_llm", "tensorrt_llm_bls"):
        tokenizer = TOKENIZER if model == "tensorrt_llm" else None
        wide = {"extra": {"beam_width": 2}, "tokenizer": tokenizer}
        assert (await one(url, target={"model": model}, **wide)).output_tokens == 32
    for adapter, outcome in (("2", "ok"), ("3", "server_error")):
        record = await one(url, target={"model": "tensorrt_llm_bls"}, models={adapter: 1})
        assert record.outcome == outcome


async def test_triton_deeply_and_the_examples(tmp_path):
    entry = {"text_input": ["hi"], "sampling_parameters": ['{"max_tokens": 3}']}
    files = {
        "tensorrt-llm": (json.dumps([talk("Why?", "one two three")]), "--requests=5"),
        "triton-vllm": (json.dumps({"data": [entry]}), "--concurrency=8 --window=1s --stable=90%"),
    }
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    async with parts.triton(tmp_path, port := parts.free_ports(3)):
        for url, (name, (content, smaller)) in zip(urls(port), files.items(), strict=True):
            status, output = await cli("check", "--deep", "--target", url, "--model=vllm_model")
            assert status == 0 and output.count(" pass") == 7, output
            script = [EXAMPLES / f"{name}.sh", url, saved(tmp_path, content), *smaller.split()]
            subprocess.run([*script, "--json", tmp_path / "out"], check=True, env=environment)
            [run] = json.loads((tmp_path / "out").read_text())["runs"]
            assert run["output_tokens"] == run["requests"]["ok"] * (3 if "grpc" in url else 4) > 0


async def test_llamacpp_deeply(tmp_path):
    async with parts.llamacpp(tmp_path, port := free_port()):
        url = f"http://127.0.0.1:{port}"
        status, output = await cli("check", "--deep", "--target", url)
        assert status == 0 and output.count(" pass") == 8, output
        for api in ("chat", "completions", "native"):
            record = await one(url, api=api, stream=False, output_tokens=4)
            assert (record.outcome, record.output_tokens, record.ttft_seconds) == ("ok", 4, None)
        asked = {"prompt": "What is the capital of France?", "extra": {"temperature": 0}}
        for city, outcome in (("Paris", "ok"), ("Lima", "wrong_output")):
            record = await one(url, expect=Expect(contains=city), output_tokens=20, **asked)
            assert record.outcome == outcome
