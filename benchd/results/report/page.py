"""One HTML page with no outside assets and no script."""

import html
from collections.abc import Callable, Sequence
from importlib import resources

from benchd import __version__
from benchd.core.units import duration, number
from benchd.results.report.formats import as_html
from benchd.results.report.levels import cheapest, label, levels_table, marks
from benchd.results.report.plot import Axis, Line, Point, figure
from benchd.results.scaling import curves, level
from benchd.results.schema import Results, Run
from benchd.results.thresholds import FIGURES

Read = Callable[[Run], float | None]


def page(results: Results) -> str:
    runs = results.runs
    style = (resources.files(__package__) / "page.css").read_text(encoding="utf-8")
    servers = dict.fromkeys(f"{run.model} on {run.backend}" for run in runs if run.model)
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>benchd report</title><style>{style}</style>
<h1>{html.escape(", ".join(servers)) or "benchd report"}</h1>
{as_html(levels_table(results))}
<main>{"".join(_figures(runs))}</main>
<footer>benchd {__version__}</footer></html>
"""


def _figures(runs: Sequence[Run]) -> list[str]:
    read = {name: found.read for name, found in FIGURES.items()}
    speed, best, grouped = Axis("Output tokens a second", number), cheapest(runs), curves(runs)

    def lines(
        x: Read, y: Read, mark: Callable[[Run], str] = _knee, of: Callable[[Run], object] = bool
    ) -> list[Line]:
        def points(curve: list[Run]) -> list[Point]:
            found = ((x(run), y(run), run) for run in curve if of(run))
            return [
                Point(a, b, label(run), mark(run))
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
            "Measured against ideal (dashed)", Axis(unit, number), speed, drawn if several else []
        )

    def best_settings(run: Run) -> str:
        return f"cheapest: {label(run)}" if run is best else ""

    over_time = [
        Line(
            label(run),
            [Point(w.end_seconds, w.ttft_seconds.p50) for w in run.windows if w.ttft_seconds],
            n,
        )
        for n, run in enumerate(runs)
    ]
    throughput, lasts = (
        read["output_tokens_per_second"],
        Axis("Duration of a request, p95", duration),
    )
    return [
        figure(
            "TTFT against throughput",
            speed,
            Axis("TTFT, p95", duration),
            lines(throughput, read["ttft.p95"]),
        ),
        figure(
            "TPOT against throughput",
            speed,
            Axis("TPOT, p95", duration),
            lines(throughput, read["tpot.p95"]),
        ),
        against_ideal("Users", lambda run: run.concurrency),
        against_ideal("Requests a second", lambda run: run.rate),
        figure(
            "TTFT over time",
            Axis("Since the run began", duration),
            Axis("TTFT, median", duration),
            over_time,
        ),
        figure(
            "Energy against latency",
            lasts,
            Axis("Joules an output token", number),
            lines(read["duration.p95"], read["joules_per_output_token"], best_settings),
        ),
    ]


def _knee(run: Run) -> str:
    return "knee" if "knee" in marks(run) else ""


def _name(run: Run) -> str:
    return " ".join(filter(None, (run.source, run.row.curve if run.row else None))) or run.target
