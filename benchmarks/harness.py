"""Runs a client on one core against a server on the other, and watches what it costs."""

import bisect
import contextlib
import csv
import io
import math
import os
import signal
import socket
import subprocess
import sys
import tarfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]
_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
RIG = Path(os.environ.get("BENCHD_RIG") or _CACHE / "benchd-rig")
SERVE = ROOT / "tests/e2e/rig/serve"
BENCHD = Path(sys.executable).with_name("benchd")
CLIENT_CORE, SERVER_CORE = min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0))
MIB = 1 << 20
RELEASE = "87108f3"

Command = Sequence[object]


def free_port() -> int:
    """With the two after it free too, which Triton and the collector need."""
    while True:
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            port = 0
            for _ in range(3):
                (sock := stack.enter_context(socket.socket())).bind(("127.0.0.1", port))
                port = sock.getsockname()[1] + 1
            return port - 3


@contextlib.contextmanager
def started(
    command: Command, core: int, log: Path, env: dict[str, str] | None = None
) -> Iterator[subprocess.Popen[bytes]]:
    with log.open("wb") as output:
        process = subprocess.Popen(
            ["taskset", "-c", str(core), *map(str, command)],
            stdout=output,
            stderr=subprocess.STDOUT,
            cwd=log.parent,
            env=os.environ | (env or {}),
            start_new_session=True,
        )
    try:
        yield process
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(12)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextlib.contextmanager
def server(command: Command, port: int, log: Path) -> Iterator[None]:
    with started(command, SERVER_CORE, log) as process:
        while True:
            assert process.poll() is None, log.read_text()
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.05)
        yield


def checked_out(commit: str, folder: Path) -> Path:
    """The package as of that commit, in a new folder that PYTHONPATH can name."""
    archive = subprocess.check_output(["git", "archive", commit, "benchd"], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(tree := folder / commit, filter="data")
    # Both, since a comparison is unfair if only one tree must be compiled at each start.
    subprocess.run([sys.executable, "-m", "compileall", "-q", tree, ROOT / "benchd"], check=True)
    return tree


def fetch(url: str) -> bytes:
    request = urllib.request.Request(url, headers={"Accept": "application/openmetrics-text"})
    with urllib.request.urlopen(request, timeout=30) as response:
        return bytes(response.read())


def percentile(values: Sequence[float], percent: float) -> float:
    return sorted(values)[math.ceil(percent * len(values) / 100) - 1]


@dataclass
class Served:
    """One request, as the metronome really served it."""

    arrived: float
    ttft: float
    duration: float
    tokens: int
    tpot: float

    def tokens_by(self, moment: float) -> float:
        share = (moment - self.arrived - self.ttft) / (self.duration - self.ttft)
        return self.tokens * min(1.0, max(0.0, share))


@contextlib.contextmanager
def metronome(folder: Path, pem: Path | None = None, settings: str = "") -> Iterator[str]:
    """Yields its URL. Unless `settings` (see metronome.c) say otherwise, the first token takes
    50 ms, and each later one 10 ms."""
    program, port = folder.parent / "metronome", free_port()
    if not program.exists():
        source = ROOT / "benchmarks/metronome.c"
        subprocess.run(
            ["gcc", "-O2", "-o", program, source, "-lm", "-lssl", "-lcrypto"], check=True
        )
    with server([program, port, 50, 10, 0, *([pem] if pem else [])], port, folder / "truth.csv"):
        url = f"{'https' if pem else 'http'}://127.0.0.1:{port}"
        if settings:
            fetch(f"{url}/set?{settings}")
        yield url


def truth(folder: Path, tokens: int, or_more: bool = False) -> list[Served]:
    """The requests of that length: tools also send short ones to get ready."""
    with (folder / "truth.csv").open() as file:
        rows = list(csv.reader(file))[1:]
    served = [Served(float(a), float(b), float(c), int(n), float(d)) for a, b, c, n, d in rows]
    wanted = (s for s in served if s.tokens == tokens or (or_more and s.tokens > tokens))
    return sorted(wanted, key=lambda s: s.arrived)


@dataclass
class Usage:
    """A process and its children over time."""

    began: float = field(default_factory=time.time)
    times: list[float] = field(default_factory=list)
    cpu: list[float] = field(default_factory=list)
    memory: list[int] = field(default_factory=list)

    def watch(
        self,
        process: subprocess.Popen[bytes],
        seconds: float,
        each_second: Callable[[], object] = int,
    ) -> None:
        root, spent = psutil.Process(process.pid), dict[int, float]()
        while process.poll() is None and time.time() < self.began + seconds:
            with contextlib.suppress(psutil.Error, OSError):
                family = [root, *root.children(recursive=True)]
                spent |= {member.pid: cpu_seconds(member) for member in family}
                # Resident memory would count what several processes share several times.
                memory = (
                    root.memory_info().rss
                    if len(family) == 1
                    else sum(member.memory_full_info().pss for member in family)
                )
                self.times.append(time.time())
                self.cpu.append(sum(spent.values()))
                self.memory.append(memory)
                each_second()
            time.sleep(1 - (time.time() - self.began) % 1)

    def during(self, start: float, end: float) -> tuple[float, float, float, float]:
        """The first and last samples' times in that span, the CPU seconds between, and peak MiB."""
        first, last = (
            bisect.bisect_left(self.times, start),
            bisect.bisect_right(self.times, end) - 1,
        )
        peak = max(self.memory[first : last + 1]) / MIB
        return self.times[first], self.times[last], self.cpu[last] - self.cpu[first], peak


def cpu_seconds(process: psutil.Process) -> float:
    """From the process's CPU clock, which is exact where /proc counts 10 ms ticks."""
    return time.clock_gettime((~process.pid << 3) | 2)


def table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) + "\n"
