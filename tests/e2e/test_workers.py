"""`--workers` on the real servers."""

import benchd
from tests.e2e import parts
from tests.helpers import free_port


async def test_every_worker_sends_llamacpp_prompts_of_the_calibrated_length(tmp_path):
    async with parts.llamacpp(tmp_path, port := free_port()):
        url, lengths = f"http://127.0.0.1:{port}", {"input_tokens": 100, "output_tokens": 4}
        run = await benchd.aio.bench(url, workers=2, concurrency=2, requests=9, **lengths)
    assert (run.workers, run.backend, run.ok_requests) == (2, "llamacpp", 9)
    assert (run.input_tokens, run.output_tokens) == (900, 36)
    assert 0 < run.ttft_seconds.p50 < run.duration_seconds.p50


async def test_workers_speak_grpc_to_triton(tmp_path):
    async with parts.triton(tmp_path, port := parts.free_ports(3)):
        url, flags = f"grpc://127.0.0.1:{port + 1}", {"model": "ensemble", "output_tokens": 5}
        results = await benchd.aio.sweep(url, workers=2, rate=[20, 40], requests=10, **flags)
    counts = [(run.workers, run.ok_requests, run.output_tokens) for run in results.runs]
    assert counts == [(2, 10, 50)] * 2
