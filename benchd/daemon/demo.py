"""The daemon against the simulator, which slows down now and then."""

import asyncio
import logging

from benchd.config.schema import Config, EnergyConfig, ProbeConfig, Seconds, Slo, TargetConfig
from benchd.daemon.daemon import run_daemon
from benchd.serving import serving
from benchd.simulator.engine import Engine, Settings
from benchd.simulator.server import application

HEALTHY_SECONDS, SLOW_SECONDS, SLOWDOWN = 40, 30, 3

log = logging.getLogger(__name__)


async def run_demo(listen: tuple[str, int], stop: asyncio.Event) -> None:
    engine = Engine(Settings(slots=8))
    async with serving(application(engine), "127.0.0.1", 0) as address:
        log.info("this is a demo: the server is simulated, so no figure describes a real one")
        probe = ProbeConfig(rate=4, arrival="steady", slo=Slo(ttft=Seconds(0.15)))
        target = TargetConfig(
            url=str(address),
            name="simulator",
            labels={"simulated": "true"},
            energy=EnergyConfig(source=f"{address}/dcgm/metrics"),
            probes=(probe,),
        )
        story = asyncio.create_task(_slow_down_and_recover(engine))
        try:
            await run_daemon(Config(targets=(target,)), listen, None, stop)
        finally:
            story.cancel()


async def _slow_down_and_recover(engine: Engine) -> None:
    healthy = engine.settings
    while True:
        await asyncio.sleep(HEALTHY_SECONDS)
        log.info("demo: the simulator's prefill becomes %d times slower", SLOWDOWN)
        engine.change(prefill_ms=healthy.prefill_ms * SLOWDOWN)
        await asyncio.sleep(SLOW_SECONDS)
        log.info("demo: the simulator recovers")
        engine.change(prefill_ms=healthy.prefill_ms)
