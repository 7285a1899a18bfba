"""Reads what earlier runs left: results, records as runs, and TensorRT-LLM's references."""

import codecs
import math
from collections import defaultdict
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from benchd import __version__
from benchd.core.errors import UserError
from benchd.core.events import (
    Event,
    ServerEvent,
    Skipped,
)
from benchd.core.files import open_file, read_file, unreadable
from benchd.core.json_limits import DECODE_ERRORS, MAX_FILE_VALUES, OverLimit, check_json
from benchd.core.record import Outcome, Record, SkipReason
from benchd.results.plausibility import check_plausible
from benchd.results.records_file import RecordsReader
from benchd.results.schema import VERSION, Results, Run
from benchd.results.summary import Summary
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
    for run in results.runs:  # a later release may know of more kinds
        run.requests.update({outcome: 0 for outcome in Outcome if outcome not in run.requests})
        run.skipped.update({reason: 0 for reason in SkipReason if reason not in run.skipped})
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


def runs_of_records(history: RecordsReader) -> Results:
    """One run for each probe."""
    summaries: dict[tuple[str, str], Summary] = defaultdict(Summary)
    spans: dict[tuple[str, str], list[float]] = {}
    servers: dict[str, Event] = {}
    for entry in history:
        if isinstance(entry, ServerEvent):
            servers[entry.target] = entry
        elif isinstance(entry, Record | Skipped):
            key, lasted = (
                (entry.target, entry.probe or ""),
                getattr(entry, "duration_seconds", None) or 0,
            )
            span = spans.setdefault(key, [entry.time, entry.time])
            span[:] = min(span[0], entry.time), max(span[1], entry.time + lasted)
            summaries[key].add(entry, span[1] - span[0])
    runs = []
    for (target, probe), summary in summaries.items():
        began, ended = spans[target, probe]
        facts: dict[str, Any] = {
            name: getattr(servers.get(target), name, None) for name in ("backend", "model")
        }
        facts |= {
            "server_version": getattr(servers.get(target), "version", None),
            "rate": None,
            "concurrency": None,
        }
        facts |= {"url": f"{target}/{probe}", "workload": "", "settings": {}, "interrupted": False}
        runs.append(
            Run(
                benchd_version=__version__,
                time=began,
                target=f"{target}/{probe}",
                **facts,
                **summary.measured(ended - began),
            )
        )
    return Results(runs=runs)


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
