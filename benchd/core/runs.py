"""What a measured run was, beyond its requests. Both records files and results carry this."""

import hashlib
import re
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Struct

from benchd.core.samples import TokenBasis
from benchd.core.secret_names import CREDENTIAL_NAME
from benchd.core.stored_histogram import StoredHistogram

# A level is stable once this many windows in a row agree, so no run can settle in fewer.
AGREEING_WINDOWS = 3
LONGEST_RECORDED_SETTING = 64 << 10  # bytes; a line of a records file is limited to 1 MiB
_FREE_TEXT_SETTINGS = ("prompt", "system", "extra")
_DIGEST = re.compile(r"sha256:[0-9a-f]{64}")


def keys_in(extra: Mapping[str, Any]) -> dict[str, str]:
    """The extra fields of a request that hold a credential, as some gateways take one there."""
    return {
        name: value
        for name, value in extra.items()
        if isinstance(value, str) and CREDENTIAL_NAME.search(name)
    }


def without_keys(settings: dict[str, Any]) -> dict[str, Any]:
    """A run's settings as a result file has them."""
    extra = settings.get("extra")
    if not isinstance(extra, dict):
        return settings
    return settings | {"extra": extra | dict.fromkeys(keys_in(extra), "<secret>")}


def recorded_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """A run's settings as a records file has them, with digests for its texts and long values.

    Records are often sent to a log system, which the content of requests must not reach.
    """
    recorded = dict(without_keys(settings))
    for name, value in list(recorded.items()):
        encoded = msgspec.json.encode(value, order="sorted")
        hidden = (name in _FREE_TEXT_SETTINGS and value) or len(encoded) > LONGEST_RECORDED_SETTING
        if hidden and not (isinstance(value, str) and _DIGEST.fullmatch(value)):
            recorded[name] = f"sha256:{hashlib.sha256(encoded).hexdigest()}"
    return recorded


class Energy(Struct, frozen=True, kw_only=True):
    """The GPU energy of a run: either its figures, or the problem that leaves them unknown."""

    gpus: list[str]
    problem: str | None = None
    joules: float | None = None
    mean_watts: float | None = None
    watts_error: float | None = None  # the standard error of `mean_watts`, as a share of it
    idle_watts: float | None = None
    basis: TokenBasis | None = None
    basis_tokens: int | None = None
    joules_per_output_token: float | None = None
    joules_per_request: float | None = None
    joules_per_output_token_above_idle: float | None = None
    joules_per_request_above_idle: float | None = None
    # For embeddings and rerank, in place of the figures for each output token.
    joules_per_input_token: float | None = None
    joules_per_input_token_above_idle: float | None = None

    @property
    def joules_per_token(self) -> float | None:
        """For each output token, or for each input token where there is no output."""
        if self.joules_per_output_token is None:
            return self.joules_per_input_token
        return self.joules_per_output_token


class PlanRow(Struct, frozen=True):
    """The server settings and power limit with which a plan measured a run."""

    image: str
    settings: dict[str, str]
    power_limit_watts: float | None
    curve: str  # the same for rows that are levels of one sweep
    label: str
    image_id: str | None = None


class Split(Struct, frozen=True):
    """How a run was divided among processes. The run's settings are those of the whole."""

    shards: int
    shard: int | None  # None once the shards are merged
    start_at: float | None
    together: float | None = None  # once merged: the share of the time in which all were running


class RunSetup(Struct, frozen=True, kw_only=True):
    """What ran against what. The fields are those of a run in a result."""

    benchd_version: str
    url: str
    backend: str | None = None
    model: str | None = None
    server_version: str | None = None
    workload: str = ""
    rate: float | None = None
    concurrency: int | None = None
    settings: dict[str, Any] = {}
    split: Split | None = None
    workers: int = 1
    row: PlanRow | None = None


class ChunkGaps(Struct, frozen=True):
    """The gaps between the chunks of a run's streams, which are too many for their records."""

    streams: int  # whose chunks were all timed; under heavy load they are a random sample
    histogram: StoredHistogram | None  # weighted, so that it stands for all streams
    count: int = 0  # of the gaps that were measured
    all_streams: int = 0
    missed_streams: int = 0  # outside the sample, that ended sooner than expected


class RunEnding(Struct, frozen=True, kw_only=True):
    """What is known only when a run ends, and cannot be derived from its requests' records."""

    elapsed_seconds: float  # the time that throughput is divided by
    interrupted: bool = False
    stable: bool | None = None
    dataset_notes: list[str] = []
    dataset_digest: str | None = None  # of the whole file, if `dataset_rows` covers only a part
    energy: Energy | None = None
    chunk_gaps: ChunkGaps | None = None
    exceeded_error_rate: float | None = None  # the limit, if more requests than that failed
    stopped_early: bool = False  # for that reason
    dataset_reading: str | None = None  # how the dataset was read
    calibration_note: str | None = None
