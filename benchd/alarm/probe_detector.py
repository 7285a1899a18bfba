"""The alarm's state for one probe of one target, and which of its requests count.

A request is usable if it succeeded or timed out. It gives a value to TTFT and TPOT, or to the
duration if it has no TTFT. A timeout counts as a slow request, but only for a signal that has a
baseline, so that it never becomes one. A request for which benchd was late gives the figures that
it has, because a struggling server may be what made benchd late.

A signal is *blind* once it has had no value for BLIND_BLOCKS, in which it had at least two chances.
"""

import math
from collections.abc import Collection

from msgspec import Struct

from benchd.alarm.blocks import Controls, RawBlock, overlap_class
from benchd.alarm.evidence import EvidenceBlock, RecentEvidence
from benchd.alarm.signal_detector import SignalDetector
from benchd.alarm.thresholds import SHORTEST_SPAN
from benchd.core.record import Outcome, Record
from benchd.core.signals import (
    ALARM_SIGNALS,
    DURATION,
    SIGNALS,
    TPOT,
    TTFT,
    AlarmSignalName,
    judged_signals,
)

BLIND_BLOCKS = SHORTEST_SPAN
# Diagnostic requests can stop altogether, and then nothing marks the chances that they miss.
PREFILL_BLIND_BLOCKS = 10 * BLIND_BLOCKS
PAIRED_WITHIN_BLOCKS = 2  # the paired signal's block must have closed this recently
UNKNOWN_TIMEOUT_SECONDS = 3600.0  # the latency of a timeout whose record has no times

ClosedBlocks = dict[AlarmSignalName, RawBlock]

_STREAM_SIGNALS = judged_signals(stream=True)


class ProbeDetector(Struct):
    """A probe's detector for each signal, and its recent measurements for diagnosis."""

    workload_key: str  # which of the `WorkloadBaselines` it is judged by
    signals: dict[AlarmSignalName, SignalDetector]
    evidence: RecentEvidence
    last_usable_at: float  # the time of the last request that could be judged
    joined_at: float | None = None  # when it took on a baseline that other replicas had learned
    # When each signal's last block closed, and its typical log latency.
    last_closed: dict[AlarmSignalName, tuple[float, float]] = {}

    @classmethod
    def start(
        cls,
        workload_key: str,
        first: Record,
        now: float,
        joined_at: float | None,
        previous: "ProbeDetector | None",
    ) -> "ProbeDetector":
        """`previous` is the probe's detector for its earlier workload, whose alarms carry over."""
        signals: dict[AlarmSignalName, SignalDetector] = {
            judged_signals(first.stream)[0].name: SignalDetector(measured_at=now)
        }
        for name, detector in previous.signals.items() if previous else ():
            if (successor := detector.for_new_workload()).alarm or successor.statistics:
                signals[name] = successor
        return cls(workload_key, signals, RecentEvidence([EvidenceBlock(now)]), now, joined_at)

    @property
    def has_alarm(self) -> bool:
        return any(detector.alarm for detector in self.signals.values())

    @property
    def main_signal(self) -> AlarmSignalName:
        """The signal that every usable request has."""
        has_duration = DURATION.name in self.signals and not self.signals[DURATION.name].missed
        return DURATION.name if has_duration or TTFT.name not in self.signals else TTFT.name

    def add_request(
        self, record: Record, now: float, block_seconds: float, learned: Collection[str]
    ) -> ClosedBlocks:
        """Returns the blocks that the request closes. The `learned` signals have a baseline."""
        timed_out = record.outcome is Outcome.TIMEOUT
        latencies = self._latencies(record, learned)
        if latencies:
            self.last_usable_at = now
        closed, overlap = {}, overlap_class(record.in_flight or 0)
        for name, seconds in latencies.items():
            detector = self.signals.get(name) or self._add_signal(name)
            if detector.open_block.is_complete(now, block_seconds):
                closed[name] = detector.close_block()
            detector.add(now, (math.log(seconds), overlap), timed_out, block_seconds)
        if len(latencies) < len(self.signals) and record.outcome is not Outcome.CANCELLED:
            self._note_missing(record, latencies, now, block_seconds)
            self._drop_stray_signals(learned)
        return closed

    def add_prefill(self, seconds: float | None, now: float, block_seconds: float) -> ClosedBlocks:
        """Each round of diagnostic requests is a block of its own."""
        if seconds is None:
            if detector := self.signals.get("prefill"):
                detector.add_missing_value(now, BLIND_BLOCKS * block_seconds)
            return {}
        detector = self.signals.get("prefill") or self._add_signal("prefill")
        detector.add(now, (math.log(seconds), 0), timed_out=False, block_seconds=block_seconds)
        return {"prefill": detector.close_block()}

    def pop_abandoned_prefill(self) -> SignalDetector | None:
        """Removes `prefill` if the rounds of diagnostic requests have stopped altogether."""
        prefill = self.signals.get("prefill")
        return self.signals.pop("prefill") if prefill and prefill.is_abandoned else None

    def restart_prefill(self) -> None:
        self.signals["prefill"] = SignalDetector()

    def note_closed(self, closed: ClosedBlocks, now: float) -> None:
        for name, block in closed.items():
            self.last_closed[name] = now, block.typical()

    def controls(
        self, signal: AlarmSignalName, peers: float | None, now: float, block_seconds: float
    ) -> Controls:
        """For a block that has just closed."""
        paired, partner = None, ALARM_SIGNALS[signal].paired_with
        if partner and partner in self.last_closed:
            closed_at, log_latency = self.last_closed[partner]
            if abs(now - closed_at) <= PAIRED_WITHIN_BLOCKS * block_seconds:
                paired = log_latency
        load = self.evidence.load()
        return Controls(paired, None if load is None else round(load, 3), peers)

    def is_partner_faster(self, signal: AlarmSignalName) -> bool:
        """Whether the signal that is paired with this one has improved."""
        name = ALARM_SIGNALS[signal].paired_with
        raw = self.signals[name].statistics.get("latency") if name in self.signals else None
        return bool(raw and raw.shift and raw.shift.direction < 0)

    def discard_pending(self, evidence_too: bool) -> None:
        """Keeps the blocks so far out of the baselines, and out of the healthy evidence."""
        for detector in self.signals.values():
            detector.discard_pending()
        if evidence_too:
            self.evidence.discard()

    def reset(self) -> None:
        """Drops the alarms, and the signals that the probe no longer measures."""
        main = self.main_signal
        self.signals = {
            name: each for name, each in self.signals.items() if name == main or not each.blind
        }
        for detector in self.signals.values():
            detector.reset()
        self.evidence.discard()

    def resume(self, now: float) -> None:
        """A pause does not count as time without values."""
        self.last_usable_at = now
        for detector in self.signals.values():
            detector.resume(now)

    def _add_signal(self, name: AlarmSignalName) -> SignalDetector:
        ttft = self.signals.get(TTFT.name)
        if name == DURATION.name and ttft and not ttft.has_values:
            del self.signals[TTFT.name]  # the probe asks for a stream, but gets whole responses
        detector = self.signals[name] = SignalDetector()
        return detector

    def _note_missing(
        self, record: Record, measured: Collection[str], now: float, block_seconds: float
    ) -> None:
        failed = record.outcome.failed and not record.outcome.timed
        for name, detector in self.signals.items():
            if name == "prefill":
                detector.expire(now, PREFILL_BLIND_BLOCKS * block_seconds)
            elif name not in measured:
                detector.add_missing_value(now, BLIND_BLOCKS * block_seconds, failed)

    def _drop_stray_signals(self, learned: Collection[str]) -> None:
        """A few odd responses, such as whole ones from a gateway, must not leave a blind signal."""
        has_ttft = TTFT.name in self.signals and not self.signals[TTFT.name].missed
        for name, detector in list(self.signals.items()):
            is_stray = name not in learned or name == DURATION.name
            if has_ttft and detector.blind and is_stray and not detector.alarm:
                del self.signals[name]

    def _latencies(self, record: Record, learned: Collection[str]) -> dict[AlarmSignalName, float]:
        """The request's seconds for each signal that it has."""
        if record.outcome is Outcome.TIMEOUT:
            seconds = _timeout_latencies(record, self.main_signal)
            return {name: value for name, value in seconds.items() if name in learned}
        if record.outcome is not Outcome.OK:
            return {}
        is_stream = record.ttft_seconds or (record.late and record.stream)
        signals = _STREAM_SIGNALS if is_stream else (SIGNALS[DURATION.name],)
        return {each.name: value for each in signals if (value := getattr(record, each.field))}


def _timeout_latencies(timeout: Record, main: AlarmSignalName) -> dict[AlarmSignalName, float]:
    """Charges the time until a timeout to the phase in which the request was stuck."""
    ttft = timeout.ttft_seconds
    waited = timeout.duration_seconds or ttft or UNKNOWN_TIMEOUT_SECONDS
    if main != TTFT.name or not ttft:
        return {main: waited}
    if timeout.output_tokens and waited > ttft:
        return {TTFT.name: ttft, TPOT.name: (waited - ttft) / timeout.output_tokens}
    return {TTFT.name: ttft}
