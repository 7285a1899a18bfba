"""Reads and writes result files, and reads TensorRT-LLM's reference files."""

import codecs
import math
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

from benchd.core.errors import UserError
from benchd.core.files import open_file, read_file, unreadable, write_output
from benchd.core.json_limits import DECODE_ERRORS, MAX_FILE_VALUES, OverLimit, check_json
from benchd.core.record import Outcome, SkipReason
from benchd.results.plausibility import check_plausible
from benchd.results.schema import VERSION, Results
from benchd.results.thresholds import Threshold, from_reference

T = TypeVar("T")

MAX_FILE_BYTES, MAX_REFERENCE_BYTES = 512 << 20, 16 << 20


class _Versioned(Struct):
    v: int


def _json(path: Path, limit: int) -> bytes:
    data = read_file(path, limit).removeprefix(codecs.BOM_UTF8)
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise UserError(f"{path} is not UTF-8 text")
    try:
        check_json(data, MAX_FILE_VALUES)
    except OverLimit as error:
        raise UserError(f"{path} {error}") from None
    return data


def _decoded(path: Path, text: bytes, kind: type[T], what: str) -> T:
    try:
        return msgspec.json.decode(text, type=kind, strict=False)
    except DECODE_ERRORS as error:
        raise UserError(f"{path} is not {what}: {error}") from None


def read_results(path: Path) -> Results:
    text, what = _json(path, MAX_FILE_BYTES), "a result of bench --json or sweep --json"
    if _decoded(path, text, _Versioned, what).v > VERSION:
        raise UserError(f"{path} is from a newer benchd; upgrade this one")
    results = _decoded(path, text, Results, what)
    try:
        check_plausible(results)
    except msgspec.ValidationError as error:
        raise UserError(f"{path} is not {what}: {error}") from None
    for run in results.runs:  # the version that wrote it may have known fewer outcomes
        for outcome in Outcome:
            run.requests.setdefault(outcome.value, 0)
        for reason in SkipReason:
            run.skipped.setdefault(reason.value, 0)
    return results


def holds_results(path: Path) -> bool:
    try:
        with open_file(path, again=True) as file:
            start = file.read(256)
    except OSError as error:
        raise unreadable(path, error) from None
    return b'"runs"' in start or (
        path.suffix == ".json" and b'"outcome"' not in start and b'"kind"' not in start
    )


def write_json(path: Path | None, content: object) -> None:
    if path:
        write_output(path, msgspec.json.Encoder().encode_lines([content]))


def read_reference(path: Path, key: str | None, rtol: float, atol: float) -> list[Threshold]:
    what = 'a reference such as {"key": {"OP tokens/sec": 900}}'
    references = _decoded(path, _json(path, MAX_REFERENCE_BYTES), dict[str, dict[str, float]], what)
    if key is None and len(references) == 1:
        [key] = references
    if key not in references:
        raise UserError(f"set --reference-key to one of those in {path}: {', '.join(references)}")
    try:
        thresholds = list(from_reference(references[key], rtol, atol))
    except ValueError as error:
        raise UserError(f"{path}: the reference {error}") from None
    if not thresholds or not all(map(math.isfinite, (rtol, atol))):
        raise UserError(f"{path} has no figure to check under {key!r}")
    return thresholds
