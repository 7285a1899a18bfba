"""The Python API as coroutines. The commands of the same names call these.

Keywords are the commands' flags, with underscores. A value may be the flag's text, or a number,
path, list or dict. A mistake in them raises `UserError`; a failing server raises nothing, and
shows in the result. Nothing here prints, handles signals or changes resource limits.
"""

import asyncio
import contextlib
import logging
import os
from collections.abc import Iterable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Annotated, Unpack

from msgspec.structs import replace

from benchd.config.keys import ListForm, ParsedBy
from benchd.config.options import (
    RUN_SECTIONS,
    TARGET_SECTIONS,
    config_from,
    config_path,
    flag_of,
    given,
    given_of,
    read_value,
    section_from,
    target_from,
)
from benchd.config.plan import Plan
from benchd.config.probe import ProbeConfig
from benchd.config.run_length import RunLength
from benchd.config.run_options import (
    check_divisible,
    check_none_beside_plan,
    good_share_from,
    levels_from,
    reference_tolerances_from,
    shard_from,
    start_time_from,
    tolerance_from,
    with_default_load,
)
from benchd.config.server_pair import pair_options, targets_from
from benchd.config.url import names_a_file
from benchd.config.yaml_reader import load
from benchd.core.errors import ResultError, UserError
from benchd.core.files import check_writable, default_state_dir, user_path
from benchd.core.tasks import in_thread, run_until
from benchd.core.text import format_time
from benchd.experiment.check import CheckResult, check_offline, check_online
from benchd.experiment.plans.state import PlanState
from benchd.experiment.progress import Observer, describe_sending_time
from benchd.experiment.sweep import (
    describe_search_time,
    open_source,
    run_sequence,
    search_rate,
    sweep_levels,
)
from benchd.keywords import CompareKeywords, RunKeywords, TargetKeywords
from benchd.results import shortfall, thresholds
from benchd.results.comparison import Comparison, compare_results
from benchd.results.report.formats import withdraw_verdicts, write_unfinished, write_verdicts
from benchd.results.result_files import read_reference, read_results, write_json
from benchd.results.schema import Results, Run
from benchd.results.thresholds import Threshold
from benchd.workload.resolve import trace_span

__all__ = ["bench", "check", "compare", "sweep"]

File = str | os.PathLike[str]

DEFAULT_COMPARE_SECONDS = 300
TRACE_ROWS_TIMED = 5_000  # read ahead, to say how long a trace takes without delaying its start
_Thresholds = Annotated[
    tuple[Annotated[Threshold, ParsedBy(thresholds.parse_threshold)], ...], ListForm.ONE_OR_MANY
]

# Without a handler, Python would print benchd's warnings for a program that sets up no logging.
logging.getLogger("benchd").addHandler(logging.NullHandler())


async def bench(
    url: str,
    *,
    rate: float | str | None = None,
    concurrency: int | str | None = None,
    all_at_once: bool = False,
    threshold: str | Iterable[str] | None = None,
    reference: File | None = None,
    reference_key: str | None = None,
    rtol: float | str = 0.05,
    atol: float | str = 50,
    shard: str | None = None,
    start_at: float | str | datetime | None = None,
    json: File | None = None,
    records: File | None = None,
    markdown: File | None = None,
    junit: File | None = None,
    observer: Observer | None = None,
    stop: asyncio.Event | None = None,
    **keywords: Unpack[RunKeywords],
) -> Run:
    """Measures one run. With no load given, one user sends requests back to back.

    `observer` is told of the progress. Setting `stop`, which only a coroutine's caller can do,
    ends the run early and returns the figures so far.
    """
    options = given({**keywords, "rate": rate, "concurrency": concurrency}, *RUN_SECTIONS)
    all_at_once = read_value("--all-at-once", all_at_once, bool)
    length = section_from(RunLength, options)
    bounds = _thresholds(threshold, _path(reference), reference_key, rtol, atol)
    if any(bound.name == "chunk_gap.max" for bound in bounds):  # a sample could miss the longest
        options = {"time_every_chunk": True} | options
    target = target_from(url, with_default_load(options, length, all_at_once))
    if not bounds and (markdown or junit or reference_key):
        raise UserError("--markdown, --junit and --reference-key need --threshold or --reference")
    own_shard, start = shard_from(shard), start_time_from(start_at)
    outputs = map(_path, (json, records, markdown, junit))
    check_writable(outputs, read=[_path(reference), target.probes[0].dataset])
    source = await open_source(target.probes[0])
    probe = source.probe  # which has the timing of its trace, if it replays one
    check_divisible(target, probe, length, own_shard, judged=bool(bounds))

    withdraw_verdicts("benchd bench", _path(markdown), _path(junit))
    announcement = await _describe_bench_time(probe, length, start)
    async with run_sequence(_path(records), stop, observer, announcement) as sequence:
        run = await sequence.measure(
            target, probe, length, source=source, shard=own_shard, start_at=start
        )
    if not run.interrupted:
        run = replace(run, verdicts=list(thresholds.judge(run, bounds)))
    with _attaching_result(run):
        write_json(_path(json), Results(runs=[run]))
        if run.verdicts:
            notes = [shortfall.NOTE] * run.inconclusive
            write_verdicts("benchd bench", run.verdicts, notes, _path(markdown), _path(junit))
        else:
            write_unfinished("benchd bench", _path(markdown), _path(junit))
        sequence.check_workers()
        sequence.check_records()
    return run


async def sweep(
    url_or_plan: File,
    *,
    rate: float | str | Iterable[float] | None = None,
    concurrency: int | str | Iterable[int] | None = None,
    search: bool = False,
    good: float | str | None = None,
    fresh: bool = False,
    state_dir: File | None = None,
    json: File | None = None,
    records: File | None = None,
    observer: Observer | None = None,
    stop: asyncio.Event | None = None,
    **keywords: Unpack[RunKeywords],
) -> Results:
    """Measures many runs: one for each rate or number of users, or for each row of a plan file.

    With `search`, it finds the highest rate that meets `slo`. `observer` and `stop` are as for
    `bench`.
    """
    options = given({**keywords, "rate": rate, "concurrency": concurrency}, *RUN_SECTIONS)
    search, fresh = read_value("--search", search, bool), read_value("--fresh", fresh, bool)
    state = PlanState(_path(state_dir) or default_state_dir())
    plan = _path(url_or_plan) if names_a_file(url_or_plan) else None
    check_writable([_path(json), _path(records)], read=[plan, _path(options.get("dataset"))])
    if plan:
        check_none_beside_plan(options, search, good)
        with state.claimed():
            return await _sweep_plan(
                plan, state, fresh, _path(json), _path(records), observer, stop
            )
    if fresh:
        raise UserError("--fresh works only with a plan")
    length = section_from(RunLength, options)
    target, probes = levels_from(url_or_plan, options, search)
    good_share = good_share_from(good, search)
    if state.saved_power_limits.exists():
        with state.claimed():  # restores the power limits that a killed plan left changed
            pass

    announcement = (
        describe_search_time(probes[0], length) if search else describe_sending_time(probes, length)
    )
    async with run_sequence(_path(records), stop, observer, announcement) as sequence:
        if search:
            results = await search_rate(sequence, target, length, good_share)
        else:
            results = await sweep_levels(sequence, target, probes, length)
    with _attaching_result(results):
        write_json(_path(json), results)
        sequence.check_workers()
        sequence.check_records()
    return results


async def check(
    url_or_config: File,
    *,
    rate: float | str | None = None,
    concurrency: int | str | None = None,
    offline: bool = False,
    deep: bool = False,
    json: File | None = None,
    **keywords: Unpack[TargetKeywords],
) -> CheckResult:
    """Validates a URL's or a configuration file's targets, and sends one request per probe.

    `offline` sends nothing. `deep` also checks that each server behaves as its API promises.
    """
    options = given({**keywords, "rate": rate, "concurrency": concurrency}, *TARGET_SECTIONS)
    offline, deep = read_value("--offline", offline, bool), read_value("--deep", deep, bool)
    if offline and deep:
        raise UserError("--deep cannot be set together with --offline")
    config = config_from(url_or_config, options)
    datasets = [p.dataset for each in (*config.targets, *config.discovery) for p in each.probes]
    check_writable([_path(json)], read=[config_path(url_or_config), *datasets])
    result = await (check_offline(config) if offline else check_online(config, deep))
    with _attaching_result(result):
        write_json(_path(json), result)
    return result


async def compare(
    base: Run | Results | File,
    new: Run | Results | File,
    *,
    tolerance: float | str = 0.1,
    same_answers: bool = False,
    rate: float | str | None = None,
    concurrency: int | str | None = None,
    json: File | None = None,
    markdown: File | None = None,
    junit: File | None = None,
    observer: Observer | None = None,
    stop: asyncio.Event | None = None,
    **keywords: Unpack[CompareKeywords],
) -> Comparison:
    """The deploy gate: fails if `new` is worse than `base` beyond the tolerance and beyond chance.

    Both are servers' URLs, or each is what `bench` or `sweep` returned or the file that their
    `json` wrote. `observer` and `stop` are as for `bench`.
    """
    options = given_of({**keywords, "rate": rate, "concurrency": concurrency}, pair_options())
    same_answers = read_value("--same-answers", same_answers, bool)
    share = tolerance_from(tolerance)
    outputs = [_path(json), _path(markdown), _path(junit)]
    files = [None if isinstance(each, Run | Results) else config_path(each) for each in (base, new)]
    urls = [
        each
        for each, file in zip((base, new), files, strict=True)
        if isinstance(each, str) and not file
    ]
    if len(urls) == 1:
        raise UserError(
            "compare takes two servers, as in http://old:8000 http://new:8000, or two result files"
        )
    if urls:
        from benchd.experiment.paired.comparison import Gate, compare_live  # imports numpy

        length = section_from(RunLength, {"duration": DEFAULT_COMPARE_SECONDS} | options)
        targets = targets_from(urls[0], urls[1], with_default_load(options, length, False))
        check_writable(outputs, read=[targets[0].probes[0].dataset])
        withdraw_verdicts("benchd compare", _path(markdown), _path(junit))
        comparison = await compare_live(targets, Gate(length, share, same_answers), observer, stop)
    else:
        if stray := [*options, *["same_answers"] * same_answers]:
            raise UserError(f"{flag_of(stray[0])} works only with two servers' URLs")
        check_writable(outputs, read=files)
        withdraw_verdicts("benchd compare", _path(markdown), _path(junit))
        names = str(files[0] or "the base"), str(files[1] or "the new result")
        comparison = await in_thread(
            lambda: compare_results(_results(base), _results(new), share, names)
        )
    with _attaching_result(comparison):
        write_json(_path(json), comparison)
        verdicts, notes, passed = comparison.verdicts, comparison.notes, comparison.passed
        write_verdicts("benchd compare", verdicts, notes, _path(markdown), _path(junit), passed)
    return comparison


def _path(file: File | None) -> Path | None:
    return None if file is None else user_path(file)


@contextlib.contextmanager
def _attaching_result(result: object) -> Iterator[None]:
    """A result that took an hour to measure must not be lost to a full disk."""
    try:
        yield
    except UserError as error:
        raise ResultError(str(error), result) from None


def _results(given: Run | Results | File) -> Results:
    if isinstance(given, Run):
        return Results(runs=[given])
    if isinstance(given, Results):
        return given
    return read_results(user_path(given))


async def _describe_bench_time(probe: ProbeConfig, length: RunLength, start: float | None) -> str:
    trace = None
    if probe.speed:
        rows = min(length.requests or TRACE_ROWS_TIMED, TRACE_ROWS_TIMED)
        trace = await in_thread(lambda: trace_span(probe, rows))
        if rows == length.requests:  # the run ends with those rows
            trace = trace._replace(whole=True)
    text = describe_sending_time([probe], length, trace=trace)
    return f"Waiting until {format_time(start)}. {text}" if start else text


def _thresholds(
    bounds: str | Iterable[str] | None,
    reference: Path | None,
    key: str | None,
    rtol: object,
    atol: object,
) -> list[Threshold]:
    found = list(read_value("--threshold", bounds, _Thresholds) or ())
    relative, absolute = reference_tolerances_from(rtol, atol)
    return found + read_reference(reference, key, relative, absolute) if reference else found


async def _sweep_plan(
    path: Path,
    state: PlanState,
    fresh: bool,
    json: Path | None,
    records: Path | None,
    observer: Observer | None,
    stop: asyncio.Event | None,
) -> Results:
    from benchd.experiment.plans.runner import PlanRun  # the Docker SDK is slow to import

    plan = load(path, Plan)
    if fresh:
        state.forget(path)
    # Docker may never answer, and Ctrl-C must work meanwhile.
    stop, preparing = stop or asyncio.Event(), in_thread(lambda: PlanRun(plan, path, state))
    if not await run_until(stop, asyncio.shield(preparing)):
        return Results(runs=[])
    run = preparing.result()
    try:
        async with run_sequence(
            records, stop, observer, run.describe_time(), append=run.resumes
        ) as sequence:
            sequence.announce()
            await run.run(sequence)
    except UserError as error:
        raise ResultError(str(error), run.results()) from None
    finally:
        with _attaching_result(results := run.results()):
            write_json(json, results)
    if not (stop.is_set() or results.failed_rows):
        state.forget(path)
    with _attaching_result(results):
        sequence.check_records()
    return results
