"""Verdicts: the lines of a gate's judgement, with their numbers and as cells of a table."""

from typing import Literal

from msgspec import Struct

from benchd.core.units import Unit, format_value

Result = Literal["pass", "better", "FAIL", "inconclusive", "not judged"]


class ThresholdVerdict(Struct, frozen=True, kw_only=True):
    """One figure of a run against its bounds. A figure that is missing has no value, and fails."""

    measure: str
    result: Result
    unit: Unit
    value: float | None
    at_least: float | None = None
    at_most: float | None = None

    @property
    def cells(self) -> dict[str, str]:
        bounds = {"at least": self.at_least, "at most": self.at_most}
        shown = [f"{k} {format_value(x, self.unit)}" for k, x in bounds.items() if x is not None]
        return {"Measured": format_value(self.value, self.unit), "Bound": ", ".join(shown)}


class RatioVerdict(Struct, frozen=True, kw_only=True):
    """One figure of a new run over that of its base, with the ratio's 95% confidence interval."""

    measure: str
    result: Result
    unit: Unit = "number"
    base: float | None = None
    new: float | None = None
    ratio: float | None = None
    ratio_low: float | None = None
    ratio_high: float | None = None

    @property
    def cells(self) -> dict[str, str]:
        judged = self.ratio is not None
        return {
            "Base": format_value(self.base, self.unit),
            "New": format_value(self.new, self.unit),
            "Ratio": f"{self.ratio:.2f}" if judged else "-",
            "95% interval": f"{self.ratio_low:.2f} to {self.ratio_high:.2f}" if judged else "-",
        }


Verdict = ThresholdVerdict | RatioVerdict
