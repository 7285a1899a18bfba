"""One run in full, for the terminal."""

from collections.abc import Iterator

from benchd.core.runs import Energy
from benchd.core.text import plural
from benchd.core.units import format_number, format_percent, format_seconds
from benchd.results.report.facts import (
    cached_share,
    conversation_endings,
    latencies_of,
    lengths_of,
    load_of,
    name_server,
)
from benchd.results.report.formats import Table, as_text
from benchd.results.report.notes import notes_on
from benchd.results.schema import Latency, Run


def describe(run: Run) -> str:
    totals = dict(_totals(run))
    width = max(map(len, totals))
    columns = Latency.__struct_fields__
    rows = [
        [name, *(format_seconds(getattr(found, c, None)) for c in columns)]
        for name, (_, found) in latencies_of(run).items()
    ]
    workers = f", from {run.workers} workers" if run.workers > 1 else ""
    lasted = format_seconds(run.elapsed_seconds)
    return "\n".join(
        [
            f"{run.model} on {name_server(run)} at {run.url}",
            f"{load_of(run)}, {lengths_of(run)}, for {lasted}{workers}\n",
            *(f"{name:{width}}  {text}" for name, text in totals.items()),
            "",
            as_text(Table(["", *columns], rows, notes_on(run))),
        ]
    )


def _totals(run: Run) -> Iterator[tuple[str, str]]:
    counts = [f"{n:,} {outcome}" for outcome, n in run.requests.items() if n]
    counts += [f"{n:,} skipped ({reason})" for reason, n in run.skipped.items() if n]
    rates = {
        "requests/s": run.requests_per_second,
        "inputs/s": run.inputs_per_second,
        "input tokens/s": run.input_tokens_per_second,
        "output tokens/s": run.output_tokens_per_second,
    }
    yield "Requests", ", ".join(counts)
    if run.converses:
        yield "Conversations", conversation_endings(run)
    yield (
        "Throughput",
        ", ".join(f"{format_number(n)} {unit}" for unit, n in rates.items() if n) or "0",
    )
    if cached := cached_share(run):
        yield "Cached input", cached
    yield "Good fraction", format_percent(run.good_fraction)
    if run.energy and run.energy.joules is not None:
        yield from _energy(run.energy)


def _energy(energy: Energy) -> Iterator[tuple[str, str]]:
    gpus = plural(len(energy.gpus), "GPU")
    idle = "" if energy.idle_watts is None else f" ({energy.idle_watts:.0f} W when idle)"
    yield "Energy", f"{energy.joules:,.0f} J, {energy.mean_watts:.0f} W{idle} on {gpus}"
    for unit, gross, net in (
        ("output token", energy.joules_per_output_token, energy.joules_per_output_token_above_idle),
        ("input token", energy.joules_per_input_token, energy.joules_per_input_token_above_idle),
        ("request", energy.joules_per_request, energy.joules_per_request_above_idle),
    ):
        if gross is not None:
            yield (
                f"  per {unit}",
                f"{format_number(gross)} J"
                + ("" if net is None else f", {format_number(net)} J above idle"),
            )
