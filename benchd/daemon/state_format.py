"""Format 2 of `state.json`: what the daemon writes, and reads back.

These structs are the schema of the file. Users' baselines are in that form, so a field here is
never renamed or removed, and one that is added has a default. Any other change needs a new format
and a migration, as `state_format_1` has. `state_json` converts to and from the live state.

`Floats` are stored as an array of numbers or, in single precision, as their little-endian bytes.
Bytes are stored as base64.

Times are Unix times in seconds. A "log latency" is the natural logarithm of a latency in seconds.
The modules of `benchd.alarm` and `benchd.notify`, and probe_memory.py, explain each field.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from benchd.alarm.floats import Floats
from benchd.daemon.state_format_1 import StoredPause, StoredServerMetrics, StoredSettings

FORMAT_VERSION = 2

SignalName = Literal[
    "ttft",
    "tpot",
    "duration",
    "first_turn_ttft",
    "first_turn_tpot",
    "first_turn_duration",
    "later_turn_ttft",
    "later_turn_tpot",
    "later_turn_duration",
    "prefill",
    "uncached",
]
Statistic = Literal["latency", "tail", "paired", "load", "peers"]
Severity = Literal["warning", "critical"]
ProbeName = tuple[str, str]  # of its target, and its own
ProbeState = Literal[
    "down", "stalled", "silent", "regressed", "failing", "starting", "paused", "learning", "ok"
]
TroubleKind = Literal[
    "unserved",
    "down",
    "wrong_output",
    "errors",
    "regression",
    "cold_cache",
    "slo",
    "incomplete",
    "slow_burn",
    "shortened",
    "silent",
    "blind",
    "not_learning",
    "daemon",
]
Pair = tuple[float, float]
Sums = dict[str, Pair]  # each measurement's numerator and denominator
Identity = tuple[str, str]  # the server's model and version


class Row(Struct, array_like=True, gc=False):
    """The base of what there is much of, which is stored as an array without its field names."""


class Mean(Row):
    value: float
    weight: float


class Controls(Row):
    paired: float | None
    load: float | None
    peers: float | None


class RecentBlocks(Row):
    packed: bytes  # as alarm/recent_blocks.py describes


class RawBlock(Row):
    start: float
    log_latencies: Floats
    overlaps: bytearray
    sizes: list[tuple[int, ...]] | None
    preceding: int
    requests: int
    timeouts: int
    failures: int
    controls: Controls


class Noise(Row):
    moments: Floats


class Cycle(Row):
    offsets: Floats
    hours: Floats


class Pattern(Struct):
    slots: dict[int, float]  # by Unix time divided by 900


class Thresholds(Struct):
    limits: dict[int, float]
    sigmas: Floats
    control_weight: float
    floor: float
    blocks: float
    min_slowdown: float


class StatisticBaseline(Struct):
    level: Mean
    control_level: Mean
    level_set_at: float
    noise: Noise
    cycle: Cycle
    pattern: Pattern
    thresholds: Thresholds


class SizeCosts(Struct, frozen=True):
    means: tuple[float, ...] = ()
    shares: tuple[float, ...] = ()
    offset: float = 0.0


class Baseline(Struct):
    statistics: dict[Statistic, StatisticBaseline]
    overlap_costs: dict[int, float]
    block_requests: Mean
    age: int
    aged_until: float
    unrefreshed_blocks: int
    size_costs: SizeCosts = SizeCosts()


class HealthyEvidence(Struct):
    sums: Sums
    blocks: dict[str, int]


class UsualEndings(Struct):
    total: float = 0.0
    context_full: dict[int, float] = {}


class RecentEndings(Struct):
    full_at: list[int | None] = []
    shorter_since: float | None = None
    is_lasting: bool = False


class Workload(Struct):
    baselines: dict[SignalName, Baseline]
    healthy_evidence: HealthyEvidence
    shared: bool
    used_at: float
    healthy_identity: Identity | None
    unattributed_alarm_at: float
    unfinished_learning: dict[SignalName, list[RawBlock]]
    latest: dict[SignalName, dict[str, Pair]]
    long_prompt_words: int | None
    predecessor: str | None
    dataset: str | None
    usual_endings: UsualEndings = field(default_factory=UsualEndings)


class OwnPart(Struct):
    mean_excess: Mean
    jump: float | None
    excess_before: float
    host_sigma: float
    is_enough: bool


class Shift(Struct):
    onset: float
    direction: int
    size: Mean
    blocks: int
    block_variance: Mean
    allowance: float
    own_part: OwnPart | None


class StatisticDetector(Struct):
    excess: Floats
    shift: Shift | None
    totals: Floats
    slots: dict[int, float]
    allowance: float
    blocks_without_allowance: int
    peak: float


class Windows(Row):
    means: Floats
    blocks: int


class Alarm(Struct):
    raised_at: float
    onset: float
    ratio: float
    peak_ratio: float
    surely_reached: float
    severity: Severity
    blocks: int
    blocks_since_raised: int
    usual_failure_share: float
    intermittent: bool
    inherited: bool
    held_by_failures: bool
    cause: str
    since: str | None
    notes: list[str]
    findings: list[str]
    evidence_period: Pair | None
    explained_ratio: float


class Signal(Struct):
    open_block: RawBlock
    learning_blocks: list[RawBlock]
    recent: RecentBlocks
    statistics: dict[Statistic, StatisticDetector]
    pending_count: int
    windows: dict[Statistic, Windows]
    alarm: Alarm | None
    last_cleared: tuple[float, str] | None
    measured_at: float
    missed: int
    blind: bool


class EvidenceBlock(Row):
    start: float
    packed: bytes  # `Sums`, as MessagePack
    load: float | None


class RecentEvidence(Struct):
    opened_at: float
    numerators: dict[str, float]
    denominators: dict[str, float]
    closed: list[EvidenceBlock]


class Probe(Struct):
    workload_key: str
    signals: dict[SignalName, Signal]
    evidence: RecentEvidence
    last_usable_at: float
    joined_at: float | None
    last_closed: dict[SignalName, Pair]
    converses: bool = False
    last_turns: dict[str, tuple[int, int]] = {}
    later_turn_failed: bool = False
    endings: RecentEndings = field(default_factory=RecentEndings)


class Target(Struct):
    settings: StoredSettings
    probes: dict[str, Probe]
    last_sample: tuple[float, StoredServerMetrics] | None
    identity: Identity | None
    changes: list[tuple[float, str]]
    seen_at: float


class Detector(Struct):
    targets: dict[str, Target]
    # A key is four lines: "target NAME" or "group NAME", the probe's name, the workload's
    # fingerprint, and the block length in seconds.
    workloads: dict[str, Workload]


class SlowBurn(Struct):
    periods: list[tuple[int, int]]
    is_active: bool
    open_misses: int
    open_requests: int
    open_seconds: float


class ProbeMemory(Struct):
    state: ProbeState
    since: float | None
    learning_seconds: float
    learned_until: float
    slow_burn: SlowBurn


class Finding(Struct):
    kind: TroubleKind
    severity: Severity | None
    probe: ProbeName | None
    reason: str
    began: float
    seen_at: float
    evidence: tuple[str, ...]
    ratio: float | None
    cause: str | None


class Condition(Struct):
    kind: TroubleKind
    severity: Severity
    probes: set[ProbeName]
    absent_seconds: float


class Incident(Struct):
    name: str
    labels: dict[str, str]
    began: float
    seen_at: float
    conditions: list[Condition]
    findings: Annotated[list[Finding], Meta(min_length=1)]
    affected: int
    probes: int
    news: Literal["started", "worse", "ended"] | None
    batch: str | None
    worst: tuple[bool, int]
    recurrences: int
    was_accepted: bool
    ending: Literal["recovered", "eased", "accepted", "removed"] | None
    seconds_since_ending: float
    targets_down: int = 0


class StoredState(Struct):
    """The value of `state` in `state.json`."""

    detector: Detector
    pauses: list[StoredPause]
    probes: dict[str, dict[str, ProbeMemory]] = {}  # by target and probe
    # By a digest of the receiver's `url` setting, and by "target NAME", "group NAME" or "daemon".
    incidents: dict[str, dict[str, Incident]] = {}
    timers: dict[str, dict[str, dict[str, Pair]]] = {}
