"""The format of result files, which is also what the Python API returns.

Stored results must open in every later version: add fields with a default, and rename none.
"""

from typing import Any, Literal

from msgspec import Struct

from benchd.core.record import ClockSource, Outcome, SkipReason, TokenSource
from benchd.core.request import POOLING_APIS
from benchd.core.runs import Energy, PlanRow, Split
from benchd.core.signals import SIGNALS, TPOT, Signal, TurnKind
from benchd.core.stored_histogram import StoredHistogram
from benchd.core.units import describe_load
from benchd.results.verdict import ThresholdVerdict

VERSION = 1
MOST_BUFFERED = 0.05
FEW_TIMEOUTS = 0.1  # for each ok request; the server's work on them is wasted


class Latency(Struct, frozen=True):
    """The distribution of one latency, in seconds."""

    mean: float
    p50: float
    p90: float
    p95: float
    p99: float
    max: float


class Window(Struct, frozen=True):
    """Requests that ended one after another. The spread of the windows gives the intervals."""

    end_seconds: float
    requests: int
    good: int
    failed: int
    output_tokens: int
    histograms: dict[str, StoredHistogram]
    ttft_seconds: Latency | None = None
    tpot_seconds: Latency | None = None
    duration_seconds: Latency | None = None

    def latency(self, signal: Signal) -> Latency | None:
        latency: Latency | None = getattr(self, signal.field)
        return latency


class TurnFigures(Struct, frozen=True, kw_only=True):
    """The figures of the first turns of a run's conversations, or of all their later turns."""

    ok_requests: int
    input_tokens: int | None
    cached_tokens: int | None
    cached_fraction: float | None
    ttft_seconds: Latency | None
    tpot_seconds: Latency | None
    duration_seconds: Latency | None


SaturationCause = Literal["queueing", "slower_decode", "refusing"]


class Saturation(Struct, frozen=True):
    """A run's rate was more than the server could serve."""

    cause: SaturationCause
    offered_per_second: float
    sustained_per_second: float
    queue_seconds: float | None  # a part of the mean TTFT or, without streaming, the mean duration


class Scaling(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How one level of a sweep compares with linear scaling from the lowest level."""

    ideal_output_tokens_per_second: float
    measured_over_ideal: float
    knee: bool
    saturated: bool
    ideal_inputs_per_second: float | None = None  # for embeddings and rerank

    @property
    def ideal(self) -> float:
        """In the unit of its run's `throughput`."""
        return self.ideal_inputs_per_second or self.ideal_output_tokens_per_second


class Run(Struct, frozen=True, kw_only=True):
    """One measured run. docs/formats.md describes each field."""

    # What ran against what
    benchd_version: str
    time: float
    target: str
    url: str
    backend: str | None
    model: str | None
    server_version: str | None
    workload: str
    rate: float | None
    concurrency: int | None
    settings: dict[str, Any]
    interrupted: bool
    split: Split | None = None
    workers: int = 1  # the processes that sent its load
    row: PlanRow | None = None
    source: str | None = None  # the file that it is from, in a report of several
    # What was measured
    requests: dict[str, int]  # by outcome
    skipped: dict[str, int]  # by reason
    late_requests: int
    buffered_requests: int = 0
    truncated_requests: int = 0
    incomplete_requests: int = 0
    errors: dict[str, int]
    clock: ClockSource | None
    token_source: TokenSource | None
    input_tokens: int | None
    cached_tokens: int | None = None
    cached_fraction: float | None = None  # of the input tokens
    output_tokens: int
    inputs: int | None = None  # the texts that were embedded or scored
    elapsed_seconds: float
    requests_per_second: float
    input_tokens_per_second: float | None
    output_tokens_per_second: float
    inputs_per_second: float | None = None
    good_fraction: float | None
    offered_per_second: float | None = None
    dataset_notes: list[str] = []
    dataset_digest: str | None = None
    dataset_reading: str | None = None
    calibration_note: str | None = None
    exceeded_error_rate: float | None = None
    stopped_early: bool = False
    stable: bool | None = None
    scaling: Scaling | None = None
    saturation: Saturation | None = None
    energy_joules: float | None = None
    energy: Energy | None = None
    verdicts: list[ThresholdVerdict] = []
    ttft_seconds: Latency | None
    tpot_seconds: Latency | None
    duration_seconds: Latency | None
    connect_seconds: Latency | None
    lag_seconds: Latency | None
    chunk_gap_seconds: Latency | None = None
    chunk_gap_count: int = 0  # that were measured; in their histogram, one may stand for many
    chunk_gap_streams: int = 0  # whose chunks were all timed
    streams: int = 0  # that could have had gaps, whether or not they were in the sample
    missed_streams: int = 0  # outside the sample, that ended sooner than expected
    conversations: dict[str, int] = {}  # by how they ended
    first_turns: TurnFigures | None = None
    later_turns: TurnFigures | None = None
    histograms: dict[str, StoredHistogram]
    windows: list[Window]

    def __repr__(self) -> str:
        """Short, since pytest shows it for a failed assertion and the histograms are long."""
        facts = {
            "url": self.url,
            "requests": {outcome: count for outcome, count in self.requests.items() if count},
            "errors": self.errors,
            "requests_per_second": self.requests_per_second,
            **{signal.field: self.latency(signal) for signal in SIGNALS.values()},
            "verdicts": self.verdicts,
        }
        shown = ", ".join(f"{name}={value!r}" for name, value in facts.items() if value)
        return f"Run({shown}, ...)"

    @property
    def passed(self) -> bool:
        """Whether the run finished, a request succeeded and every threshold was surely met."""
        met = all(verdict.result == "pass" for verdict in self.verdicts)
        is_whole = not self.interrupted and self.exceeded_error_rate is None
        return self.ok_requests > 0 and is_whole and met

    @property
    def inconclusive(self) -> bool:
        """Whether benchd sent or timed too little of the load to judge the thresholds."""
        return any(verdict.result == "inconclusive" for verdict in self.verdicts)

    @property
    def is_buffered(self) -> bool:
        """Whether so many streams were buffered that the pace of the others is not the run's."""
        return self.buffered_requests > MOST_BUFFERED * self.ok_requests

    def measures(self, signal: Signal) -> bool:
        """Whether a gate may judge the run by that signal's figures, if it has any."""
        return not (signal.name == TPOT.name and self.is_buffered)

    @property
    def label(self) -> str:
        """The run's name in a table."""
        name = self.row.label if self.row else self.load_label
        return f"{self.source}: {name or self.target}" if self.source else name or self.target

    @property
    def streamed(self) -> bool:
        if self.settings:
            return self.settings.get("stream") is not False
        # Records that do not describe their run show it only by what they measured.
        return self.ttft_seconds is not None or self.duration_seconds is None

    @property
    def sustained_rate(self) -> float | None:
        """The requests per second that a saturated server can serve, unless timeouts hide that."""
        if self.saturation and self.requests[Outcome.TIMEOUT] <= FEW_TIMEOUTS * self.ok_requests:
            return self.saturation.sustained_per_second
        return None

    @property
    def ok_requests(self) -> int:
        return self.requests[Outcome.OK]

    @property
    def failed_requests(self) -> int:
        return sum(self.requests[outcome] for outcome in Outcome if outcome.failed)

    @property
    def withheld_requests(self) -> int:
        """The requests that were skipped because the server was slow or overloaded."""
        return sum(self.skipped[reason] for reason in SkipReason if reason.counts_against_server)

    @property
    def generates(self) -> bool:
        """False for embeddings and rerank."""
        return self.inputs is None and self.settings.get("api") not in POOLING_APIS

    @property
    def throughput(self) -> float:
        """The rate by which the run is judged, in its `throughput_unit`."""
        return self.output_tokens_per_second if self.generates else self.inputs_per_second or 0.0

    @property
    def throughput_unit(self) -> str:
        return "output tokens/s" if self.generates else "inputs/s"

    @property
    def joules_per_token(self) -> float | None:
        return self.energy.joules_per_token if self.energy else None

    @property
    def converses(self) -> bool:
        return self.first_turns is not None or bool(self.settings.get("turns"))

    @property
    def ended_conversations(self) -> int:
        """Those that were not left unfinished by benchd."""
        return sum(self.conversations.values()) - self.conversations.get("cancelled", 0)

    @property
    def load_label(self) -> str:
        return describe_load(self.rate, self.concurrency, self.converses)

    @property
    def rate_unit(self) -> str:
        return "conversations per second" if self.converses else "requests per second"

    def turns(self, kind: TurnKind) -> TurnFigures | None:
        return self.first_turns if kind == "first" else self.later_turns

    def latency(self, signal: Signal) -> Latency | None:
        holder = self.turns(signal.turns) if signal.turns else self
        latency: Latency | None = getattr(holder, signal.field, None)
        return latency


class FailedRow(Struct, frozen=True):
    """A row of a plan that could not be measured, with the end of its server's log."""

    row: PlanRow
    error: str
    log: list[str]


class Search(Struct, frozen=True):
    """The answer of a search for the highest rate that meets an SLO."""

    good_fraction: float
    rate: float | None  # the highest rate that met it
    # The true limit lies between these two rates, at 95% confidence.
    surely_met: float | None
    surely_missed: float | None


class Results(Struct, frozen=True, kw_only=True):
    """A whole result file: one run from `bench`, or many from `sweep` or `report`."""

    v: int = VERSION
    runs: list[Run]
    search: Search | None = None
    failed_rows: list[FailedRow] = []
