"""`benchd check`."""

import asyncio
from typing import Any

import click
import msgspec

from benchd.cli.exit_status import FINE, SERVER_FAILED
from benchd.cli.options import config_of, target_flags
from benchd.core.errors import UserError
from benchd.core.record import Outcome, Record
from benchd.core.samples import Sample
from benchd.core.units import format_duration
from benchd.discovery.group import Group
from benchd.experiment import check as checking
from benchd.scrape.endpoints import scrape_endpoints
from benchd.transport.credentials import endpoint_of
from benchd.workload.source import RequestSource, with_trace_timing


@click.command()
@click.argument("config", required=False)
@click.option("--target", metavar="URL", help="One server, in place of a configuration file.")
@click.option("--offline", is_flag=True, help="Only validate; send nothing.")
@click.option("--deep", is_flag=True, help="Also try how each server behaves.")
@target_flags
def check(config: str | None, target: str | None, offline: bool, deep: bool, **flags: Any) -> int:
    """Validate a configuration and send one request a probe."""
    if offline and deep:
        raise UserError("--deep cannot be set together with --offline")
    loaded = config_of(config, target, flags)
    if offline:
        examples = {f"the group {each.group}": each.example() for each in loaded.discovery}
        for name, each in ({each.name: each for each in loaded.targets} | examples).items():
            scrape_endpoints(each, endpoint_of(each))
            for note in (
                note
                for probe in each.probes
                for note in RequestSource(with_trace_timing(probe)).notes
            ):
                click.echo(f"{name}: {note}")
            click.echo(f"{name}: valid, with {', '.join(p.name for p in each.probes)}")
        return FINE
    status, targets = FINE, list(loaded.targets)
    for group in map(Group, loaded.discovery):
        asyncio.run(group.look())
        targets += (found := group.targets())
        trouble = f"; {group.problem}" if group.problem else ""
        click.echo(
            f"{group.config.group}: {len(found) or 'no'} target{'s' * (len(found) != 1)}{trouble}"
        )
        status = status if found and not trouble else SERVER_FAILED
    for checked, records, caveats, samples, findings in asyncio.run(checking.check(targets, deep)):
        name = checked.config.name
        if checked.problem:
            click.echo(f"{name}: {checked.endpoint.printable(checked.problem.message)}", err=True)
        elif seen := checked.server_event():
            server = f"{seen.backend} {seen.version}".strip()
            click.echo(f"{name}: {server}, serving {seen.model}")
        for record in records:
            more = caveats[record.probe] if record.outcome is Outcome.OK else []
            click.echo("; ".join([f"  {record.probe}: {_describe(record)}", *more]))
        for sample in samples:
            click.echo(f"  {_describe_sample(sample)}")
            status = SERVER_FAILED if sample.error else status
        for finding in findings:
            click.echo(f"  {finding.behaviour:<36} {finding.result:<14} {finding.note}".rstrip())
            status = SERVER_FAILED if finding.result == "FAIL" else status
        if sum(record.outcome is Outcome.OK for record in records) < len(checked.config.probes):
            status = SERVER_FAILED
    return status


def _describe(record: Record) -> str:
    if record.outcome is not Outcome.OK:
        return f"{record.outcome}: {record.error}"
    times = {"TTFT": record.ttft_seconds, "TPOT": record.tpot_seconds}
    times = times if record.stream else {"duration": record.duration_seconds}
    parts = ["ok" if record.good else "ok, but outside its SLO"]
    parts += [f"{name} {format_duration(t)}" for name, t in times.items() if t is not None]
    if record.input_tokens is not None:
        parts.append(f"{record.input_tokens} tokens in")
    unit = "chunks" if record.token_source == "chunks" else "tokens"
    return ", ".join(
        parts + ([f"{record.output_tokens} {unit} out"] if record.output_tokens else [])
    )


def _describe_sample(sample: Sample) -> str:
    what = "energy" if sample.source == "energy" else "its own metrics"
    if sample.error:
        return f"{what}: cannot be read from {sample.error}"
    if sample.server:
        figures = msgspec.to_builtins(sample.server).keys() - {"started_at", "first_tokens"}
        return f"{what}: {', '.join(sorted(figures))}"
    drawn = ((gpu.uuid, gpu.power_watts) for gpu in sample.gpus)
    return f"{what}: " + ", ".join(uuid + (f" at {w:.0f} W" if w else "") for uuid, w in drawn)
