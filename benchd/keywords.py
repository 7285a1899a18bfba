"""The keywords of the Python API, for type checkers and editors.

`make keywords` generates this file from the keys that are declared in benchd/config. Do not edit.
"""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from os import PathLike
from typing import Any, Literal, TypedDict

from benchd.config.probe_keys import Api


class TargetKeywords(TypedDict, total=False):
    """The flags that describe a target and its probe."""

    stages: str | None
    speed: float | str | None
    arrival: Literal["poisson", "steady", "gamma"] | None
    burstiness: float | str | None
    max_in_flight: int | str | None
    interval: float | str | timedelta | None
    api: Api | None
    stream: bool | None
    compression: bool | None
    time_every_chunk: bool | None
    input_tokens: int | str | None
    prefix_tokens: int | str | None
    prefix_groups: int | str | None
    output_tokens: int | str | None
    prompt: str | None
    dataset: str | PathLike[str] | None
    field: str | Sequence[str] | Mapping[str, Any] | None
    time_unit: Literal["s", "ms", "us", "ns"] | None
    block_tokens: int | str | None
    min_input_tokens: int | str | None
    max_input_tokens: int | str | None
    min_output_tokens: int | str | None
    max_output_tokens: int | str | None
    system: str | Mapping[str, Any] | None
    warm_system: bool | None
    turns: int | str | None
    think_time: float | str | timedelta | None
    session_header: str | None
    image_folder: str | PathLike[str] | None
    repeat: bool | None
    seed: int | str | None
    tokenizer: str | PathLike[str] | None
    images: str | PathLike[str] | Mapping[str, Any] | None
    audio: str | PathLike[str] | Mapping[str, Any] | None
    models: str | Mapping[str, Any] | None
    batch_size: int | str | None
    cancel: str | Mapping[str, Any] | None
    extra: str | Sequence[str] | Mapping[str, Any] | None
    timeout: float | str | timedelta | None
    slo: str | Sequence[str] | Mapping[str, Any] | None
    expect: str | Sequence[str] | Mapping[str, Any] | None
    backend: Literal["vllm", "llamacpp", "triton", "tgi", "tei", "openai"] | None
    model: str | None
    header: str | Sequence[str] | Mapping[str, Any] | None
    proxy: str | None
    reuse_connections: bool | None
    metrics: str | None
    energy: str | None
    gpus: int | str | Sequence[int | str] | None
    idle_watts: float | str | None
    token_file: str | PathLike[str] | None
    token_env: str | None
    ca_file: str | PathLike[str] | None
    cert_file: str | PathLike[str] | None
    key_file: str | PathLike[str] | None
    server_name: str | None


class RunKeywords(TargetKeywords, total=False):
    """Those, and the flags that say when a run stops."""

    duration: float | str | timedelta | None
    requests: int | str | None
    warmup: float | str | timedelta | None
    stable: float | str | None
    window: float | str | timedelta | None
    wait: float | str | timedelta | None
    max_error_rate: float | str | None
    workers: int | str | None


class CompareKeywords(TypedDict, total=False):
    """The flags of a comparison of two live servers."""

    duration: float | str | timedelta | None
    requests: int | str | None
    warmup: float | str | timedelta | None
    wait: float | str | timedelta | None
    speed: float | str | None
    arrival: Literal["poisson", "steady", "gamma"] | None
    burstiness: float | str | None
    interval: float | str | timedelta | None
    api: Api | None
    stream: bool | None
    compression: bool | None
    input_tokens: int | str | None
    prefix_tokens: int | str | None
    prefix_groups: int | str | None
    output_tokens: int | str | None
    prompt: str | None
    dataset: str | PathLike[str] | None
    field: str | Sequence[str] | Mapping[str, Any] | None
    time_unit: Literal["s", "ms", "us", "ns"] | None
    block_tokens: int | str | None
    min_input_tokens: int | str | None
    max_input_tokens: int | str | None
    min_output_tokens: int | str | None
    max_output_tokens: int | str | None
    system: str | Mapping[str, Any] | None
    warm_system: bool | None
    turns: int | str | None
    think_time: float | str | timedelta | None
    session_header: str | None
    image_folder: str | PathLike[str] | None
    repeat: bool | None
    seed: int | str | None
    tokenizer: str | PathLike[str] | None
    images: str | PathLike[str] | Mapping[str, Any] | None
    audio: str | PathLike[str] | Mapping[str, Any] | None
    models: str | Mapping[str, Any] | None
    batch_size: int | str | None
    cancel: str | Mapping[str, Any] | None
    extra: str | Sequence[str] | Mapping[str, Any] | None
    timeout: float | str | timedelta | None
    expect: str | Sequence[str] | Mapping[str, Any] | None
    backend: Literal["vllm", "llamacpp", "triton", "tgi", "tei", "openai"] | None
    model: str | None
    header: str | Sequence[str] | Mapping[str, Any] | None
    proxy: str | None
    reuse_connections: bool | None
    token_file: str | PathLike[str] | None
    token_env: str | None
    ca_file: str | PathLike[str] | None
    cert_file: str | PathLike[str] | None
    key_file: str | PathLike[str] | None
    server_name: str | None
    new_api: Api | None
    new_tokenizer: str | PathLike[str] | None
    new_extra: str | Sequence[str] | Mapping[str, Any] | None
    new_backend: Literal["vllm", "llamacpp", "triton", "tgi", "tei", "openai"] | None
    new_model: str | None
    new_header: str | Sequence[str] | Mapping[str, Any] | None
    new_proxy: str | None
    new_reuse_connections: bool | None
    new_token_file: str | PathLike[str] | None
    new_token_env: str | None
    new_ca_file: str | PathLike[str] | None
    new_cert_file: str | PathLike[str] | None
    new_key_file: str | PathLike[str] | None
    new_server_name: str | None
