"""The commands that talk to a running daemon."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click
import msgspec

from benchd.cli import status
from benchd.cli.options import ADDRESS, state_dir_flag
from benchd.config.units import format_duration
from benchd.daemon.state import StateFolder
from benchd.record import UserError
from benchd.text import printable
from benchd.wire.endpoint import Address, Endpoint
from benchd.wire.failure import Failure
from benchd.wire.http import HttpClient

F = TypeVar("F", bound=Callable[..., Any])
Listen = tuple[str, int] | None


def _daemon_flags(command: F) -> F:
    about = "Where the daemon listens. Default: as its state folder says."
    return state_dir_flag(click.option("--listen", type=ADDRESS, help=about)(command))


@click.group()
def baseline() -> None:
    """Show or accept a running daemon's baselines."""


@baseline.command()
@_daemon_flags
def show(state_dir: Path, listen: Listen) -> int:
    """Each probe's baseline, and where it stands against it."""
    for probe in _ask(state_dir, listen, "/api/status")["probes"]:
        click.echo(printable(f"{probe['target']}/{probe['probe']}: {probe['state']}"))
        for signal, own in probe["signals"].items():
            click.echo(f"  {printable(_describe(signal, own))}")
    return status.FINE


@baseline.command()
@click.argument("target", required=False)
@click.argument("probe", required=False)
@_daemon_flags
def accept(target: str | None, probe: str | None, state_dir: Path, listen: Listen) -> int:
    """Take today's latency as normal: for a probe, a target, or else all that are in alarm."""
    answer = _ask(state_dir, listen, "/api/baseline/accept", {"target": target, "probe": probe})
    for name in answer["accepted"]:
        click.echo(printable(f"{name}: its latency now is its baseline"))
    if not answer["accepted"]:
        click.echo("Nothing to accept: " + ("it is still learning" if target else "no alarm is up"))
    return status.FINE


def _describe(signal: str, own: dict[str, Any]) -> str:
    if own["learning"]:
        return f"{signal.upper()}: learning, {own['learned']:.0%} done"
    text = f"{signal.upper()}: baseline {format_duration(own['baseline_seconds'])}"
    if own["alarm"]:
        return f"{text}. {own['alarm']['summary']}"
    if own["blind"]:
        return f"{text}; no recent request could be judged"
    now = f", now ×{own['ratio']:.2f}" if own["ratio"] else ""
    return f"{text}{now}; a lasting ×{own['threshold_ratio']:.2f} would be caught"


def _ask(state_dir: Path, listen: Listen, path: str, order: object = None) -> Any:
    folder = StateFolder(state_dir)
    address = Address("http", *listen or folder.address())
    headers = {} if order is None else {"Authorization": f"Bearer {folder.read_token()}"}
    body = None if order is None else msgspec.json.encode(order)
    client = HttpClient(Endpoint(address, headers=headers))
    try:
        page = asyncio.run(asyncio.wait_for(client.fetch(path, body, limit=64 << 20), 10))
        answer = msgspec.json.decode(page.body, type=dict[str, Any])
    except (Failure, TimeoutError, msgspec.DecodeError):
        raise UserError(f"no benchd answers at {address}; check --state-dir or --listen") from None
    if page.status != 200:
        raise UserError(printable(str(answer.get("error"))))
    return answer
