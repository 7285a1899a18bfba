"""benchd beside its peers: python -m benchmarks.load [PART...]. Prints the tables of the docs."""

import contextlib
import functools
import itertools
import json
import os
import re
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import trustme

from benchmarks import harness, tools
from benchmarks.harness import BENCHD, CLIENT_CORE, SERVE, Usage, fetch, free_port, started
from benchmarks.tools import SECONDS

RATES = 100, 400
RAMP = 2.0  # by then as many streams are open as will be
PATIENCE = 240
TRITON_USERS, TRITON_TOKENS = 512, 16
ROUNDS = int(os.environ.get("ROUNDS", 3))
DAEMON = "`benchd run`, scraped and tracing"

WORK = Path(tempfile.mkdtemp(prefix="benchd-benchmark-"))
Row = tuple[str, str, str, bool]  # the measure, its target, its figure, and whether that is met


class Measured(NamedTuple):
    error_ms: float
    cpu_us: float
    memory_mib: float
    rate: float
    start_seconds: float

    def kept_up(self, rate: int) -> bool:
        return self.rate >= 0.9 * rate  # three standard deviations of Poisson arrivals


def new_folder() -> Path:
    return Path(tempfile.mkdtemp(dir=WORK))


def against_truth(folder: Path, usage: Usage, reported_p99: float) -> Measured:
    served = harness.truth(folder, tools.OUTPUT_TOKENS)
    first, last = served[0].arrived, served[-1].arrived
    start, end, cpu, memory = usage.during(first + RAMP, last)
    tokens = sum(request.tokens_by(end) - request.tokens_by(start) for request in served)
    error = abs(reported_p99 - harness.percentile([request.ttft for request in served], 99))
    rate = len(served) / max(last - first, SECONDS)
    return Measured(error * 1e3, cpu / tokens * 1e6, memory, rate, first - usage.began)


def measure(tool: tools.Tool, rate: int, tls: bool = False) -> Measured:
    folder, pem = new_folder(), None
    if tls:
        ca, pem = trustme.CA(), folder / "server.pem"
        ca.cert_pem.write_to_path(folder / "ca.pem")
        ca.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    with harness.metronome(folder, pem) as url:
        command, usage = tool.command(url, rate, folder), Usage()
        with started(command, CLIENT_CORE, folder / "log", tools.ENVIRONMENT) as process:
            usage.watch(process, PATIENCE)
    return against_truth(folder, usage, tool.p99_ttft(folder))


@contextlib.contextmanager
def collector(folder: Path) -> Iterator[dict[str, str]]:
    with harness.server([SERVE, "collector", port := free_port()], port, folder / "collector.log"):
        yield {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port + 1}"}
    assert "Trace ID" in (folder / "collector.log").read_text()


def measure_daemon(rate: int) -> Measured:
    folder, port = new_folder(), free_port()
    with harness.metronome(folder) as url, collector(folder) as otlp:
        usage = Usage()
        with started(tools.daemon(url, rate, port), CLIENT_CORE, folder / "log", otlp) as process:
            usage.watch(process, SECONDS + 1, lambda: fetch(f"http://127.0.0.1:{port}/metrics"))
    return against_truth(folder, usage, tools.daemon_p99_ttft(folder))


def median(runs: list[Measured]) -> Measured:
    return Measured(*map(statistics.median, zip(*runs, strict=True)))


def streams(peers: list[tools.Tool]) -> list[Row]:
    ways = {tool.name: functools.partial(measure, tool) for tool in (tools.BENCH, *peers)}
    ways[DAEMON] = functools.partial(measure_daemon)
    # A shared machine's speed drifts, so the tools take turns and each figure is a median.
    runs = defaultdict(list)
    for _, rate, name in itertools.product(range(ROUNDS), RATES, ways):
        runs[name, rate].append(ways[name](rate))
    found = {name: [median(runs[name, rate]) for rate in RATES] for name in ways}
    ours = {name: found[name] for name in (tools.BENCH.name, DAEMON)}
    found = ours | found
    head = [
        "Tool",
        "Requested rate, req/s",
        "Achieved rate, req/s",
        "Error of p99 TTFT",
        "CPU per token",
        "Peak memory",
        "Startup",
    ]
    cells = "{:.0f}|{:,.3f} ms|{:.1f} µs|{:,.0f} MiB|{:.1f} s".format
    lines = [
        [
            name,
            str(rate),
            *cells(m.rate, m.error_ms, m.cpu_us, m.memory_mib, m.start_seconds).split("|"),
        ]
        for place, rate in enumerate(RATES)
        for name, both in found.items()
        for m in [both[place]]
    ]
    print(harness.table(head, lines), flush=True)

    rows: list[Row] = []
    for name, (light, heavy) in ours.items():
        met = light.error_ms <= 0.1 and light.kept_up(100)
        rows.append((f"{name}: error at 100 req/s", "0.1 ms", f"{light.error_ms:.3f} ms", met))
        met = heavy.error_ms <= 1 and heavy.memory_mib <= 100 and heavy.kept_up(400)
        figure = f"{heavy.error_ms:.3f} ms, {heavy.memory_mib:.0f} MiB"
        rows.append((f"{name}: the same at 400 req/s, keeping up", "1 ms, 100 MiB", figure, met))
    light, heavy = found[tools.BENCH.name]
    if peers:
        share = heavy.cpu_us / min(found[peer.name][1].cpu_us for peer in peers)
        rows.append(
            (
                "CPU per token at 400 req/s, as a ratio to the lowest of the other tools",
                "0.4",
                f"{share:.2f}",
                share <= 0.4,
            )
        )
    start = max(light.start_seconds, heavy.start_seconds)
    return [
        *rows,
        ("Start of `bench` to its first measured request", "1 s", f"{start:.2f} s", start < 1),
    ]


def tls() -> list[Row]:
    error = median([measure(tools.BENCH, 100, tls=True) for _ in range(ROUNDS)]).error_ms
    return [("Error over TLS at 100 req/s", "0.5 ms", f"{error:.3f} ms", error <= 0.5)]


def triton_throughput(command: Callable[[int, Path], harness.Command]) -> float:
    """Tokens per second by the server's own count, so that both clients are judged alike."""
    folder, port = new_folder(), free_port()

    def generated() -> tuple[float, float]:
        page = fetch(f"http://127.0.0.1:{port + 2}/metrics").decode()
        [count] = re.findall(r'model="vllm_model",what="output"} (\S+)', page)
        return time.monotonic(), float(count)

    with (
        harness.server([SERVE, "triton", port], port + 2, folder / "triton.log"),
        started(command(port + 1, folder), CLIENT_CORE, folder / "log") as process,
    ):
        time.sleep(6)
        start, before = generated()
        time.sleep(SECONDS)
        end, after = generated()
        assert process.poll() is None, (folder / "log").read_text()
    return (after - before) / (end - start)


def triton() -> list[Row]:
    def ours(port: int, folder: Path) -> harness.Command:
        load = f"--concurrency={TRITON_USERS}", f"--output-tokens={TRITON_TOKENS}", "--duration=1m"
        return [BENCHD, "bench", f"grpc://127.0.0.1:{port}", "--model=vllm_model", *load]

    def theirs(port: int, folder: Path) -> harness.Command:
        return tools.perf_analyzer(port, TRITON_USERS, TRITON_TOKENS, folder)

    rounds = [(triton_throughput(ours), triton_throughput(theirs)) for _ in range(ROUNDS)]
    own, peer = map(statistics.median, zip(*rounds, strict=True))
    figure = f"{own / peer:.2f} ({own:,.0f} and {peer:,.0f} tokens/s)"
    about = "Triton over gRPC with 512 open, over perf_analyzer's throughput"
    return [(about, "0.95 or more", figure, own / peer >= 0.95)]


def canary(targets: int, seconds: int) -> tuple[float, float, float]:
    """Default probes, scraped every 15 s: the share of a core, MiB, and seconds per scrape."""
    folder, port, scrapes = new_folder(), free_port(), list[float]()

    def scrape_now_and_then() -> None:
        if len(usage.times) % 15 == 7:
            began = time.monotonic()
            fetch(f"http://127.0.0.1:{port}/metrics")
            scrapes.append(time.monotonic() - began)

    with harness.metronome(folder) as url:
        config = {"targets": [{"name": f"t{n}", "url": url} for n in range(targets)]}
        (folder / "benchd.yaml").write_text(json.dumps(config))
        command, usage = (
            [BENCHD, "run", "benchd.yaml", f"--listen={port}", "--state-dir=state"],
            Usage(),
        )
        with started(command, CLIENT_CORE, folder / "log") as process:
            usage.watch(process, seconds + 5.5, scrape_now_and_then)
    assert len(harness.truth(folder, 16)) >= 0.95 * targets * seconds / 2
    start, end, cpu, memory = usage.during(usage.began + 4.5, time.time())
    return cpu / (end - start), memory, statistics.median(scrapes)


def daemon() -> list[Row]:
    cpu, memory, _ = canary(1, 45)
    figure = f"{memory:.0f} MiB, {cpu:.2%}"
    rows = [
        (
            "The daemon with one default probe",
            "60 MiB, 1% of a core",
            figure,
            memory <= 60 and cpu <= 0.01,
        )
    ]
    few, many = canary(20, 30), canary(200, 30)
    shown = {"CPU": "{:.1%}", "Memory": "{:.0f} MiB", "Scrape time": "{:.3f} s"}
    for (name, form), a, b in zip(shown.items(), few, many, strict=True):
        figure = f"×{b / a:.1f} ({form.format(a)} to {form.format(b)})"
        rows.append((f"{name}, from 20 targets to 200", "×10", figure, b / a <= 10))
    return rows


PARTS: dict[str, Callable[[], list[Row]]] = {
    "peers": lambda: streams(tools.PEERS),
    "alone": lambda: streams([]),
    "tls": tls,
    "triton": triton,
    "daemon": daemon,
}


def main() -> int:
    assert CLIENT_CORE != harness.SERVER_CORE, "this needs two cores"
    os.sched_setaffinity(0, {harness.SERVER_CORE})
    print(f"Logs and reports are kept in {WORK}\n", file=sys.stderr)
    rows = [
        row
        for part in sys.argv[1:] or ("peers", "tls", "triton", "daemon")
        for row in PARTS[part]()
    ]
    lines = [[*row[:3], "yes" if row[3] else "**no**"] for row in rows]
    print(harness.table(["Measurement", "Goal", "Measured", "Met"], lines))
    return 0 if all(row[3] for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
