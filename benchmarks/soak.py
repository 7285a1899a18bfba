"""A million requests under reloads and pod churn: python -m benchmarks.soak [REQUESTS]."""

import contextlib
import http.server
import itertools
import json
import os
import signal
import statistics
import sys
import threading
import time
import timeit
import urllib.request
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchd.core.files import replace_file
from benchmarks import harness
from benchmarks.harness import BENCHD, CLIENT_CORE, MIB, fetch, free_port, started
from benchmarks.load import collector, new_folder

PODS, TOKENS = 10, 4
RATE = int(os.environ.get("RATE", 50))  # requests per second, for each probe
NEW_POD_EVERY, RELOAD_EVERY, PAUSE_EVERY = 2, 5, 15
RECORDS_LIMIT = 50 * MIB
# The most that each may grow: the last of five periods divided by the second. The time of a scrape
# also follows the host's speed.
GOALS = {
    "Memory, MiB": 1.05,
    "File descriptors": 1.1,
    "Threads": 1.1,
    "Exported time series": 1.02,
    "Scrape time under load, ms": 1.25,
    "State file size, KiB": 1.1,
    "Scrape time while paused, ms": 1.25,
}


@contextlib.contextmanager
def cluster(port: str) -> Iterator[str]:
    """Stands in for the Kubernetes API, with a rollout that never ends. Yields its URL."""

    class Pods(http.server.BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            oldest = int(time.monotonic() / NEW_POD_EVERY)
            status = {"podIP": "127.0.0.1", "conditions": [{"type": "Ready", "status": "True"}]}
            spec = {"containers": [{"ports": [{"containerPort": int(port)}]}]}
            names = ({"name": f"pod-{number}"} for number in range(oldest, oldest + PODS))
            items = [{"metadata": name, "spec": spec, "status": status} for name in names]
            self.send_response_only(200)
            self.end_headers()
            self.wfile.write(json.dumps({"items": items}).encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Pods) as api:
        threading.Thread(target=api.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{api.server_port}"
        api.shutdown()


def configure(folder: Path, turn: int, url: str, api: str, simulator: str) -> None:
    """Each turn has a new token, a renamed target and a renamed probe."""

    def probe(name: str) -> dict[str, object]:
        return {"name": name, "rate": RATE, "output_tokens": TOKENS}

    shared = {"auth": {"token_file": "token"}, "energy": f"{simulator}/dcgm/metrics"}
    targets = [
        {"name": "steady", "url": url, "probes": [probe("a")], "reuse_connections": True, **shared},
        {
            "name": f"renamed-{turn}",
            "group": "static",
            "url": url,
            "probes": [probe("a")],
            **shared,
        },
        {"name": "altered", "url": url, "probes": [probe("a"), probe(f"b{turn % 3}")], **shared},
        {"name": "simulator", "url": simulator, **shared},
    ]
    pods = {"selector": "app=model", "namespace": "serving", "api": api}
    group = {"group": "pods", "kubernetes": pods, "refresh": 1, "probes": [probe("a")], **shared}
    config = {"targets": targets, "discovery": [group], "alarm": {"block": 0.5, "learning": 8}}
    replace_file(folder / "token", f"token-of-turn-{turn}".encode())
    replace_file(folder / "benchd.yaml", json.dumps(config).encode())


def measure_daemon(process: psutil.Process, listen: int, folder: Path) -> list[float]:
    began, page = time.perf_counter(), fetch(f"http://127.0.0.1:{listen}/metrics")
    took, state = time.perf_counter() - began, folder / "state/state.json"
    assert b"\nbenchd_config_last_reload_successful 1" in page, "a reload failed"
    return [
        process.memory_info().rss / MIB,
        process.num_fds(),
        process.num_threads(),
        sum(not line.startswith(b"#") for line in page.splitlines()),
        took * 1e3,
        state.stat().st_size / 1024 if state.exists() else 0,
    ]


def scrape_while_paused(listen: int, folder: Path) -> float:
    """A scrape's own cost, in ms. Under load it also waits for the replies that it yields to."""
    url, token = f"http://127.0.0.1:{listen}", (folder / "state/token").read_text()

    def post(path: str) -> None:
        request = urllib.request.Request(url + path, b"", {"Authorization": f"Bearer {token}"})
        urllib.request.urlopen(request, timeout=30).close()

    post("/api/pause")
    time.sleep(0.15)  # for the open requests
    took = min(timeit.repeat(lambda: fetch(f"{url}/metrics"), number=1, repeat=3))
    post("/api/resume")
    return took * 1e3


def soak(folder: Path, requests: int) -> tuple[list[list[float]], int]:
    """A sample for each second, and the requests that the server really served."""
    samples, served, listen, simulator = [], 0, free_port(), free_port()
    simulate = [BENCHD, "simulate", "--listen", simulator]
    run = [BENCHD, "run", "benchd.yaml", "--listen", listen, "--state-dir", "state"]
    run += ["--records", "records.jsonl", "--records-limit", f"{RECORDS_LIMIT // MIB}MiB"]
    with contextlib.ExitStack() as stack:
        url = stack.enter_context(harness.metronome(folder))
        stack.enter_context(harness.server(simulate, simulator, folder / "simulator.log"))
        addresses = (
            url,
            stack.enter_context(cluster(url.rpartition(":")[2])),
            f"127.0.0.1:{simulator}",
        )
        configure(folder, 0, *addresses)
        otlp = stack.enter_context(collector(folder))
        daemon = stack.enter_context(started(run, CLIENT_CORE, folder / "benchd.log", otlp))
        truth = stack.enter_context((folder / "truth.csv").open("rb"))
        time.sleep(5)
        for second in itertools.count(1):
            assert daemon.poll() is None, (folder / "benchd.log").read_text()[-3000:]
            assert second < 60 + 4 * served / (PODS * RATE), "the load has stalled"
            sample = measure_daemon(psutil.Process(daemon.pid), listen, folder)
            due = second % PAUSE_EVERY == 1
            samples.append(
                [*sample, scrape_while_paused(listen, folder) if due else samples[-1][-1]]
            )
            if (served := served + truth.read().count(b",%d," % TOKENS)) >= requests:
                break
            if second % RELOAD_EVERY == 0:
                configure(folder, second // RELOAD_EVERY, *addresses)
                daemon.send_signal(signal.SIGHUP)
            time.sleep(1 - time.time() % 1)
    assert daemon.returncode == 0
    return samples, served


def main() -> int:
    folder = new_folder()
    samples, served = soak(folder, int(sys.argv[1]) if sys.argv[1:] else 1_000_000)
    rows, size, met = [], len(samples) // 5, True
    for column, (measurement, goal) in enumerate(GOALS.items()):
        medians = [
            statistics.median(each[column] for each in samples[start : start + size])
            for start in range(0, 5 * size, size)
        ]
        growth = medians[4] / medians[1]
        met &= growth <= goal
        rows.append(
            [
                measurement,
                *(f"{x:,.1f}".removesuffix(".0") for x in medians),
                f"{growth:.2f}",
                str(goal),
            ]
        )
    periods = [f"Period {number}" for number in range(1, 6)]
    print(harness.table(["Measurement", *periods, "Growth", "Goal, at most"], rows))
    log = (folder / "benchd.log").read_text()
    stored = sum(path.stat().st_size for path in folder.glob("records.jsonl*"))
    reloads, replaced = log.count("reloaded the configuration"), log.count("no longer a target")
    print(
        f"The run took {len(samples) / 60:.0f} minutes, and included {reloads:,} reloads and "
        f"{replaced:,} replaced targets. It sent {served:,} requests, and its records files "
        f"hold {stored / MIB:.0f} MiB."
    )
    return 0 if met and stored <= RECORDS_LIMIT else 1


if __name__ == "__main__":
    sys.exit(main())
