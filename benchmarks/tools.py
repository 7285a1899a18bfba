"""How each load generator is run, with its best settings for one core, and what it reports."""

import json
from collections.abc import Callable
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import BENCHD, RIG, Command, percentile

SECONDS, INPUT_TOKENS, OUTPUT_TOKENS = 12, 64, 128
TOKENIZER = RIG / "smol"
ENVIRONMENT = {"GUIDELLM__MAX_WORKER_PROCESSES": "1"}


class Tail(NamedTuple):
    """The 99th percentiles of the three figures, in seconds."""

    ttft: float
    tpot: float
    duration: float


class Tool(NamedTuple):
    name: str
    command: Callable[[str, int, Path], Command]  # from the URL, the rate and a folder
    reported: Callable[[Path], Tail]  # from what it left in the folder


def _load(rate: int) -> list[str]:
    return [f"--rate={rate}", f"--output-tokens={OUTPUT_TOKENS}", f"--input-tokens={INPUT_TOKENS}"]


def _bench(url: str, rate: int, folder: Path) -> Command:
    trust = ["--ca-file", folder / "ca.pem"] if url.startswith("https") else []
    return [BENCHD, "bench", url, *_load(rate), f"--duration={SECONDS}", "--json=out.json", *trust]


def daemon(url: str, rate: int, port: int) -> Command:
    own = [f"--listen={port}", "--state-dir=state", "--records=records.jsonl"]
    return [BENCHD, "run", "--target", url, *_load(rate), *own]


def daemon_reported(folder: Path) -> Tail:
    lines = list(map(json.loads, (folder / "records.jsonl").read_text().splitlines()))
    answered = [line for line in lines if line.get("outcome") == "ok"]
    fields = (f"{name}_seconds" for name in Tail._fields)
    return Tail(*(percentile([line[f] for line in answered if f in line], 99) for f in fields))


def _vllm_rs(url: str, rate: int, folder: Path) -> Command:
    """Its chat backend stops the clock for TTFT at the chunk that has only the role."""
    return f"""{RIG}/vllm-rs/vllm/vllm-rs bench serve --backend openai --base-url {url}
        --model metronome --tokenizer {TOKENIZER} --dataset-name random
        --random-input-len {INPUT_TOKENS} --random-output-len {OUTPUT_TOKENS}
        --request-rate {rate} --num-prompts {SECONDS * rate} --disable-tqdm --save-result
        --result-filename out.json --percentile-metrics ttft,tpot,e2el""".split()


def _aiperf(url: str, rate: int, folder: Path) -> Command:
    return f"""{RIG}/aiperf/bin/aiperf profile -m metronome --url {url} --endpoint-type chat
        --streaming --tokenizer {TOKENIZER} --isl {INPUT_TOKENS} --osl {OUTPUT_TOKENS}
        --request-rate {rate} --benchmark-duration {SECONDS} --no-gpu-telemetry --no-server-metrics
        --ui none --use-server-token-count --workers-max 1 --record-processors 1
        --artifact-dir out""".split()


def _guidellm(url: str, rate: int, folder: Path) -> Command:
    return f"""{RIG}/guidellm/bin/guidellm run
        --backend kind=openai_http,target={url},model=metronome
        --profile kind=poisson,rate={rate} --constraint kind=max_duration,seconds={SECONDS}
        --tokenizer kind=hf_auto,model={TOKENIZER} --output kind=json,path=out.json
        --disable-console
        --data kind=synthetic_text,prompt_tokens={INPUT_TOKENS},output_tokens={OUTPUT_TOKENS}
        """.split()


def _inference_perf(url: str, rate: int, folder: Path) -> Command:
    def exactly(tokens: int) -> dict[str, int]:
        return {"min": tokens, "max": tokens, "mean": tokens, "std_dev": 0, "total_count": 6000}

    stages = [{"rate": rate, "duration": SECONDS}]
    config = {
        "load": {
            "type": "poisson",
            "stages": stages,
            "num_workers": 1,
            "worker_max_concurrency": 4000,
        },
        "api": {"type": "completion", "streaming": True},
        "server": {"type": "vllm", "model_name": "metronome", "base_url": url, "ignore_eos": True},
        "tokenizer": {"pretrained_model_name_or_path": str(TOKENIZER)},
        "data": {
            "type": "random",
            "input_distribution": exactly(INPUT_TOKENS),
            "output_distribution": exactly(OUTPUT_TOKENS),
        },
        "storage": {"local_storage": {"path": "out"}},
    }
    (folder / "config.yaml").write_text(json.dumps(config))
    return [RIG / "inference-perf/bin/inference-perf", "-c", "config.yaml"]


def _reported(
    file: str, path: str, names: str, in_ms: tuple[bool, ...] = ()
) -> Callable[[Path], Tail]:
    """`path` leads to a figure in the JSON file, with {} for each of the three `names` in turn."""

    def read(folder: Path, name: str, is_ms: bool) -> float:
        value = json.loads((folder / file).read_text())
        for key in path.format(name).split():
            value = value[int(key) if key.isdecimal() else key]
        return float(value) * (1e-3 if is_ms else 1.0)

    figures = list(zip_longest(names.split(), in_ms, fillvalue=False))
    return lambda folder: Tail(*(read(folder, *figure) for figure in figures))


BENCH = Tool(
    "`benchd bench`", _bench, _reported("out.json", "runs 0 {}_seconds p99", "ttft tpot duration")
)
EVERY_CHUNK = BENCH._replace(
    name="`benchd bench --time-every-chunk`",
    command=lambda *arguments: [*_bench(*arguments), "--time-every-chunk"],
)
VLLM_RS = Tool(
    "vllm-rs 0.32.0", _vllm_rs, _reported("out.json", "p99_{}_ms", "ttft tpot e2el", (True,) * 3)
)
PYTHON_PEERS = [
    Tool(
        "AIPerf 0.13.0",
        _aiperf,
        _reported(
            "out/profile_export_aiperf.json",
            "{} p99",
            "time_to_first_token inter_token_latency request_latency",
            (True,) * 3,
        ),
    ),
    Tool(
        "GuideLLM 0.8.1",
        _guidellm,
        _reported(
            "out.json",
            "benchmarks 0 metrics {} successful percentiles p99",
            "time_to_first_token_ms inter_token_latency_ms request_latency",
            (True, True, False),
        ),
    ),
    Tool(
        "inference-perf 0.7.0",
        _inference_perf,
        _reported(
            "out/summary_lifecycle_metrics.json",
            "successes latency {} p99",
            "time_to_first_token time_per_output_token request_latency",
        ),
    ),
]


def perf_analyzer(port: int, users: int, tokens: int, folder: Path) -> Command:
    request = {
        "text_input": [" ".join(["word"] * INPUT_TOKENS)],
        "stream": [True],
        "exclude_input_in_output": [True],
        "sampling_parameters": [json.dumps({"max_tokens": tokens, "ignore_eos": True})],
        # The same outputs as benchd asks for, so that the server does the same work.
        **{
            f"return_{x}": [True]
            for x in ("finish_reason", "num_input_tokens", "num_output_tokens")
        },
    }
    (folder / "input.json").write_text(json.dumps({"data": [request]}))
    system = next(RIG.glob("glibc/*/sysroot/lib64"))
    [program] = (
        p
        for p in RIG.glob("perf-analyzer/**/perf_analyzer")
        if p.is_file() and p.stat().st_size > 1e6
    )
    return f"""{system}/ld-linux-x86-64.so.2 --library-path {system}:{RIG}/glibc/lib {program}
        -m vllm_model -i grpc -u 127.0.0.1:{port} --async --streaming --input-data input.json
        --concurrency-range {users} --measurement-interval 60000""".split()
