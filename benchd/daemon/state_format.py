"""Format 1 of `state.json`, and its conversion to and from the daemon's in-memory state.

The `Stored...` structs describe the JSON exactly as benchd 0.1.0 wrote it. Users' baselines are in
that form, so never add, rename or remove a field here. The structs use none of the alarm's classes,
which are free to change: only the two conversions below them have to follow.

To introduce format 2, declare its structs in a module of their own, write a function from a
`StoredState` to them, and have `StateDirectory.load` choose the schema by the file's version. The
structs here then stay as the reader of old files, and the conversions go.

Times are Unix times in seconds. A "log latency" is the natural logarithm of a latency in seconds.
A "span" is the length of a window, in blocks.
"""

from functools import partial
from operator import attrgetter
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import asdict

from benchd.alarm.active_alarm import Alarm
from benchd.alarm.baseline import Baseline, BlockHistory, PreviousLevel, Thresholds
from benchd.alarm.blocks import Block, RawBlock
from benchd.alarm.detector import RegressionDetector
from benchd.alarm.evidence import HealthyEvidence, RecentEvidence
from benchd.alarm.noise import NoiseModel, RunningMean
from benchd.alarm.probe_detector import ProbeDetector
from benchd.alarm.signal_detector import SignalDetector
from benchd.alarm.target_context import TargetContext
from benchd.alarm.workload_baselines import WorkloadBaselines
from benchd.core.events import AlarmSettings
from benchd.core.samples import ServerState
from benchd.daemon.pauses import Pause, Scope

FORMAT_VERSION = 1

StoredSignalName = Literal["ttft", "tpot"]
STORED_SIGNALS: tuple[StoredSignalName, ...] = ("ttft", "tpot")

# The start time, the trimmed mean and the mean of the log latencies, and the tail share.
StoredBlock = tuple[float, float, float, float]
StoredMean = tuple[float, float]  # the value and its weight
StoredIdentity = tuple[str, str]  # the server's model and version
StoredSums = dict[str, tuple[float, float]]  # each measurement's numerator and denominator


class StoredRawBlock(Struct, frozen=True):
    """The requests of one block."""

    start: float
    seen: list[tuple[float, int]]  # each request's log latency and overlap class


class StoredNoiseModel(Struct, frozen=True):
    """The healthy level of a block statistic, and its variances."""

    level: StoredMean
    steps: list[StoredMean]  # the Allan variance for spans of 1, 2, 4 ... 128 blocks
    spread: StoredMean  # the variance of 8-block means about the level


class StoredPreviousLevel(Struct, frozen=True):
    """A baseline's levels before it followed an improvement."""

    typical: StoredMean  # log latency
    tail: StoredMean
    founded_at: float
    until_age: int  # the baseline's age after which these are dropped


class StoredThresholds(Struct, frozen=True):
    """For each span, the excess over the baseline that raises an alarm."""

    typical: dict[int, float]  # log latency
    tail: dict[int, float]
    noise: dict[int, float]  # the standard deviation of the mean log latency
    age: int  # the baseline's age when these were computed
    min_slowdown: float


class StoredBaseline(Struct, frozen=True):
    """The baseline of one signal."""

    typical: StoredNoiseModel  # log latency
    tail: StoredNoiseModel
    overlap: dict[int, float]  # the log latency that each overlap class adds
    founded_at: float  # when the level was last set
    age: int  # in blocks
    latest: float  # a block that starts after this time adds to the age
    former: StoredPreviousLevel | None
    limits: StoredThresholds


class StoredHealthyEvidence(Struct, frozen=True):
    """The measurements for diagnosis, summed over healthy blocks."""

    sums: StoredSums
    blocks: int


class StoredWorkload(Struct, frozen=True):
    """What was learned about one workload on one target or group."""

    baselines: dict[StoredSignalName, StoredBaseline]
    usual: StoredHealthyEvidence
    shared: bool  # whether it belongs to a group of replicas
    used_at: float
    identity: StoredIdentity | None  # of the last replica that proved healthy
    ailing_at: float  # when a replica last had an alarm that followed no change of the server
    unfinished: dict[StoredSignalName, list[StoredRawBlock]]  # from replicas that left


class StoredAlarm(Struct, frozen=True):
    """An active alarm."""

    raised_at: float
    onset: float
    ratio: float
    in_tail: bool
    size: StoredMean  # the mean excess over the baseline since the onset
    recurring: bool  # the slowdown is intermittent
    repeated: bool  # another alarm cleared within the day before
    cause: str
    since: str | None
    evidence: list[str]


class StoredBlockHistory(Struct, frozen=True):
    """The statistics of the last consecutive blocks that were added to the baseline."""

    typical: list[float]  # log latency
    tail: list[float]


class StoredSignal(Struct, frozen=True):
    """The detector of one signal of one probe."""

    open: StoredRawBlock  # the block that is being filled
    learned: list[StoredRawBlock]  # collected while there is no baseline
    recent: list[StoredBlock]
    unjudged: int  # how many of the last recent blocks may still raise an alarm
    waiting: int  # how many of the last recent blocks have yet to be added to the baseline
    history: StoredBlockHistory
    alarm: StoredAlarm | None
    cleared_at: float  # -86400 if no alarm has cleared


class StoredRecentEvidence(Struct, frozen=True):
    """The measurements for diagnosis in the open block, and in the last closed blocks."""

    open: StoredSums
    recent: list[StoredSums]


class StoredProbe(Struct, frozen=True):
    """The detectors of one probe."""

    normal: str  # a key of `StoredDetector.normals`
    tracks: dict[StoredSignalName, StoredSignal]
    evidence: StoredRecentEvidence
    counted_at: float  # the time of the last usable request
    joined_at: float | None  # when it took on a baseline that other replicas had learned
    blind: bool  # whether it has had no usable request for a while


class StoredSettings(Struct, frozen=True):
    """The alarm's settings."""

    block: Annotated[float, Meta(gt=0)]  # seconds
    learning_blocks: Annotated[int, Meta(gt=0)]
    min_slowdown: Annotated[float, Meta(gt=1)]


class StoredServerMetrics(Struct, frozen=True, omit_defaults=True):
    """One reading of a server's own metrics. Those that the server lacks are left out."""

    running: float | None = None
    waiting: float | None = None
    kv_cache_usage: float | None = None
    prefix_cache_hits: float | None = None
    prefix_cache_queries: float | None = None
    prefix_cache_hit_ratio: float | None = None
    preemptions: float | None = None
    requests: float | None = None
    input_tokens: float | None = None
    output_tokens: float | None = None
    ttft_seconds: float | None = None
    first_tokens: float | None = None
    prefill_seconds: float | None = None
    started_at: float | None = None


class StoredTarget(Struct, frozen=True):
    """One target and its probes."""

    settings: StoredSettings
    probes: dict[str, StoredProbe]
    server: tuple[float, StoredServerMetrics] | None  # the last reading, with its time
    identity: StoredIdentity | None
    changes: list[tuple[float, str]]  # restarts, new versions and new models, with their times
    seen_at: float


class StoredDetector(Struct, frozen=True):
    """Everything that the alarm knows."""

    targets: dict[str, StoredTarget]
    # A key is four lines: "target NAME" or "group NAME", the probe's name, the workload's
    # fingerprint, and the block length in seconds.
    normals: dict[str, StoredWorkload]


class StoredScope(Struct, frozen=True):
    """The target or group, and the probe, that are paused. None means all."""

    target: str | None
    probe: str | None


class StoredPause(Struct, frozen=True):
    """A pause that an operator ordered."""

    scope: StoredScope
    until: float


class StoredState(Struct, frozen=True):
    """The value of `state` in `state.json`."""

    watch: StoredDetector
    pauses: list[StoredPause]


# From memory to format 1. This runs on the event loop every minute, for every probe, so lists and
# dictionaries of plain values are shared and not copied.


def to_stored_json(detector: RegressionDetector, pauses: list[Pause]) -> bytes:
    """The JSON of a `StoredState`.

    The encoder calls each target's and workload's conversion when it reaches it, and frees the
    result before the next. Converting them all first takes twice as long, largely because the many
    live tuples set off full garbage collections.
    """
    targets = {name: partial(_store_target, each) for name, each in detector.targets.items()}
    workloads = {key: partial(_store_workload, each) for key, each in detector.workloads.items()}
    state = {
        "watch": {"targets": targets, "normals": workloads},
        "pauses": [
            StoredPause(StoredScope(pause.scope.target, pause.scope.probe), pause.until)
            for pause in pauses
        ],
    }
    return msgspec.json.encode(state, enc_hook=lambda convert: convert())


# Blocks are most of the state, and `attrgetter` builds their tuples without running Python code.
_store_block = attrgetter("start", "log_latency", "mean_log_latency", "tail_share")
_store_mean = attrgetter("value", "weight")
_read_server_metrics = attrgetter(*StoredServerMetrics.__struct_fields__)


def _store_target(target: TargetContext) -> StoredTarget:
    server = None
    if target.last_sample:
        time, metrics = target.last_sample
        server = time, StoredServerMetrics(*_read_server_metrics(metrics))
    return StoredTarget(
        settings=StoredSettings(
            block=target.settings.block,
            learning_blocks=target.settings.learning_blocks,
            min_slowdown=target.settings.min_slowdown,
        ),
        probes={name: _store_probe(probe) for name, probe in target.probes.items()},
        server=server,
        identity=target.identity,
        changes=target.changes,
        seen_at=target.seen_at,
    )


def _store_probe(probe: ProbeDetector) -> StoredProbe:
    return StoredProbe(
        normal=probe.workload_key,
        tracks={name: _store_signal(probe.signals[name]) for name in STORED_SIGNALS},
        evidence=StoredRecentEvidence(
            open=probe.evidence.open_sums, recent=probe.evidence.closed_sums
        ),
        counted_at=probe.last_usable_at,
        joined_at=probe.joined_at,
        blind=probe.no_data,
    )


def _store_signal(signal: SignalDetector) -> StoredSignal:
    return StoredSignal(
        open=_store_raw_block(signal.open_block),
        learned=[_store_raw_block(block) for block in signal.learning_blocks],
        recent=list(map(_store_block, signal.recent)),
        unjudged=signal.eligible_count,
        waiting=signal.pending_count,
        history=StoredBlockHistory(
            typical=signal.history.log_latencies, tail=signal.history.tail_shares
        ),
        alarm=_store_alarm(signal.alarm) if signal.alarm else None,
        cleared_at=signal.cleared_at,
    )


def _store_raw_block(block: RawBlock) -> StoredRawBlock:
    return StoredRawBlock(start=block.start, seen=block.observations)


def _store_alarm(alarm: Alarm) -> StoredAlarm:
    return StoredAlarm(
        raised_at=alarm.raised_at,
        onset=alarm.onset,
        ratio=alarm.ratio,
        in_tail=alarm.in_tail,
        size=_store_mean(alarm.mean_excess),
        recurring=alarm.intermittent,
        repeated=alarm.repeated,
        cause=alarm.cause,
        since=alarm.since,
        evidence=alarm.evidence,
    )


def _store_workload(workload: WorkloadBaselines) -> StoredWorkload:
    return StoredWorkload(
        baselines={
            name: _store_baseline(workload.baselines[name])
            for name in STORED_SIGNALS
            if name in workload.baselines
        },
        usual=StoredHealthyEvidence(
            sums=workload.healthy_evidence.sums, blocks=workload.healthy_evidence.blocks
        ),
        shared=workload.shared,
        used_at=workload.used_at,
        identity=workload.healthy_identity,
        ailing_at=workload.unattributed_alarm_at,
        unfinished={
            name: [_store_raw_block(block) for block in workload.unfinished_learning[name]]
            for name in STORED_SIGNALS
            if name in workload.unfinished_learning
        },
    )


def _store_baseline(baseline: Baseline) -> StoredBaseline:
    previous, thresholds = baseline.previous_level, baseline.thresholds
    return StoredBaseline(
        typical=_store_noise_model(baseline.latency),
        tail=_store_noise_model(baseline.tail),
        overlap=baseline.overlap_costs,
        founded_at=baseline.level_set_at,
        age=baseline.age,
        latest=baseline.aged_until,
        former=_store_previous_level(previous) if previous else None,
        limits=StoredThresholds(
            typical=thresholds.latency,
            tail=thresholds.tail,
            noise=thresholds.latency_sigmas,
            age=thresholds.age,
            min_slowdown=thresholds.min_slowdown,
        ),
    )


def _store_previous_level(previous: PreviousLevel) -> StoredPreviousLevel:
    return StoredPreviousLevel(
        typical=_store_mean(previous.latency),
        tail=_store_mean(previous.tail),
        founded_at=previous.level_set_at,
        until_age=previous.until_age,
    )


def _store_noise_model(model: NoiseModel) -> StoredNoiseModel:
    return StoredNoiseModel(
        level=_store_mean(model.level),
        steps=list(map(_store_mean, model.allan_variances)),
        spread=_store_mean(model.total_variance),
    )


# From format 1 to memory.


def from_stored(stored: StoredState) -> tuple[RegressionDetector, list[Pause]]:
    """The detector takes over the lists of `stored`, and goes on to change them."""
    detector = RegressionDetector(
        targets={name: _restore_target(target) for name, target in stored.watch.targets.items()},
        workloads={key: _restore_workload(each) for key, each in stored.watch.normals.items()},
    )
    pauses = [
        Pause(Scope(target=pause.scope.target, probe=pause.scope.probe), pause.until)
        for pause in stored.pauses
    ]
    return detector, pauses


def _restore_target(stored: StoredTarget) -> TargetContext:
    sample = None
    if stored.server:
        time, metrics = stored.server
        sample = time, ServerState(**asdict(metrics))
    return TargetContext(
        settings=AlarmSettings(
            block=stored.settings.block,
            learning_blocks=stored.settings.learning_blocks,
            min_slowdown=stored.settings.min_slowdown,
        ),
        probes={name: _restore_probe(probe) for name, probe in stored.probes.items()},
        last_sample=sample,
        identity=stored.identity,
        changes=stored.changes,
        seen_at=stored.seen_at,
    )


def _restore_probe(stored: StoredProbe) -> ProbeDetector:
    return ProbeDetector(
        workload_key=stored.normal,
        signals={name: _restore_signal(signal) for name, signal in stored.tracks.items()},
        evidence=RecentEvidence(open_sums=stored.evidence.open, closed_sums=stored.evidence.recent),
        last_usable_at=stored.counted_at,
        joined_at=stored.joined_at,
        no_data=stored.blind,
    )


def _restore_signal(stored: StoredSignal) -> SignalDetector:
    return SignalDetector(
        open_block=_restore_raw_block(stored.open),
        learning_blocks=[_restore_raw_block(block) for block in stored.learned],
        recent=[
            Block(start=start, log_latency=trimmed_mean, mean_log_latency=mean, tail_share=tail)
            for start, trimmed_mean, mean, tail in stored.recent
        ],
        eligible_count=stored.unjudged,
        pending_count=stored.waiting,
        history=BlockHistory(log_latencies=stored.history.typical, tail_shares=stored.history.tail),
        alarm=_restore_alarm(stored.alarm) if stored.alarm else None,
        cleared_at=stored.cleared_at,
    )


def _restore_raw_block(stored: StoredRawBlock) -> RawBlock:
    return RawBlock(start=stored.start, observations=stored.seen)


def _restore_alarm(stored: StoredAlarm) -> Alarm:
    return Alarm(
        raised_at=stored.raised_at,
        onset=stored.onset,
        ratio=stored.ratio,
        in_tail=stored.in_tail,
        mean_excess=_restore_mean(stored.size),
        intermittent=stored.recurring,
        repeated=stored.repeated,
        cause=stored.cause,
        since=stored.since,
        evidence=stored.evidence,
    )


def _restore_workload(stored: StoredWorkload) -> WorkloadBaselines:
    return WorkloadBaselines(
        baselines={name: _restore_baseline(each) for name, each in stored.baselines.items()},
        healthy_evidence=HealthyEvidence(sums=stored.usual.sums, blocks=stored.usual.blocks),
        shared=stored.shared,
        used_at=stored.used_at,
        healthy_identity=stored.identity,
        unattributed_alarm_at=stored.ailing_at,
        unfinished_learning={
            name: [_restore_raw_block(block) for block in blocks]
            for name, blocks in stored.unfinished.items()
        },
    )


def _restore_baseline(stored: StoredBaseline) -> Baseline:
    return Baseline(
        latency=_restore_noise_model(stored.typical),
        tail=_restore_noise_model(stored.tail),
        overlap_costs=stored.overlap,
        level_set_at=stored.founded_at,
        age=stored.age,
        aged_until=stored.latest,
        previous_level=_restore_previous_level(stored.former) if stored.former else None,
        thresholds=Thresholds(
            latency=stored.limits.typical,
            tail=stored.limits.tail,
            latency_sigmas=stored.limits.noise,
            age=stored.limits.age,
            min_slowdown=stored.limits.min_slowdown,
        ),
    )


def _restore_previous_level(stored: StoredPreviousLevel) -> PreviousLevel:
    return PreviousLevel(
        latency=_restore_mean(stored.typical),
        tail=_restore_mean(stored.tail),
        level_set_at=stored.founded_at,
        until_age=stored.until_age,
    )


def _restore_noise_model(stored: StoredNoiseModel) -> NoiseModel:
    return NoiseModel(
        level=_restore_mean(stored.level),
        allan_variances=[_restore_mean(variance) for variance in stored.steps],
        total_variance=_restore_mean(stored.spread),
    )


def _restore_mean(stored: StoredMean) -> RunningMean:
    value, weight = stored
    return RunningMean(value=value, weight=weight)
