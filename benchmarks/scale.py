"""The daemon with thousands of probes: python -m benchmarks.scale [COMMIT] [--only new|aged].

With a commit, such as the release's, it measures that too and prints the ratios. The daemon has one
core, and the metronome, the scrapes and the status page's requests have another.
"""

import argparse
import contextlib
import http.server
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks import harness
from benchmarks.harness import CLIENT_CORE, ROOT, SERVER_CORE, fetch, table

NEW_PROBES, AGED_PROBES = 1000, 2000
AGED_INTERVAL = "5s"  # at which so many probes fit on one core
STEADY_SECONDS = 65  # which hold a save of the state and a minute of the history
SCRAPE_EVERY = 15
CHILD = [sys.executable, "-P", ROOT / "benchmarks/scale_child.py"]

Figures = dict[str, float]


class Version(NamedTuple):
    """A tree of benchd."""

    name: str
    tree: Path

    @property
    def env(self) -> dict[str, str]:
        return {"PYTHONPATH": str(self.tree)}

    @property
    def is_release(self) -> bool:
        """Version 0.1.0 has no diagnostic requests, history or notifications."""
        return not (self.tree / "benchd/history").exists()


class Daemon:
    """One run of a daemon in its own folder, and the times at which its phases began."""

    def __init__(
        self, version: Version, folder: Path, server: str, probes: int, **probe: str
    ) -> None:
        self.version, self.folder, self.server, self.probes = version, folder, server, probes
        self.address = f"127.0.0.1:{harness.free_port()}"
        self.probe = probe  # the settings that are not the default
        self.phases: dict[str, float] = {}

    def configure(self, probes: int, webhook: str | None = None) -> None:
        # The metronome is a generic OpenAI server, which gets diagnostic requests only on demand.
        extra: dict[str, object] = {} if self.version.is_release else {"diagnostics": True}
        if self.probe:
            extra["probes"] = [self.probe]
        names = [f"replica-{number}" for number in range(probes)]
        config = {"targets": [{"name": n, "url": f"{self.server}/{n}", **extra} for n in names]}
        if webhook and not self.version.is_release:
            config["notify"] = [{"url": webhook, "after": "5s"}]
        (self.folder / "benchd.yaml").write_text(json.dumps(config))

    @contextlib.contextmanager
    def running(self, *flags: object) -> Iterator[subprocess.Popen[bytes]]:
        command = [*CHILD, "watch", "report.json", "run", "benchd.yaml", "--listen", self.address]
        command += ["--state-dir", "state", *map(str, flags)]
        log, self.phases["start"] = self.folder / "log", time.time()
        with harness.started(command, CLIENT_CORE, log, self.version.env) as process:
            while not self._is_ready():
                assert process.poll() is None, log.read_text()
                time.sleep(0.2)
            yield process
            assert process.poll() is None, log.read_text()
            self.phases["exit"] = time.time()
            process.terminate()
            process.wait(60)

    def _is_ready(self) -> bool:
        with contextlib.suppress(OSError):
            return bool(self.get("-/ready"))
        return False

    def get(self, path: str) -> bytes:
        """As Prometheus and a browser do, it accepts a compressed answer. That is not opened."""
        headers = {"Accept": "application/openmetrics-text", "Accept-Encoding": "gzip, deflate"}
        request = urllib.request.Request(f"http://{self.address}/{path}", headers=headers)
        with urllib.request.urlopen(request, timeout=60) as response:
            return bytes(response.read())

    def totals(self) -> Figures:
        page = fetch(f"http://{self.address}/metrics")
        names = "requests", "late_requests", "skipped_requests", "good_requests"
        pattern = rb"\nbenchd_%s_total\{[^}]*\} (\S+)"
        return {n: sum(map(float, re.findall(pattern % n.encode(), page))) for n in names}

    def wait_until_all_answer(self) -> None:
        deadline = time.time() + 120
        while (
            fetch(f"http://{self.address}/metrics").count(b"\nbenchd_last_success_") < self.probes
        ):
            assert time.time() < deadline, "some probes have had no reply"
            time.sleep(3)

    @contextlib.contextmanager
    def watched(self, history: str) -> Iterator[None]:
        """Scraped, and with a status page open, at the periods of that version's page."""
        page = {"api/status": 2.0}
        if not self.version.is_release:
            page = {
                "api/status?points=false": 0.005 * self.probes,
                f"api/history?since={history}": 60,
            }
        stop = threading.Event()

        def keep_getting(path: str, every: float) -> None:
            while not stop.is_set():
                self.get(path)
                stop.wait(every)

        with ThreadPoolExecutor() as pool:
            periods = page | {"metrics": SCRAPE_EVERY}
            getters = [pool.submit(keep_getting, *each) for each in periods.items()]
            try:
                yield
            finally:
                stop.set()
        for getter in getters:
            getter.result()

    def steady(self, process: subprocess.Popen[bytes]) -> Figures:
        began, before, usage = time.time(), self.totals(), psutil.Process(process.pid)
        self.phases["steady"], cpu = time.time(), harness.cpu_seconds(usage)
        time.sleep(STEADY_SECONDS)
        ended, cpu = time.time(), harness.cpu_seconds(usage) - cpu
        counts = {name: total - before[name] for name, total in self.totals().items()}
        missed = counts["late_requests"] + counts["skipped_requests"]
        return {
            "Requests a second": counts["good_requests"] / (ended - began),
            "Late or skipped, %": 100 * missed / (counts["requests"] + counts["skipped_requests"]),
            "CPU, % of a core": 100 * cpu / (ended - self.phases["steady"]),
        }

    def report(self) -> Figures:
        report = json.loads((self.folder / "report.json").read_text())
        figures = {
            "Peak memory, MiB": report["peak_kib"] / 1024,
            "State file, MB": (self.folder / "state/state.json").stat().st_size / 1e6,
        }
        for phase, began in self.phases.items():
            ended = min((at for at in self.phases.values() if at > began), default=began)
            if holds := [held for at, held in report["holds"] if began <= at < ended]:
                figures[f"Longest hold of the loop, ms: {phase}"] = 1000 * max(holds)
        return figures


@contextlib.contextmanager
def webhook(notified: threading.Event) -> Iterator[str]:
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(204)
            self.end_headers()
            notified.set()

        def log_message(self, *_: object) -> None:
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def new_probes(version: Version, folder: Path) -> Figures:
    with harness.metronome(folder) as server:
        daemon = Daemon(version, folder, server, NEW_PROBES)
        daemon.configure(NEW_PROBES)
        with daemon.running() as process, daemon.watched(history="1h"):
            daemon.wait_until_all_answer()
            figures = daemon.steady(process)
    return figures | daemon.report()


def age(daemon: Daemon) -> None:
    """Copies three hours like those of one real probe into the state of all."""
    records, state = daemon.folder / "records.jsonl", daemon.folder / "state"
    daemon.configure(1)
    with daemon.running("--records", records):
        wait_for(lambda: (totals := daemon.totals())["good_requests"] > totals["late_requests"])
    state.rename(state.with_name("first"))
    command = [*CHILD, "seed", records, state, daemon.probes]
    subprocess.run(list(map(str, command)), env=os.environ | daemon.version.env, check=True)


def aged_probes(version: Version, folder: Path) -> Figures:
    """After the steady minute come a reload, and then an outage of every target."""
    notified = threading.Event()
    with contextlib.ExitStack() as serving, webhook(notified) as receiver:
        daemon = Daemon(
            version,
            folder,
            serving.enter_context(harness.metronome(folder)),
            AGED_PROBES,
            interval=AGED_INTERVAL,
        )
        age(daemon)
        daemon.configure(AGED_PROBES, receiver)
        with daemon.running() as process, daemon.watched(history="6h"):
            daemon.wait_until_all_answer()
            status = json.loads(fetch(f"http://{daemon.address}/api/status"))
            assert all(probe["state"] != "learning" for probe in status["probes"])
            figures = daemon.steady(process)
            daemon.phases["reload"] = time.time()
            daemon.configure(AGED_PROBES - AGED_PROBES // 20, receiver)
            process.send_signal(signal.SIGHUP)
            wait_for(lambda: "reloaded" in (folder / "log").read_text())
            if not version.is_release:
                daemon.phases["outage"] = time.time()
                serving.close()
                wait_for(notified.is_set)
                time.sleep(2)
    return figures | daemon.report()


def wait_for(has_happened: Callable[[], bool]) -> None:
    deadline = time.time() + 120
    while not has_happened():
        assert time.time() < deadline
        time.sleep(0.5)


def comparison(title: str, results: dict[str, Figures]) -> str:
    now, *earlier = results.values()
    rows = []
    for name, value in now.items():
        row = [name, f"{value:,.2f}" if "%" in name else f"{value:,.1f}"]
        for other in (each.get(name) for each in earlier):
            row += [f"{other:,.1f}", f"{value / other:.2f}"] if other else ["", ""]
        rows.append(row)
    return table([title, *results, *["Ratio"] * len(earlier)], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", nargs="?")
    parser.add_argument("--only", choices=["new", "aged"])
    arguments = parser.parse_args()
    os.sched_setaffinity(0, {SERVER_CORE})
    cases = {
        "new": (f"{NEW_PROBES:,} new probes", new_probes),
        "aged": (f"{AGED_PROBES:,} probes with 3-hour-old baselines", aged_probes),
    }
    with tempfile.TemporaryDirectory() as temporary:
        versions = [Version("This tree", ROOT)]
        if arguments.commit:
            versions.append(
                Version(arguments.commit, harness.checked_out(arguments.commit, Path(temporary)))
            )
        for case in [arguments.only] if arguments.only else cases:
            (title, measure), results = cases[case], {}
            for number, version in enumerate(versions):
                (folder := Path(temporary, f"{case}-{number}")).mkdir()
                results[version.name] = measure(version, folder)
            print(comparison(title, results), flush=True)


if __name__ == "__main__":
    main()
