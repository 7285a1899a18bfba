"""The alarm's current view of a probe, for the metrics, the status page and the commands."""

import math

from msgspec import Struct

from benchd.alarm.active_alarm import Alarm
from benchd.alarm.detector import RegressionDetector
from benchd.config.probe import ProbeConfig
from benchd.core.events import AlarmSettings
from benchd.core.signals import SignalName, judged_signals


class SignalStatus(Struct, frozen=True, kw_only=True):
    """The status of one signal of one probe. Its fields are keys of the JSON at `/api/status`."""

    learning: bool  # whether there is no baseline yet
    blind: bool = False  # whether none of the probe's recent requests was usable
    learned: float = 1.0  # the share of the learning period that is done
    baseline_seconds: float | None = None
    ratio: float | None = None  # the current latency divided by the baseline
    threshold_ratio: float | None = None  # the smallest sustained slowdown that raises an alarm
    alarm: Alarm | None = None


def signal_statuses(
    detector: RegressionDetector,
    target: str,
    probe: ProbeConfig,
    settings: AlarmSettings,
    paused: bool = False,
) -> dict[SignalName, SignalStatus]:
    """The status of each of the probe's signals that can have an alarm."""
    return {
        signal.name: _signal_status(detector, target, probe.name, signal.name, settings, paused)
        for signal in judged_signals(probe.stream, probe.output_tokens)
        if signal.has_alarm
    }


def _signal_status(
    detector: RegressionDetector,
    target: str,
    probe: str,
    signal: SignalName,
    settings: AlarmSettings,
    paused: bool,
) -> SignalStatus:
    signal_detector, baseline = detector.lookup(target, probe, signal)
    no_data = detector.has_no_data(target, probe)
    if baseline is None:
        progress = len(signal_detector.learning_blocks) / settings.learning_blocks
        return SignalStatus(learning=True, blind=no_data, learned=progress)
    # An alarm stays active through a pause, since nothing has shown that its cause is gone.
    ratio_is_stale = (no_data or paused) and not signal_detector.alarm
    lowest_threshold = min(baseline.thresholds.latency.values())
    return SignalStatus(
        learning=False,
        blind=no_data,
        baseline_seconds=math.exp(baseline.latency.level.value),
        ratio=None if ratio_is_stale else signal_detector.ratio(baseline),
        threshold_ratio=None if no_data else math.exp(lowest_threshold),
        alarm=signal_detector.alarm,
    )


def recent_blocks(
    detector: RegressionDetector, target: str, probe: str, signal: SignalName
) -> list[tuple[float, float]]:
    """The start time and the typical latency in seconds of each recent block."""
    signal_detector, _ = detector.lookup(target, probe, signal)
    blocks = signal_detector.recent
    if not blocks:
        blocks = [block.summary(overlap_costs={}) for block in signal_detector.learning_blocks]
    return [(round(block.start, 1), round(math.exp(block.log_latency), 6)) for block in blocks]
