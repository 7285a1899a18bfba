"""Checks a model's output against what the probe expects. No I/O."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from benchd.config.probe_sections import Expect
from benchd.workload.pattern_search import search_for

EXCERPT_CHARS, EXCERPT_TOKEN_IDS = 60, 12
# An output is repetitive if it ends with one piece of up to LONGEST_PIECE characters, repeated
# at least LOOP_TIMES times and over at least LOOP_CHARS characters.
LOOP_CHARS, LOOP_TIMES, LONGEST_PIECE = 48, 6, 400


class Answer(NamedTuple):
    """The output of one request, as far as expectations can judge it."""

    text: str
    token_ids: Sequence[int] | None  # None where neither the server nor a tokenizer gives them
    tokens: int | None
    asked_tokens: int
    finish_reason: str | None


async def failed_expectation(answer: Answer, expect: Expect) -> tuple[str, int | None] | None:
    """The first expectation that the answer fails, or None.

    Returns a message, and the offset from which to quote the output. The offset is None if a
    quotation would not show the fault.
    """
    text = answer.text.strip()
    if expect.text is not None and text != expect.text.strip():
        common_prefix = sum(itertools.takewhile(bool, map(str.__eq__, text, expect.text.strip())))
        start = max(0, common_prefix - EXCERPT_CHARS // 2)
        return f"expected {excerpt(expect.text.strip(), start)}", start
    if expect.token_ids and tuple(answer.token_ids or ()) != expect.token_ids:
        if answer.token_ids is None:
            return "expected token IDs, but the server gives none; set a tokenizer", None
        first_ids = list(answer.token_ids[:EXCERPT_TOKEN_IDS])
        return f"expected other token IDs; the output starts with {first_ids}", None
    if expect.contains and expect.contains not in answer.text:
        return f"expected the output to contain {excerpt(expect.contains)}", 0
    if expect.pattern and not (found := await search_for(expect.pattern).is_in(text)):
        problem = f"expected the output to match {excerpt(expect.pattern)}"
        if found is None:
            problem += " (the search ran out of time; simplify the pattern's repeats)"
        return problem, 0
    if expect.json and not _is_json(text):
        return "expected valid JSON", 0
    if expect.length and answer.tokens != answer.asked_tokens:
        return f"expected {answer.asked_tokens} tokens, but counted {answer.tokens}", None
    if expect.finish_reason and answer.finish_reason != expect.finish_reason:
        return (
            f"expected the finish reason {expect.finish_reason}, not {answer.finish_reason}",
            None,
        )
    if expect.no_repetition and _ends_in_repetition(answer.text):
        return "expected no endless repetition", 0
    return None


def excerpt(text: str, start: int = 0) -> str:
    end = start + EXCERPT_CHARS
    before = "..." if start else ""
    after = "..." if len(text) > end else ""
    return before + repr(text[start:end]) + after


def _is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True


def _ends_in_repetition(text: str) -> bool:
    for piece in range(1, LONGEST_PIECE + 1):
        span = max(LOOP_CHARS, LOOP_TIMES * piece)
        if span > len(text):
            return False
        if text[-span:-piece] == text[piece - span :]:
            return True
    return False
