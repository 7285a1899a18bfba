"""Reads the record stream, and says when an alarm rises or clears."""

import math
from collections.abc import Collection, Iterator

from msgspec import Struct, field

from benchd.alarm import evidence
from benchd.alarm.baseline import Baseline, found
from benchd.alarm.blocks import OpenBlock, overlap_class
from benchd.alarm.diagnosis import diagnose
from benchd.alarm.evidence import Evidence, Usual
from benchd.alarm.signal_detector import (
    CLEARING_SPAN,
    IMPROVEMENT_SPAN,
    KEPT_BLOCKS,
    SHORTEST,
    Alarm,
    SignalDetector,
)
from benchd.core.events import (
    AlarmCleared,
    AlarmEvent,
    AlarmRaised,
    AlarmSettings,
    BaselineAccepted,
    Entry,
    Event,
    Removed,
    Restart,
    Resumed,
    ServerEvent,
    Started,
)
from benchd.core.record import Outcome, Record
from benchd.core.samples import Sample, ServerState
from benchd.core.signals import SIGNALS, SignalName

KEPT_WHILE_LEARNING = 64  # requests a block
CHANGE_WITHIN_BLOCKS = 4
# For what is not probed any more. A replica's baseline lives on in its group.
FORGET_AFTER, FORGET_REPLICA_AFTER = 30 * 86_400.0, 3600.0
RESTART = "the restart"

ALARM_SIGNALS = [name for name, signal in SIGNALS.items() if signal.has_alarm]

Identity = tuple[str, str]  # the model and the version


class WorkloadBaselines(Struct):
    """What is learned for one workload on one target or group."""

    baselines: dict[SignalName, Baseline] = {}
    usual: Usual = field(default_factory=Usual)
    shared: bool = False
    used_at: float = 0.0
    identity: Identity | None = None  # of the last replica that proved healthy
    ailing_at: float = 0.0  # when a replica last had an alarm that followed no change
    unfinished: dict[SignalName, list[OpenBlock]] = {}  # the learning of replicas that have gone


class ProbeDetectors(Struct):
    normal: str  # its key
    tracks: dict[SignalName, SignalDetector] = field(
        default_factory=lambda: {s: SignalDetector() for s in ALARM_SIGNALS}
    )
    evidence: Evidence = field(default_factory=Evidence)
    counted_at: float = 0.0
    joined_at: float | None = None  # when it took on a baseline that other replicas had learned
    blind: bool = False  # its requests have long been late or failed, and so tell nothing


class TargetContext(Struct):
    settings: AlarmSettings = field(default_factory=AlarmSettings)
    probes: dict[str, ProbeDetectors] = {}
    server: tuple[float, ServerState] | None = None
    identity: Identity | None = None
    changes: list[tuple[float, str]] = []
    seen_at: float = 0.0


class RegressionDetector(Struct):
    targets: dict[str, TargetContext] = {}
    normals: dict[str, WorkloadBaselines] = {}

    def add(self, entry: Entry) -> list[AlarmEvent]:
        if isinstance(entry, Record):
            return self._add_request(entry)
        if isinstance(entry, Sample):
            self._add_sample(entry)
            return []
        return list(self._add_event(entry))

    def view(
        self, target: str, probe: str, signal: SignalName
    ) -> tuple[SignalDetector, Baseline | None]:
        state = self.targets.get(target)
        if not (state and (own := state.probes.get(probe))):
            return SignalDetector(), None
        return own.tracks[signal], self.normals[own.normal].baselines.get(signal)

    def is_blind(self, target: str, probe: str) -> bool:
        own = self.targets[target].probes.get(probe) if target in self.targets else None
        return bool(own and own.blind)

    def forget(self, now: float, probed: Collection[tuple[str, str]]) -> None:
        """Drops what is not among the targets and probes given, and has long been unheard of."""
        names = {name for name, _ in probed}
        for name, target in list(self.targets.items()):
            for key, probe in list(target.probes.items()):
                life = FORGET_REPLICA_AFTER if self.normals[probe.normal].shared else FORGET_AFTER
                if (name, key) not in probed and now - probe.counted_at > life:
                    del target.probes[key]
            if not (target.probes or name in names):
                del self.targets[name]
        used = {
            probe.normal for target in self.targets.values() for probe in target.probes.values()
        }
        # A former workload's too: an edit that is taken back must not hide a regression.
        self.normals = {
            key: normal
            for key, normal in self.normals.items()
            if key in used
            or ((normal.shared or normal.baselines) and now - normal.used_at <= FORGET_AFTER)
        }

    def _target(self, name: str, now: float) -> TargetContext:
        if name not in self.targets:
            self.targets[name] = TargetContext()
        self.targets[name].seen_at = now
        return self.targets[name]

    def _add_request(self, record: Record) -> list[AlarmEvent]:
        now = record.time + (record.duration_seconds or record.ttft_seconds or 0)
        target = self._target(record.target, now)
        news: list[AlarmEvent] = []
        owner = f"group {record.group}" if record.group else f"target {record.target}"
        key = f"{owner}\n{record.probe}\n{record.workload}\n{target.settings.block}"
        probe = target.probes.get(record.probe)
        if probe is None or probe.normal != key:
            if probe:  # its workload has changed, and what was normal says nothing any more
                news += _clear_all(record.target, record.probe, probe, now)
            normal = self.normals.setdefault(
                key, WorkloadBaselines(shared=bool(record.group), used_at=now)
            )
            # One that joins a group which is slow already is not what made it so.
            was_well = now - normal.ailing_at > SHORTEST * target.settings.block
            joined = now if probe is None and normal.baselines and was_well else None
            probe = target.probes[record.probe] = ProbeDetectors(
                key, counted_at=now, joined_at=joined
            )
        if record.late or not (record.outcome.timed and record.stream):
            probe.blind = now - probe.counted_at > SHORTEST * target.settings.block
            return news
        probe.counted_at, probe.blind = now, False
        kind = overlap_class(record.in_flight or 0)
        for signal, seconds in _latencies(record):
            track = probe.tracks[signal]
            if block := track.open.add(now, (math.log(seconds), kind), target.settings.block):
                before = track.alarm
                self._close_block(target, probe, signal, block, now)
                if alarm := before or track.alarm:
                    if track.alarm and track.alarm.cause == "unknown":
                        self._explain(track.alarm, target, probe, signal)
                    if track.alarm is not before:
                        news.append(
                            _event(record.target, record.probe, signal, alarm, now, not before)
                        )
        probe.evidence.note(evidence.of_request(record))
        return news

    def _close_block(
        self,
        target: TargetContext,
        probe: ProbeDetectors,
        signal: SignalName,
        block: OpenBlock,
        now: float,
    ) -> None:
        normal, track, settings = self.normals[probe.normal], probe.tracks[signal], target.settings
        normal.used_at = now
        if baseline := normal.baselines.get(signal):
            baseline.update_limits(settings.min_slowdown)
            for each in (*track.learned, block):
                track.judge(each.summary(baseline.overlap), baseline, now)
            track.learned = []
            if track.alarm and not track.alarm.since:
                normal.ailing_at = now
            if track.is_faster(baseline, IMPROVEMENT_SPAN):
                self._follow_improvement(probe.normal, signal, now)
        else:
            stride = math.ceil(len(block.seen) / KEPT_WHILE_LEARNING)
            track.learned[:0] = normal.unfinished.pop(signal, [])
            track.learned.append(OpenBlock(block.start, block.seen[::stride]))
            if len(track.learned) >= settings.learning_blocks:
                baseline = normal.baselines[signal] = found(track.learned, track.history)
                baseline.update_limits(settings.min_slowdown)
                track.recent = [each.summary(baseline.overlap) for each in track.learned[-100:]]
                track.learned = []
        if signal == "ttft":
            healthy = not any(each.alarm for each in probe.tracks.values())
            probe.evidence.close_block(
                normal.usual, healthy and (not baseline or not track.learned)
            )
            if healthy and (not baseline or track.unjudged >= KEPT_BLOCKS):
                normal.identity = target.identity
            if not healthy:
                del probe.evidence.recent[: -evidence.RECENT_BLOCKS]

    def _members(self, normal: str) -> Iterator[tuple[TargetContext, ProbeDetectors]]:
        return (
            (t, p) for t in self.targets.values() for p in t.probes.values() if p.normal == normal
        )

    def _follow_improvement(self, normal: str, signal: SignalName, now: float) -> None:
        """Only if every live replica is faster: one on better hardware must not condemn all."""
        baseline = self.normals[normal].baselines[signal]
        tracks = [
            probe.tracks[signal]
            for target, probe in self._members(normal)
            if now - target.seen_at < CLEARING_SPAN * target.settings.block
        ]
        if all(track.is_faster(baseline, CLEARING_SPAN) for track in tracks):
            latest = [track.recent[-min(track.unjudged, 2 * CLEARING_SPAN) :] for track in tracks]
            baseline.follow_improvement(
                max(latest, key=lambda blocks: sum(b.typical for b in blocks) / len(blocks))
            )
            for track in tracks:
                track.start_over()

    def _explain(
        self, alarm: Alarm, target: TargetContext, probe: ProbeDetectors, signal: SignalName
    ) -> None:
        normal, track = self.normals[probe.normal], probe.tracks[signal]
        usual = evidence.ratios(normal.usual.sums)
        alarm.cause, alarm.evidence = diagnose(signal, usual, probe.evidence.now())
        if alarm.in_tail:
            share = f"{alarm.size.value:.0%} more of the requests take over twice the median"
            alarm.evidence.insert(0, share)
        # The server may have been away for a while between its last good block and the onset.
        good = [block.start for block in track.recent if block.start < alarm.onset] or [alarm.onset]
        slack = CHANGE_WITHIN_BLOCKS * target.settings.block
        changes = list(target.changes)
        if probe.joined_at is not None:
            changes.append((probe.joined_at, _change(normal.identity, target.identity) or RESTART))
        near = [what for at, what in changes if good[-1] - slack <= at <= alarm.onset + slack]
        alarm.since = alarm.since or min(reversed(near), key=RESTART.__eq__, default=None)

    def _add_sample(self, sample: Sample) -> None:
        for name in sample.targets if sample.server else ():
            assert sample.server is not None
            target = self._target(name, sample.time)
            since, before = target.server or (sample.time, None)
            findings = list(evidence.of_server(sample.server, before, sample.time - since))
            target.server = sample.time, sample.server
            for probe in target.probes.values():
                probe.evidence.note(findings)
        for gpu in sample.gpus:
            for name in gpu.targets:
                for probe in self._target(name, sample.time).probes.values():
                    probe.evidence.note(evidence.of_gpu(gpu))

    def _add_event(self, event: Event) -> Iterator[AlarmEvent]:
        target, change = self._target(event.target, event.time), None
        if isinstance(event, Started):
            target.settings, target.server = event.settings or AlarmSettings(), None
        elif isinstance(event, Restart):
            change = RESTART
        elif isinstance(event, ServerEvent) and event.model:
            before, target.identity = target.identity, (event.model, event.version or "")
            change = _change(before, target.identity)
        elif isinstance(event, Resumed) and (probe := target.probes.get(event.probe)):
            probe.counted_at, target.server = event.time, None
        elif isinstance(event, Removed):
            yield from self._remove(event, target)
        elif isinstance(event, BaselineAccepted) and (probe := target.probes.get(event.probe)):
            yield from self._accept(event, probe)
        if change:
            target.changes = [*target.changes[-7:], (event.time, change)]

    def _remove(self, event: Removed, target: TargetContext) -> Iterator[AlarmEvent]:
        """A baseline of its own is kept for a while, in case that it was removed by mistake."""
        if probe := target.probes.get(name := event.probe or ""):
            yield from _clear_all(event.target, name, probe, event.time)
            if (normal := self.normals[probe.normal]).shared:
                del target.probes[name]
                for signal, track in probe.tracks.items():
                    longer = len(track.learned) > len(normal.unfinished.get(signal, ()))
                    if longer and signal not in normal.baselines:
                        normal.unfinished[signal] = track.learned
        if not (event.probe or target.probes):
            del self.targets[event.target]

    def _accept(self, event: BaselineAccepted, probe: ProbeDetectors) -> list[AlarmEvent]:
        normal = self.normals[probe.normal]
        for signal, baseline in normal.baselines.items():
            track = probe.tracks[signal]
            since = track.alarm.onset if track.alarm else -math.inf
            span = CLEARING_SPAN if track.alarm else SHORTEST
            blocks = [block for block in track.recent[-span:] if block.start >= since]
            # Where one signal is in alarm, the other's baseline is still good.
            if blocks and (track.alarm or not any(each.alarm for each in probe.tracks.values())):
                baseline.move_to(blocks)
        normal.usual, normal.identity = Usual(), self.targets[event.target].identity
        return _clear_all(event.target, event.probe, probe, event.time)


def _change(before: Identity | None, now: Identity | None) -> str | None:
    if not (before and now) or before == now:
        return None
    return f"model {now[0]}" if before[0] != now[0] else f"version {now[1]}"


def _latencies(record: Record) -> Iterator[tuple[SignalName, float]]:
    ttft, tpot = record.ttft_seconds, record.tpot_seconds
    if record.outcome is Outcome.TIMEOUT:  # it counts as slow, whatever is missing
        waited = record.duration_seconds or ttft or 3600.0
        if ttft and record.output_tokens and waited > ttft:
            tpot = (waited - ttft) / record.output_tokens
        ttft = ttft or waited
    if ttft and ttft > 0:
        yield "ttft", ttft
    if tpot and tpot > 0:
        yield "tpot", tpot


def _clear_all(target: str, name: str, probe: ProbeDetectors, now: float) -> list[AlarmEvent]:
    alarms = {signal: track.alarm for signal, track in probe.tracks.items()}
    for track in probe.tracks.values():
        track.start_over()
    return [
        _event(target, name, s, alarm, now, raised=False) for s, alarm in alarms.items() if alarm
    ]


def _event(
    target: str, probe: str, signal: SignalName, alarm: Alarm, now: float, raised: bool
) -> AlarmEvent:
    kind = AlarmRaised if raised else AlarmCleared
    return kind(
        time=now,
        target=target,
        probe=probe,
        signal=signal,
        onset=alarm.onset,
        ratio=round(alarm.ratio, 3),
        cause=alarm.cause,
        since=alarm.since,
        evidence=tuple(alarm.evidence),
    )
