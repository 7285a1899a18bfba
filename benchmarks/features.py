"""What each feature costs through each interface: python -m benchmarks.features [FEATURE]...

Every feature runs at a small size, at a usual one and at ten times that, through the command, the
daemon and the Python API where it has them. A cost that grows faster than the work shows in the
last column of CPU time, and a gap between interfaces within one cell.

Load is a closed loop, whose CPU time is taken over a few seconds once it is steady. It includes
child processes, and writing the records from which the requests are counted. Start-up is the time
until the first measured request. Arguments pick the features whose names start with them.
"""

import contextlib
import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import trustme

from benchd.config.options import flag_of
from benchd.history.schema import DAY, HISTORY_FILE, MINUTE
from benchmarks import datasets, harness, history, vectors
from benchmarks.cost import benchd_in, cost_of, python_in
from benchmarks.harness import CLIENT_CORE, MIB, ROOT, SERVE, Command, fetch, free_port, started

SETTLING_SECONDS, SECONDS, LONGEST_START = 0.5, 2.0, 60
INTERFACES = ("command", "daemon", "Python")
QUICK_REPLIES = "ttft_ms=5&itl_ms=1"
TOKENS = 8
HISTORY_DAYS = 2
_TARGET_KEYS = ("model",)

Span = tuple[float, float | None]  # when a request began, and its duration if that is known


class Cost(NamedTuple):
    cpu: float  # seconds for each unit of work
    start: float  # seconds
    peak_mib: float


class Load(NamedTuple):
    """The options are keywords of the Python API. Two servers are compared."""

    urls: list[str]
    options: dict[str, Any]
    units: int = 1  # of work, in each request


class Feature(NamedTuple):
    name: str
    sized_by: str
    sizes: tuple[int, int, int]
    unit: str
    measure: Callable[[Path, int], dict[str, Cost]]  # by interface


def command_for(interface: str, load: Load, folder: Path) -> Command:
    verb, options = "bench" if len(load.urls) == 1 else "compare", dict(load.options)
    if interface == "daemon":
        target = {key: options.pop(key) for key in _TARGET_KEYS if key in options}
        target |= {"tls": {"ca_file": options.pop("ca_file")}} if "ca_file" in options else {}
        target |= {"url": load.urls[0], "probes": [options]}
        (folder / "benchd.yaml").write_text(json.dumps({"targets": [target]}))
        own = "--listen=127.0.0.1:0", "--state-dir=state", "--records=records"
        return [*benchd_in(ROOT), "run", "benchd.yaml", *own]
    options |= {"duration": "10m"} | ({"records": "records"} if verb == "bench" else {})
    if interface == "Python":
        return [*python_in(ROOT), "-c", f"import benchd; benchd.{verb}(*{load.urls}, **{options})"]
    flags = [flag_of(key) + ("" if each is True else f"={each}") for key, each in options.items()]
    return [*benchd_in(ROOT), verb, *load.urls, *flags]


def recorded_spans(folder: Path) -> list[Span]:
    with contextlib.suppress(FileNotFoundError):
        lines = map(json.loads, (folder / "records").read_text().split("\n")[:-1])
        requests = [line for line in lines if "kind" not in line and line["outcome"] != "cancelled"]
        assert all(line["outcome"] == "ok" for line in requests), requests
        return [(line["time"], line.get("duration_seconds")) for line in requests]
    return []


def family_cpu(process: psutil.Process) -> float:
    times = process.cpu_times()
    family = [process, *process.children(recursive=True)]
    return sum(map(harness.cpu_seconds, family)) + times.children_user + times.children_system


def family_peak_mib(process: psutil.Process) -> float:
    total = 0
    for member in (process, *process.children(recursive=True)):
        status = Path(f"/proc/{member.pid}/status").read_text()
        total += 1024 * int(status.partition("VmHWM:")[2].split()[0])
    return total / MIB


def share_within(span: Span, opened: float, closed: float) -> float:
    start, duration = span
    if not duration:
        return opened <= start < closed
    return max(0, min(start + duration, closed) - max(start, opened)) / duration


def steady_cost(
    interface: str, load: Load, parent: Path, spans: Callable[[Path], list[Span]]
) -> Cost:
    """`spans` gives the requests that have ended."""
    (folder := parent / interface).mkdir()
    began = time.time()
    with started(command_for(interface, load, folder), CLIENT_CORE, folder / "log") as process:

        def first_start(after: float) -> float:
            while not (later := [start for start, _ in spans(folder) if start > after]):
                is_alive = process.poll() is None and time.time() < after + LONGEST_START
                assert is_alive, (folder / "log").read_text()
                time.sleep(0.1)
            return min(later)

        first, client = first_start(began), psutil.Process(process.pid)
        time.sleep(SETTLING_SECONDS)
        opened, before = time.time(), family_cpu(client)
        time.sleep(SECONDS)
        closed, cpu, peak_mib = time.time(), family_cpu(client) - before, family_peak_mib(client)
        first_start(closed + 0.1)  # by when the requests that began in time have ended
        requests = sum(share_within(span, opened, closed) for span in spans(folder))
        process.kill()
    return Cost(cpu / (requests * load.units), first - began, peak_mib)


def under_load(
    serve: Callable[[Path, int], AbstractContextManager[Load]],
) -> Callable[[Path, int], dict[str, Cost]]:
    def measure(folder: Path, size: int) -> dict[str, Cost]:
        with serve(folder, size) as load:
            return {each: steady_cost(each, load, folder, recorded_spans) for each in INTERFACES}

    return measure


@contextlib.contextmanager
def chat(folder: Path, **options: object) -> Iterator[Load]:
    with harness.metronome(folder, settings=QUICK_REPLIES) as url:
        yield Load([url], {"concurrency": 8, "output_tokens": TOKENS} | options)


@contextlib.contextmanager
def streams(folder: Path, tokens: int, tls: bool = False) -> Iterator[Load]:
    pem, options = None, dict[str, Any](concurrency=32, output_tokens=tokens)
    if tls:
        ca, pem = trustme.CA(), folder / "server.pem"
        ca.cert_pem.write_to_path(folder / "ca.pem")
        ca.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
        options["ca_file"] = str(folder / "ca.pem")
    with harness.metronome(folder, pem) as url:
        yield Load([url], options, tokens)


@contextlib.contextmanager
def grpc(folder: Path, tokens: int) -> Iterator[Load]:
    with harness.server([SERVE, "triton", port := free_port()], port + 2, folder / "triton.log"):
        options = {"model": "vllm_model", "concurrency": 32, "output_tokens": tokens}
        yield Load([f"grpc://127.0.0.1:{port + 1}"], options, tokens)


@contextlib.contextmanager
def embeddings(_: Path, batch: int) -> Iterator[Load]:
    with vectors.serving("float", batch) as url:
        yield Load([url], {"api": "embeddings", "batch_size": batch, "concurrency": 1}, batch)


def parquet(folder: Path, rows: int) -> AbstractContextManager[Load]:
    datasets.write_parquet(path := folder / "prompts.parquet", rows)
    return chat(folder, dataset=str(path))


def comparison(folder: Path, users: int) -> dict[str, Cost]:
    """The servers' own logs count the requests. The tolerance is too small for an early verdict."""
    (other := folder.with_name(f"{folder.name}-new")).mkdir()

    def spans(_: Path) -> list[Span]:
        served = harness.truth(folder, TOKENS) + harness.truth(other, TOKENS)
        return [(each.arrived, each.duration) for each in served]

    noisy = f"{QUICK_REPLIES}&sigma=0.2"
    with (
        harness.metronome(folder, settings=noisy) as old,
        harness.metronome(other, settings=noisy) as new,
    ):
        load = Load([old, new], {"concurrency": users, "output_tokens": TOKENS, "tolerance": 0.001})
        return {each: steady_cost(each, load, folder, spans) for each in ("command", "Python")}


def reading_history(folder: Path, probes: int) -> dict[str, Cost]:
    """The last day of every probe: as a report, and as the daemon's view of each and of all."""
    keys = [(f"target-{number}", "default") for number in range(probes)]
    if not (one := folder.parent / "one-probe.db").exists():
        now = int(time.time() // MINUTE * MINUTE)
        history.write(one, keys[:1], now - HISTORY_DAYS * DAY, now)
    (path := folder / HISTORY_FILE).write_bytes(one.read_bytes())
    history.copy_first_probe(path, keys)
    report = [*benchd_in(ROOT), "report", "--state-dir", folder, "--html=page"]
    idle = cost_of([*report, "--since=1970-01-02T00:00Z", "--until=1970-01-03T00:00Z"], folder, [3])
    whole = cost_of([*report, "--since=24h"], folder)
    costs = {"command": Cost((whole.cpu - idle.cpu) / probes, idle.cpu, whole.peak_mib)}
    with harness.metronome(folder) as server:
        began = time.time()
        with history.daemon(folder, targets=[{"url": server}]) as (url, daemon):
            start, before = time.time() - began, family_cpu(daemon)
            fetch(query := f"{url}/api/history?since=24h")
            for target, probe in keys:
                fetch(f"{query}&target={target}&probe={probe}")
            cpu = (family_cpu(daemon) - before) / probes
            return costs | {"daemon": Cost(cpu, start, family_peak_mib(daemon))}


FEATURES = (
    Feature("Plain HTTP", "tokens", (1, 10, 100), "token", under_load(streams)),
    Feature("TLS", "tokens", (1, 10, 100), "token", under_load(lambda f, n: streams(f, n, True))),
    Feature("gRPC", "tokens", (1, 10, 100), "token", under_load(grpc)),
    Feature(
        "Conversations", "turns", (2, 10, 100), "turn", under_load(lambda f, n: chat(f, turns=n))
    ),
    Feature("Embeddings", "texts", (1, 100, 1000), "text", under_load(embeddings)),
    Feature("Parquet", "rows", (100, 20_000, 200_000), "request", under_load(parquet)),
    Feature("Live comparison", "users", (1, 8, 80), "request", comparison),
    Feature("History", "probes", (1, 20, 200), "probe", reading_history),
)


def cell(figures: Mapping[str, float], form: str) -> str:
    return " / ".join(form.format(figures[each]) if each in figures else "-" for each in INTERFACES)


def rows_of(feature: Feature, parent: Path) -> Iterator[list[str]]:
    before: dict[str, Cost] = {}
    for size in feature.sizes:
        (folder := parent / f"{feature.name}-{size}").mkdir()
        costs = feature.measure(folder, size)
        growth = {name: costs[name].cpu / each.cpu for name, each in before.items()}
        yield [
            feature.name,
            f"{feature.sized_by}: {size:,}",
            cell({name: 1e6 * each.cpu for name, each in costs.items()}, "{:,.0f}")
            + f" µs a {feature.unit}",
            cell(growth, "×{:.1f}") if size == feature.sizes[-1] else "",
            cell({name: each.start for name, each in costs.items()}, "{:.2f}") + " s",
            cell({name: each.peak_mib for name, each in costs.items()}, "{:.0f}") + " MiB",
        ]
        before = costs


if __name__ == "__main__":
    chosen = [each for each in FEATURES if each.name.startswith(tuple(sys.argv[1:] or [""]))]
    with tempfile.TemporaryDirectory(prefix="benchd-features-") as temporary:
        rows = [row for feature in chosen for row in rows_of(feature, Path(temporary))]
    print(f"Each cell has the figures for: {' / '.join(INTERFACES)}\n")
    head = ["Feature", "Size", "CPU time", "Over the usual size's", "Start-up", "Peak memory"]
    print(harness.table(head, rows))
