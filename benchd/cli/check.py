"""`benchd check`."""

import asyncio
from collections.abc import Iterator
from typing import Any

import click
import msgspec

from benchd import aio
from benchd.cli import exit_status, output
from benchd.cli.options import key_flags, output_flag, server_argument, url_or_file
from benchd.config.options import TARGET_SECTIONS
from benchd.core.record import Outcome, Record
from benchd.core.samples import Sample
from benchd.core.signals import judged_signals
from benchd.core.text import plural
from benchd.core.units import format_duration
from benchd.experiment.check import CheckResult, GroupCheck, ProbeCheck, TargetCheck


@click.command(short_help="Check that a server or a configuration works.")
@server_argument("URL|CONFIG")
@click.option("--offline", is_flag=True, help="Only validate the configuration; send nothing.")
@click.option("--deep", is_flag=True, help="Also check that each server behaves as its API says.")
@output_flag("--json", "the findings as JSON")
@key_flags(*TARGET_SECTIONS)
def check(argument: str | None, target: str | None, **flags: Any) -> int:
    """Detect the server at URL, or every target in the file CONFIG, and send one request per probe.

    A target is a server, and a probe is one stream of requests to it. The command says what it
    found, or what to fix. The flags that describe a probe work only with a URL.
    """
    subject = url_or_file(argument, target, or_file="a configuration file")
    echo = output.echo_beside(flags.values())

    def show(result: CheckResult) -> None:
        for group in result.groups:
            echo(_describe_group(group))
        for each in result.targets:
            if each.error:
                click.echo(f"{each.name}: {each.error}", err=True)
            else:
                echo("\n".join(_describe_offline(each) if result.offline else _describe(each)))

    with output.showing_on_error(show):
        result = asyncio.run(aio.check(subject, **flags))
    show(result)
    return exit_status.OK if result.passed else exit_status.SERVER_FAILED


def _describe_group(group: GroupCheck) -> str:
    found = plural(group.targets, "target") if group.targets else "no targets"
    return f"{group.name}: {found}" + (f"; {group.error}" if group.error else "")


def _describe_offline(target: TargetCheck) -> Iterator[str]:
    yield from (f"{target.name}: {note}" for probe in target.probes for note in probe.notes)
    yield f"{target.name}: valid, with {', '.join(probe.name for probe in target.probes)}"


def _describe(target: TargetCheck) -> Iterator[str]:
    server = " ".join(filter(None, (target.backend, target.version)))
    yield f"{target.name}: {server}, serving {target.model}"
    yield from (f"  {probe.name}: {_describe_probe(probe)}" for probe in target.probes)
    yield from (f"  {_describe_sample(sample)}" for sample in target.samples)
    for finding in target.conformance:
        yield f"  {finding.behaviour:<36} {finding.result:<14} {finding.note}".rstrip()


def _describe_probe(probe: ProbeCheck) -> str:
    if probe.record is None:
        return "; ".join(probe.notes)
    if probe.record.outcome is not Outcome.OK:
        return f"{probe.record.outcome}: {probe.record.error}"
    return "; ".join([_describe_success(probe.record), *probe.notes])


def _describe_success(record: Record) -> str:
    parts = ["ok" if record.good else "ok, but outside its SLO"]
    for signal in judged_signals(record.stream):
        if (seconds := signal.read(record)) is not None:
            parts.append(f"{signal.noun} {format_duration(seconds)}")
    if record.input_tokens is not None:
        parts.append(f"{plural(record.input_tokens, 'token')} in")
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
