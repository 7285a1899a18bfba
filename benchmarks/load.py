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
from collections.abc import Callable, Iterable, Iterator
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
SHORT_REQUEST_USERS, SHORT_REQUEST_SECONDS = 64, 4
ROUNDS = int(os.environ.get("ROUNDS", 3))
DAEMON = "`benchd run`, scraped and tracing"
MOST_ERROR_MS = 0.1
MOST_OF_VLLM_RS = {100: 0.85, 400: 0.65}  # CPU per token, by rate
LEAST_TOKENS = 5  # of a reply that ends early; shorter ones are a tool's own preparations
IRREGULAR = {
    "Half end early": "early=0.5",
    "1 in 200 ends early": "early=0.005",
    "A fifth stall for 0.5 s": "stall=0.2",
    "The pace varies": "pace=0.3",
}

WORK = Path(tempfile.mkdtemp(prefix="benchd-benchmark-"))
Row = tuple[str, str, str, bool]  # the measure, its target, its figure, and whether that is met


class Measured(NamedTuple):
    ttft_error_ms: float
    tpot_error_ms: float
    duration_error_ms: float
    cpu_us: float
    memory_mib: float
    rate: float
    start_seconds: float

    def kept_up(self, rate: int) -> bool:
        return self.rate >= 0.9 * rate  # three standard deviations of Poisson arrivals

    @property
    def cells(self) -> list[str]:
        return [*(f"{error:,.3f} ms" for error in self[:3]), f"{self.cpu_us:.1f} µs"]


COLUMNS = ["TTFT error", "TPOT error", "Duration error", "CPU per token"]


def new_folder() -> Path:
    return Path(tempfile.mkdtemp(dir=WORK))


def against_truth(folder: Path, usage: Usage, reported: tools.Tail, settings: str = "") -> Measured:
    least = LEAST_TOKENS if "early" in settings else tools.OUTPUT_TOKENS
    served = harness.truth(folder, least, or_more=True)
    first, last = served[0].arrived, served[-1].arrived
    start, end, cpu, memory = usage.during(first + RAMP, last)
    tokens = sum(request.tokens_by(end) - request.tokens_by(start) for request in served)
    errors = (
        1e3 * abs(figure - harness.percentile([getattr(each, name) for each in served], 99))
        for name, figure in reported._asdict().items()
    )
    rate = len(served) / max(last - first, SECONDS)
    return Measured(*errors, cpu / tokens * 1e6, memory, rate, first - usage.began)


def measure(tool: tools.Tool, rate: int, tls: bool = False, settings: str = "") -> Measured:
    folder, pem = new_folder(), None
    if tls:
        ca, pem = trustme.CA(), folder / "server.pem"
        ca.cert_pem.write_to_path(folder / "ca.pem")
        ca.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    with harness.metronome(folder, pem, settings) as url:
        command, usage = tool.command(url, rate, folder), Usage()
        with started(command, CLIENT_CORE, folder / "log", tools.ENVIRONMENT) as process:
            usage.watch(process, PATIENCE)
    return against_truth(folder, usage, tool.reported(folder), settings)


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
    return against_truth(folder, usage, tools.daemon_reported(folder))


def median(runs: list[Measured]) -> Measured:
    return Measured(*map(statistics.median, zip(*runs, strict=True)))


def in_turns(ways: dict[str, Callable[[int], Measured]]) -> dict[tuple[int, str], Measured]:
    """A shared machine's speed drifts, so the ways take turns and each figure is a median."""
    runs = defaultdict(list)
    for _, rate, name in itertools.product(range(ROUNDS), RATES, ways):
        runs[rate, name].append(ways[name](rate))
    return {key: median(each) for key, each in runs.items()}


def exactness(title: str, found: Iterable[Measured]) -> Row:
    worst = max(max(each.ttft_error_ms, each.duration_error_ms) for each in found)
    about = f"{title}: the worst error of TTFT or duration"
    return about, f"{MOST_ERROR_MS} ms", f"{worst:.3f} ms", worst <= MOST_ERROR_MS


def streams(peers: list[tools.Tool]) -> list[Row]:
    ours = [tools.BENCH, tools.EVERY_CHUNK]
    ways = {tool.name: functools.partial(measure, tool) for tool in ours}
    ways[DAEMON] = functools.partial(measure_daemon)
    ways |= {tool.name: functools.partial(measure, tool) for tool in (tools.VLLM_RS, *peers)}
    found = in_turns(ways)
    head = ["Tool", "Requested req/s", "Achieved req/s", *COLUMNS, "Peak memory", "Startup"]
    lines = [
        [
            *(name, str(rate), f"{each.rate:.0f}", *each.cells),
            *(f"{each.memory_mib:,.0f} MiB", f"{each.start_seconds:.1f} s"),
        ]
        for (rate, name), each in found.items()
    ]
    print(harness.table(head, lines), flush=True)

    rows = [exactness(tools.BENCH.name, (found[rate, tools.BENCH.name] for rate in RATES))]
    light, heavy = (found[rate, DAEMON].ttft_error_ms for rate in RATES)
    figure = f"{light:.3f} and {heavy:.3f} ms"
    met = light <= MOST_ERROR_MS and heavy <= 1
    rows.append((f"{DAEMON}: the error of TTFT at each rate", "0.1 and 1 ms", figure, met))
    for name in (tools.BENCH.name, DAEMON):
        memory = found[400, name].memory_mib
        met = memory <= 100 and all(found[rate, name].kept_up(rate) for rate in RATES)
        rows.append((f"{name}: memory, keeping up", "100 MiB", f"{memory:.0f} MiB", met))
    for rate, most in MOST_OF_VLLM_RS.items():
        share = found[rate, tools.BENCH.name].cpu_us / found[rate, tools.VLLM_RS.name].cpu_us
        about = f"CPU per token at {rate} req/s, over vllm-rs's"
        rows.append((about, str(most), f"{share:.2f}", share <= most))
    start = max(found[rate, tools.BENCH.name].start_seconds for rate in RATES)
    rows.append(
        ("Start of `bench` to its first measured request", "1 s", f"{start:.2f} s", start < 1)
    )
    return rows


def irregular() -> list[Row]:
    """Replies that do not keep the steady pace which reading late could rely on."""
    found = in_turns(
        {
            name: functools.partial(measure, tools.BENCH, settings=settings)
            for name, settings in IRREGULAR.items()
        }
    )
    lines = [[name, str(rate), *each.cells] for (rate, name), each in found.items()]
    print(harness.table(["Replies", "Requested req/s", *COLUMNS], lines), flush=True)
    return [exactness("Irregular replies", found.values())]


def short_requests() -> list[Row]:
    """One-token requests on kept connections, from a server that answers at once."""
    trees, rates = {"now": harness.ROOT, "release": harness.checked_out(harness.RELEASE, WORK)}, {}
    load = f"--concurrency={SHORT_REQUEST_USERS}", f"--duration={SHORT_REQUEST_SECONDS}"
    for _, (name, tree) in itertools.product(range(ROUNDS), trees.items()):
        folder = new_folder()
        with harness.metronome(folder, settings="ttft_ms=0") as url:
            command = [BENCHD, "bench", url, *load, "--output-tokens=1", "--reuse-connections"]
            with started(
                command, CLIENT_CORE, folder / "log", {"PYTHONPATH": str(tree)}
            ) as process:
                assert process.wait(PATIENCE) == 0, (folder / "log").read_text()
        served = harness.truth(folder, 1)
        rates.setdefault(name, []).append(len(served) / (served[-1].arrived - served[0].arrived))
    now, release = map(statistics.median, rates.values())
    figure = f"{now / release:.2f} ({now:,.0f} and {release:,.0f} req/s)"
    about = "One-token requests a second on one core, over the release's"
    return [(about, "2.2 or more", figure, now / release >= 2.2)]


def tls() -> list[Row]:
    error = median([measure(tools.BENCH, 100, tls=True) for _ in range(ROUNDS)]).ttft_error_ms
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
    "peers": lambda: streams(tools.PYTHON_PEERS),
    "rust": lambda: streams([]),
    "irregular": irregular,
    "short": short_requests,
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
        for part in sys.argv[1:] or ("peers", "irregular", "short", "tls", "triton", "daemon")
        for row in PARTS[part]()
    ]
    lines = [[*row[:3], "yes" if row[3] else "**no**"] for row in rows]
    print(harness.table(["Measurement", "Goal", "Measured", "Met"], lines))
    return 0 if all(row[3] for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
