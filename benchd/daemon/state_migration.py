"""Reads a state in format 1 into today's structs. Levels, noise, alarms and pauses carry over.

What format 1 did not have is learned from then on: the controls, the daily patterns and the
baselines of `duration` and `prefill`.
"""

import math

import msgspec

from benchd.alarm.active_alarm import CRITICAL_RATIO, LASTING_BLOCKS, Alarm
from benchd.alarm.baseline import Baseline, StatisticBaseline
from benchd.alarm.blocks import MIN_REQUESTS, Block, RawBlock
from benchd.alarm.detector import RegressionDetector
from benchd.alarm.diagnosis import UNKNOWN_CAUSE
from benchd.alarm.evidence import EvidenceBlock, HealthyEvidence, RecentEvidence
from benchd.alarm.floats import floats, short_floats
from benchd.alarm.improvement import LARGE_IMPROVEMENT
from benchd.alarm.noise import DRIFT_SPAN, SPANS, Moments, NoiseModel, RunningMean
from benchd.alarm.probe_detector import ProbeDetector
from benchd.alarm.recent_blocks import RecentBlocks
from benchd.alarm.shift import Shift
from benchd.alarm.signal_detector import SignalDetector
from benchd.alarm.statistic import Statistic
from benchd.alarm.statistic_detector import StatisticDetector
from benchd.alarm.target_context import TargetContext
from benchd.alarm.workload_baselines import WorkloadBaselines
from benchd.core.events import AlarmSettings
from benchd.core.samples import ServerState
from benchd.daemon import state_format_1 as old
from benchd.daemon.pauses import Pause


class _DetectorOutline(msgspec.Struct):
    targets: dict[str, msgspec.Raw]
    normals: dict[str, msgspec.Raw]


class _Outline(msgspec.Struct):
    """An `old.StoredState` whose large parts are not decoded yet."""

    watch: _DetectorOutline
    pauses: list[old.StoredPause]


def from_format_1(encoded: bytes | msgspec.Raw) -> tuple[RegressionDetector, list[Pause]]:
    """Decodes one workload or target at a time, since all at once would double the memory."""
    stored = msgspec.json.decode(encoded, type=_Outline)
    workloads = {
        key: _workload(msgspec.json.decode(each, type=old.StoredWorkload))
        for key, each in stored.watch.normals.items()
    }
    targets = {
        name: _target(msgspec.json.decode(each, type=old.StoredTarget), workloads)
        for name, each in stored.watch.targets.items()
    }
    pauses = msgspec.convert(stored.pauses, list[Pause], from_attributes=True)
    return RegressionDetector(targets, workloads), pauses


def _workload(stored: old.StoredWorkload) -> WorkloadBaselines:
    usual = stored.usual
    return WorkloadBaselines(
        baselines={name: _baseline(each) for name, each in stored.baselines.items()},
        healthy_evidence=HealthyEvidence(usual.sums, dict.fromkeys(usual.sums, usual.blocks)),
        shared=stored.shared,
        used_at=stored.used_at,
        healthy_identity=stored.identity,
        unattributed_alarm_at=stored.ailing_at,
        unfinished_learning={
            name: [_raw_block(block) for block in blocks]
            for name, blocks in stored.unfinished.items()
        },
    )


def _baseline(stored: old.StoredBaseline) -> Baseline:
    latency, tail, set_at = stored.typical.level, stored.tail.level, stored.founded_at
    # A small improvement was followed on probation. Now it is followed only once it has lasted.
    if (former := stored.former) and former.typical[0] - latency[0] <= LARGE_IMPROVEMENT:
        latency, tail, set_at = former.typical, former.tail, former.founded_at
    baseline = Baseline(
        statistics={
            "latency": _statistic(latency, stored.typical, set_at),
            "tail": _statistic(tail, stored.tail, set_at),
        },
        overlap_costs=stored.overlap,
        block_requests=RunningMean(MIN_REQUESTS, 0),  # until the first new block says
        age=stored.age,
        aged_until=stored.latest,
    )
    baseline.recompute_thresholds(stored.limits.min_slowdown)
    return baseline


def _statistic(
    level: old.StoredMean, noise: old.StoredNoiseModel, set_at: float
) -> StatisticBaseline:
    """Format 1 counted a window at every block, so its weights are a span times too large."""
    allan = [
        Moments(value=variance, count=weight / span)
        for span, (variance, weight) in zip(SPANS, noise.steps, strict=True)
    ]
    total = Moments(value=noise.spread[0], count=noise.spread[1] / DRIFT_SPAN)
    return StatisticBaseline(
        level=RunningMean(*level),
        control_level=RunningMean(0.0, level[1]),
        level_set_at=set_at,
        noise=NoiseModel.of(allan, total),
    )


def _target(stored: old.StoredTarget, workloads: dict[str, WorkloadBaselines]) -> TargetContext:
    settings = msgspec.convert(stored.settings, AlarmSettings, from_attributes=True)
    sample = None
    if stored.server:
        sample = stored.server[0], ServerState(**msgspec.structs.asdict(stored.server[1]))
    return TargetContext(
        settings=settings,
        probes={
            name: _probe(probe, workloads[probe.normal], settings.block)
            for name, probe in stored.probes.items()
        },
        last_sample=sample,
        identity=stored.identity,
        changes=stored.changes,
        seen_at=stored.seen_at,
    )


def _probe(stored: old.StoredProbe, workload: WorkloadBaselines, block: float) -> ProbeDetector:
    # The blocks of evidence had no times. They were the last ones, one block length apart.
    sums, opened_at = stored.evidence.recent, stored.counted_at - block
    closed = [EvidenceBlock.of(opened_at - (len(sums) - n) * block, s) for n, s in enumerate(sums)]
    evidence = RecentEvidence(opened_at, closed=closed)
    evidence.add((name, *pair) for name, pair in stored.evidence.open.items())
    return ProbeDetector(
        workload_key=stored.normal,
        signals={
            name: _signal(signal, stored, workload.baselines.get(name), block)
            for name, signal in stored.tracks.items()
            if name in workload.baselines or signal.learned or signal.open.seen
        },
        evidence=evidence,
        last_usable_at=stored.counted_at,
        joined_at=stored.joined_at,
    )


def _signal(
    stored: old.StoredSignal, probe: old.StoredProbe, baseline: Baseline | None, block: float
) -> SignalDetector:
    recent = [Block(*each, requests=MIN_REQUESTS) for each in stored.recent]
    judged = recent[len(recent) - stored.unjudged :]
    statistics: dict[Statistic, StatisticDetector] = {}
    alarm = stored.alarm and _alarm(stored.alarm, recent, block)
    if baseline:
        values: dict[Statistic, list[float]] = {
            "latency": [each.log_latency for each in judged],
            "tail": [each.tail_share for each in judged],
        }
        for name, each in values.items():
            level, shift = baseline.statistics[name].level.value, None
            if alarm and stored.alarm and stored.alarm.in_tail == (name == "tail"):
                shift = Shift(alarm.onset, 1, RunningMean(*stored.alarm.size), alarm.blocks)
            statistics[name] = StatisticDetector(
                short_floats(value - level for value in each), shift
            )
    return SignalDetector(
        open_block=_raw_block(stored.open),
        learning_blocks=[_raw_block(each) for each in stored.learned],
        recent=RecentBlocks.of(recent),
        statistics=statistics,
        pending_count=stored.waiting,
        alarm=alarm or None,
        last_cleared=(stored.cleared_at, UNKNOWN_CAUSE) if stored.cleared_at > 0 else None,
        measured_at=probe.counted_at,
        blind=probe.blind,
    )


def _alarm(stored: old.StoredAlarm, recent: list[Block], block: float) -> Alarm:
    last_start = recent[-1].start if recent else stored.raised_at
    blocks = max(1, math.ceil((last_start - stored.onset) / block))
    # What the alerting rules of version 0.1.0 made critical stays so, or it would page again.
    was_critical = stored.ratio >= CRITICAL_RATIO or stored.since or blocks >= LASTING_BLOCKS
    notes = int(stored.in_tail)  # a tail alarm's first line of evidence gives its size
    return Alarm(
        raised_at=stored.raised_at,
        onset=stored.onset,
        ratio=stored.ratio,
        peak_ratio=stored.ratio,
        surely_reached=stored.ratio,
        severity="critical" if was_critical else "warning",
        blocks=blocks,
        blocks_since_raised=max(1, round((last_start - stored.raised_at) / block)),
        intermittent=stored.recurring,
        cause=stored.cause,
        since=stored.since,
        notes=stored.evidence[:notes],
        findings=stored.evidence[notes:],
        explained_ratio=stored.ratio,
    )


def _raw_block(stored: old.StoredRawBlock) -> RawBlock:
    return RawBlock(
        start=stored.start,
        log_latencies=floats(value for value, _ in stored.seen),
        overlaps=bytearray(overlap for _, overlap in stored.seen),
        requests=len(stored.seen),
    )
