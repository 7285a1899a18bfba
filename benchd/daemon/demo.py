"""The daemon against the simulator, which slows down now and then."""

import asyncio
import contextlib
import itertools
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from benchd.config.keys import Seconds
from benchd.config.probe import ProbeConfig
from benchd.config.probe_sections import Slo
from benchd.config.root import AlarmConfig, Config
from benchd.config.target import EnergyConfig, TargetConfig
from benchd.daemon.daemon import Options, run_daemon
from benchd.daemon.reload import ConfigSource
from benchd.daemon.tuning import DaemonTuning
from benchd.history.schema import HISTORY_FILE
from benchd.simulator.engine import Settings, SimulatedEngine
from benchd.simulator.server import application
from benchd.transport.listener import serving

# Blocks of 1 s in place of 15: the alarm's minutes pass in seconds.
ALARM = AlarmConfig(block=Seconds(1), learning=Seconds(20))
TUNING = DaemonTuning(history_step=2, recover_after=8.0)  # shortened to match
# Short answers leave the server idle between requests, which diagnostic requests need.
PROBE = ProbeConfig(rate=5, arrival="steady", output_tokens=8, slo=Slo(ttft=Seconds(0.15)))
HEALTHY_SECONDS, SLOW_SECONDS = 40, 30
SLOWDOWNS: tuple[tuple[str, dict[str, Any]], ...] = (
    ("a new version with slower prefill", {"prefill_ms": 3.0, "version": "2", "restart": True}),
    ("requests from other clients fill its batch slots", {"other_users": 20}),
    ("its GPU's power limit is lowered", {"power_limit_watts": 150.0}),
)

log = logging.getLogger(__name__)


async def run_demo(listen: tuple[str, int], stop: asyncio.Event) -> None:
    engine = SimulatedEngine(Settings(slots=8))
    async with serving(application(engine), "127.0.0.1", 0) as address:
        log.info("this is a demo: the server is simulated, so no figure describes a real server")
        target = TargetConfig(
            url=str(address),
            name="simulator",
            labels={"simulated": "true"},
            energy=EnergyConfig(source=f"{address}/dcgm/metrics", idle_watts=60),
            probes=(PROBE,),
        )
        slowdowns = asyncio.create_task(_slow_down_and_recover(engine))
        try:
            source = ConfigSource(Config(targets=(target,), alarm=ALARM))
            with _temporary_history() as history:
                await run_daemon(source, Options(listen, tuning=TUNING, history=history), stop)
        finally:
            slowdowns.cancel()


@contextlib.contextmanager
def _temporary_history() -> Iterator[Path | None]:
    try:
        folder = tempfile.TemporaryDirectory(prefix="benchd-demo-")
    except OSError:
        log.warning("there is no writable folder for temporary files, so the demo has no charts")
        yield None
        return
    with folder as name:
        yield Path(name, HISTORY_FILE)


async def _slow_down_and_recover(engine: SimulatedEngine) -> None:
    healthy = msgspec.structs.asdict(engine.settings)
    for description, changes in itertools.cycle(SLOWDOWNS):
        await asyncio.sleep(HEALTHY_SECONDS)
        log.info("demo: the simulator slows down: %s", description)
        engine.change(**changes)
        await asyncio.sleep(SLOW_SECONDS)
        log.info("demo: the simulator recovers")
        engine.change(restart="version" in changes, **healthy)
