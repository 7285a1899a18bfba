"""Made-up runs of one user, whose neighbouring requests are correlated."""

import math
import random

import msgspec

from benchd.config.probe import ProbeConfig
from benchd.core.record import Outcome
from benchd.results.schema import Results, Run
from benchd.results.summary import Summary
from tests.helpers import record


def run(
    requests=300, seed=0, ttft=1.0, tpot=1.0, failing=0.0, sigma=0.3, correlation=0.6, **fields
):
    """`ttft` and `tpot` are factors on 200 ms and 10 ms."""
    rng, records = random.Random(seed), []
    noises = [rng.gauss(0, 1), rng.gauss(0, 1)]
    for _ in range(requests):
        noises = [correlation * n + math.sqrt(1 - correlation**2) * rng.gauss(0, 1) for n in noises]
        first, pace = (
            0.2 * ttft * math.exp(sigma * noises[0]),
            0.01 * tpot * math.exp(sigma / 3 * noises[1]),
        )
        lasted = first + 15 * pace
        times = {"ttft_seconds": first, "tpot_seconds": pace, "duration_seconds": lasted}
        failed = rng.random() < failing
        ended = (
            {"outcome": Outcome.SERVER_ERROR}
            if failed
            else {"input_tokens": 64, "output_tokens": 16}
        )
        records.append(record(**ended, **times))
    return run_of(records, **fields)


def run_of(records, **fields):
    """As if one user had sent them back to back."""
    summary, now = Summary(), 0.0
    for each in records:
        now += each.duration_seconds or 0
        summary.add(each, now)
    facts = {
        "benchd_version": "0",
        "time": 0,
        "target": "t",
        "url": "http://t",
        "backend": "vllm",
        "model": "m",
    }
    facts |= {
        "server_version": None,
        "workload": "",
        "rate": None,
        "concurrency": 1,
        "interrupted": False,
    }
    facts["settings"] = ProbeConfig(concurrency=1).workload()
    return Run(**facts | summary.measured(now) | fields)


def saved(path, *runs):
    path.write_bytes(msgspec.json.encode(Results(runs=list(runs))))
    return path
