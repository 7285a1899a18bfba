"""`benchd simulate`."""

import asyncio
import logging
import typing
from typing import Any

import click
import msgspec

from benchd.cli import process
from benchd.cli.options import ADDRESS
from benchd.core.errors import UserError
from benchd.simulator.engine import Fault, Flaw, Settings, SimulatedEngine

log = logging.getLogger(__name__)
_usual = Settings()


@click.command(context_settings={"show_default": True})
@click.option("--listen", type=ADDRESS, default="127.0.0.1:8000")
@click.option("--slots", default=_usual.slots, help="Requests served at once.")
@click.option("--max-queue", default=_usual.max_queue, help="Past this many waiting, 503.")
@click.option("--base-ms", default=_usual.base_ms, help="Before any first token.")
@click.option("--prefill-ms", default=_usual.prefill_ms, help="For each uncached prompt token.")
@click.option("--decode-ms", default=_usual.decode_ms, help="Between output tokens.")
@click.option("--noise", default=_usual.noise, help="Spread of a request's speed.")
@click.option("--cache-tokens", default=_usual.cache_tokens, help="Size of the prefix cache.")
@click.option("--network-ms", default=_usual.network_ms, help="Before it sees a request.")
@click.option("--other-users", default=_usual.other_users, help="Load of its own.")
@click.option("--kv-cache-tokens", default=_usual.kv_cache_tokens, help="Past it, preemptions.")
@click.option("--power-limit-watts", default=_usual.power_limit_watts, help="Lower is slower.")
@click.option("--thermal-speed", default=_usual.thermal_speed, help="Under 1, it is throttled.")
@click.option("--fault", type=click.Choice(typing.get_args(Fault)), default=_usual.fault)
@click.option("--fault-rate", default=_usual.fault_rate, help="Share of requests with the fault.")
@click.option("--flaw", type=click.Choice(typing.get_args(Flaw)), default=_usual.flaw)
def simulate(listen: tuple[str, int], **flags: Any) -> None:
    """Serve a simulated model. POST JSON to /simulator to change a setting while it runs."""
    from benchd.simulator.server import application
    from benchd.transport.listener import serving

    try:
        settings = msgspec.convert(flags, Settings)
    except msgspec.ValidationError as error:
        problem, _, key = str(error).partition(" - at `$.")
        raise UserError(f"--{key.strip('`').replace('_', '-')}: {problem}") from None

    async def serve(stop: asyncio.Event) -> None:
        async with serving(application(SimulatedEngine(settings)), *listen) as address:
            log.info("a simulated server is at %s", address)
            await stop.wait()

    process.run(serve)
