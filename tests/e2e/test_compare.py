"""`compare` on real servers."""

import subprocess

from benchd import aio
from tests.e2e import parts
from tests.helpers import free_port


async def test_llamacpp_with_the_same_weights_and_with_4_bits(tmp_path):
    weights = tmp_path / "q4.gguf"
    quantize = parts.RIG / "llamacpp/bin/llama-quantize", parts.RIG / "smol-f16.gguf"
    subprocess.run([*quantize, weights, "Q4_0"], check=True, capture_output=True)
    mostly_cached = {"input_tokens": 320, "prefix_tokens": 280, "output_tokens": 2}
    ports = [free_port() for _ in range(3)]
    old, uncached, quantized = (f"http://127.0.0.1:{port}" for port in ports)
    async with (
        parts.llamacpp(tmp_path, ports[0]),
        parts.llamacpp(tmp_path, ports[1], "--no-cache-prompt"),
        parts.llamacpp(tmp_path, ports[2], "-m", weights),
    ):
        found = await aio.compare(old, uncached, **mostly_cached, duration="10m")
        assert (found.result, found.verdicts[0].result) == ("FAIL", "FAIL"), found.notes
        assert {part.part: part.result for part in found.parts}["prefill"] == "slower"
        assert (found.answers.result, found.answers.basis) == ("same", "logprobs")

        found = await aio.compare(old, quantized, same_answers=True)
        assert (found.result, found.answers.result, found.pairs) == ("FAIL", "different", 0)


async def test_triton_over_http_and_grpc(tmp_path):
    async with parts.triton(tmp_path, port := parts.free_ports(3)):
        urls = f"http://127.0.0.1:{port}", f"grpc://127.0.0.1:{port + 1}"
        found = await aio.compare(*urls, model="ensemble", output_tokens=4, tolerance="30%")
        assert (found.result, found.answers.result) == ("pass", "same"), found.notes
