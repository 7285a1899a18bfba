"""The alarm's state for one probe of one target, and which of its requests count.

A request is usable if it succeeded or timed out. It gives a value to TTFT and TPOT, or to the
duration if it has no TTFT. A timeout counts as a slow request, but only for a signal that has a
baseline, so that it never becomes one. A request for which benchd was late gives the figures that
it has, because a struggling server may be what made benchd late.

A signal is *blind* once it has had no value for BLIND_BLOCKS, in which it had at least two chances.

The first and the later turns of conversations have separate signals. A request is a chance only
for the signals of its own kind of turn, so neither a long conversation nor a long think time makes
the other kind blind. A conversation that meets the end of the context before any later turn was
measured is a missed chance for those. Later turns that fail with no success of any turn between
them are one missed chance: that is an outage, after which the next is a think time away.
"""

from collections.abc import Collection

from msgspec import Struct, field

from benchd.alarm.blocks import Controls, RawBlock, overlap_class
from benchd.alarm.context_endings import RecentEndings, UsualEndings
from benchd.alarm.evidence import RecentEvidence
from benchd.alarm.signal_detector import SignalDetector
from benchd.alarm.sizes import sizes_of
from benchd.alarm.thresholds import SHORTEST_SPAN
from benchd.alarm.uncached import has_warm_prefix, uncached_ratio
from benchd.core.events import ConversationEnded
from benchd.core.record import Outcome, Record
from benchd.core.signals import (
    ALARM_NAMES,
    ALARM_SIGNALS,
    DURATION,
    TPOT,
    TTFT,
    TURN_KINDS,
    AlarmSignalName,
    SignalName,
    TurnKind,
    judged_signals,
    turn_kind,
)

BLIND_BLOCKS = SHORTEST_SPAN
# Diagnostic requests can stop altogether, and then nothing marks the chances that they miss.
PREFILL_BLIND_BLOCKS = 10 * BLIND_BLOCKS
PAIRED_WITHIN_BLOCKS = 2  # the paired signal's block must have closed this recently
UNKNOWN_TIMEOUT_SECONDS = 3600.0  # the latency of a timeout whose record has no times
MAX_OPEN_CONVERSATIONS = 20_000  # in records that lack the ends of conversations

ClosedBlocks = dict[AlarmSignalName, RawBlock]

# For each kind of turn, and by whether it was streamed: each signal's name and its record's field.
_FIELDS = {
    turns: [
        [(ALARM_NAMES[turns][each.name], each.field) for each in judged_signals(stream)]
        for stream in (False, True)
    ]
    for turns in ALARM_NAMES
}
# Reading a member from an enum's class is slow, and every request needs these.
_OK, _TIMEOUT, _CANCELLED = Outcome.OK, Outcome.TIMEOUT, Outcome.CANCELLED
_FIRST_SIGNAL = {stream: judged_signals(stream)[0].name for stream in (False, True)}


class ProbeDetector(Struct, gc=False):
    """A probe's detector for each signal, and its recent measurements for diagnosis."""

    workload_key: str  # which of the `WorkloadBaselines` it is judged by
    signals: dict[AlarmSignalName, SignalDetector]
    evidence: RecentEvidence
    last_usable_at: float  # the time of the last request that could be judged
    joined_at: float | None = None  # when it took on a baseline that other replicas had learned
    # When each signal's last block closed, and its typical log latency.
    last_closed: dict[AlarmSignalName, tuple[float, float]] = {}
    converses: bool = False
    # The input and output tokens of the last turn of each open conversation.
    last_turns: dict[str, tuple[int, int]] = {}
    later_turn_failed: bool = False  # since the last request that succeeded
    endings: RecentEndings = field(default_factory=RecentEndings)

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
        return cls(workload_key, signals, RecentEvidence(now), now, joined_at)

    @property
    def has_alarm(self) -> bool:
        for detector in self.signals.values():  # noqa: SIM110, since `any` takes twice as long
            if detector.alarm:
                return True
        return False

    @property
    def main_signals(self) -> list[AlarmSignalName]:
        """For each kind of request, the signal that every usable one has."""
        kinds = TURN_KINDS if self.converses else (None,)
        return [name for kind in kinds if (name := self.main_signal(kind)) in self.signals]

    def main_signal(self, turns: TurnKind | None) -> AlarmSignalName:
        ttft, duration = ALARM_NAMES[turns]["ttft"], ALARM_NAMES[turns]["duration"]
        has_duration = duration in self.signals and not self.signals[duration].missed
        return duration if has_duration or ttft not in self.signals else ttft

    def add_request(
        self, record: Record, now: float, block_seconds: float, learned: Collection[str]
    ) -> ClosedBlocks:
        """Returns the blocks that the request closes. The `learned` signals have a baseline."""
        outcome, session, signals = record.outcome, record.session, self.signals
        turns, timed_out = turn_kind(record) if record.turn else None, outcome is _TIMEOUT
        if turns:
            self._expect(turns, _FIRST_SIGNAL[record.stream], now)
        elif self.converses:  # it failed before its conversation could begin
            turns = "first"
        before = self.last_turns.get(session) if session else None
        sizes = sizes_of(record, before) if turns and not timed_out else ()
        latencies: dict[AlarmSignalName, float] = {}
        if outcome is _OK:
            is_stream = record.ttft_seconds or (record.late and record.stream)
            for name, field_name in _FIELDS[turns][1 if is_stream else 0]:
                if seconds := getattr(record, field_name):
                    latencies[name] = seconds
        elif timed_out:
            latencies = self._timeout_latencies(record, turns, learned)
        if latencies:
            self.last_usable_at = now
        may_be_warm = before or "uncached" in signals or has_warm_prefix(record)
        if may_be_warm and turns != "first" and outcome is _OK:
            uncached = signals.get("uncached")
            if ratio := uncached_ratio(record, before, bool(uncached) or "uncached" in learned):
                latencies["uncached"] = ratio
            elif uncached:
                uncached.add_missing_value(now, BLIND_BLOCKS * block_seconds)
        closed, overlap = {}, overlap_class(record.in_flight) if record.in_flight else 0
        for name, seconds in latencies.items():
            detector = signals.get(name) or self._add_signal(name)
            if block := detector.add(now, block_seconds, seconds, overlap, sizes, timed_out):
                closed[name] = block
        lacks_some = len(latencies) < len(signals) and outcome is not _CANCELLED
        if lacks_some and self._note_missing(record, turns, latencies, now, block_seconds):
            self._drop_stray_signals(turns, learned)
        if outcome is _OK:
            self.later_turn_failed = False
        elif turns == "later" and outcome.failed:
            self.later_turn_failed = True
        return closed

    def add_evidence(self, record: Record) -> None:
        """Call it for each request, after the blocks that it closed were judged."""
        before = self.last_turns.pop(record.session, None) if record.session else None
        if (timed_out := record.outcome is _TIMEOUT) or record.outcome is _OK:
            self.evidence.add_request(record, timed_out, before[0] if before else None)
        if record.session and record.input_tokens:
            self.last_turns[record.session] = record.input_tokens, record.output_tokens or 0
            if len(self.last_turns) > MAX_OPEN_CONVERSATIONS:
                del self.last_turns[next(iter(self.last_turns))]

    def end_conversation(
        self, ended: ConversationEnded, block_seconds: float, usual: UsualEndings
    ) -> None:
        self.last_turns.pop(ended.session, None)
        if ended.ending in ("completed", "context_full"):
            full_at = ended.turns if ended.ending == "context_full" else None
            self.endings.add(full_at, usual, ended.time, BLIND_BLOCKS * block_seconds)
        if ended.ending != "context_full" or not self.converses:
            return
        first = ALARM_SIGNALS[self.main_signal("first")]
        self._expect(
            "later", TTFT.name if first.figure == TTFT.name else DURATION.name, ended.started
        )
        for name in ALARM_NAMES["later"].values():
            if (detector := self.signals.get(name)) and detector.measured_at <= ended.started:
                detector.add_missing_value(ended.time, BLIND_BLOCKS * block_seconds)

    def add_prefill(self, seconds: float | None, now: float, block_seconds: float) -> ClosedBlocks:
        """Each round of diagnostic requests is a block of its own."""
        if seconds is None:
            if detector := self.signals.get("prefill"):
                detector.add_missing_value(now, BLIND_BLOCKS * block_seconds)
            return {}
        detector = self.signals.get("prefill") or self._add_signal("prefill")
        detector.add(now, block_seconds, seconds, 0, (), False)
        return {"prefill": detector.close_block()}

    def pop_abandoned(self) -> list[tuple[AlarmSignalName, SignalDetector]]:
        """Removes `prefill` if the rounds of diagnostic requests have stopped altogether, and
        `uncached` if the responses no longer count tokens."""
        names: list[AlarmSignalName] = []
        if (prefill := self.signals.get("prefill")) and prefill.is_abandoned:
            names.append("prefill")
        if (uncached := self.signals.get("uncached")) and uncached.blind:
            names.append("uncached")
        return [(name, self.signals.pop(name)) for name in names] if names else []

    def restart_prefill(self) -> None:
        self.signals["prefill"] = SignalDetector()

    def note_closed(self, closed: ClosedBlocks, now: float) -> None:
        for name, block in closed.items():
            self.last_closed[name] = now, block.typical()

    def controls(
        self, signal: AlarmSignalName, peers: float | None, now: float, block_seconds: float
    ) -> Controls:
        """For a block that has just closed."""
        paired, partner = None, self._partner(signal)
        if partner in self.last_closed:
            closed_at, log_latency = self.last_closed[partner]
            if abs(now - closed_at) <= PAIRED_WITHIN_BLOCKS * block_seconds:
                paired = log_latency
        return Controls(paired, self.evidence.load(), peers)

    def is_partner_faster(self, signal: AlarmSignalName) -> bool:
        """Whether the signal that is paired with this one has improved."""
        name = self._partner(signal)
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
        main = self.main_signals
        self.signals = {
            name: each for name, each in self.signals.items() if name in main or not each.blind
        }
        for detector in self.signals.values():
            detector.reset()
        self.endings = RecentEndings()
        self.evidence.discard()

    def resume(self, now: float) -> None:
        """A pause does not count as time without values."""
        self.last_usable_at = now
        self.last_turns.clear()  # a daemon that was killed did not end its conversations
        for detector in self.signals.values():
            detector.resume(now)

    def _partner(self, signal: AlarmSignalName) -> AlarmSignalName | None:
        for partner in ALARM_SIGNALS[signal].paired_with:
            if partner in self.signals:
                return partner
        return None

    def _expect(self, turns: TurnKind, figure: SignalName, now: float) -> None:
        """Makes sure that those turns have a main signal, which can then become blind."""
        if not self.converses:
            self.converses = True
            for name in ALARM_NAMES[None].values():
                self._drop_if_unused(name)
        if self.main_signal(turns) not in self.signals:
            self.signals[ALARM_NAMES[turns][figure]] = SignalDetector(measured_at=now)

    def _add_signal(self, name: AlarmSignalName) -> SignalDetector:
        signal = ALARM_SIGNALS[name]
        if signal.figure == DURATION.name:  # the probe asks for a stream, but gets whole responses
            self._drop_if_unused(ALARM_NAMES[signal.turns][TTFT.name])
        detector = self.signals[name] = SignalDetector()
        return detector

    def _drop_if_unused(self, name: AlarmSignalName) -> None:
        if name in self.signals and not self.signals[name].has_values:
            del self.signals[name]

    def _note_missing(
        self,
        record: Record,
        turns: TurnKind | None,
        measured: Collection[str],
        now: float,
        block_seconds: float,
    ) -> bool:
        """Returns whether any signal is blind."""
        outcome, has_blind = record.outcome, False
        failed = outcome is not _OK and outcome.failed and not outcome.timed
        is_same_outage = turns == "later" and outcome.failed and self.later_turn_failed
        for name, detector in self.signals.items():
            if name == "prefill":
                detector.expire(now, PREFILL_BLIND_BLOCKS * block_seconds)
            elif name not in measured and _is_chance_for(name, turns):
                if turns and not detector.missed:
                    detector.resume(now)  # the wait for this turn was no time without values
                if not is_same_outage:
                    detector.add_missing_value(now, BLIND_BLOCKS * block_seconds)
                if failed:
                    detector.add_failure()
            has_blind = has_blind or detector.blind
        return has_blind

    def _drop_stray_signals(self, turns: TurnKind | None, learned: Collection[str]) -> None:
        """A few odd responses, such as whole ones from a gateway, must not leave a blind signal."""
        ttft = self.signals.get(ALARM_NAMES[turns][TTFT.name])
        if ttft is None or ttft.missed:
            return
        for name, detector in list(self.signals.items()):
            is_stray = name not in learned or ALARM_SIGNALS[name].figure == DURATION.name
            if detector.blind and is_stray and not detector.alarm and _is_chance_for(name, turns):
                del self.signals[name]

    def _timeout_latencies(
        self, timeout: Record, turns: TurnKind | None, learned: Collection[str]
    ) -> dict[AlarmSignalName, float]:
        """Its seconds for each signal that has a baseline."""
        names = ALARM_NAMES[turns]
        seconds = _charge_timeout(timeout, self.main_signal(turns) == names[TTFT.name])
        return {names[each]: value for each, value in seconds.items() if names[each] in learned}


def _is_chance_for(signal: AlarmSignalName, turns: TurnKind | None) -> bool:
    """A signal of the probe's earlier workload misses every request, and so becomes blind."""
    own = ALARM_SIGNALS[signal].turns
    return signal != "uncached" and (own is None or turns is None or own == turns)


def _charge_timeout(timeout: Record, is_streamed: bool) -> dict[SignalName, float]:
    """Charges the time until a timeout to the phase in which the request was stuck."""
    ttft = timeout.ttft_seconds
    waited = timeout.duration_seconds or ttft or UNKNOWN_TIMEOUT_SECONDS
    if not (is_streamed and ttft):
        return {TTFT.name if is_streamed else DURATION.name: waited}
    if timeout.output_tokens and waited > ttft:
        return {TTFT.name: ttft, TPOT.name: (waited - ttft) / timeout.output_tokens}
    return {TTFT.name: ttft}
