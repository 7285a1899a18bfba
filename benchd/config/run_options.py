"""The options of `bench`, `sweep` and `compare` that are no keys, and the rules between them."""

import os
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Annotated, Any

from benchd.config.keys import Fraction, ListForm, ParsedBy
from benchd.config.options import flag_of, read_value, target_from
from benchd.config.probe import ProbeConfig
from benchd.config.probe_sections import Slo
from benchd.config.run_length import RunLength
from benchd.config.shard import WHOLE, Shard, parse_shard, parse_start_time
from benchd.config.target import TargetConfig
from benchd.core.errors import UserError

DEFAULT_GOOD_SHARE = 0.95
LARGEST_ATOL = 1e12
_LOAD_OPTIONS = {"rate", "stages", "speed", "concurrency", "interval"}


def with_default_load(
    options: Mapping[str, Any], length: RunLength, all_at_once: bool
) -> Mapping[str, Any]:
    """Where the options name no load, one user sends requests back to back."""
    has_load = options.keys() & _LOAD_OPTIONS
    if all_at_once and (has_load or not length.requests):
        raise UserError("--all-at-once needs --requests, and takes the place of any other load")
    if all_at_once:
        return {**options, "concurrency": length.requests}
    return options if has_load else {**options, "interval": 0}


def shard_from(value: object) -> Shard:
    shard: Shard | None = read_value("--shard", value, Annotated[Shard, ParsedBy(parse_shard)])
    return shard or WHOLE


def start_time_from(value: object) -> float | None:
    """As Unix time."""
    text = value.isoformat() if isinstance(value, datetime) else value
    at: float | None = read_value("--start-at", text, Annotated[float, ParsedBy(parse_start_time)])
    return at


def check_divisible(
    target: TargetConfig, probe: ProbeConfig, length: RunLength, shard: Shard, judged: bool
) -> None:
    """Raises UserError unless the run can be split so. `judged` is whether it has thresholds."""
    if shard == WHOLE:
        return
    if judged or target.energy or length.stable is not None:
        raise UserError(
            "--shard cannot be set together with --energy, --stable or thresholds: "
            "no shard sees the whole run"
        )
    if not probe.open_loop and probe.users < shard.of:
        raise UserError(f"{shard.of} shards need a rate, or a --concurrency of {shard.of} or more")
    if length.requests and length.requests < (least := max(shard.of, probe.users)):
        raise UserError(f"{shard.of} shards need --requests of {least} or more")


def levels_from(
    url: str | os.PathLike[str], options: Mapping[str, Any], search: bool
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


def good_share_from(value: object, search: bool) -> float:
    share: float | None = read_value("--good", value, Fraction)
    if share is not None and not (search and share > 0):
        raise UserError("--good needs --search, and must be more than 0")
    return share or DEFAULT_GOOD_SHARE


def check_none_beside_plan(keywords: Iterable[str], search: bool, good: object) -> None:
    """`keywords` are those of the other options that were given."""
    if stray := [*keywords, *["search"] * search, *["good"] * (good is not None)]:
        raise UserError(f"{flag_of(stray[0])} works only with a URL; set it in the plan instead")


def reference_tolerances_from(rtol: object, atol: object) -> tuple[float, float]:
    """The relative one and the absolute one."""
    relative, absolute = read_value("--rtol", rtol, Fraction), read_value("--atol", atol, float)
    if not 0 <= absolute <= LARGEST_ATOL:
        raise UserError(f"--atol must be from 0 to {LARGEST_ATOL:g}")
    return relative, absolute


def tolerance_from(value: object) -> float:
    share: float = read_value("--tolerance", value, Fraction)
    if not 0 < share < 1:
        raise UserError(
            "--tolerance must be above 0 and under 100%, or throughput could fall to zero unnoticed"
        )
    return share
