"""Turns what a live comparison found into its result and its explanation. No I/O."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from benchd.core.signals import TTFT
from benchd.core.text import plural
from benchd.core.units import format_number, format_percent, format_span
from benchd.results import shortfall
from benchd.results.comparison import ComparedServer, Comparison, format_tolerance
from benchd.results.paired.answers import Answers
from benchd.results.paired.judgement import STALL_FACTOR, Judgement
from benchd.results.paired.pairs import SIDE_NAMES, Both, Pairs
from benchd.results.paired.parts import Part
from benchd.results.verdict import GateResult, RatioVerdict, Result

MOST_FORESEEN_PAIRS = 10_000  # beyond that, a projection means little
LEAST_ADVICE = 0.2  # of the time so far
LENGTH_TOLERANCE = 0.05
LEAST_CACHED_CHANGE = 0.2  # of the input
_ANSWER_RESULTS: dict[str, Result] = {
    "same": "pass",
    "different": "FAIL",
    "not judged": "inconclusive",
}


class Findings(NamedTuple):
    """All that a live comparison has found, however far it came."""

    servers: Both[ComparedServer]
    problems: Both[str | None]  # why a server could not be used at all
    answers: Answers
    pairs: Pairs
    judgement: Judgement | None
    parts: list[Part]
    pair_seconds: float  # spent on the judged pairs
    elapsed_seconds: float
    interrupted: bool
    reached_requests: bool
    unanswered: tuple[str, float] | None  # a server that seemed to hang at the end, and how long
    notes: list[str]


def conclude(found: Findings, tolerance: float, same_answers: bool) -> Comparison:
    judgement, pairs, answers = found.judgement, found.pairs, found.answers
    verdicts = list(judgement.verdicts) if judgement else []
    if same_answers and not any(found.problems):
        result = _ANSWER_RESULTS[answers.result]
        verdicts.append(
            RatioVerdict.of("Answers", result, "fraction", answers.noise_floor, answers.distance)
        )
    if found.problems.new and not found.problems.old:
        verdicts.append(RatioVerdict(measure="Server", result="FAIL"))
    elif not judgement:
        is_moot = same_answers and answers.result == "different"
        verdicts.append(
            RatioVerdict(measure="Latency", result="not judged" if is_moot else "inconclusive")
        )
    if found.unanswered:
        verdicts.append(RatioVerdict(measure="Last reply", result="inconclusive"))
    if is_short := pairs.delayed_requests > max(
        shortfall.HICCUP_REQUESTS, shortfall.MOST_UNSENT * 2 * pairs.items
    ):
        verdicts.append(RatioVerdict(measure="Load sent on time", result="inconclusive"))

    results = {verdict.result for verdict in verdicts}
    overall: GateResult = "pass"
    if "FAIL" in results:
        overall = "FAIL"
    elif "inconclusive" in results or found.interrupted or not judgement:
        overall = "inconclusive"
    more_seconds = _more_seconds(found) if overall == "inconclusive" else None
    notes = [*_headline(found, overall, verdicts, tolerance, more_seconds)]
    if is_short:
        notes.append("benchd itself started too many requests late. Give it a core of its own.")
    if judgement:
        notes += [*_part_notes(found, judgement), *_request_notes(pairs, verdicts)]
        notes += [*_cache_notes(pairs), *_conversation_notes(pairs)]
    return Comparison(
        result=overall,
        tolerance=tolerance,
        verdicts=[*verdicts],
        notes=[*notes, *found.notes, *([] if any(found.problems) else answers.notes)],
        servers=list(found.servers),
        pairs=pairs.count,
        requests=pairs.items,
        elapsed_seconds=round(found.elapsed_seconds, 3),
        more_seconds_needed=more_seconds,
        interrupted=found.interrupted,
        answers=answers,
        parts=found.parts,
    )


def _more_seconds(found: Findings) -> float | None:
    if not found.judgement or found.judgement.result != "inconclusive" or _outage(found):
        return None
    if (needed := found.judgement.pairs_needed) > max(MOST_FORESEEN_PAIRS, 2 * found.pairs.count):
        return None
    return float(math.ceil(max(needed / found.pairs.count - 1, LEAST_ADVICE) * found.pair_seconds))


def _outage(found: Findings) -> str | None:
    """Says which server had stopped answering by the end, if one had."""
    if found.unanswered:
        name, seconds = found.unanswered
        return f"The {name} server may hang: it had not answered for {format_span(seconds)}."
    for name, side in zip(SIDE_NAMES, found.pairs.sides, strict=True):
        if (count := side.failed_pairs_in_a_row) > 1:
            return f"The {name} server may be down: it failed the last {count:,} pairs."
    return None


def _headline(
    found: Findings,
    result: GateResult,
    verdicts: Sequence[RatioVerdict],
    tolerance: float,
    more_seconds: float | None,
) -> Iterator[str]:
    def having(result: Result) -> str:
        return ", ".join(each.measure for each in verdicts if each.result == result)

    for name, server, problem in zip(SIDE_NAMES, found.servers, found.problems, strict=True):
        if problem:
            yield f"The {name} server, {server.url}, cannot be used: {problem}"
    if any(found.problems):
        return
    pairs, limit = found.pairs, format_tolerance(tolerance)
    sent = plural(pairs.count, "pair")
    if pairs.items > pairs.count:
        sent += f" of rounds, {plural(pairs.items, 'request')} to each server"
    after = f"after {sent}, in {format_span(found.elapsed_seconds)}"
    if result == "FAIL":
        worse = having("FAIL")
        why = f"The new server is surely worse in: {worse}."
        yield f"FAIL {after}. {'The answers differ.' if worse == 'Answers' else why}"
    elif result == "pass":
        yield f"Pass {after}. The new server is surely not slower by more than {limit}."
        if pairs.sides.new.failed > pairs.sides.old.failed:
            yield "It had more failures, but too few to be sure that it is the worse server."
    elif found.interrupted:
        yield f"Interrupted {after}."
    else:
        yield f"Inconclusive {after}. Still open: {having('inconclusive')}."
        yield from _advice(found, more_seconds, limit)


def _advice(found: Findings, more_seconds: float | None, limit: str) -> Iterator[str]:
    judgement, pairs = found.judgement, found.pairs
    if outage := _outage(found):
        yield outage
    elif not judgement:
        yield "No pair of requests ended in time. Raise --duration."
    elif more_seconds:
        total = format_span(found.elapsed_seconds + more_seconds)
        yield f"It would need about {format_span(more_seconds)} more, or {total} in all."
        if found.reached_requests:
            needed = math.ceil(pairs.items * (1 + more_seconds / found.pair_seconds))
            yield f"It was --requests that ended it: raise that to about {needed:,}."
    elif any(each.ratio and each.result == "inconclusive" for each in judgement.verdicts):
        yield f"A longer run may not settle it: the change may be very near {limit}."


def _request_noun(pairs: Pairs) -> str:
    """For figures that leave out the later turns of conversations."""
    return "first turn" if pairs.sides.old.later_input_tokens.total else "request"


def _part_notes(found: Findings, judgement: Judgement) -> Iterator[str]:
    if not found.parts:
        return
    request = _request_noun(found.pairs)
    yield f"In a typical {request}, {', '.join(part.words for part in found.parts)}."
    before_output = [part.result for part in found.parts if part.part != "decode"]
    first = judgement.verdicts[0]
    if (
        first.measure.endswith(TTFT.label)
        and first.result == "FAIL"
        and {*before_output} == {"no change shown"}
    ):
        yield (
            "Overhead and prefill were timed one request at a time, with plain text. So look at "
            "queueing and batching, or at what only the workload's requests have."
        )


def _request_notes(pairs: Pairs, verdicts: Sequence[RatioVerdict]) -> Iterator[str]:
    for name, side in zip(SIDE_NAMES, pairs.sides, strict=True):
        if side.failed:
            error = "".join(f", most often: {text}" for text, _ in side.errors.most_common(1))
            yield f"On the {name} server, {plural(side.failed, 'request')} failed{error}"
        yield from (f"On the {name} server, {note}." for note in side.notes)
    for verdict in verdicts:
        if verdict.measure == "Stalls" and (verdict.base or verdict.new):
            yield (
                f"A stall is a request with over {STALL_FACTOR:g} times the latency that the other "
                "server had for it."
            )
        elif verdict.result == "FAIL" and verdict.new is None and verdict.measure != "Answers":
            yield f"{verdict.measure} fails because only the old server's responses have one."
    if pairs.has_unlike_counts:
        yield (
            "TPOT is left out where one server reported no token counts and its chunks held "
            "several tokens. Set --tokenizer."
        )
    old, new = pairs.sides
    for kind, before, now in (
        ("output", old.output_tokens, new.output_tokens),
        ("input", old.input_tokens, new.input_tokens),
    ):
        if before and now and abs(now / before - 1) > LENGTH_TOLERANCE:
            yield (
                f"A request has {format_number(now / pairs.ok_items)} {kind} tokens on the new "
                f"server, and {format_number(before / pairs.ok_items)} on the old one."
            )


def _cache_notes(pairs: Pairs) -> Iterator[str]:
    """A lost cache otherwise looks like slower prefill. Some servers leave out a count of zero."""
    old, new = (side.first_input_tokens.cached_fraction or 0.0 for side in pairs.sides)
    if abs(new - old) >= LEAST_CACHED_CHANGE:
        request = _request_noun(pairs)
        yield (
            f"The new server reports {format_percent(new)} of a {request}'s input as cached, and "
            f"the old one {format_percent(old)}."
        )


def _conversation_notes(pairs: Pairs) -> Iterator[str]:
    old, new = (side.later_input_tokens.cached_fraction for side in pairs.sides)
    if old is not None and new is not None:
        yield (
            f"Later turns found {format_percent(new)} of their input in the cache on the new "
            f"server, and {format_percent(old)} on the old one."
        )
    for name, other in zip(SIDE_NAMES, reversed(pairs.sides), strict=True):
        if other.unmatched_turns:
            yield (
                f"Conversations ended sooner on the {name} server, by a failure or a full context, "
                f"which left {plural(other.unmatched_turns, 'turn')} without a pair."
            )
