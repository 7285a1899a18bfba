"""Routes the record stream to each probe's detectors, and reports what happens to their alarms.

Time comes only from the entries, so replaying a records file gives the daemon's own alarms.

Detectors belong to a probe, but baselines belong to a workload: a probe's name, the fingerprint of
its requests and the block length, on one target or one group. So the replicas of a group share
their baselines, and a probe whose workload is edited learns new ones. Its alarms carry over.

`forget` drops a probe that is no longer configured after FORGET_AFTER_SECONDS. A replica goes after
FORGET_REPLICA_AFTER_SECONDS, because its baseline lives on in its group.
"""

import functools
from collections.abc import Collection

from msgspec import Struct

from benchd.alarm import alarm_events
from benchd.alarm.alarm_events import Place, snapshot
from benchd.alarm.baseline import Baseline
from benchd.alarm.closed_blocks import judge_closed_blocks
from benchd.alarm.context_endings import Shortening
from benchd.alarm.probe_detector import ProbeDetector
from benchd.alarm.signal_detector import SignalDetector
from benchd.alarm.target_context import TargetContext
from benchd.alarm.thresholds import SHORTEST_SPAN
from benchd.alarm.workload_baselines import WorkloadBaselines
from benchd.core.diagnostic import Diagnostic
from benchd.core.events import (
    AlarmEvent,
    AlarmSettings,
    BaselineAccepted,
    ConversationEnded,
    Ending,
    Entry,
    Event,
    Removed,
    Restart,
    Resumed,
    ServerEvent,
    Started,
)
from benchd.core.record import Outcome, Record
from benchd.core.samples import Sample
from benchd.core.signals import AlarmSignalName

FORGET_AFTER_SECONDS, FORGET_REPLICA_AFTER_SECONDS = 30 * 86_400.0, 3600.0
_UNREACHABLE = Outcome.UNREACHABLE


class RegressionDetector(Struct):
    """The alarm for all targets. Give it each entry of the record stream, in order."""

    targets: dict[str, TargetContext] = {}
    workloads: dict[str, WorkloadBaselines] = {}

    def add(self, entry: Entry) -> list[AlarmEvent]:
        """Returns an event for each alarm that this entry raises, changes or clears."""
        if isinstance(entry, Record):
            return self._add_request(entry)
        if isinstance(entry, Sample):
            self._add_sample(entry)
            return []
        if isinstance(entry, Diagnostic):
            return self._add_diagnostic(entry)
        return self._add_event(entry)

    def signals_of(
        self, target: str, probe: str
    ) -> dict[AlarmSignalName, tuple[SignalDetector, Baseline | None]]:
        """The detector and the baseline of each signal that the probe has had."""
        found = self._find_probe(target, probe)
        if found is None:
            return {}
        baselines = self.workloads[found.workload_key].baselines
        return {name: (each, baselines.get(name)) for name, each in found.signals.items()}

    def long_prompt_words(self, target: str, probe: str) -> int | None:
        """The length of the long diagnostic prompt, once `prefill` has been measured with it."""
        found = self._find_probe(target, probe)
        return self.workloads[found.workload_key].long_prompt_words if found else None

    def shortening(self, target: str, probe: str) -> Shortening | None:
        """Whether the probe's conversations meet the end of the context sooner than before."""
        found = self._find_probe(target, probe)
        if found is None:
            return None
        return found.endings.shortening(self.workloads[found.workload_key].usual_endings)

    def has_any_baseline(self) -> bool:
        return any(workload.baselines for workload in self.workloads.values())

    def orphaned_alarms(self, now: float, probed: Collection[tuple[str, str]]) -> list[Removed]:
        """The removals that are missing, for probes in alarm that went while benchd was down."""
        return [
            Removed(time=now, target=target_name, probe=probe_name)
            for target_name, target in self.targets.items()
            for probe_name, probe in target.probes.items()
            if (target_name, probe_name) not in probed
            and probe.has_alarm
            and now - probe.last_usable_at > FORGET_REPLICA_AFTER_SECONDS
        ]

    def forget(self, now: float, probed: Collection[tuple[str, str]]) -> None:
        """Drops what has long been unused, except the (target, probe) pairs in `probed`."""
        probed_targets = {name for name, _ in probed}
        for target_name, target in list(self.targets.items()):
            for probe_name in [name for name in target.probes if (target_name, name) not in probed]:
                probe = target.probes[probe_name]
                is_replica = self.workloads[probe.workload_key].shared
                retention = FORGET_REPLICA_AFTER_SECONDS if is_replica else FORGET_AFTER_SECONDS
                if now - probe.last_usable_at > retention:
                    target.remove_probe(probe_name)
            if not target.probes and target_name not in probed_targets:
                del self.targets[target_name]
        self._forget_workloads(now)

    def _forget_workloads(self, now: float) -> None:
        in_use = {
            probe.workload_key
            for target in self.targets.values()
            for probe in target.probes.values()
        }
        for key in self.workloads.keys() - in_use:
            workload = self.workloads[key]
            # An unused baseline is kept, so that reverting an edit does not hide a regression.
            is_worth_keeping = workload.shared or bool(workload.baselines)
            is_expired = now - workload.used_at > FORGET_AFTER_SECONDS
            if is_expired or not is_worth_keeping:
                del self.workloads[key]

    def _find_probe(self, target: str, probe: str) -> ProbeDetector | None:
        context = self.targets.get(target)
        return context.probes.get(probe) if context else None

    def _see_target(self, name: str, now: float) -> TargetContext:
        """The target that an entry is about, which is created if it is new."""
        if (target := self.targets.get(name)) is None:
            target = self.targets[name] = TargetContext()
        target.mark_seen(now)
        return target

    def _add_request(self, record: Record) -> list[AlarmEvent]:
        now = record.time + (record.duration_seconds or record.ttft_seconds or 0)  # when it ended
        target = self._see_target(record.target, now)
        block_seconds = target.settings.block
        events: list[AlarmEvent] = []
        probe = target.probes.get(record.probe)
        key = _workload_key(
            record.group, record.target, record.probe, record.workload, block_seconds
        )
        if record.dataset or probe is None or probe.workload_key != key:
            key = self._with_dataset(key, record.dataset, probe)
            if probe is None or probe.workload_key != key:
                probe, events = self._start_probe(record, target, key, now)
            if record.dataset:
                self.workloads[key].note_dataset(record.dataset)
        if record.outcome is _UNREACHABLE:
            target.note_outage(now)
        if closed := probe.add_request(record, now, block_seconds, self.workloads[key].baselines):
            events += judge_closed_blocks(
                self.targets, self.workloads, record.target, record.probe, closed, now
            )
        for name, abandoned in probe.pop_abandoned():
            if abandoned.alarm:
                place = Place(record.target, record.probe, name)
                events.append(alarm_events.cleared(place, abandoned.alarm, "removed", now))
        probe.add_evidence(record)
        return events

    def _with_dataset(self, key: str, digest: str | None, probe: ProbeDetector | None) -> str:
        """A fingerprint covers only a dataset's first rows. Its baseline belongs to the first whole
        file that is seen with it, and any other file is another workload."""
        if digest is None:  # the file is short, or its digest is still being computed
            return (
                probe.workload_key if probe and probe.workload_key.startswith(key + "\n") else key
            )
        known = self.workloads[key].dataset if key in self.workloads else None
        longer = f"{key}\n{digest}"
        return key if known in (None, digest) and longer not in self.workloads else longer

    def _add_diagnostic(self, diagnostic: Diagnostic) -> list[AlarmEvent]:
        now = diagnostic.time
        target = self._see_target(diagnostic.target, now)
        target.add_diagnostic(diagnostic)
        probe = target.probes.get(diagnostic.probe)
        if probe is None:
            return []
        prefill = diagnostic.split().prefill_seconds
        if prefill and not self._takes_long_prompt(probe, diagnostic.extra_words):
            prefill = None
        if closed := probe.add_prefill(prefill, now, target.settings.block):
            return judge_closed_blocks(
                self.targets, self.workloads, diagnostic.target, diagnostic.probe, closed, now
            )
        return []

    def _takes_long_prompt(self, probe: ProbeDetector, words: int | None) -> bool:
        """Another length is taken only once the known one has not been used for a while."""
        workload, prefill = self.workloads[probe.workload_key], probe.signals.get("prefill")
        if words == workload.long_prompt_words:
            return True
        if prefill and prefill.blind and not prefill.alarm:
            probe.restart_prefill()
        elif workload.long_prompt_words is not None:
            return False
        workload.use_long_prompt(words)
        return True

    def _start_probe(
        self, record: Record, target: TargetContext, key: str, now: float
    ) -> tuple[ProbeDetector, list[AlarmEvent]]:
        """Fresh detectors, for a probe that is new or whose workload has changed."""
        previous = target.probes.get(record.probe)
        if key not in self.workloads:
            self.workloads[key] = WorkloadBaselines(
                shared=bool(record.group),
                used_at=now,
                predecessor=previous.workload_key if previous else None,
            )
        workload = self.workloads[key]
        # A replica that joins a group which is slow already is not what made it slow.
        was_healthy = now - workload.unattributed_alarm_at > SHORTEST_SPAN * target.settings.block
        is_joining = previous is None and bool(workload.baselines) and was_healthy
        signals = previous.signals if previous else {}
        before = {name: snapshot(detector.alarm) for name, detector in signals.items()}
        probe = ProbeDetector.start(key, record, now, now if is_joining else None, previous)
        target.set_probe(record.probe, probe)
        events = []
        for name, detector in signals.items():
            place = Place(record.target, record.probe, name)
            events += alarm_events.change(place, before[name], detector.alarm, now)
        return probe, events

    def _add_sample(self, sample: Sample) -> None:
        if sample.server:
            for name in sample.targets:
                self._see_target(name, sample.time).add_server_sample(sample.server, sample.time)
        for gpu in sample.gpus:
            for name in gpu.targets:
                self._see_target(name, sample.time).add_gpu_sample(gpu)

    def _add_event(self, event: Event) -> list[AlarmEvent]:
        target = self._see_target(event.target, event.time)
        match event:
            case Started():
                target.start(event.settings or AlarmSettings(), event.time)
            case Restart():
                target.note_restart(event.time)
            case ServerEvent() if event.model:
                target.note_identity((event.model, event.version or ""), event.time)
            case Resumed():
                target.resume_probe(event.probe, event.time)
            case ConversationEnded() if probe := target.probes.get(event.probe):
                usual = self.workloads[probe.workload_key].usual_endings
                probe.end_conversation(event, target.settings.block, usual)
            case Removed():
                return self._remove(event, target)
            case BaselineAccepted() if probe := target.probes.get(event.probe):
                return self._accept(event, target, probe)
        return []

    def _accept(
        self, event: BaselineAccepted, target: TargetContext, probe: ProbeDetector
    ) -> list[AlarmEvent]:
        """The alarms of other replicas end with it, unless those are slower still."""
        workload = self.workloads[probe.workload_key]
        workload.accept(probe.signals, target.identity)
        events = _clear_alarms(event.target, event.probe, probe, "accepted", event.time)
        for name, context in self.targets.items() if workload.shared else ():
            other = context.probes.get(event.probe)
            if other and other.workload_key == probe.workload_key and other is not probe:
                judged = other.signals.keys() & workload.baselines.keys()
                if all(other.signals[s].is_at_level(workload.baselines[s]) for s in judged):
                    events += _clear_alarms(name, event.probe, other, "accepted", event.time)
        return events

    def _remove(self, event: Removed, target: TargetContext) -> list[AlarmEvent]:
        """A probe outside a group stays until `forget`, in case it was removed by mistake."""
        events = []
        name = event.probe or ""
        if probe := target.probes.get(name):
            events = _clear_alarms(event.target, name, probe, "removed", event.time)
            workload = self.workloads[probe.workload_key]
            if workload.shared:
                target.remove_probe(name)
                for signal, detector in probe.signals.items():
                    workload.keep_unfinished_learning(signal, detector.learning_blocks)
        if not event.probe and not target.probes:
            del self.targets[event.target]
        return events


@functools.lru_cache(maxsize=8192, typed=True)  # for more probes than a daemon may have
def _workload_key(
    group: str | None, target: str, probe: str, workload: str | None, block_seconds: float
) -> str:
    """The key is stored in the state file, so a change to it would discard every baseline."""
    owner = f"group {group}" if group else f"target {target}"
    return f"{owner}\n{probe}\n{workload}\n{block_seconds}"


def _clear_alarms(
    target: str, name: str, probe: ProbeDetector, ending: Ending, now: float
) -> list[AlarmEvent]:
    """Resets the probe's detectors, and returns an event for each alarm that this ends."""
    events: list[AlarmEvent] = [
        alarm_events.cleared(Place(target, name, signal), detector.alarm, ending, now)
        for signal, detector in probe.signals.items()
        if detector.alarm
    ]
    probe.reset()
    return events
