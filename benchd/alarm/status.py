"""The alarm's current view of a probe, for the metrics, the status page and the commands."""

import math

from msgspec import Struct

from benchd.alarm.active_alarm import Alarm
from benchd.alarm.baseline import Baseline
from benchd.alarm.detector import RegressionDetector
from benchd.alarm.recent_blocks import KEPT_BLOCKS
from benchd.alarm.signal_detector import SignalDetector
from benchd.config.probe import ProbeConfig
from benchd.core.events import AlarmSettings
from benchd.core.signals import (
    ALARM_NAMES,
    ALARM_SIGNALS,
    DURATION,
    TTFT,
    AlarmSignalName,
    judged_signals,
)


class SignalStatus(Struct, frozen=True, kw_only=True):
    """The status of one signal of one probe. Its fields are keys of the JSON at `/api/status`."""

    learning: bool  # whether there is no baseline yet
    blind: bool = False  # whether it can no longer be measured
    learned: float = 1.0  # the share of the learning period that is done
    baseline_seconds: float | None = None  # `uncached` has none, since it is no latency
    ratio: float | None = None  # the current latency divided by the baseline
    threshold_ratio: float | None = None  # the smallest sustained slowdown that raises an alarm
    usual_ratio: float | None = None  # the slowdown that is usual at this time of day, if any
    alarm: Alarm | None = None


def signal_statuses(
    detector: RegressionDetector,
    target: str,
    probe: ProbeConfig,
    settings: AlarmSettings,
    paused: bool = False,
) -> dict[AlarmSignalName, SignalStatus]:
    """The status of each signal that the probe has had or should have, the main signal first."""
    known = detector.signals_of(target, probe.name)
    judged = judged_signals(probe.stream, probe.output_tokens, probe.converses)
    own_names = ALARM_NAMES[judged[0].turns]
    if own_names[DURATION.name] in known and own_names[TTFT.name] not in known:
        judged = judged_signals(False, converses=probe.converses)  # the server sends no streams
    expected = [signal.alarm_name for signal in judged]
    names = dict.fromkeys([*expected, *(name for name in ALARM_SIGNALS if name in known)])
    return {
        name: _signal_status(name, *known[name], settings, paused)
        if name in known
        else SignalStatus(learning=True, learned=0.0)
        for name in names
    }


def _signal_status(
    signal: AlarmSignalName,
    detector: SignalDetector,
    baseline: Baseline | None,
    settings: AlarmSettings,
    paused: bool,
) -> SignalStatus:
    blind, alarm = detector.blind, detector.alarm
    if baseline is None:
        progress = len(detector.learning_blocks) / settings.learning_blocks
        return SignalStatus(learning=True, blind=blind, learned=progress, alarm=alarm)
    # An alarm stays active through a pause, since nothing has shown that its cause is gone.
    ratio_is_stale = blind or (paused and not alarm)
    allowance = detector.allowance("latency")
    lowest_threshold = min(
        min(part.thresholds.limits.values()) + detector.allowance(name)
        for name, part in baseline.statistics.items()
        if name != "tail" and part.thresholds.limits
    )
    return SignalStatus(
        learning=False,
        blind=blind,
        baseline_seconds=None if signal == "uncached" else math.exp(detector.level(baseline)),
        ratio=None if ratio_is_stale else detector.ratio(baseline),
        threshold_ratio=None if blind else math.exp(lowest_threshold),
        usual_ratio=math.exp(allowance) if allowance else None,
        alarm=alarm,
    )


def recent_blocks(
    detector: RegressionDetector,
    target: str,
    probe: str,
    signal: AlarmSignalName,
    last_only: bool = False,
) -> list[tuple[float, float]]:
    """The start time and the typical latency in seconds of each recent block."""
    known = detector.signals_of(target, probe)
    if signal not in known or signal == "uncached":
        return []
    each, _ = known[signal]
    count = 1 if last_only else KEPT_BLOCKS
    points = list(zip(each.recent.starts(count), each.recent.log_latencies(count), strict=True))
    learning = each.learning_blocks[-1:] if last_only else each.learning_blocks
    points = points or [(block.start, block.typical()) for block in learning]
    return [(round(start, 1), float(f"{math.exp(value):.5g}")) for start, value in points]
