"""A run as a table for the terminal."""

from rich.console import Console
from rich.table import Table

from benchd.analysis.result import Run
from benchd.config.duration import format_duration
from benchd.experiment.notes import notes_on

_COLUMNS = ("mean", "p50", "p90", "p95", "p99", "max")


def print_run(run: Run) -> None:
    # Markup stays off: names and errors are the server's text.
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    server = " ".join(filter(None, (run.backend, run.server_version)))
    console.print(f"{run.model} on {server} at {run.url}", style="bold")
    console.print(f"{_load(run)}, for {format_duration(run.elapsed_seconds)}\n")
    console.print(_totals(run))
    console.print()
    console.print(_latencies(run))
    if notes := notes_on(run):
        console.print()
        console.print("\n".join(notes), style="yellow")


def _load(run: Run) -> str:
    settings = run.settings
    if run.rate:
        load = f"{run.rate:g} requests a second ({settings['arrival']})"
    else:
        load = f"{run.concurrency} user{'s' if run.concurrency != 1 else ''}"
        load += f" every {format_duration(settings['interval'])}" if settings["interval"] else ""
    return f"{load}, {settings['input_tokens']:,} tokens in, {settings['output_tokens']:,} out"


def _totals(run: Run) -> Table:
    counts = [f"{n:,} {outcome}" for outcome, n in run.requests.items() if n]
    counts += [f"{n:,} skipped ({reason})" for reason, n in run.skipped.items() if n]
    rates = {
        "requests/s": run.requests_per_second,
        "input tokens/s": run.input_tokens_per_second,
        "output tokens/s": run.output_tokens_per_second,
    }
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold")
    table.add_row("Requests", ", ".join(counts))
    table.add_row(
        "Throughput", ", ".join(f"{_rate(n)} {unit}" for unit, n in rates.items() if n) or "0"
    )
    table.add_row("Good fraction", _percent(run.good_fraction))
    if (energy := run.energy) and energy.joules is not None:
        gpus = f"{len(energy.gpus)} GPU{'s' if len(energy.gpus) > 1 else ''}"
        idle = "" if energy.idle_watts is None else f" ({energy.idle_watts:.0f} W when idle)"
        table.add_row(
            "Energy", f"{energy.joules:,.0f} J, {energy.mean_watts:.0f} W{idle} on {gpus}"
        )
        for unit, gross, net in (
            (
                "output token",
                energy.joules_per_output_token,
                energy.joules_per_output_token_above_idle,
            ),
            ("request", energy.joules_per_request, energy.joules_per_request_above_idle),
        ):
            if gross is not None:
                above = "" if net is None else f", {_rate(net)} J above idle"
                table.add_row(f"  per {unit}", f"{_rate(gross)} J{above}")
    return table


def _latencies(run: Run) -> Table:
    table = Table(box=None, pad_edge=False)
    table.add_column(style="bold")
    for column in _COLUMNS:
        table.add_column(column, justify="right")
    rows = {
        "TTFT": run.ttft_seconds,
        "TPOT": run.tpot_seconds,
        "Duration": run.duration_seconds,
        "Connect": run.connect_seconds,
    }
    for name, latency in rows.items():
        cells = (format_duration(getattr(latency, c)) if latency else "-" for c in _COLUMNS)
        table.add_row(name, *cells)
    return table


def _rate(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _percent(fraction: float | None) -> str:
    if fraction is None:
        return "-"
    # Anything short of all must not be rounded up to it.
    return "100%" if fraction == 1 else f"{min(fraction, 0.999):.1%}"
