"""The admin commands, which call the HTTP API of a running daemon."""

import asyncio
import ssl
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click
import msgspec

from benchd.cli import exit_status
from benchd.cli.options import ADDRESS, DURATION
from benchd.cli.path_flags import state_dir_flag
from benchd.config.url import Address
from benchd.core.errors import UserError
from benchd.core.signals import ALARM_SIGNALS
from benchd.core.text import printable
from benchd.core.units import format_duration
from benchd.daemon.pauses import DEFAULT_PAUSE, describe_pause
from benchd.daemon.state import StateDirectory
from benchd.transport.endpoint import Endpoint, TlsCredentials
from benchd.transport.failure import Failure
from benchd.transport.http import HttpClient, WholeReply

TIMEOUT = 60.0  # seconds
MAX_RESPONSE_BYTES = 64 << 20

F = TypeVar("F", bound=Callable[..., Any])
Listen = tuple[str, int] | None


def _daemon_flags(command: F) -> F:
    listen = click.option(
        "--listen",
        type=ADDRESS,
        help="The daemon's address. Default: the address that it wrote to its state directory.",
    )
    return state_dir_flag(listen(command))


def _scope_arguments(command: F) -> F:
    target = click.argument("target", required=False)
    probe = click.argument("probe", required=False)
    return target(probe(_daemon_flags(command)))


@click.command()
@_scope_arguments
@click.option(
    "--for",
    "seconds",
    type=DURATION,
    default=DEFAULT_PAUSE,
    help="How long the pause lasts, such as 30m or 2h. Default: 1h. Maximum: 30d.",
)
def pause(
    target: str | None, probe: str | None, state_dir: Path, listen: Listen, seconds: float
) -> int:
    """Pause a running daemon's requests.

    TARGET is the name of a target or a group, and PROBE is the name of one of its probes. With
    neither, every probe is paused. A pause survives a restart of the daemon.
    """
    body = {"target": target, "probe": probe, "seconds": seconds}
    _show_pauses(_call_daemon(state_dir, listen, "/api/pause", body)["paused"])
    return exit_status.OK


@click.command()
@_scope_arguments
def resume(target: str | None, probe: str | None, state_dir: Path, listen: Listen) -> int:
    """End a pause before it expires.

    TARGET is the name of a target or a group, and PROBE is the name of one of its probes. With
    neither, every pause ends. A probe that is outside its active hours stays paused.
    """
    body = {"target": target, "probe": probe}
    pauses = _call_daemon(state_dir, listen, "/api/resume", body)["paused"]
    _show_pauses(pauses)
    if any(each and each["until"] for each in pauses.values()):
        raise UserError(
            "a wider pause still holds; resume the target or group that was paused, "
            "or end every pause with `benchd resume`"
        )
    return exit_status.OK


def _show_pauses(pauses: dict[str, Any]) -> None:
    for name, each in pauses.items():
        state = describe_pause(each["until"]) if each else "resumed"
        click.echo(printable(f"{name}: {state}"))
    if not pauses:
        click.echo("No target matches now. This applies to matching targets that appear later.")


@click.command()
@_daemon_flags
def reload(state_dir: Path, listen: Listen) -> int:
    """Make a running daemon reload its configuration and secrets.

    If the new configuration has an error, the daemon keeps running the previous one, and this
    command prints the error.
    """
    _call_daemon(state_dir, listen, "/-/reload", {})
    click.echo("Reloaded.")
    return exit_status.OK


@click.group()
def baseline() -> None:
    """Show or accept a running daemon's latency baselines.

    A baseline is the normal latency that the daemon has learned for a probe. The daemon raises an
    alarm when latency stays well above the baseline.
    """


@baseline.command()
@_daemon_flags
def show(state_dir: Path, listen: Listen) -> int:
    """Show each probe's state, baselines and current latency.

    TTFT is time to first token, and TPOT is time per output token.
    """
    report = _call_daemon(state_dir, listen, "/api/status")
    warnings = [f"group {name} has no targets" for name in report["empty_groups"]]
    for warning in (*warnings, *report["problems"]):
        click.echo(f"Warning: {printable(warning)}", err=True)
    for probe in report["probes"]:
        click.echo(printable(f"{probe['target']}/{probe['probe']}: {probe['state']}"))
        if probe["state"] not in ("ok", "learning", "regressed"):  # the signals explain these
            click.echo(f"  {printable(probe['reason'])}")
        for name, signal in ALARM_SIGNALS.items():
            if status := probe["signals"].get(name):
                describe = _describe_cache if name == "uncached" else _describe_signal
                click.echo(f"  {signal.label}: {printable(describe(status))}")
    return exit_status.OK


@baseline.command()
@_scope_arguments
def accept(target: str | None, probe: str | None, state_dir: Path, listen: Listen) -> int:
    """Make the current latency the new baseline, and clear the alarm.

    TARGET is the name of a target or a group, and PROBE is the name of one of its probes. With
    neither, this applies to every probe that has an active alarm.
    """
    body = {"target": target, "probe": probe}
    answer = _call_daemon(state_dir, listen, "/api/baseline/accept", body)
    accepted, failing = answer["accepted"], answer["failing"]
    for name in accepted:
        click.echo(printable(f"{name}: the current latency is now the baseline"))
    for name in failing:
        click.echo(printable(f"{name}: not accepted, because its last request failed"))
    if failing:
        return exit_status.SERVER_FAILED
    if not accepted:
        reason = "no matching probe has a baseline yet" if target else "no alarm is active"
        click.echo(f"Nothing to accept: {reason}.")
    return exit_status.OK


def _describe_cache(status: dict[str, Any]) -> str:
    if alarm := status["alarm"]:
        return f"×{alarm['ratio']:.2f} its baseline: the prefix cache is cold [{alarm['severity']}]"
    if status["learning"]:
        return f"learning the baseline, {status['learned']:.0%} done"
    now = f"now ×{status['ratio']:.2f} its baseline; " if status["ratio"] else ""
    return f"{now}alarm if it stays above ×{status['threshold_ratio']:.2f}"


def _describe_signal(status: dict[str, Any]) -> str:
    baseline_seconds = status["baseline_seconds"]

    def scaled(ratio: float) -> str:
        return f"{format_duration(baseline_seconds * ratio)} (×{ratio:.2f})"

    if status["learning"]:
        text = f"learning the baseline, {status['learned']:.0%} done"
    else:
        text = f"baseline {format_duration(baseline_seconds)}"
    if status["blind"]:
        text += "; not measured now, because recent requests failed, were late or gave no value"
    if alarm := status["alarm"]:
        return f"{text}. {alarm['summary']} [{alarm['severity']}]"
    if status["learning"] or status["blind"]:
        return text
    if status["ratio"]:
        text += f", now {scaled(status['ratio'])}"
    if status["usual_ratio"]:
        text += f"; up to {scaled(status['usual_ratio'])} is usual at this time of day"
    return f"{text}; alarm if it stays above {scaled(status['threshold_ratio'])}"


def _call_daemon(state_dir: Path, listen: Listen, path: str, body: object = None) -> Any:
    """Sends a POST if there is a body, and otherwise a GET. Returns the JSON of the response."""
    endpoint = _daemon_endpoint(state_dir, listen, needs_token=body is not None)
    encoded = None if body is None else msgspec.json.encode(body)

    async def fetch() -> WholeReply:
        async with asyncio.timeout(TIMEOUT):
            return await HttpClient(endpoint).fetch(path, encoded, limit=MAX_RESPONSE_BYTES)

    try:
        response = asyncio.run(fetch())
        answer = msgspec.json.decode(response.body, type=dict[str, Any])
    except (Failure, TimeoutError, msgspec.DecodeError) as error:
        reason = f" ({printable(str(error))})" if "certificate" in str(error) else ""
        raise UserError(
            f"no benchd answers at {endpoint.address}{reason}; "
            "check that the daemon is running, and check --state-dir or --listen"
        ) from None
    if response.status != 200:
        raise UserError(printable(str(answer.get("error"))))
    if problem := answer.get("not_stored"):
        warning = f"a restart would undo this change, because the daemon {printable(problem)}"
        click.echo(f"Warning: {warning}", err=True)
    return answer


def _daemon_endpoint(state_dir: Path, listen: Listen, needs_token: bool) -> Endpoint:
    folder = StateDirectory(state_dir)
    published = folder.read_address()
    if listen:
        host, port = listen[0] or "127.0.0.1", listen[1]
    elif published:
        host, port = published.host, published.port
    else:  # a guess could send the token to some other program
        raise UserError(
            f"no daemon has used the state directory {state_dir}; "
            "run this command as the daemon's user, and with the daemon's --state-dir"
        )
    headers = {}
    try:
        headers["Authorization"] = f"Bearer {folder.read_token()}"
    except UserError:
        if needs_token:  # reading needs no token, unless the daemon has a password
            raise
    certificate = published.certificate if published else None
    address = Address("https" if certificate else "http", host, port)
    return Endpoint(address, _trusting(certificate), headers)


def _trusting(certificate: str | None) -> TlsCredentials | None:
    """Trusts that one certificate, whoever signed it and whatever name it is for."""
    if certificate is None:
        return None
    context = ssl.create_default_context(cadata=certificate)
    context.check_hostname = False
    context.verify_flags = ssl.VERIFY_X509_PARTIAL_CHAIN
    return TlsCredentials(context, "localhost", None, None, None)
