"""`benchd check`."""

import asyncio
from collections.abc import Iterator
from typing import Any

import click
import msgspec
from msgspec.structs import replace

from benchd import aio
from benchd.cli import exit_status, output
from benchd.cli.notify import notify_flags, receivers_from
from benchd.cli.options import key_flags, server_argument, url_or_file
from benchd.cli.path_flags import output_flag
from benchd.config.notify import ReceiverConfig
from benchd.config.options import TARGET_SECTIONS, config_path
from benchd.config.yaml_reader import load_config
from benchd.core.errors import UserError
from benchd.core.files import check_writable
from benchd.core.record import Outcome, Record
from benchd.core.samples import Sample
from benchd.core.signals import judged_signals
from benchd.core.text import plural
from benchd.core.units import format_duration
from benchd.experiment.check import (
    CheckResult,
    GroupCheck,
    ReceiverCheck,
    TargetCheck,
    send_test_messages,
)
from benchd.results.result_files import write_json


@click.command(short_help="Check that a server or a configuration works.")
@server_argument("URL|CONFIG")
@click.option("--offline", is_flag=True, help="Only validate the configuration; send nothing.")
@click.option("--deep", is_flag=True, help="Also check that each server behaves as its API says.")
@click.option(
    "--test-notify",
    is_flag=True,
    help="Also send a test message to each receiver in the file's `notify`. --notify implies it.",
)
@output_flag("--json", "the findings as JSON")
@notify_flags
@key_flags(*TARGET_SECTIONS)
def check(argument: str | None, target: str | None, test_notify: bool, **flags: Any) -> int:
    """Detect the server at URL, or every target in the file CONFIG, and send one request per probe.

    A target is a server, and a probe is one stream of requests to it. The command says what it
    found, or what to fix. The flags that describe a probe work only with a URL.
    """
    subject = url_or_file(argument, target, or_file="a configuration file")
    receivers = _receivers_to_test(subject, flags, test_notify)
    echo = output.echo_beside(flags.values())

    def show(result: CheckResult) -> None:
        for group in result.groups:
            echo(_describe_group(group))
        for each in result.targets:
            if each.error:
                click.echo(f"{each.name}: {each.error}", err=True)
            else:
                echo("\n".join(_describe_offline(each) if result.offline else _describe(each)))
        for receiver in result.receivers:
            echo(_describe_receiver(receiver))

    if receivers:
        result = asyncio.run(_check_and_notify(subject, receivers, flags | {"json": None}))
        show(result)
        write_json(flags["json"], result)
    else:
        with output.showing_on_error(show):
            result = asyncio.run(aio.check(subject, **flags))
        show(result)
    return exit_status.OK if result.passed else exit_status.SERVER_FAILED


def _receivers_to_test(
    subject: str, flags: dict[str, Any], test_notify: bool
) -> tuple[ReceiverConfig, ...]:
    """A file's receivers are tested only on request, since a test message may page someone."""
    receivers, path = receivers_from(flags, subject), config_path(subject)
    if not (receivers or test_notify):
        return ()
    if flags["offline"]:
        raise UserError("--offline sends nothing, so it cannot send a test message")
    if not (receivers := load_config(path).notify if path else receivers):
        raise UserError("--test-notify needs --notify, or a file that has `notify`")
    check_writable([flags["json"]], read=[path])
    return receivers


async def _check_and_notify(
    subject: str, receivers: tuple[ReceiverConfig, ...], flags: dict[str, Any]
) -> CheckResult:
    result = await aio.check(subject, **flags)
    tested = await send_test_messages(receivers)
    return replace(result, receivers=tested, passed=result.passed and all(r.sent for r in tested))


def _describe_receiver(receiver: ReceiverCheck) -> str:
    outcome = "accepted a test message" if receiver.sent else "valid; --test-notify tries it"
    if receiver.error:
        outcome = f"the test message failed: {receiver.error}"
    return f"receiver {receiver.name} ({receiver.format}): {outcome}"


def _describe_group(group: GroupCheck) -> str:
    found = plural(group.targets, "target") if group.targets else "no targets"
    return f"{group.name}: {found}" + (f"; {group.error}" if group.error else "")


def _describe_offline(target: TargetCheck) -> Iterator[str]:
    for probe in target.probes:
        yield from (f"{target.name}: {note}" for note in (probe.reading, *probe.notes) if note)
    yield f"{target.name}: valid, with {', '.join(probe.name for probe in target.probes)}"


def _describe(target: TargetCheck) -> Iterator[str]:
    server = " ".join(filter(None, (target.backend, target.version)))
    yield f"{target.name}: {server}, serving {target.model}"
    for probe in target.probes:
        yield f"  {probe.name}: {_describe_request(probe.record, probe.notes)}"
        if probe.second_turn and probe.second_turn.outcome is not Outcome.CANCELLED:
            yield f"    second turn: {_describe_request(probe.second_turn, [])}"
        if probe.reading:
            yield f"    {probe.reading}"
    if apis := _describe_apis(target):
        yield f"  APIs: {apis}"
    yield from (f"  {_describe_sample(sample)}" for sample in target.samples)
    for finding in target.conformance:
        yield f"  {finding.behaviour:<36} {finding.result:<14} {finding.note}".rstrip()


def _describe_apis(target: TargetCheck) -> str:
    openings = {
        "answers": "answers",
        "endpoint exists": "has endpoints, not tried with this model, for",
        "unknown": "could not tell for",
    }
    if set(target.apis.values()) <= {"unknown"}:
        return ""
    parts = []
    for support, opening in openings.items():
        if names := [api for api, found in target.apis.items() if found == support]:
            parts.append(f"{opening} {', '.join(names)}")
    return "; ".join(parts)


def _describe_request(record: Record | None, notes: list[str]) -> str:
    if record is None:
        return "; ".join(notes)
    if record.outcome is not Outcome.OK:
        return "; ".join([f"{record.outcome}: {record.error}", *notes])
    return "; ".join([_describe_success(record), *notes])


def _describe_success(record: Record) -> str:
    verdict = "ok, but not good" if record.incomplete else "ok, but outside its SLO"
    parts = ["ok" if record.good else verdict]
    for signal in judged_signals(record.stream):
        if (seconds := signal.read(record)) is not None:
            parts.append(f"{signal.noun} {format_duration(seconds)}")
    if record.inputs:
        parts.append(plural(record.inputs, "text"))
    if record.input_tokens is not None:
        cached = (
            f" ({record.cached_tokens:,} cached)" if record.turn and record.cached_tokens else ""
        )
        parts.append(f"{plural(record.input_tokens, 'token')} in{cached}")
    if record.output_tokens:
        unit = "chunk" if record.token_source == "chunks" else "token"
        parts.append(f"{plural(record.output_tokens, unit)} out")
    return ", ".join(parts)


def _describe_sample(sample: Sample) -> str:
    source = "energy" if sample.source == "energy" else "server metrics"
    if sample.error:
        return f"{source}: cannot be read from {sample.error}"
    if sample.unavailable:
        return f"{source}: none found at {sample.unavailable}"
    if sample.server:
        figures = msgspec.to_builtins(sample.server).keys() - {"started_at", "first_tokens"}
        return f"{source}: {', '.join(sorted(figures))}"
    gpus = [g.uuid + (f" at {g.power_watts:.0f} W" if g.power_watts else "") for g in sample.gpus]
    return f"{source}: {', '.join(gpus)}"
