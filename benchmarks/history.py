"""The history's size, speed and cost: python -m benchmarks.history [size] [cost].

`size` makes up 30 days of one probe, with every figure that a probe can have, and passes them
through the daemon's own collector and writer. Doing that for 200 probes would take hours, so the
rows are then copied to the other probes. Copied rows are packed more tightly than written ones. The
size is corrected for that by a factor, which is measured by really writing 200 probes for a while.

`cost` runs two daemons side by side, one of them with `history: 0`.
"""

import contextlib
import math
import random
import sqlite3
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil
import yaml

from benchd.alarm.status import SignalStatus
from benchd.core.diagnostic import Diagnostic
from benchd.core.events import Entry
from benchd.core.record import Outcome, Record
from benchd.core.samples import GpuState, Sample, ServerState
from benchd.core.signals import AlarmSignalName
from benchd.history.collector import Collector, Observation
from benchd.history.rows import Batch, ProbeKey
from benchd.history.schema import DAY, HISTORY_FILE, HOUR, LEVELS, MINUTE
from benchd.history.writer import HistoryWriter
from benchd.scrape.cost import Estimate
from benchmarks import harness
from benchmarks.harness import CLIENT_CORE, MIB, fetch, free_port, started

PROBES, DAYS = 200, 30
GOAL_MB, GOAL_MS = 500, 200
RANGES = ("1h", "6h", "24h", "7d", "30d")
SPREAD = 0.3  # of the logarithm of a latency, which is several times that of the recordings
COST_SECONDS = 240
NO_LIMIT = 1 << 60  # the writer's own limit would meet the goal by deleting


def made_up_minute(key: ProbeKey, start: float, draw: random.Random) -> Iterator[Entry]:
    """A default probe's 30 requests, with diagnostic requests and server and GPU samples."""
    target, probe = key
    speed = 1 + 0.2 * math.sin(2 * math.pi * start / DAY)
    for second in range(0, MINUTE, 2):
        if draw.random() < 0.002:
            failure = Outcome.SERVER_ERROR
            yield Record(time=start, target=target, probe=probe, outcome=failure, error="HTTP 500")
            continue
        ttft, tpot = (speed * each * draw.lognormvariate(0, SPREAD) for each in (0.08, 0.012))
        yield Record(
            time=start + second,
            target=target,
            probe=probe,
            outcome=Outcome.OK,
            good=True,
            ttft_seconds=ttft,
            tpot_seconds=tpot,
            duration_seconds=ttft + 15 * tpot,
            input_tokens=64,
        )
    for _ in range(4):
        minimal = 0.02 * draw.lognormvariate(0, SPREAD)
        yield Diagnostic(
            time=start,
            target=target,
            probe=probe,
            outcome=Outcome.OK,
            round_trip_seconds=0.002 * draw.lognormvariate(0, SPREAD),
            minimal_seconds=minimal,
            long_seconds=minimal + 0.2 * speed * draw.lognormvariate(0, SPREAD),
            extra_tokens=200,
        )
        server = ServerState(running=draw.randrange(20), waiting=draw.randrange(3))
        yield Sample(time=start, source="server", targets=(target,), server=server)
        gpu = GpuState(uuid="GPU-0", targets=(target,), power_watts=draw.uniform(200, 400))
        yield Sample(time=start, source="energy", targets=(target,), gpus=(gpu,))


def made_up_batches(keys: Sequence[ProbeKey], start: int, end: int) -> Iterator[tuple[int, Batch]]:
    """Each minute's end, and the rows of that minute."""
    draw = random.Random(0)
    collector = Collector(
        start, MINUTE, MINUTE, lambda _: Estimate(draw.uniform(1, 2), "server", 300 + draw.random())
    )
    baselines: dict[AlarmSignalName, float] = {"ttft": 0.08, "tpot": 0.012, "prefill": 0.001}
    for now in range(start, end + 1, MINUTE):
        signals = {
            name: SignalStatus(
                learning=False,
                baseline_seconds=seconds * draw.uniform(0.999, 1.001),
                threshold_ratio=1.4,
            )
            for name, seconds in baselines.items()
        }
        collector.observe((Observation(key, "ok", "", signals) for key in keys), now)
        yield now, collector.take_batch()
        for key in keys:
            for entry in made_up_minute(key, now, draw):
                collector.add(entry)


def write(path: Path, keys: Sequence[ProbeKey], start: int, end: int) -> float:
    """Returns the CPU seconds that writing took."""
    seconds, writer = 0.0, HistoryWriter(path, NO_LIMIT)
    for now, batch in made_up_batches(keys, start, end):
        before = time.process_time()
        writer.write(batch, now, DAYS * DAY)
        seconds += time.process_time() - before
    writer.close()
    return seconds


def copy_first_probe(path: Path, keys: Sequence[ProbeKey]) -> None:
    """Gives the other `keys` the rows of the file's only probe, in the order of time."""
    with contextlib.closing(sqlite3.connect(path)) as connection, connection:
        connection.executemany(
            "INSERT INTO probes SELECT NULL, ?, ?, last_start FROM probes WHERE id = 1", keys[1:]
        )
        for table in (level.table for level in LEVELS):
            connection.execute(f"CREATE TEMP TABLE one AS SELECT * FROM {table} ORDER BY start")
            connection.execute(f"DELETE FROM {table}")
            connection.execute(
                f"""INSERT INTO {table} SELECT start, id, states, figures
                FROM one CROSS JOIN probes NOT INDEXED"""
            )
            connection.execute("DROP TABLE one")
        connection.execute(
            """INSERT INTO failures SELECT p.target, p.probe, hour, outcome, error, first, time,
            count FROM failures CROSS JOIN probes AS p WHERE id > 1"""
        )


def packed_size(path: Path) -> int:
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.execute("VACUUM")
    return path.stat().st_size


@contextlib.contextmanager
def daemon(folder: Path, **config: object) -> Iterator[tuple[str, psutil.Process]]:
    folder.mkdir(exist_ok=True)
    (file := folder / "benchd.yaml").write_text(yaml.dump(config))
    url = f"http://127.0.0.1:{(port := free_port())}"
    command = [sys.executable, "-m", "benchd", "run", file, "--listen", port, "--state-dir", folder]
    with started(command, CLIENT_CORE, folder / "log") as process:
        while True:
            assert process.poll() is None, (folder / "log").read_text()
            with contextlib.suppress(OSError):
                fetch(f"{url}/-/ready")
                break
            time.sleep(0.1)
        yield url, psutil.Process(process.pid)


def milliseconds(url: str) -> float:
    before = time.perf_counter()
    fetch(url)
    return 1000 * (time.perf_counter() - before)


def size(folder: Path) -> bool:
    keys = [(f"target-{number}", "default") for number in range(PROBES)]
    now, path = int(time.time() // MINUTE * MINUTE), folder / HISTORY_FILE
    cpu = write(short := folder / "short.db", keys, now - 2 * HOUR, now)
    looseness = short.stat().st_size / packed_size(short)
    write(path, keys[:1], now - DAYS * DAY, now)
    copy_first_probe(path, keys)
    megabytes = looseness * path.stat().st_size / 1e6
    rows = [
        [f"Size, {PROBES} probes for {DAYS} days", f"{GOAL_MB} MB", f"{megabytes:.0f} MB"],
        ["Written size divided by packed size", "", f"{looseness:.2f}"],
        [f"CPU to write a minute of {PROBES} probes", "", f"{1000 * cpu / 120:.0f} ms"],
    ]
    is_met = megabytes <= GOAL_MB
    with (
        harness.metronome(folder) as server,
        daemon(folder, targets=[{"url": server}]) as (url, process),
    ):
        for since in RANGES:
            query = f"{url}/api/history?since={since}"
            before = harness.cpu_seconds(process)
            times = [milliseconds(f"{query}&target={t}&probe={p}") for t, p in keys[::10]]
            # On a busy machine, this tells a slow view from one that waited for its core.
            cpu = 1000 * (harness.cpu_seconds(process) - before) / len(times)
            measured = f"{statistics.median(times):.0f} ms, at most {max(times):.0f} ms"
            measured += f"; {cpu:.0f} ms of CPU"
            rows.append([f"One probe over {since}", f"{GOAL_MS} ms", measured])
            rows.append([f"All probes over {since}", "", f"{milliseconds(query):.0f} ms"])
            is_met &= max(times) <= GOAL_MS
    print(harness.table(["Measurement", "Goal", "Measured"], rows))
    return is_met


def cost(folder: Path) -> bool:
    with harness.metronome(folder) as server, contextlib.ExitStack() as stack:
        daemons = {}
        for count in (1, PROBES):
            targets = [{"name": f"target-{number}", "url": server} for number in range(count)]
            for history in (0, "30d"):
                own = folder / f"{count}-{history}"
                _, process = stack.enter_context(daemon(own, targets=targets, history=history))
                daemons[count, history] = process
        time.sleep(30)
        before = {key: harness.cpu_seconds(process) for key, process in daemons.items()}
        time.sleep(COST_SECONDS)
        rows = [
            [
                *map(str, key),
                f"{(harness.cpu_seconds(process) - before[key]) / COST_SECONDS:.2%}",
                f"{process.memory_info().rss / MIB:.1f} MiB",
            ]
            for key, process in daemons.items()
        ]
    print(harness.table(["Probes", "history", "CPU, of a core", "Memory"], rows))
    return True


def main() -> int:
    parts = {"size": size, "cost": cost}
    are_met = []
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory(prefix="benchd-history-") as parent:
            (folder := Path(parent, name)).mkdir()
            are_met.append(parts[name](folder))
    return 0 if all(are_met) else 1


if __name__ == "__main__":
    sys.exit(main())
