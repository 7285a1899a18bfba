"""The data behind the status page, as `/api/status` returns it."""

from collections import Counter, deque
from typing import Any, NamedTuple

import msgspec

from benchd import __version__
from benchd.alarm.description import describe
from benchd.alarm.detector import RegressionDetector
from benchd.alarm.status import SignalStatus, recent_blocks
from benchd.core.clock import Clock
from benchd.core.events import AlarmCleared, Entry, Removed
from benchd.core.record import Record
from benchd.core.samples import Sample
from benchd.core.signals import ALARM_SIGNALS, TTFT, AlarmSignalName
from benchd.core.time_slices import draining, in_slices
from benchd.daemon.fleet import Fleet
from benchd.daemon.history import HistoryKeeper
from benchd.daemon.probe_state import STATES
from benchd.daemon.probe_status import ProbeStatus, probe_statuses
from benchd.daemon.self_metrics import SelfMetrics
from benchd.export.metrics import Metrics

KEPT_ROWS = 20  # of failures, and of past alarms

Json = dict[str, Any]
_Blocks = list[tuple[float, float]]


class _EncodedProbe(NamedTuple):
    target: str
    probe: str
    plotted_signal: AlarmSignalName
    json: bytes  # without the points of its plot


class RecentProblems:
    """The latest failed requests, cleared alarms and energy source errors in the record stream."""

    def __init__(self) -> None:
        self.failures: deque[Json] = deque(maxlen=KEPT_ROWS)
        self.past_alarms: deque[AlarmCleared] = deque(maxlen=KEPT_ROWS)
        self.energy_errors: dict[str, str | None] = {}  # by target

    def add(self, entry: Entry) -> None:
        if isinstance(entry, Record):
            if entry.outcome.failed:
                self._add_failure(entry)
        elif isinstance(entry, Sample) and entry.source == "energy":
            self.energy_errors |= dict.fromkeys(entry.targets, entry.error)
        elif isinstance(entry, AlarmCleared):
            self.past_alarms.appendleft(entry)
        elif isinstance(entry, Removed):
            self.energy_errors.pop(entry.target, None)

    def _add_failure(self, record: Record) -> None:
        """Repeats are counted in one row, so that an outage does not push out all other rows."""
        failure = {
            "target": record.target,
            "probe": record.probe,
            "outcome": record.outcome,
            "error": record.error,
        }
        count = 1
        for row in self.failures:
            if row["target"] == record.target and failure.items() <= row.items():
                count += row["count"]
                self.failures.remove(row)
                break
        self.failures.appendleft(failure | {"time": record.time, "count": count})


class StatusReport:
    """Builds the JSON of `/api/status`."""

    def __init__(
        self,
        fleet: Fleet,
        detector: RegressionDetector,
        metrics: Metrics,
        self_metrics: SelfMetrics,
        recent: RecentProblems,
        history: HistoryKeeper,
        clock: Clock,
    ) -> None:
        self._fleet, self._detector, self._metrics = fleet, detector, metrics
        self._self_metrics, self._recent, self._clock = self_metrics, recent, clock
        self._history = history

    async def build(self, with_points: bool = True) -> Json:
        """Its `probes` are an iterator, which gives the worst first.

        The points of the plots are most of the answer's size, so each probe gets them only in its
        turn, and a large fleet's are never in memory at once.
        """
        counts = Counter[str]()
        by_worst_state: dict[str, list[_EncodedProbe]] = {state: [] for state in STATES}
        async for status in in_slices(probe_statuses(self._fleet, self._detector)):
            probe = self._probe(status)
            counts[status.state] += 1
            encoded = _EncodedProbe(
                status.target.name,
                status.probe.name,
                probe["plotted_signal"],
                msgspec.json.encode(probe),
            )
            by_worst_state[probe["worst_state"]].append(encoded)
        probes = [probe for each in by_worst_state.values() for probe in each]
        states = list(counts)
        empty_groups = self._self_metrics.empty_groups()
        if empty_groups:
            states.append("silent")
        if self._self_metrics.is_discovering():
            states.append("starting")
        return {
            "v": 1,
            "version": __version__,
            "time": self._clock.wall(),
            "state": min(states, key=STATES.index) if states else "idle",
            "counts": {state: counts[state] for state in STATES},
            "history": self._history.settings(),
            "empty_groups": empty_groups,
            "problems": [*self._self_metrics.problems(), *filter(None, [self._history.problem])],
            "signals": {
                name: {
                    "label": signal.label,
                    "help": signal.help,
                    "figure": signal.figure,
                    "turns": signal.turns,
                }
                for name, signal in ALARM_SIGNALS.items()
            },
            "probes": (
                msgspec.Raw(self._with_points(each) if with_points else each.json)
                for each in draining(probes)
            ),
            "past_alarms": [_past_alarm(event) for event in self._recent.past_alarms],
            "failures": list(self._recent.failures),
        }

    def _probe(self, status: ProbeStatus) -> Json:
        target, probe = status.target, status.probe
        server = self._metrics.detected(target.name)
        blocks = {
            name: recent_blocks(self._detector, target.name, probe.name, name, last_only=True)
            for name in status.signals
        }
        return {
            "target": target.name,
            "group": target.group,
            "probe": probe.name,
            "labels": target.labels,
            "state": status.state,
            "reason": status.reason,
            "since": status.since,
            "problems": [
                {"kind": each.kind, "reason": each.reason, "severity": each.severity}
                for each in status.problems
            ],
            # It differs from the state if an alarm is open on a probe that is paused or starting.
            "worst_state": min(
                (status.state, *(each.state for each in status.problems)), key=STATES.index
            ),
            # Otherwise its latencies are from before the trouble, and must not look current.
            "is_answering": status.state not in ("down", "stalled", "starting", "paused"),
            "paused_until": status.pause.until if status.pause else None,
            "backing_off": status.backing_off,
            "notes": status.notes,
            "backend": server.backend if server else None,
            "model": server.model if server else None,
            "version": server.version if server else None,
            "signals": {
                name: _signal(name, signal, blocks[name]) for name, signal in status.signals.items()
            },
            "plotted_signal": next(iter(status.signals)),
            "energy": self._energy(target.name) if target.energy else None,
        }

    def _with_points(self, encoded: _EncodedProbe) -> bytes:
        """They are under the signal's name. Clients rely on TTFT's being there."""
        points = {
            name: recent_blocks(self._detector, encoded.target, encoded.probe, name)
            for name in dict.fromkeys((TTFT.name, encoded.plotted_signal))
        }
        return b"%s,%s" % (encoded.json[:-1], msgspec.json.encode(points)[1:])

    def _energy(self, target: str) -> Json:
        costs = self._metrics.costs
        output, of_input = costs.estimate(target), costs.estimate(target, "input")
        cost = output or of_input
        return {
            "watts": cost.watts if cost else None,
            "joules_per_output_token": output.joules_per_token if output else None,
            "joules_per_input_token": of_input.joules_per_token if of_input else None,
            "basis": cost.basis if cost else None,
            "shared": costs.is_shared(target),
            "problem": self._recent.energy_errors.get(target),
        }


def _signal(name: AlarmSignalName, status: SignalStatus, blocks: _Blocks) -> Json:
    fields = msgspec.structs.asdict(status)
    fields["last_block_seconds"] = blocks[-1][1] if blocks else None
    if alarm := status.alarm:
        fields["alarm"] = {
            "raised_at": alarm.raised_at,
            "onset": alarm.onset,
            "ratio": alarm.ratio,
            "peak_ratio": alarm.peak_ratio,
            "severity": alarm.severity,
            "cause": alarm.cause,
            "since": alarm.since,
            "evidence": alarm.evidence,
            "evidence_period": alarm.evidence_period,
            "summary": describe(name, alarm.ratio, alarm.cause, alarm.since),
        }
    return fields


def _past_alarm(event: AlarmCleared) -> Json:
    return {
        "target": event.target,
        "probe": event.probe,
        "signal": event.signal,
        "onset": event.onset,
        "cause": event.cause,
        "ratio": event.ratio,
        "severity": event.severity,
        "cleared_at": event.time,
        "ending": event.ending,
        "summary": describe(event.signal, event.ratio, event.cause, event.since, past=True),
    }
