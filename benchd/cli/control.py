"""The commands that talk to a running daemon."""

import asyncio
import contextlib
import ssl
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click
import msgspec

from benchd.cli import exit_status
from benchd.cli.options import ADDRESS, DURATION, state_dir_flag
from benchd.config.url import Address
from benchd.core.errors import UserError
from benchd.core.text import printable
from benchd.core.units import format_duration
from benchd.daemon.pauses import DEFAULT_PAUSE, pause_words
from benchd.daemon.state import ListenAddress, StateFolder
from benchd.transport.endpoint import Endpoint, TlsCredentials
from benchd.transport.failure import Failure
from benchd.transport.http import HttpClient, WholeReply

TIMEOUT = 60.0

F = TypeVar("F", bound=Callable[..., Any])
Listen = tuple[str, int] | None


def _daemon_flags(command: F) -> F:
    about = "Where the daemon listens. Default: as its state folder says."
    return state_dir_flag(click.option("--listen", type=ADDRESS, help=about)(command))


def _order_flags(command: F) -> F:
    probe, target = (click.argument(name, required=False) for name in ("probe", "target"))
    return target(probe(_daemon_flags(command)))


@click.command()
@_order_flags
@click.option(
    "--for", "seconds", type=DURATION, default=DEFAULT_PAUSE, help="How long. Default: 1h."
)
def pause(
    target: str | None, probe: str | None, state_dir: Path, listen: Listen, seconds: float
) -> int:
    """Stop a daemon's load for a while: on a probe, a target or group, or else on all."""
    order = {"target": target, "probe": probe, "seconds": seconds}
    return _show_pauses(_ask(state_dir, listen, "/api/pause", order))


@click.command()
@_order_flags
def resume(target: str | None, probe: str | None, state_dir: Path, listen: Listen) -> int:
    """End a pause early."""
    answer = _ask(state_dir, listen, "/api/resume", {"target": target, "probe": probe})
    _show_pauses(answer)
    if any(rest and rest["until"] for rest in answer["paused"].values()):
        raise UserError("a wider pause still holds; end that one, or all with `benchd resume`")
    return exit_status.OK


def _show_pauses(answer: dict[str, Any]) -> int:
    for name, rest in answer["paused"].items():
        state = f"paused {pause_words(rest['until'])}" if rest else "running"
        click.echo(printable(f"{name}: {state}"))
    if not answer["paused"]:
        click.echo("It has no such target just now; this holds for those that it finds.")
    return exit_status.OK


@click.command()
@_daemon_flags
def reload(state_dir: Path, listen: Listen) -> int:
    """Have a daemon read its configuration and secrets again now."""
    _ask(state_dir, listen, "/-/reload", {})
    click.echo("Reloaded.")
    return exit_status.OK


@click.group()
def baseline() -> None:
    """Show or accept a running daemon's baselines."""


@baseline.command()
@_daemon_flags
def show(state_dir: Path, listen: Listen) -> int:
    """Each probe's baseline, and where it stands against it."""
    report = _ask(state_dir, listen, "/api/status")
    for problem in (
        *(f"{name} has no targets" for name in report["empty_groups"]),
        *report["problems"],
    ):
        click.echo(f"Warning: {printable(problem)}", err=True)
    for probe in report["probes"]:
        click.echo(printable(f"{probe['target']}/{probe['probe']}: {probe['state']}"))
        for signal, own in probe["signals"].items():
            click.echo(f"  {printable(_describe(signal, own))}")
    return exit_status.OK


@baseline.command()
@_order_flags
def accept(target: str | None, probe: str | None, state_dir: Path, listen: Listen) -> int:
    """Take today's latency as normal: for a probe, a target, a group, or else all in alarm."""
    answer = _ask(state_dir, listen, "/api/baseline/accept", {"target": target, "probe": probe})
    for name in answer["accepted"]:
        click.echo(printable(f"{name}: its latency now is its baseline"))
    if not answer["accepted"]:
        click.echo("Nothing to accept: " + ("it is still learning" if target else "no alarm is up"))
    return exit_status.OK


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
    folder, headers = StateFolder(state_dir), {}
    if (door := folder.door()) is None:  # a guess could send its token to some other program
        if listen is None:
            raise UserError(
                f"no daemon has used {state_dir}; run this as its user, with its --state-dir"
            )
        door = ListenAddress(*listen)
    address = Address("https" if door.certificate else "http", *listen or (door.host, door.port))
    # Reading needs no token unless the daemon has a password.
    with contextlib.suppress(UserError) if order is None else contextlib.nullcontext():
        headers["Authorization"] = f"Bearer {folder.read_token()}"
    body = None if order is None else msgspec.json.encode(order)
    client = HttpClient(Endpoint(address, _trusting(door.certificate), headers))

    async def fetch() -> WholeReply:
        async with asyncio.timeout(TIMEOUT):
            return await client.fetch(path, body, limit=64 << 20)

    try:
        page = asyncio.run(fetch())
        answer = msgspec.json.decode(page.body, type=dict[str, Any])
    except (Failure, TimeoutError, msgspec.DecodeError) as error:
        why = f" ({printable(str(error))})" if "certificate" in str(error) else ""
        raise UserError(
            f"no benchd answers at {address}{why}; check --state-dir or --listen"
        ) from None
    if page.status != 200:
        raise UserError(printable(str(answer.get("error"))))
    if problem := answer.get("not_stored"):
        click.echo(f"Warning: a restart would undo this; it {printable(problem)}", err=True)
    return answer


def _trusting(certificate: str | None) -> TlsCredentials | None:
    """That one certificate, whoever signed it and whatever name it is for."""
    if certificate is None:
        return None
    context = ssl.create_default_context(cadata=certificate)
    context.check_hostname, context.verify_flags = False, ssl.VERIFY_X509_PARTIAL_CHAIN
    return TlsCredentials(context, "localhost", None, None, None)
