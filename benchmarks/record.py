"""Records the daemon against a real server while faults are staged, one after another.

    python -m benchmarks.record FILE [--healthy MINUTES] [--stage FAULT[=SERVER FLAGS]]...

It writes the daemon's records to FILE, and the time at which each stage began beside it.
`python -m benchmarks.recordings` scores them. The server has one core to itself.
"""

import argparse
import asyncio
import contextlib
import json
import os
import shlex
import tempfile
import time
from pathlib import Path

from benchmarks.harness import (
    BENCHD,
    CLIENT_CORE,
    SERVE,
    SERVER_CORE,
    fetch,
    free_port,
    server,
    started,
)

# A fault is named for the cause that the alarm should give. Flags restart the server with them.
LLAMACPP_STAGES = (
    "slower_prefill=-fa off",
    "network",
    "slower_prefill=-ub 2",
    "queueing",
    "cold_cache=--no-cache-prompt",
    "contention",
)
PROBE = "--input-tokens=192 --prefix-tokens=128"  # a lost cache shows only with a shared prefix


class DelayingProxy:
    """Relays each connection to the server, after waiting `delay` seconds."""

    def __init__(self, server_port: int) -> None:
        self.delay, self._server_port = 0.0, server_port

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError), contextlib.closing(writer):
            await asyncio.sleep(self.delay)
            back, onward = await asyncio.open_connection("127.0.0.1", self._server_port)
            await asyncio.gather(self._relay(reader, onward), self._relay(back, writer))

    @staticmethod
    async def _relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(65536):
                writer.write(data)


def wait_until_ready(port: int) -> None:
    for _ in range(3000):
        with contextlib.suppress(OSError):
            fetch(f"http://127.0.0.1:{port}/health")
            return
        time.sleep(0.1)
    raise TimeoutError("the server did not become ready")


async def record(options: argparse.Namespace) -> None:
    folder, port = Path(tempfile.mkdtemp(prefix="benchd-record-")), free_port()
    proxy = DelayingProxy(port)
    listener = await asyncio.start_server(proxy.serve, "127.0.0.1", 0)
    front = listener.sockets[0].getsockname()[1]
    own = "--listen=0", "--state-dir=state", "--records", options.file.resolve()
    daemon = [BENCHD, "run", f"127.0.0.1:{front}", *shlex.split(options.probe), *own]
    users = f"--concurrency={options.users}", "--output-tokens=uniform(8,24)"
    helpers = {
        "queueing": ([BENCHD, "bench", f"127.0.0.1:{port}", *users, "--duration=1h"], CLIENT_CORE),
        "contention": (["timeout", "1h", "sh", "-c", "while :; do :; done"], SERVER_CORE),
    }
    plan = [(options.healthy, "")]
    for stage in options.stage or LLAMACPP_STAGES:
        plan += [(options.fault, stage), (options.recovery, "")]
    script = options.file.with_name(options.file.name.partition(".")[0] + ".stages.json")
    stages, running_flags = list[tuple[float, str | None]](), None
    with contextlib.ExitStack() as probing, contextlib.ExitStack() as serving:
        for minutes, stage in (each for each in plan if each[0]):
            fault, _, flags = stage.partition("=")
            if flags != running_flags:
                await asyncio.to_thread(serving.close)
                command = [*shlex.split(options.serve), port, *shlex.split(flags)]
                log = folder / f"server-{len(stages)}.log"
                await asyncio.to_thread(serving.enter_context, server(command, port, log))
                await asyncio.to_thread(wait_until_ready, port)
                running_flags = flags
            if not stages:
                probing.enter_context(started(daemon, CLIENT_CORE, folder / "benchd.log"))
            stages.append((round(time.time(), 1), stage or None))
            script.write_text(json.dumps(stages) + "\n")
            proxy.delay = options.delay if fault == "network" else 0.0
            with contextlib.ExitStack() as helping:
                if fault in helpers:
                    helping.enter_context(started(*helpers[fault], folder / f"{fault}.log"))
                await asyncio.sleep(minutes * 60)
                await asyncio.to_thread(helping.close)
        script.write_text(json.dumps([*stages, (round(time.time(), 1), None)]) + "\n")
        await asyncio.to_thread(probing.close)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--serve", default=f"{SERVE} llamacpp", help="is given PORT and the flags")
    parser.add_argument("--stage", action="append")
    parser.add_argument("--probe", default=PROBE, help="flags for `benchd run`")
    parser.add_argument("--healthy", type=float, default=19, help="minutes before the first fault")
    parser.add_argument("--fault", type=float, default=3.5, help="minutes of each fault")
    parser.add_argument("--recovery", type=float, default=3, help="minutes after each fault")
    parser.add_argument("--users", type=int, default=5, help="other users, for `queueing`")
    parser.add_argument("--delay", type=float, default=0.15, help="seconds, for `network`")
    os.sched_setaffinity(0, {CLIENT_CORE})
    asyncio.run(record(parser.parse_args()))
