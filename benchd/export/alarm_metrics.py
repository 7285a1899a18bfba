"""The alarm's series."""

from collections.abc import Callable, Iterable

from benchd.alarm.status import SignalStatus
from benchd.export.families import Family, Labels

_GAUGES: tuple[tuple[str, str, Callable[[SignalStatus], float | None]], ...] = (
    (
        "baseline_learning",
        "Whether there is no baseline to judge by yet.",
        lambda s: int(s.learning),
    ),
    ("baseline_seconds", "The typical latency that was learned.", lambda s: s.baseline_seconds),
    (
        "regression_active",
        "Whether the alarm is up.",
        lambda s: None if s.learning else int(bool(s.alarm)),
    ),
    ("regression_ratio", "The typical latency now, over the baseline.", lambda s: s.ratio),
    (
        "regression_threshold_ratio",
        "The smallest lasting slowdown that would be caught.",
        lambda s: s.threshold_ratio,
    ),
    (
        "regression_onset_timestamp_seconds",
        "When the slowdown began.",
        lambda s: s.alarm.onset if s.alarm else None,
    ),
)


def regression_families(standings: Iterable[tuple[Labels, SignalStatus]]) -> list[Family]:
    standings = list(standings)
    families = [
        Family(
            f"benchd_{name}",
            "gauge",
            about,
            [(labels, value) for labels, own in standings if (value := read(own)) is not None],
        )
        for name, about, read in _GAUGES
    ]
    causes = [
        ({**labels, "cause": own.alarm.cause, "since": own.alarm.since or ""}, 1)
        for labels, own in standings
        if own.alarm
    ]
    about = "The alarm's likely cause, and the change of the server that it followed."
    return [*families, Family("benchd_regression_info", "gauge", about, causes)]
