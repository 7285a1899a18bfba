import asyncio
import contextlib
import json
import selectors
import socket
import sys
import threading
import typing

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from benchd.config.probe import ProbeConfig
from benchd.config.run_length import RunLength
from benchd.config.target import TargetConfig
from benchd.core.clock import Clock
from benchd.core.events import AnyEvent
from benchd.core.record import Outcome, Record
from benchd.experiment.bench import Bench
from benchd.experiment.sweep import open_source
from benchd.export.outputs import Outputs
from benchd.load.target import Target, TargetTuning
from benchd.transport.tuning import TransportTuning


def record(**fields):
    return Record(**{"time": 1e9, "target": "t", "probe": "p", "outcome": Outcome.OK} | fields)


def event(name, **fields):
    """The event that has this name in a records file."""
    [kind] = (kind for kind in typing.get_args(AnyEvent) if kind.__struct_config__.tag == name)
    return kind(**{"time": 0, "target": "t"} | fields)


async def bench(url, requests=1, warmup=0.0, target=None, transport=None, **probe):
    """Runs the real engine. Returns the result and the records."""
    config = ProbeConfig(**probe if "rate" in probe else {"concurrency": 1, **probe})
    live = Target(
        TargetConfig(url=url, probes=(config,), **target or {}),
        tuning=TargetTuning(transport=TransportTuning(**transport or {})),
    )
    outputs, entries = Outputs(None, append=False), []
    export = outputs.emit
    outputs.emit = lambda entry: (entries.append(entry), export(entry))
    length = RunLength(requests=requests, warmup=warmup)
    try:
        run = await Bench(live, await open_source(live.config.probes[0]), length, outputs).run(
            asyncio.Event()
        )
    finally:
        await outputs.close()
        await live.close()
    return run, [entry for entry in entries if isinstance(entry, Record)]


async def one(url, **settings):
    _, [only] = await bench(url, **settings)
    return only


async def bench_on_time(url, requests=1, attempts=20, **settings):
    """Like `bench`, but repeated while benchd itself is late, since it then leaves figures out."""
    for _ in range(attempts):
        run, records = await bench(url, requests, **settings)
        if not run.late_requests:
            return run, records
    raise AssertionError(f"benchd was late in each of {attempts} runs")


async def one_on_time(url, **settings):
    _, [only] = await bench_on_time(url, **settings)
    return only


def free_port():
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        return sock.getsockname()[1]


async def eventually(condition, patience=60):
    """Waits for a state. The patience only ends a test that has failed."""
    async with asyncio.timeout(patience):
        while True:
            with contextlib.suppress(aiohttp.ClientConnectionError):
                value = condition()
                if value := await value if asyncio.iscoroutine(value) else value:
                    return value
            await asyncio.sleep(0.02)


async def get(url, **options):
    async with aiohttp.request(options.pop("method", "GET"), url, **options) as response:
        return response.status, await response.text()


def total(text, name, **labels):
    """The sum of a metric's matching series on a page, or None if it has none."""
    values = [
        sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    ]
    return sum(values) if values else None


async def scraped(port, name, **labels):
    return total((await get(f"http://127.0.0.1:{port}/metrics"))[1], name, **labels)


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@contextlib.asynccontextmanager
async def started(*arguments, launcher=(), **options):
    process = await asyncio.create_subprocess_exec(
        *(*launcher, sys.executable, "-m", "benchd", *map(str, arguments)),
        stdout=asyncio.subprocess.PIPE,
        **{"stderr": asyncio.subprocess.STDOUT} | options,
    )
    try:
        yield process
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()


async def ended(process):
    output, _ = await asyncio.wait_for(process.communicate(), 120)
    assert b"Traceback" not in output, output.decode()
    return process.returncode, output.decode()


async def cli(*arguments, **options):
    async with started(*arguments, **options) as process:
        return await ended(process)


async def cli_streams(*arguments, **options):
    """The exit status, the standard output and the standard error."""
    async with started(*arguments, stderr=asyncio.subprocess.PIPE, **options) as process:
        out, err = await asyncio.wait_for(process.communicate(), 120)
    assert b"Traceback" not in err, err.decode()
    return process.returncode, out.decode(), err.decode()


class VirtualLoop(asyncio.SelectorEventLoop):
    """Time jumps to the next timer, so hours pass in an instant."""

    def __init__(self):
        self.now = 0.0
        loop, earlier_threads = self, set(threading.enumerate())

        class Selector(selectors.DefaultSelector):
            def select(self, timeout=None):
                if threading.active_count() > 1:  # work in a thread takes no time
                    for thread in set(threading.enumerate()) - earlier_threads:
                        thread.join()
                if loop._ready:
                    return []
                assert timeout is not None, "nothing is left to wake the loop"
                loop.now += timeout
                return []

        super().__init__(Selector())

    def time(self):
        return self.now


class LoopClock(Clock):
    """Both clocks are the running loop's."""

    def monotonic(self):
        return asyncio.get_running_loop().time()

    wall = monotonic

    def wall_offset(self):
        return 0.0


def in_virtual_time(coroutine):
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return runner.run(coroutine)
