"""Injects causes into a real llama.cpp under the daemon's defaults, and scores the alarm.

python -m benchmarks.recording FILE first makes the recording, in 50 minutes, if it is not there.
"""

import asyncio
import contextlib
import itertools
import json
import sys
import tempfile
import time
from pathlib import Path

from benchd.alarm.replay import PastAlarm, replay
from benchd.core.signals import SIGNALS
from benchd.results.records_file import RecordsReader
from benchmarks.harness import BENCHD, SERVE, SERVER_CORE, free_port, server, started, table

# Minutes, and the cause that is injected during them.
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


def describe_alarm(alarm: PastAlarm, stage_start: float, stage_end: float) -> str:
    delay = (alarm.raised_at - stage_start) / 60
    text = f"{SIGNALS[alarm.signal].label} ×{alarm.ratio:.1f}, raised after {delay:.1f} min and "
    if alarm.cleared_at is None:
        return text + "never cleared"
    minutes = (alarm.cleared_at - stage_end) / 60
    side = "after" if minutes >= 0 else "before"
    return text + f"cleared {abs(minutes):.1f} min {side} the stage ended"


def describe_stage(alarms: list[PastAlarm], start: float, end: float) -> str:
    if not alarms:
        return "None"
    timings = [describe_alarm(alarm, start, end) for alarm in alarms]
    causes = [f"`{a.cause}` since {a.since}" if a.since else f"`{a.cause}`" for a in alarms]
    if len(alarms) == 2 and causes[0] == causes[1]:
        return ". ".join([*timings, f"Both alarms named {causes[0]}"])
    pairs = zip(timings, causes, strict=True)
    return ". ".join(f"{timing}. It named {cause}" for timing, cause in pairs)


def score(path: Path, stages: list[tuple[float, str | None]]) -> None:
    alarms, rows = replay(RecordsReader(path)), []
    for (start, cause), (end, _) in itertools.pairwise(stages):
        raised = [alarm for alarm in alarms if start <= alarm.raised_at < end]
        stage = f"`{cause}`" if cause else "Healthy"
        rows.append([stage, f"{(end - start) / 60:.0f}", describe_stage(raised, start, end)])
    print(table(["Stage", "Length, minutes", "Alarms"], rows))


if __name__ == "__main__":
    records = Path(sys.argv[1])
    script = records.with_name(records.name.partition(".")[0] + ".stages.json")
    if not records.exists():
        script.write_text(json.dumps(asyncio.run(record(records))) + "\n")
    score(records, json.loads(script.read_text()))
