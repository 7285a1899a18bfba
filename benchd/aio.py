"""The Python API as coroutines. The commands of the same names call these.

Keywords are the commands' flags, with underscores. A value may be the flag's text, or a number,
path, list or dict. A mistake in them raises `UserError`; a failing server raises nothing, and
shows in the result. Nothing here prints, handles signals or changes resource limits.
"""

import asyncio
import contextlib
import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Unpack

from msgspec.structs import replace

from benchd.config.keys import Fraction, ListForm, ParsedBy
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
from benchd.config.probe_sections import Slo
from benchd.config.run_length import RunLength
from benchd.config.server_pair import pair_options, targets_from
from benchd.config.shard import WHOLE, Shard, parse_shard, parse_start_time
from benchd.config.target import TargetConfig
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
from benchd.results.report.formats import write_verdicts
from benchd.results.result_files import read_reference, read_results, write_json
from benchd.results.schema import Results, Run
from benchd.results.thresholds import Threshold
from benchd.workload.resolve import trace_span

__all__ = ["bench", "check", "compare", "sweep"]

File = str | os.PathLike[str]

DEFAULT_GOOD_SHARE = 0.95
DEFAULT_COMPARE_SECONDS = 300
TRACE_ROWS_TIMED = 5_000  # read ahead, to say how long a trace takes without delaying its start
LARGEST_ATOL = 1e12
_LOAD_OPTIONS = {"rate", "stages", "speed", "concurrency", "interval"}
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
    target = target_from(url, _with_default_load(options, length, all_at_once))
    bounds = _thresholds(threshold, _path(reference), reference_key, rtol, atol)
    if not bounds and (markdown or junit or reference_key):
        raise UserError("--markdown, --junit and --reference-key need --threshold or --reference")
    own_shard = read_value("--shard", shard, Annotated[Shard, ParsedBy(parse_shard)]) or WHOLE
    start_at = start_at.isoformat() if isinstance(start_at, datetime) else start_at
    start = read_value("--start-at", start_at, Annotated[float, ParsedBy(parse_start_time)])
    outputs = map(_path, (json, records, markdown, junit))
    check_writable(outputs, read=[_path(reference), target.probes[0].dataset])
    source = await open_source(target.probes[0])
    probe = source.probe  # which has the timing of its trace, if it replays one
    if own_shard != WHOLE:
        _check_divisible(target, probe, length, own_shard, judged=bool(bounds))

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
        stray = [*options, *(["search"] if search else []), *([] if good is None else ["good"])]
        if stray:
            raise UserError(
                f"{flag_of(stray[0])} works only with a URL; set it in the plan instead"
            )
        with state.claimed():
            return await _sweep_plan(
                plan, state, fresh, _path(json), _path(records), observer, stop
            )
    if fresh:
        raise UserError("--fresh works only with a plan")
    length, (target, probes) = (
        section_from(RunLength, options),
        _levels(url_or_plan, options, search),
    )
    good_share = read_value("--good", good, Fraction)
    if good_share is not None and not (search and good_share > 0):
        raise UserError("--good needs --search, and must be more than 0")
    if state.saved_power_limits.exists():
        with state.claimed():  # restores the power limits that a killed plan left changed
            pass

    announcement = (
        describe_search_time(probes[0], length) if search else describe_sending_time(probes, length)
    )
    async with run_sequence(_path(records), stop, observer, announcement) as sequence:
        if search:
            results = await search_rate(sequence, target, length, good_share or DEFAULT_GOOD_SHARE)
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
    share = read_value("--tolerance", tolerance, Fraction)
    if not 0 < share < 1:
        raise UserError(
            "--tolerance must be above 0 and under 100%, or throughput could fall to zero unnoticed"
        )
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
        targets = targets_from(urls[0], urls[1], _with_default_load(options, length, False))
        check_writable(outputs, read=[targets[0].probes[0].dataset])
        comparison = await compare_live(targets, Gate(length, share, same_answers), observer, stop)
    else:
        if stray := [*options, *["same_answers"] * same_answers]:
            raise UserError(f"{flag_of(stray[0])} works only with two servers' URLs")
        check_writable(outputs, read=files)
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


def _with_default_load(
    options: Mapping[str, Any], length: RunLength, all_at_once: bool
) -> Mapping[str, Any]:
    has_load = options.keys() & _LOAD_OPTIONS
    if all_at_once and (has_load or not length.requests):
        raise UserError("--all-at-once needs --requests, and takes the place of any other load")
    if all_at_once:
        return {**options, "concurrency": length.requests}
    return options if has_load else {**options, "interval": 0}


def _thresholds(
    bounds: str | Iterable[str] | None,
    reference: Path | None,
    key: str | None,
    rtol: object,
    atol: object,
) -> list[Threshold]:
    found = list(read_value("--threshold", bounds, _Thresholds) or ())
    relative, absolute = read_value("--rtol", rtol, Fraction), read_value("--atol", atol, float)
    if not 0 <= absolute <= LARGEST_ATOL:
        raise UserError(f"--atol must be from 0 to {LARGEST_ATOL:g}")
    return found + read_reference(reference, key, relative, absolute) if reference else found


def _check_divisible(
    target: TargetConfig, probe: ProbeConfig, length: RunLength, shard: Shard, judged: bool
) -> None:
    if judged or target.energy or length.stable is not None:
        raise UserError(
            "--shard cannot be set together with --energy, --stable or thresholds: "
            "no shard sees the whole run"
        )
    if not probe.open_loop and probe.users < shard.of:
        raise UserError(f"{shard.of} shards need a rate, or a --concurrency of {shard.of} or more")
    if length.requests and length.requests < (least := max(shard.of, probe.users)):
        raise UserError(f"{shard.of} shards need --requests of {least} or more")


def _levels(
    url: File, options: Mapping[str, Any], search: bool
) -> tuple[TargetConfig, list[ProbeConfig]]:
    """The target, and a probe for each level from the lowest up."""
    by_rate = search or "rate" in options
    if by_rate and "concurrency" in options:
        raise UserError("--concurrency cannot be set together with --rate or --search")
    keyword, numbers = ("rate", tuple[float, ...]) if by_rate else ("concurrency", tuple[int, ...])
    listed = options.get(keyword, 1 if search else ())
    levels = read_value(flag_of(keyword), listed, Annotated[numbers, ListForm.WORDS])
    if not levels:
        raise UserError("give the levels, such as --concurrency 1,2,4,8 or --rate 1,2,5")
    targets = [target_from(str(url), {**options, keyword: each}) for each in sorted(set(levels))]
    probes = [probe.at(probe.rate, probe.concurrency) for each in targets for probe in each.probes]
    if search and (len(probes) > 1 or probes[0].slo == Slo()):
        raise UserError(
            "--search needs --slo, such as --slo ttft=500ms, and at most one --rate to start from"
        )
    return targets[0], probes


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
