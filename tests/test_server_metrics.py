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


@pytest.mark.parametrize("reporting", [(0,), (0, 1)], ids=["leaders", "all schedulers"])
def test_sglangs_data_parallel_ranks_add_up_and_their_copies_do_not(reporting):
    text = ""
    for dp_rank, waiting in enumerate([0] + [20] * 7):
        for tp_rank in (2 * dp_rank + n for n in reporting):
            ranks = f'dp_rank="{dp_rank}",tp_rank="{tp_rank}",moe_ep_rank="{tp_rank}",pp_rank="0"'
            figures = {
                "num_running_reqs": 10,
                "num_queue_reqs": waiting,
                "token_usage": dp_rank / 10,
            }
            text += "".join(
                f'sglang:{k}{{model_name="m",{ranks}}} {v}\n' for k, v in figures.items()
            )
    assert state(text) == {"running": 80, "waiting": 140, "kv_cache_usage": approx(0.35)}


@pytest.mark.parametrize(
    ("prefix", "kv_cache"), [("", "gpu_cache_usage_perc"), ("trtllm_", "kv_cache_utilization")]
)
def test_nim_and_trtllm_serve(prefix, kv_cache):
    series = {
        "num_requests_running": ("running", 3),
        "num_requests_waiting": ("waiting", 2),
        kv_cache: ("kv_cache_usage", 0.5),
        "prompt_tokens_total": ("input_tokens", 900),
        "generation_tokens_total": ("output_tokens", 70),
        "time_to_first_token_seconds_sum": ("ttft_seconds", 1.5),
        "time_to_first_token_seconds_count": ("first_tokens", 9),
        "request_success_total": ("requests", 8),
    }
    text = "".join(f'{prefix}{name}{{model_name="m"}} {v}\n' for name, (_, v) in series.items())
    expected = dict(series.values())
    if prefix:
        text += 'trtllm_prompt_cached_tokens_total{model_name="m"} 300\n'
        expected |= {"prefix_cache_hits": 300, "prefix_cache_queries": 900}
    assert state(text) == expected


def test_dynamo_counts_a_waiting_request_once_and_keeps_models_apart():
    text = """
dynamo_frontend_inflight_requests{model="org/m"} 10
dynamo_frontend_queued_requests{model="org/m"} 4
dynamo_frontend_requests_total{model="org/m",status="success"} 7
dynamo_frontend_requests_total{model="org/m",status="error"} 2
dynamo_frontend_input_sequence_tokens_sum{model="org/m"} 900
dynamo_frontend_output_tokens_total{model="org/m"} 75
dynamo_frontend_output_sequence_tokens_sum{model="org/m"} 70
"""
    assert state(text, model="Org/M") == {
        "running": 6,
        "waiting": 4,
        "requests": 7,
        "input_tokens": 900,
        "output_tokens": 75,
    }
    assert state(text, model="other") is None


def test_ollama():
    text = """
ollama_requests_running 1
ollama_requests_waiting 5
ollama_time_to_first_token_seconds_sum 2.5
ollama_time_to_first_token_seconds_count 4
"""
    assert state(text) == {"running": 1, "waiting": 5, "ttft_seconds": 2.5, "first_tokens": 4}


def test_dcgm_exporters_old_and_new_names_give_the_same_reading():
    def figures(**fields):
        text = "".join(f'DCGM_FI_DEV_{k}{{UUID="GPU-a"}} {v}\n' for k, v in fields.items())
        [reading] = gpu_metrics.readings_of(parsed(text))
        return reading.figures

    old = figures(
        TOTAL_ENERGY_CONSUMPTION=5_000_000,
        POWER_USAGE=250,
        ENFORCED_POWER_LIMIT=300,
        GPU_UTIL=75,
        FB_USED=1024,
        FB_FREE=3072,
        GPU_TEMP=60,
        SM_CLOCK=1410,
        MEM_CLOCK=1215,
    )
    new = figures(
        GPU_ENERGY_JOULES_TOTAL=5000,
        BOARD_POWER_WATTS=250,
        BOARD_POWER_LIMIT_ENFORCED_WATTS=300,
        BOARD_POWER_LIMIT_REQUESTED_WATTS=400,
        GPU_UTIL_RATIO=0.75,
        FB_USED_BYTES=1 << 30,
        FB_FREE_BYTES=2 << 30,  # the driver reserves the rest
        FB_CAPACITY_BYTES=4 << 30,
        GPU_TEMP_CELSIUS=60,
        SM_CLOCK_HERTZ=1.41e9,
        MEMORY_CLOCK_HERTZ=1.215e9,
    )
    assert new == approx(old) and new["counter_joules"] == 5000 and len(new) == 9
    assert figures(GPU_UTIL_RATIO=1.3) == {"utilization_ratio": 1}
