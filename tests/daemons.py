"""The daemon in the test's own process, with its waits shortened."""

import asyncio
import contextlib
import json
from collections import Counter

import pytest
import yaml

from benchd.config.yaml_reader import load_config
from benchd.core.clock import Clock
from benchd.core.files import file_stamp, replace_file
from benchd.daemon.daemon import Options, run_daemon
from benchd.daemon.reload import ConfigSource
from benchd.daemon.state import StateDirectory
from benchd.daemon.tuning import DaemonTuning
from benchd.load.target import TargetTuning
from benchd.transport.tuning import TransportTuning
from tests.helpers import cli, eventually, free_port, get, read_lines, total

QUICK = DaemonTuning(
    stagger=0,
    scrape_every=0.05,
    apply_pauses_every=0.02,
    check_files_every=0.03,
    save_every=0.1,
    history_catch_up=10,
    drain_timeout=0.05,
    target=TargetTuning(0.05, 0.02, transport=TransportTuning(dns_cache_life=0)),
)


class ShiftedClock(Clock):
    """The system's clock, with a time of day that the test can move."""

    def __init__(self):
        self._shift = 0.0

    def wall(self):
        return super().wall() + self._shift

    def shift(self, seconds):
        self._shift += seconds

    def set(self, unix_time):
        self.shift(unix_time - self.wall())


def probed(name, url, /, **probe):
    """A target with one brisk probe."""
    return {"name": name, "url": url, "probes": [probe or {"interval": "20ms"}]}


class Live:
    """The files and the web port of a daemon under test."""

    def __init__(self, folder):
        self.port, self.state = free_port(), folder / "state"
        self.file, self.records = folder / "benchd.yaml", folder / "records.jsonl"
        self.url, self.client = f"http://127.0.0.1:{self.port}", {}

    def write(self, **config):
        replace_file(self.file, yaml.dump(config).encode())

    async def page(self):
        status, text = await get(f"{self.url}/metrics", **self.client)
        assert status == 200
        return text

    async def value(self, name, **labels):
        return total(await self.page(), f"benchd_{name}", **labels)

    async def reaches(self, value, name, **labels):
        async def is_there():
            return await self.value(name, **labels) == value

        await eventually(is_there)

    async def rises(self, name, by=3, **labels):
        """Waits until a counter has risen from where it is now."""
        before = await self.value(name, **labels) or 0

        async def has_risen():
            return (await self.value(name, **labels) or 0) >= before + by

        await eventually(has_risen)

    def sees(self, outcome, by=3, **labels):
        return self.rises("requests_total", by, outcome=outcome, **labels)

    async def status(self):
        return json.loads((await get(f"{self.url}/api/status", **self.client))[1])

    async def order(self, path, **body):
        headers = {"Authorization": f"Bearer {(self.state / 'token').read_text()}"}
        options = self.client | {"method": "POST", "json": body, "headers": headers}
        status, text = await get(self.url + path, **options)
        return status, json.loads(text)

    async def reload(self, **config):
        self.write(**config)
        assert await self.order("/-/reload") == (200, {"reloaded": True})

    def command(self, *arguments):
        return cli(*arguments, "--state-dir", self.state)

    def outcomes(self, target):
        lines = read_lines(self.records)
        return Counter(x["outcome"] for x in lines if "kind" not in x and x["target"] == target)


@pytest.fixture
def daemon(tmp_path):
    @contextlib.asynccontextmanager
    async def run(options=None, prepare=lambda live: None, tuning=None, **config):
        """`options` holds fields of Options, and `tuning` changes to the targets' tuning."""
        quick = QUICK._replace(target=QUICK.target._replace(**tuning or {}))
        live, stop = Live(tmp_path), asyncio.Event()
        if config:
            live.write(**config)
        prepare(live)
        stamp, folder = file_stamp(live.file), StateDirectory(live.state)
        source = ConfigSource(load_config(live.file), live.file, stamp)
        usual = {"listen": ("127.0.0.1", live.port), "folder": folder, "records": live.records}
        usual |= {"tuning": quick, "history": live.state / "history.db"}
        with folder.claimed():
            task = asyncio.create_task(run_daemon(source, Options(**usual | (options or {})), stop))

            async def is_up():
                assert not task.done(), task.result()
                return await get(f"{live.url}/-/ready", **live.client)

            try:
                await eventually(is_up)
                yield live
            finally:
                stop.set()
                await task

    return run
