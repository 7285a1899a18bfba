"""The parts of `benchmarks.scale` that run with the benchd under test, which may be the release.

scale_child.py seed RECORDS STATE_DIR TARGETS   makes the state of a daemon that ran for hours
scale_child.py watch REPORT ARGUMENT...         runs benchd, and reports on its loop and memory
"""

import asyncio
import atexit
import importlib.util
import json
import math
import random
import runpy
import sqlite3
import sys
import time
import zlib
from pathlib import Path
from typing import Any

import msgspec

AGE_SECONDS, INTERVAL_SECONDS = 3 * 3600, 5
TEMPLATE = "TEMPLATE"  # the name of the one target whose state is copied
REPORTED_HOLD_SECONDS = 0.002
HEARTBEAT_SECONDS = 0.002


def is_release() -> bool:
    return importlib.util.find_spec("benchd.alarm") is None


def past_requests(records: Path) -> list[Any]:
    """Like a real one in the file, on a host whose speed varies."""
    record_type = importlib.import_module("benchd.record" if is_release() else "benchd.core.record")
    lines = [line for line in records.read_bytes().splitlines() if b'"tpot_seconds"' in line]
    lines = [line for line in lines if b'"late":true' not in line]
    real, rng, requests = (
        msgspec.json.decode(lines[-1], type=record_type.Record),
        random.Random(0),
        [],
    )
    for age in range(AGE_SECONDS, 0, -INTERVAL_SECONDS):
        host = rng.lognormvariate(0, 0.1)
        changes = {
            "time": time.time() - age,
            "target": TEMPLATE,
            "ttft_seconds": real.ttft_seconds * host * rng.lognormvariate(0, 0.05),
            "tpot_seconds": real.tpot_seconds * host * rng.lognormvariate(0, 0.05),
        }
        requests.append(msgspec.structs.replace(real, **changes))
    return requests


def copied(value: Any, names: list[str]) -> bytes:
    """As JSON, with a copy for each name of whatever is under a key of the template."""
    if not isinstance(value, dict):
        return msgspec.json.encode(value)
    members = []
    for key, item in value.items():
        if TEMPLATE in key:
            member = msgspec.json.encode({key: item})[1:-1]
            members += [member.replace(TEMPLATE.encode(), name.encode()) for name in names]
        else:
            members.append(msgspec.json.encode(key) + b":" + copied(item, names))
    return b"{%s}" % b",".join(members)


def seed(records: Path, folder: Path, targets: int) -> None:
    module: Any = importlib.import_module("benchd.daemon.state")
    state, requests = module.State(), past_requests(records)
    for record in requests:
        (state.watch if is_release() else state.detector).add(record)
    encoded = msgspec.json.encode(state) if is_release() else b"".join(module.encode_state(state))
    names = [f"replica-{number}" for number in range(targets)]
    whole, version = (
        copied(json.loads(encoded), names),
        1 if is_release() else module.FORMAT_VERSION,
    )
    folder.mkdir()
    envelope = b'{"v":%d,"crc32":%d,"state":%s}' % (version, zlib.crc32(whole), whole)
    (folder / "state.json").write_bytes(envelope)
    if not is_release():
        seed_history(folder, requests, names)


def seed_history(folder: Path, requests: list[Any], names: list[str]) -> None:
    from benchd.history.collector import Collector, Observation
    from benchd.history.schema import HISTORY_FILE, LEVELS
    from benchd.history.writer import HistoryWriter

    collector = Collector(requests[0].time, 60, 10.0, lambda *_: None)
    for record in requests:
        collector.observe([Observation((TEMPLATE, record.probe), "ok", "", {})], record.time)
        collector.add(record)
    writer = HistoryWriter(folder / HISTORY_FILE)
    writer.write(collector.take_batch(), time.time(), 10.0 * AGE_SECONDS)
    writer.close()
    with sqlite3.connect(folder / HISTORY_FILE) as connection:
        connection.executemany(
            """INSERT INTO probes (target, probe, last_start)
            SELECT ?, probe, last_start FROM probes WHERE id = 1""",
            [(name,) for name in names],
        )
        for level in LEVELS:
            connection.execute(
                f"""INSERT INTO {level.table} SELECT start, id, states, figures
                FROM {level.table}, probes WHERE id > 1 ORDER BY start, id"""
            )
            connection.execute(f"DELETE FROM {level.table} WHERE probe = 1")
        connection.execute("DELETE FROM probes WHERE id = 1")
    connection.close()


def watch(report: Path, arguments: list[str]) -> None:
    """A hold is the CPU time that all threads use during one iteration of the event loop.

    So it includes garbage collections, and threads that keep the interpreter lock, but not other
    processes. A timer keeps the loop from sleeping while a thread works, which would be no hold.
    The first iteration is left out: it reads the state file, before anything else has started.
    """
    holds: list[tuple[float, float]] = []
    loop_type: Any = asyncio.BaseEventLoop
    run_once, heartbeat_at = loop_type._run_once, -math.inf

    def timed(loop: asyncio.BaseEventLoop) -> None:
        nonlocal heartbeat_at
        is_first = heartbeat_at < 0
        if (now := loop.time()) >= heartbeat_at:
            loop.call_at(heartbeat_at := now + HEARTBEAT_SECONDS, int)
        began = time.process_time()
        run_once(loop)
        if (held := time.process_time() - began) > REPORTED_HOLD_SECONDS and not is_first:
            holds.append((time.time(), held))

    def write_report() -> None:
        peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
        report.write_text(json.dumps({"peak_kib": int(peak), "holds": holds}))

    loop_type._run_once = timed
    atexit.register(write_report)
    sys.argv = ["benchd", *arguments]
    runpy.run_module("benchd", run_name="__main__")


if __name__ == "__main__":
    if sys.argv[1] == "seed":
        seed(Path(sys.argv[2]), Path(sys.argv[3]), int(sys.argv[4]))
    else:
        watch(Path(sys.argv[2]), sys.argv[3:])
