"""Stages causes on the real llama.cpp under the daemon's defaults, and scores the alarm.

python -m benchmarks.recording FILE first makes the recording, in 50 minutes, if it is not there.
"""

import asyncio
import contextlib
import json
import sys
import tempfile
import time
from pathlib import Path

from benchd.alarm.replay import replay
from benchd.results.records_file import RecordsReader
from benchmarks.harness import BENCHD, SERVE, SERVER_CORE, free_port, server, started, table

# Minutes, and the cause that is staged during them.
STAGES = (
    (15, None),
    *((4, "slower_prefill"), (5, None)),
    *((4, "queueing"), (5, None)),
    *((4, "network"), (4, None)),
    *((4, "cold_cache"), (4, None)),
)
FLAGS = {"slower_prefill": ["-ub", "2"], "cold_cache": ["--no-cache-prompt"]}
PROXY_DELAY = 0.6


async def record(path: Path) -> list[tuple[float, str | None]]:
    folder, llama, delay, stages = Path(tempfile.mkdtemp()), free_port(), 0.0, []

    async def relay(
        reader: asyncio.StreamReader, writer: asyncio.StreamWriter, wait: float
    ) -> None:
        with contextlib.suppress(OSError), contextlib.closing(writer):
            await asyncio.sleep(wait)
            while data := await reader.read(65536):
                writer.write(data)

    async def proxy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError), contextlib.closing(writer):
            back, onward = await asyncio.open_connection("127.0.0.1", llama)
            await asyncio.gather(relay(reader, onward, delay), relay(back, writer, 0))

    port = (await asyncio.start_server(proxy, "127.0.0.1", 0)).sockets[0].getsockname()[1]
    probe = "--input-tokens=128", "--prefix-tokens=64"
    own = "--listen=0", "--state-dir=state", "--records", path.resolve()
    run = [BENCHD, "run", f"--target=127.0.0.1:{port}", *probe, *own]
    with started(run, SERVER_CORE, folder / "benchd.log"), contextlib.ExitStack() as serving:
        running = None
        for minutes, cause in STAGES:
            stages.append((time.time(), cause))
            if (flags := FLAGS.get(cause or "", [])) != running:
                await asyncio.to_thread(serving.close)
                command, running = [SERVE, "llamacpp", llama, *flags], flags
                serving.enter_context(server(command, llama, folder / "llamacpp.log"))
            delay = PROXY_DELAY if cause == "network" else 0.0
            others = [
                BENCHD,
                "bench",
                f"127.0.0.1:{llama}",
                "--concurrency=5",
                f"--duration={minutes}m",
            ]
            with (
                started(others, SERVER_CORE, folder / "others.log")
                if cause == "queueing"
                else contextlib.nullcontext()
            ):
                await asyncio.sleep(minutes * 60)
    return [*stages, (time.time(), None)]


def score(path: Path, stages: list[tuple[float, str | None]]) -> None:
    alarms, rows = replay(RecordsReader(path)), []
    for (start, cause), (end, _) in zip(stages, stages[1:], strict=False):  # noqa: RUF007
        cells = [
            f"{a.signal.upper()} ×{a.ratio:.1f} after {(a.raised_at - start) / 60:.1f} min"
            + f", `{a.cause}`"
            + (f" since {a.since}" if a.since else "")
            + (
                f"; cleared {(a.cleared_at - end) / 60:.1f} min after"
                if a.cleared_at
                else "; never cleared"
            )
            for a in alarms
            if start <= a.raised_at < end
        ]
        rows.append(
            [
                f"`{cause}`" if cause else "Healthy",
                f"{(end - start) / 60:.0f}",
                ". ".join(cells) or "None",
            ]
        )
    print(table(["Stage", "Minutes", "Alarms"], rows))


if __name__ == "__main__":
    records = Path(sys.argv[1])
    script = records.with_name(records.name.partition(".")[0] + ".stages.json")
    if not records.exists():
        script.write_text(json.dumps(asyncio.run(record(records))) + "\n")
    score(records, json.loads(script.read_text()))
