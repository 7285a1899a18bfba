"""The regression detector's metrics."""

from collections.abc import Callable, Iterable, Iterator

from benchd.alarm.status import SignalStatus
from benchd.core.time_slices import draining
from benchd.export.families import Family, Labels, Point

_Statuses = Iterable[tuple[Labels, SignalStatus]]

# The name, the help text, and the value for a signal. A value of None leaves the series out.
_GAUGES: tuple[tuple[str, str, Callable[[SignalStatus], float | None]], ...] = (
    (
        "benchd_baseline_seconds",
        "The baseline of this signal: the typical latency that benchd learned, in seconds.",
        lambda status: status.baseline_seconds,
    ),
    (
        "benchd_regression_active",
        "1 while a latency regression alarm is active for this signal, otherwise 0.",
        lambda status: 1 if status.alarm else None if status.learning else 0,
    ),
    (
        "benchd_regression_ratio",
        "The current typical latency of this signal divided by its baseline.",
        lambda status: status.ratio,
    ),
    (
        "benchd_regression_peak_ratio",
        "The highest ratio that the active alarm has sustained, while it has no current ratio.",
        lambda status: status.alarm.peak_ratio if status.alarm and not status.ratio else None,
    ),
    (
        "benchd_regression_unmeasured",
        "1 while this signal can no longer be measured, and absent otherwise.",
        lambda status: 1 if status.blind else None,
    ),
    (
        "benchd_regression_threshold_ratio",
        "The smallest sustained slowdown that would raise an alarm, as a ratio to the baseline.",
        lambda status: status.threshold_ratio,
    ),
    (
        "benchd_regression_onset_timestamp_seconds",
        "Unix time at which the slowdown of the active alarm began.",
        lambda status: status.alarm.onset if status.alarm else None,
    ),
)
_LEARNING_HELP = (
    "1 while the probe is still learning its latency baseline for this signal, otherwise 0."
)
_INFO_HELP = (
    "Always 1 while an alarm is active. The labels give its severity, its likely cause, "
    "and the server change, if any, that preceded the slowdown."
)


def regression_families(statuses: _Statuses) -> list[Family]:
    """`statuses` has the labels and the status of each signal. Read their points in this order.

    A reader can pause only at a point, and most families have few. So the first, which has one for
    every signal, sets aside those of the others as it goes.
    """
    later: dict[str, list[Point]] = {name: [] for name, _, _ in _GAUGES}
    causes: list[Point] = []

    def learning() -> Iterator[Point]:
        for labels, status in statuses:
            for name, _, read in _GAUGES:
                if (value := read(status)) is not None:
                    later[name].append(Point(labels, value))
            if alarm := status.alarm:
                own = {"cause": alarm.cause, "since": alarm.since or "", "severity": alarm.severity}
                causes.append(Point({**labels, **own}, 1))
            yield Point(labels, int(status.learning))

    return [
        Family("benchd_baseline_learning", "gauge", _LEARNING_HELP, learning()),
        *(Family(name, "gauge", text, draining(later[name])) for name, text, _ in _GAUGES),
        Family("benchd_regression_info", "gauge", _INFO_HELP, draining(causes)),
    ]
