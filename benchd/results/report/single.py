"""One run in full, for the terminal."""

from collections.abc import Iterator

from benchd.config.probe import describe_load
from benchd.core.runs import Energy
from benchd.core.units import duration, number, percent
from benchd.results.report.formats import Table, as_text
from benchd.results.report.notes import notes_on
from benchd.results.schema import Latency, Run


def describe(run: Run) -> str:
    server = " ".join(filter(None, (run.backend, run.server_version)))
    totals = dict(_totals(run))
    width = max(map(len, totals))
    latencies = {
        "TTFT": run.ttft_seconds,
        "TPOT": run.tpot_seconds,
        "Duration": run.duration_seconds,
        "Connect": run.connect_seconds,
    }
    columns = Latency.__struct_fields__
    rows = [
        [name, *(duration(getattr(found, c, None)) for c in columns)]
        for name, found in latencies.items()
    ]
    return "\n".join(
        [
            f"{run.model} on {server} at {run.url}",
            f"{_load(run)}, for {duration(run.elapsed_seconds)}\n",
            *(f"{name:{width}}  {text}" for name, text in totals.items()),
            "",
            as_text(Table(["", *columns], rows, notes_on(run))),
        ]
    )


def _load(run: Run) -> str:
    settings = run.settings
    if "speed" in settings:
        load = f"its own times ×{settings['speed']:g}"
    elif run.concurrency is None:
        load = (
            f"{settings.get('stages') or f'{run.rate:g}'} requests a second ({settings['arrival']})"
        )
    else:
        load = describe_load(None, run.concurrency)
        load += f" every {duration(settings['interval'])}" if settings["interval"] else ""
    prompts = (
        f"{settings['input_tokens']} tokens in"
        if settings["input_tokens"]
        else settings.get("dataset", "one prompt")
    )
    out = f", {'up to ' * ('natural_length' in settings)}{settings['output_tokens']} out"
    return f"{load}, {prompts}{out if settings['output_tokens'] else ''}"


def _totals(run: Run) -> Iterator[tuple[str, str]]:
    counts = [f"{n:,} {outcome}" for outcome, n in run.requests.items() if n]
    counts += [f"{n:,} skipped ({reason})" for reason, n in run.skipped.items() if n]
    rates = {
        "requests/s": run.requests_per_second,
        "input tokens/s": run.input_tokens_per_second,
        "output tokens/s": run.output_tokens_per_second,
    }
    yield "Requests", ", ".join(counts)
    yield "Throughput", ", ".join(f"{number(n)} {unit}" for unit, n in rates.items() if n) or "0"
    yield "Good fraction", percent(run.good_fraction)
    if run.energy and run.energy.joules is not None:
        yield from _energy(run.energy)


def _energy(energy: Energy) -> Iterator[tuple[str, str]]:
    gpus = f"{len(energy.gpus)} GPU{'s' if len(energy.gpus) > 1 else ''}"
    idle = "" if energy.idle_watts is None else f" ({energy.idle_watts:.0f} W when idle)"
    yield "Energy", f"{energy.joules:,.0f} J, {energy.mean_watts:.0f} W{idle} on {gpus}"
    for unit, gross, net in (
        ("output token", energy.joules_per_output_token, energy.joules_per_output_token_above_idle),
        ("request", energy.joules_per_request, energy.joules_per_request_above_idle),
    ):
        if gross is not None:
            yield (
                f"  per {unit}",
                f"{number(gross)} J" + ("" if net is None else f", {number(net)} J above idle"),
            )
