"""The format of result files."""

from typing import Any, Literal

from msgspec import Struct

from benchd.core.record import ClockSource, Outcome, SkipReason, TokenSource
from benchd.core.runs import Energy, PlanRow, Split
from benchd.results.histogram import StoredHistogram

VERSION = 1


class Latency(Struct, frozen=True):
    mean: float
    p50: float
    p90: float
    p95: float
    p99: float
    max: float


class Window(Struct, frozen=True):
    """Requests that ended one after another. Their spread shows how far a run can be trusted."""

    end_seconds: float
    requests: int
    good: int
    failed: int
    output_tokens: int
    ttft_seconds: Latency | None
    tpot_seconds: Latency | None
    histograms: dict[str, StoredHistogram]


class Saturation(Struct, frozen=True):
    cause: Literal["queueing", "slower_decode", "refusing"]
    offered_per_second: float
    sustained_per_second: float
    queue_seconds: float | None  # of the mean TTFT


class Scaling(Struct, frozen=True, kw_only=True):
    ideal_output_tokens_per_second: float
    measured_over_ideal: float
    knee: bool
    saturated: bool


class Run(Struct, frozen=True, kw_only=True):
    # Settings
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
    row: PlanRow | None = None
    source: str | None = None  # the file, in a report of several
    # What was measured
    requests: dict[Outcome, int]
    skipped: dict[SkipReason, int]
    late_requests: int
    errors: dict[str, int]
    clock: ClockSource | None
    token_source: TokenSource | None
    input_tokens: int | None
    output_tokens: int
    elapsed_seconds: float
    requests_per_second: float
    input_tokens_per_second: float | None
    output_tokens_per_second: float
    good_fraction: float | None
    offered_per_second: float | None = None
    dataset_notes: list[str] = []
    stable: bool | None = None
    scaling: Scaling | None = None
    saturation: Saturation | None = None
    energy_joules: float | None = None
    energy: Energy | None = None
    ttft_seconds: Latency | None
    tpot_seconds: Latency | None
    duration_seconds: Latency | None
    connect_seconds: Latency | None
    lag_seconds: Latency | None
    histograms: dict[str, StoredHistogram]
    windows: list[Window]


class FailedRow(Struct, frozen=True):
    row: PlanRow
    error: str
    log: list[str]


class Search(Struct, frozen=True):
    good_fraction: float
    rate: float | None  # the highest that met it
    # The true limit lies between these two, chance allowed for.
    surely_met: float | None
    surely_missed: float | None


class Results(Struct, frozen=True, kw_only=True):
    v: int = VERSION
    runs: list[Run]
    search: Search | None = None
    failed_rows: list[FailedRow] = []
