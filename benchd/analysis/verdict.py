"""One line of a gate's judgement."""

from typing import Literal

from msgspec import Struct

from benchd.config.units import format_duration

Result = Literal["pass", "better", "FAIL", "not judged"]


class Verdict(Struct, frozen=True):
    measure: str
    cells: dict[str, str]
    result: Result


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def duration(seconds: float | None) -> str:
    return "-" if seconds is None else format_duration(seconds)


def percent(fraction: float | None) -> str:
    """Neither a little nor nearly all is rounded to none or all."""
    if fraction is None:
        return "-"
    return (
        f"{fraction:.0%}"
        if fraction in (0, 1) or fraction > 1
        else f"{min(max(fraction, 0.001), 0.999):.1%}"
    )
