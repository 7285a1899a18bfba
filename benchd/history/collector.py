"""Turns the record stream and the probes' states into the rows of the history. No I/O.

A request counts in the interval in which it ended. A probe's state is sampled, and counts from one
sample until the next. Time that no sample covers belongs to no state, and so shows as a gap.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, Protocol

from benchd.alarm.active_alarm import Alarm
from benchd.alarm.status import SignalStatus
from benchd.alarm.uncached import has_warm_prefix
from benchd.core.diagnostic import Diagnostic
from benchd.core.events import (
    AlarmCleared,
    AlarmEvent,
    BaselineAccepted,
    ConversationEnded,
    Detected,
    Entry,
    Event,
    NewModel,
    NewVersion,
    Paused,
    Removed,
    Restart,
    Resumed,
    Skipped,
)
from benchd.core.record import Outcome, Record
from benchd.core.samples import Sample, TokenKind
from benchd.core.signals import ALARM_NAMES, ALARM_SIGNALS, SIGNALS, AlarmSignalName, turn_kind
from benchd.core.text import printable
from benchd.history.rows import AlarmRow, Batch, EventKind, EventRow, FailureRow, Interval, ProbeKey
from benchd.history.summary import COSTED, Summary, cache_gauges
from benchd.results.summary import seconds_open
from benchd.scrape.cost import Estimate

MAX_TEXT_CHARS = 500
# A message may hold a request's ID, so that no two are alike.
MAX_MESSAGES, OTHER_MESSAGES = 3, "other messages"  # of one probe, in one interval
_OUTCOME_NAMES = {outcome: outcome.value for outcome in Outcome}
# Made once, since every probe's summary would otherwise have its own copies.
_SIGNAL_GAUGES = {name: (f"{name}_baseline", f"{name}_threshold") for name in ALARM_SIGNALS}


class Cost(Protocol):
    def __call__(self, target: str, kind: TokenKind = ..., /) -> Estimate | None: ...


class Observation(NamedTuple):
    """One probe's state at one moment."""

    key: ProbeKey
    state: str
    reason: str
    signals: Mapping[AlarmSignalName, SignalStatus]


class _OpenInterval:
    """What one probe has measured since its rows were last taken."""

    __slots__ = ("alarms", "failures", "logged_state", "start", "state", "state_at", "summary")

    def __init__(self, start: int) -> None:
        self.start = start
        self.summary = Summary()
        self.failures: dict[tuple[str, str], FailureRow] = {}
        self.alarms: dict[AlarmSignalName, AlarmRow] = {}
        self.state: str | None = None
        self.state_at = 0.0  # the state's time is counted up to here
        self.logged_state: str | None = None


class Collector:
    """`longest_sample` is the most seconds for which one sample of a state can vouch."""

    def __init__(self, now: float, step: int, longest_sample: float, cost: Cost) -> None:
        self._step, self._longest_sample, self._cost = step, longest_sample, cost
        self._start = self._start_of(now)
        self._targets: dict[str, dict[str, _OpenInterval]] = {}
        self._batch = Batch()

    @property
    def has_news(self) -> bool:
        """Whether there is something to write besides the open intervals."""
        return bool(self._batch)

    def add(self, entry: Entry) -> None:
        if isinstance(entry, Record):
            self._add_record(entry)
        elif isinstance(entry, Sample):
            self._add_sample(entry)
        elif isinstance(entry, Diagnostic):
            self._add_diagnostic(entry)
        else:
            self._add_event(entry)

    def note(self, time: float, kind: EventKind, text: str, key: ProbeKey = ("", "")) -> None:
        event = EventRow(time=time, target=key[0], probe=key[1], kind=kind, text=_line(text))
        self._batch.events.append(event)

    def advance(self, now: float) -> Iterator[None]:
        """Closes the intervals that are over. It yields after each, so the caller can pause."""
        self._start = self._start_of(now)
        for key, probe in self._all_probes():
            self._advance(key, probe, now)
            yield

    def observe(self, observations: Iterable[Observation], now: float) -> None:
        """Samples the states. If `now` is in another interval than before, the open ones close."""
        if self._start_of(now) != self._start:
            list(self.advance(now))
        for key, state, reason, signals in observations:
            probe = self._probe(*key)
            self._set_state(probe, state, now)
            if state != probe.logged_state:
                self._log_state(key, probe, reason, now)
            for name, signal in signals.items():
                _add_signal(probe.summary, name, signal)
                if signal.alarm:
                    probe.alarms[name] = _active_alarm(key, name, signal.alarm, now)

    def close_early(self, now: float, only: ProbeKey | None = None) -> None:
        """Adds the open intervals to the batch. The rest of each is merged with it later."""
        for key, probe in self._all_probes(only and only[0]):
            if only in (None, key):
                self._count_state(probe, min(now, probe.start + self._step))
                self._close(key, probe)

    def take_batch(self) -> Batch:
        batch, self._batch = self._batch, Batch()
        return batch

    def _all_probes(self, target: str | None = None) -> Iterator[tuple[ProbeKey, _OpenInterval]]:
        """Of one target, or else of all. They may change between two."""
        for each in list(self._targets) if target is None else [target]:
            for name, probe in list(self._targets.get(each, {}).items()):
                yield (each, name), probe

    def _advance(self, key: ProbeKey, probe: _OpenInterval, now: float) -> None:
        if probe.start != self._start:
            self._count_state(probe, min(now, probe.start + self._step))
            self._close(key, probe)
            probe.start = self._start

    def _start_of(self, time: float) -> int:
        return int(time // self._step * self._step)

    def _probe(self, target: str, name: str) -> _OpenInterval:
        try:
            return self._targets[target][name]
        except KeyError:
            return self._targets.setdefault(target, {}).setdefault(name, _OpenInterval(self._start))

    def _summaries(self, target: str) -> list[Summary]:
        """Of the target's probes, since a reading of the server is of use in each one's view."""
        probes = self._targets.get(target, {}).values()
        return [probe.summary for probe in probes if probe.state != "paused"]

    def _close(self, key: ProbeKey, probe: _OpenInterval) -> None:
        if probe.summary:
            self._batch.intervals.append(Interval(key, probe.start, probe.summary))
        self._batch.failures += probe.failures.values()
        self._batch.alarms += probe.alarms.values()
        probe.summary, probe.failures, probe.alarms = Summary(), {}, {}

    def _count_state(self, probe: _OpenInterval, now: float) -> None:
        elapsed = now - probe.state_at
        # After a longer time, the daemon was frozen or the clock was set.
        if probe.state and 0 < elapsed <= self._longest_sample:
            probe.summary.add_state(probe.state, elapsed)
        if not -self._longest_sample < elapsed < 0:  # an event may be newer than a sample's time
            probe.state_at = now

    def _set_state(self, probe: _OpenInterval, state: str, now: float) -> None:
        self._count_state(probe, now)
        probe.state = state

    def _log_state(self, key: ProbeKey, probe: _OpenInterval, reason: str, now: float) -> None:
        is_usual_start = probe.logged_state is None and probe.state in ("starting", "ok")
        if not is_usual_start:
            text = _line(reason)
            event = EventRow(
                time=now, target=key[0], probe=key[1], kind="state", state=probe.state, text=text
            )
            self._batch.events.append(event)
        if not (is_usual_start and probe.state == "starting"):
            probe.logged_state = probe.state

    def _add_record(self, record: Record) -> None:
        probe = self._probe(record.target, record.probe)
        summary = probe.summary
        summary.counts[_OUTCOME_NAMES[record.outcome]] += 1
        if record.good:
            summary.counts["good"] += 1
        if record.incomplete:
            summary.counts["incomplete"] += 1
        if record.outcome is Outcome.OK:
            summary.add_reading("inputs", record.inputs)
        turns = turn_kind(record)
        for signal in SIGNALS.values():
            if (seconds := signal.read(record)) is not None:
                summary.add_latency(ALARM_NAMES[turns][signal.name], seconds)
        if record.input_tokens is not None and turns != "later":
            cached = record.cached_tokens
            cached = (record.prefix_tokens or 0) if cached is None else cached
            summary.add_reading("prompt_tokens", max(record.input_tokens - cached, 0))
        if record.input_tokens and (turns or has_warm_prefix(record)):
            cached_gauge, input_gauge = cache_gauges(turns)
            summary.add_reading(cached_gauge, record.cached_tokens)
            summary.add_reading(input_gauge, record.input_tokens)
        if record.outcome.failed:
            _add_failure(probe.failures, record)

    def _add_sample(self, sample: Sample) -> None:
        for target in sample.targets:
            readings: dict[str, float | None] = {}
            if server := sample.server:
                readings = {"waiting": server.waiting, "running": server.running}
            elif sample.gpus and not sample.error:
                watts = [gpu.power_watts for gpu in sample.gpus if target in gpu.targets]
                if watts and None not in watts:
                    readings["watts"] = sum(filter(None, watts))
                readings |= self._energy_readings(target)
            for summary in self._summaries(target):
                for name, value in readings.items():
                    summary.add_reading(name, value)

    def _energy_readings(self, target: str) -> dict[str, float]:
        """Joules per token over a long time are a ratio of sums, not a mean of ratios."""
        output = self._cost(target)
        cost = output or self._cost(target, "input")
        if not (cost and cost.joules_per_token):
            return {}
        watts, tokens = COSTED["output" if output else "input"]
        # These watts are from the energy counter, which misses nothing between readings.
        return {"watts": cost.watts, watts: cost.watts, tokens: cost.watts / cost.joules_per_token}

    def _add_diagnostic(self, diagnostic: Diagnostic) -> None:
        split = diagnostic.split()
        for summary in self._summaries(diagnostic.target):
            summary.add_reading("network", split.network_seconds)
            summary.add_reading("fixed", split.fixed_seconds)
            if split.prefill_seconds is not None:
                summary.add_latency("prefill", split.prefill_seconds)

    def _add_event(self, event: Event) -> None:
        time, target = event.time, event.target
        match event:
            case Skipped() if event.reason.counts_against_server:
                self._probe(target, event.probe).summary.counts["skipped"] += event.count
            case ConversationEnded():
                summary = self._probe(target, event.probe).summary
                summary.add_reading(f"conversations_{event.ending}", 1)
            case Paused():
                self._set_state(self._probe(target, event.probe), "paused", time)
            case Resumed():
                self._set_state(self._probe(target, event.probe), "starting", time)
            case AlarmEvent():
                self._probe_alarms(target, event.probe).pop(event.signal, None)
                self._batch.alarms.append(_alarm_of_event(event))
            case Removed(probe=str(name)):
                self._remove((target, name), time)
            case BaselineAccepted():
                text = "the current latency was accepted as the baseline"
                self.note(time, "baseline_accepted", text, (target, event.probe))
            case Restart():
                self.note(time, "restart", "the server restarted", (target, ""))
            case Detected():
                self.note(time, "detected", f"the server is {_identity(event)}", (target, ""))
            case NewVersion() | NewModel():
                kind: EventKind = "new_version" if isinstance(event, NewVersion) else "new_model"
                self.note(time, kind, f"the server is now {_identity(event)}", (target, ""))

    def _probe_alarms(self, target: str, name: str) -> dict[AlarmSignalName, AlarmRow]:
        """An alarm clears after its probe's removal, which must not bring the probe back."""
        probe = self._targets.get(target, {}).get(name)
        return probe.alarms if probe else {}

    def _remove(self, key: ProbeKey, now: float) -> None:
        probes = self._targets.get(key[0], {})
        if probe := probes.pop(key[1], None):
            self._count_state(probe, now)
            self._close(key, probe)
        if not probes:
            self._targets.pop(key[0], None)
        self.note(now, "removed", "the probe was removed", key)


def _add_signal(summary: Summary, name: AlarmSignalName, signal: SignalStatus) -> None:
    baseline, threshold = _SIGNAL_GAUGES[name]
    summary.add_reading(baseline, signal.baseline_seconds)
    if signal.baseline_seconds and signal.threshold_ratio:
        summary.add_reading(threshold, signal.baseline_seconds * signal.threshold_ratio)


def _add_failure(failures: dict[tuple[str, str], FailureRow], record: Record) -> None:
    outcome, error = record.outcome.value, (record.error or "")[:MAX_TEXT_CHARS]
    if (outcome, error) not in failures and len(failures) >= MAX_MESSAGES:
        error = OTHER_MESSAGES
    ended = record.time + seconds_open(record)
    if row := failures.get((outcome, error)):
        row.first, row.last = min(row.first, ended), max(row.last, ended)
        row.count += 1
    else:
        failures[outcome, error] = FailureRow(
            target=record.target,
            probe=record.probe,
            outcome=outcome,
            error=_line(error),
            first=ended,
            last=ended,
            count=1,
        )


def _active_alarm(key: ProbeKey, signal: AlarmSignalName, alarm: Alarm, now: float) -> AlarmRow:
    return AlarmRow(
        target=key[0],
        probe=key[1],
        signal=signal,
        onset=alarm.onset,
        seen_at=now,
        ratio=round(alarm.peak_ratio, 3),
        severity=alarm.severity,
        cause=alarm.cause,
        since=alarm.since,
        evidence=tuple(alarm.evidence),
        evidence_period=alarm.evidence_period,
    )


def _alarm_of_event(event: AlarmEvent) -> AlarmRow:
    return AlarmRow(
        target=event.target,
        probe=event.probe,
        signal=event.signal,
        onset=event.onset,
        seen_at=event.time,
        ending=(event.ending or "recovered") if isinstance(event, AlarmCleared) else None,
        ratio=event.ratio,
        severity=event.severity or "warning",
        cause=event.cause,
        since=event.since,
        evidence=event.evidence,
        evidence_period=event.evidence_period,
    )


def _identity(event: Detected | NewVersion | NewModel) -> str:
    return f"{event.backend} {event.version or ''}".strip() + f", serving {event.model}"


def _line(text: str) -> str:
    return printable(text[:MAX_TEXT_CHARS])
