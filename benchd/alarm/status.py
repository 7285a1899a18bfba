"""Where one signal of one probe stands now, for the metrics, the status page and the commands."""

import math

from msgspec import Struct

from benchd.alarm.detector import RegressionDetector
from benchd.alarm.signal_detector import Alarm
from benchd.config.probe import ProbeConfig
from benchd.core.events import AlarmSettings
from benchd.core.signals import SignalName, judged_signals


class SignalStatus(Struct, frozen=True, kw_only=True):
    learning: bool
    blind: bool = False
    learned: float = 1.0  # the share of the learning that is done
    baseline_seconds: float | None = None
    ratio: float | None = None
    threshold_ratio: float | None = None  # the smallest lasting slowdown that would be caught
    alarm: Alarm | None = None


def signal_statuses(
    watch: RegressionDetector,
    target: str,
    probe: ProbeConfig,
    settings: AlarmSettings,
    paused: bool = False,
) -> dict[SignalName, SignalStatus]:
    """An alarm stays up through a pause, since nothing has shown that its cause is gone."""
    signals = [s.name for s in judged_signals(probe.stream, probe.output_tokens) if s.has_alarm]
    return {s: _standing(watch, target, probe.name, s, settings, paused) for s in signals}


def _standing(
    watch: RegressionDetector,
    target: str,
    probe: str,
    signal: SignalName,
    settings: AlarmSettings,
    paused: bool,
) -> SignalStatus:
    track, baseline = watch.view(target, probe, signal)
    blind = watch.is_blind(target, probe)
    if baseline is None:
        return SignalStatus(
            learning=True, blind=blind, learned=len(track.learned) / settings.learning_blocks
        )
    return SignalStatus(
        learning=False,
        baseline_seconds=math.exp(baseline.typical.level.value),
        blind=blind,
        ratio=None if (blind or paused) and not track.alarm else track.ratio(baseline),
        threshold_ratio=None if blind else math.exp(min(baseline.limits.typical.values())),
        alarm=track.alarm,
    )


def recent_blocks(
    watch: RegressionDetector, target: str, probe: str, signal: SignalName
) -> list[tuple[float, float]]:
    """The time and the typical seconds of each recent block."""
    track, _ = watch.view(target, probe, signal)
    blocks = track.recent or [block.summary({}) for block in track.learned]
    return [(round(block.start, 1), round(math.exp(block.typical), 6)) for block in blocks]
