"""Turns the statuses of the probes into the findings that notifications are made from. No I/O."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from benchd.core.text import printable
from benchd.daemon.probe_state import Problem
from benchd.daemon.probe_status import ProbeStatus
from benchd.notify.alertmanager import common_pairs
from benchd.notify.findings import Finding, ProbeName, Subject

MAX_REASON_CHARS = 1000
BRIEF_OUTAGE = 45.0  # seconds; outages as short as this add up as a share of failed requests
_NO_PROBES = frozenset[ProbeName]()


class GroupHealth(NamedTuple):
    """What discovery knows of a group."""

    is_unknown: bool  # it is paused, or its source has yet to be read
    problem: str | None


def subjects_of(
    statuses: Iterable[ProbeStatus],
    groups: Mapping[str, GroupHealth],
    own_problems: Sequence[str],
    now: float,
) -> Iterator[tuple[str, Subject]]:
    """Each subject with its key, which is stored in the state file and so must not change."""
    members = defaultdict[str, list[ProbeStatus]](list)
    for status in statuses:
        group = status.target.group
        members[f"group {group}" if group else f"target {status.target.name}"].append(status)
    for key, probes in members.items():
        yield key, _subject(probes, now)
        probes.clear()  # now, since freeing them all at the end would take long
    for name, health in groups.items():
        if (key := f"group {name}") not in members:
            yield key, _empty_group(name, health, now)
    findings = [
        Finding(kind="daemon", severity="warning", reason=reason, began=now, seen_at=now)
        for reason in (printable(problem[:MAX_REASON_CHARS]) for problem in own_problems)
    ]
    yield "daemon", Subject("benchd", {}, findings)


def _empty_group(name: str, health: GroupHealth, now: float) -> Subject:
    reason = "the group has no targets"
    if health.problem:
        reason += f", and its discovery is failing: {printable(health.problem[:MAX_REASON_CHARS])}"
    empty = Finding(kind="unserved", severity="critical", reason=reason, began=now, seen_at=now)
    findings = [] if health.is_unknown else [empty]
    return Subject(name, {"group": name}, findings, is_unknown=health.is_unknown)


def _subject(probes: list[ProbeStatus], now: float) -> Subject:
    target = probes[0].target
    measured = [each for each in probes if each.state not in ("starting", "paused")]
    findings = [finding for each in measured for finding in _findings(each, now)]
    outages = [each for each in findings if each.kind == "down"]
    if confirmed := [each for each in outages if each.severity]:
        # A probe that sends rarely may not have noticed yet, which does not make it served.
        began, down = min(each.began for each in confirmed), {each.probe for each in outages}
        if all(
            _name(each) in down or now - each.seconds_since_success < began for each in measured
        ):
            began = max(each.began for each in confirmed)
            findings.append(Finding(kind="unserved", severity="critical", began=began, seen_at=now))
    names = frozenset(map(_name, probes))
    # One failure starts no incident, but must not end one either.
    known = {
        _name(each)
        for each in measured
        if (each.problems[0].severity if _is_out(each) else not each.last_failed)
    }
    unsettled = frozenset(_name(each) for each in probes if _is_out(each) or not each.is_settled)
    return Subject(
        name=target.group or target.name,
        labels=common_pairs(each.target.series_labels for each in probes),
        findings=findings,
        probes=names,
        unknown=_part_of(names, names - known),
        unsettled=_part_of(names, unsettled),
        is_unknown=not known,
    )


def _part_of(names: frozenset[ProbeName], part: frozenset[ProbeName]) -> frozenset[ProbeName]:
    """The same as `part`. Even an empty set takes 216 bytes, so the usual ones are shared."""
    return names if part == names else part or _NO_PROBES


def _findings(status: ProbeStatus, now: float) -> Iterator[Finding]:
    """The other problems of a probe that is out are only symptoms of that."""
    if not status.problems:
        return
    worst, *others = status.problems
    if _is_out(status):
        others = [each for each in others if each.kind == "errors" and worst.seconds < BRIEF_OUTAGE]
    yield from (_finding(status, problem, now) for problem in (worst, *others))


def _finding(status: ProbeStatus, problem: Problem, now: float) -> Finding:
    alarm = status.signals[problem.signal].alarm if problem.signal else None
    return Finding(
        kind="down" if problem.kind == "stalled" else problem.kind,
        severity=problem.severity,
        probe=_name(status),
        reason=problem.reason,
        began=alarm.onset if alarm else now - problem.seconds,
        seen_at=now - problem.seconds_ago,
        evidence=tuple(alarm.evidence) if alarm else (),
        ratio=alarm.ratio if alarm else None,
        cause=alarm.cause if alarm else None,
    )


def _is_out(status: ProbeStatus) -> bool:
    return status.state in ("down", "stalled")


def _name(status: ProbeStatus) -> ProbeName:
    return status.target.name, status.probe.name
