"""One HTML page with no outside assets and no script."""

from collections.abc import Callable, Sequence

from benchd.core.signals import Signal
from benchd.core.units import format_number, format_seconds
from benchd.results.report.document import document, grid, table
from benchd.results.report.levels import cheapest, levels_table, marks, shown_signals
from benchd.results.report.plot import Axis, Line, Point, figure
from benchd.results.scaling import curves, level
from benchd.results.schema import Results, Run
from benchd.results.thresholds import FIGURES

Read = Callable[[Run], float | None]


def page(results: Results) -> str:
    runs = results.runs
    servers = dict.fromkeys(f"{run.model} on {run.backend}" for run in runs if run.model)
    levels = table(levels_table(results), "numbers and notes")
    return document(", ".join(servers) or "Results", levels, grid(_figures(runs)))


def _figures(runs: Sequence[Run]) -> list[str]:
    read = {name: found.read for name, found in FIGURES.items()}
    speed, best, grouped = (
        Axis("Output tokens per second", format_number),
        cheapest(runs),
        curves(runs),
    )

    def lines(
        x: Read, y: Read, mark: Callable[[Run], str] = _knee, of: Callable[[Run], object] = bool
    ) -> list[Line]:
        def points(curve: list[Run]) -> list[Point]:
            found = ((x(run), y(run), run) for run in curve if of(run))
            return [
                Point(a, b, run.label, mark(run))
                for a, b, run in found
                if a is not None and b is not None
            ]

        return [
            Line(_name(curve[0]) if len(grouped) > 1 else "", points(curve), n)
            for n, curve in enumerate(grouped)
        ]

    def against_ideal(unit: str, of: Callable[[Run], object]) -> str:
        ideal = lines(
            level, lambda run: getattr(run.scaling, "ideal_output_tokens_per_second", None), of=of
        )
        measured = lines(level, read["output_tokens_per_second"], of=of)
        drawn = measured + [line._replace(name="", dashed=True) for line in ideal]
        several = any(len(line.points) > 1 for line in measured)
        return figure(
            "Measured against ideal (dashed)",
            Axis(unit, format_number),
            speed,
            drawn if several else [],
        )

    def best_settings(run: Run) -> str:
        return f"cheapest: {run.label}" if run is best else ""

    def over_time(signal: Signal) -> str:
        def points(run: Run) -> list[Point]:
            medians = ((window.end_seconds, window.latency(signal)) for window in run.windows)
            return [Point(end, latency.p50) for end, latency in medians if latency]

        return figure(
            f"{signal.label} over time",
            Axis("Time since the run began", format_seconds),
            Axis(f"{signal.label}, median", format_seconds),
            [Line(run.label, points(run), colour) for colour, run in enumerate(runs)],
        )

    signals, duration_axis = shown_signals(runs), Axis("Duration of a request, p95", format_seconds)
    return [
        *(
            figure(
                f"{signal.label} against throughput",
                speed,
                Axis(f"{signal.label}, p95", format_seconds),
                lines(read["output_tokens_per_second"], read[f"{signal.name}.p95"]),
            )
            for signal in signals
        ),
        against_ideal("Users", lambda run: run.concurrency),
        against_ideal("Requests per second", lambda run: run.rate),
        *(over_time(signal) for signal in signals if signal.includes_queueing),
        figure(
            "Energy against latency",
            duration_axis,
            Axis("Joules per output token", format_number),
            lines(read["duration.p95"], read["joules_per_output_token"], best_settings),
        ),
    ]


def _knee(run: Run) -> str:
    return "knee" if "knee" in marks(run) else ""


def _name(run: Run) -> str:
    return " ".join(filter(None, (run.source, run.row.curve if run.row else None))) or run.target
