"""Format 1 of `state.json`, exactly as benchd 0.1.0 wrote it. `state_migration` reads it.

Users' baselines are in this form, so never add, rename or remove a field here.

Times are Unix times in seconds. A "log latency" is the natural logarithm of a latency in seconds.
A "span" is the length of a window, in blocks.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

StoredSignalName = Literal["ttft", "tpot"]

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
