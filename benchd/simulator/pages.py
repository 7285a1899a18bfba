"""The simulator's metrics pages: vLLM's metrics for the server, dcgm-exporter's for the GPU."""

from collections.abc import Mapping

from benchd.simulator.engine import SimulatedEngine

MODEL = "simulated"
GPU = "GPU-00000000-simulated"
_POWER_CAP_BIT, _THERMAL_BIT = 0x4, 0x20  # of NVML's throttle reasons


def server_page(engine: SimulatedEngine) -> str:
    counts = engine.counts
    figures = {
        "num_requests_running": engine.running,
        "num_requests_waiting": engine.waiting,
        "kv_cache_usage_perc": engine.kv_cache_usage,
        "prefix_cache_hits_total": counts["cached_tokens"],
        "prefix_cache_queries_total": counts["input_tokens"],
        "num_preemptions_total": counts["preemptions"],
        "prompt_tokens_total": counts["input_tokens"],
        "generation_tokens_total": counts["output_tokens"],
        "time_to_first_token_seconds_sum": counts["ttft_seconds"],
        "time_to_first_token_seconds_count": counts["first_tokens"],
    }
    lines = _lines({f"vllm:{name}": n for name, n in figures.items()}, f'model_name="{MODEL}"')
    return f"process_start_time_seconds {engine.started_at}\n{lines}"


def gpu_page(engine: SimulatedEngine) -> str:
    figures = {
        "TOTAL_ENERGY_CONSUMPTION": round(engine.energy_joules() * 1000),
        "POWER_USAGE": engine.watts,
        "ENFORCED_POWER_LIMIT": engine.settings.power_limit_watts,
        "GPU_UTIL": 100 if engine.running else 0,
        "FB_USED": 70_000,
        "FB_FREE": 11_000,
        "GPU_TEMP": round(30 + engine.watts / 8),
        "SM_CLOCK": round(1980 * engine.speed),
        "MEM_CLOCK": 2619,
        "CLOCKS_EVENT_REASONS": _throttle_bits(engine),
    }
    return _lines(
        {f"DCGM_FI_DEV_{name}": n for name, n in figures.items()}, f'gpu="0",UUID="{GPU}"'
    )


def _throttle_bits(engine: SimulatedEngine) -> int:
    if engine.settings.thermal_speed < 1:
        return _THERMAL_BIT
    return _POWER_CAP_BIT if engine.speed < 1 else 0


def _lines(figures: Mapping[str, float], labels: str) -> str:
    return "".join(f"{name}{{{labels}}} {value}\n" for name, value in figures.items())
