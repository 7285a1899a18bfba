"""Metrics pages, read into one vocabulary."""

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from benchd.backends.dialect import Server
from benchd.backends.triton_model import ModelConfig, Tensor
from benchd.core.samples import ServerState
from benchd.scrape import gpu_metrics, page, server_metrics
from benchd.scrape.server_metrics import RestartDetector
from benchd.transport.failure import Failure
from tests.scripted import capture

WANTED = page.series_pattern([*server_metrics.NAMES, *gpu_metrics.NAMES])
ENSEMBLE = ModelConfig(input=(Tensor("text_input"), Tensor("max_tokens")))


def parsed(*chunks):
    reader = page.PageReader(WANTED)
    for chunk in chunks:
        reader.feed(0, chunk.encode() if isinstance(chunk, str) else chunk)
    return reader.finish()


def state(text, backend="openai", model="m", triton_model=None):
    found = server_metrics.server_state(
        parsed(text), Server(backend, model, triton_model=triton_model)
    )
    return found and msgspec.to_builtins(found)


def test_the_real_vllm():
    assert state(capture("vllm/metrics").body, "vllm", "smol") == {
        **dict.fromkeys(
            ("running", "waiting", "kv_cache_usage", "prefix_cache_hits", "preemptions"), 0
        ),
        "prefix_cache_queries": 1331,
        "input_tokens": 1331,
        "output_tokens": 116,
        "requests": 14,
        "ttft_seconds": approx(1.68331456),
        "first_tokens": 14,
        "started_at": 1798715030.95,
    }


def test_the_real_llamacpp_and_triton():
    expected = {"running": 0, "waiting": 0, "input_tokens": 1141, "output_tokens": 128}
    expected["prefill_seconds"] = 5.304
    assert state(capture("llamacpp/metrics").body, "llamacpp") == expected
    assert state(capture("triton/metrics").body, "triton", "ensemble") == {
        "waiting": 0,
        "requests": 9,
    }
    assert state(capture("triton/metrics").body, "triton", "other") is None


def test_older_vllm_with_several_engines_and_models():
    text = """
vllm:gpu_cache_usage_perc{model_name="m",engine="0"} 0.2
vllm:gpu_cache_usage_perc{model_name="m",engine="1"} 0.4
vllm:num_requests_waiting{model_name="m",engine="0"} 2
vllm:num_requests_waiting{model_name="m",engine="1"} 3
vllm:num_requests_waiting{model_name="other"} 100
vllm:num_requests_waiting_by_reason{model_name="m"} 100
vllm:gpu_prefix_cache_hits_total{model_name="m"} 7
vllm:gpu_prefix_cache_hit_rate{model_name="m"} NaN
"""
    assert state(text) == {"waiting": 5, "kv_cache_usage": approx(0.3), "prefix_cache_hits": 7}
    assert state('vllm:num_requests_waiting{model_name="base"} 4', model="adapter") == {
        "waiting": 4
    }


def test_tgi_and_sglang():
    tgi = "tgi_queue_size 3\r\ntgi_batch_current_size 8\r\ntgi_request_generated_tokens_sum 90\r\n"
    assert state(tgi) == {"running": 8, "waiting": 3, "output_tokens": 90}
    sglang = """
sglang_num_queue_reqs{model_name="m",priority="",tp_rank="0"} 5
sglang_num_queue_reqs{model_name="m",priority="",tp_rank="1"} 5
sglang_num_queue_reqs{model_name="m",priority="1",tp_rank="0"} 5
sglang:generation_tokens_total{model_name="m",is_streaming="true"} 10
sglang:generation_tokens_total{model_name="m",is_streaming="false"} 20
sglang:token_usage{model_name="m"} 0.5
"""
    assert state(sglang) == {"waiting": 5, "kv_cache_usage": 0.5, "output_tokens": 30}


def test_an_ensemble_gets_its_engines_series_and_its_neighbour_does_not():
    text = """
nv_inference_pending_request_count{model="ensemble"} 1
nv_inference_pending_request_count{model="tensorrt_llm"} 1
nv_inference_first_response_histogram_ms_sum{model="ensemble"} 1500
nv_trt_llm_request_metrics{model="tensorrt_llm",request_type="waiting"} 9
nv_trt_llm_request_metrics{model="tensorrt_llm",request_type="active"} 4
nv_trt_llm_request_metrics{model="tensorrt_llm",request_type="max"} 64
nv_trt_llm_kv_cache_block_metrics{model="tensorrt_llm",kv_cache_block_type="used"} 25
nv_trt_llm_kv_cache_block_metrics{model="tensorrt_llm",kv_cache_block_type="max"} 100
nv_llm_output_token_len_sum{model="tensorrt_llm"} 70
vllm:generation_tokens_total{model="vllm_model"} 5
"""
    assert state(text, "triton", "ensemble", ENSEMBLE) == {
        "running": 4,
        "waiting": 9,
        "kv_cache_usage": 0.25,
        "output_tokens": 70,
        "ttft_seconds": 1.5,
    }
    assert state(text, "triton", "vllm_model", ModelConfig()) == {"output_tokens": 5}


@given(st.lists(st.integers(0, 58_000), max_size=20))
def test_any_split_of_a_page_reads_alike(cuts):
    body, edges = capture("vllm/metrics").body, [0, *sorted(cuts), None]
    assert parsed(*(body[a:b] for a, b in zip(edges, edges[1:], strict=False))) == parsed(body)  # noqa: RUF007


@pytest.mark.parametrize(
    ("chunks", "message"),
    [
        ([b"x" * 65536] * 300, "over 16 MiB"),
        (["tgi_queue_size 1\n" * 5001], "over 5,000"),
        (["tgi_queue_size{", *["a" * 10_000] * 3, "} 1\n"], "line over 16 KiB"),
        (["tgi_queue_size many\n"], "not in Prometheus's format"),
        ([b'tgi_queue_size{a="\xff'], "not in Prometheus's format"),
    ],
    ids=range(5),
)
def test_a_bad_page_is_refused(chunks, message):
    with pytest.raises(Failure, match=message):
        parsed(*chunks)


def test_restarts_and_replicas():
    def seen(*states):
        restarts = RestartDetector()
        found = [restarts.restarted(ServerState(**state), at) for at, state in enumerate(states)]
        return found, restarts.several_replicas(len(states))

    assert seen(*({"output_tokens": n} for n in (5, 5, 9, 2, 3))) == ([0, 0, 0, 1, 0], False)
    assert seen(*({"started_at": t} for t in (100, 100.5, 900))) == ([0, 0, 1], False)
    assert seen(*({"output_tokens": n} for n in (900, 5) * 3))[1]
