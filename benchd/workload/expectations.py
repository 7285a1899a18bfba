"""Whether an output is what the probe expects. Pure."""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from benchd.config.probe import Expect

EXCERPT_CHARS = 60
# The end of an output is a loop if one piece fills this much of it, so many times over.
LOOP_CHARS, LOOP_TIMES, LONGEST_PIECE = 48, 6, 400


class Answer(NamedTuple):
    text: str
    token_ids: Sequence[int] | None  # None where neither the server nor a tokenizer gives them
    tokens: int | None
    asked_tokens: int
    finish_reason: str | None


def fault_in(answer: Answer, expect: Expect) -> tuple[str, int | None] | None:
    """What is wrong, and from where on the output itself would show it, if it would."""
    text = answer.text.strip()
    if expect.text is not None and text != expect.text.strip():
        same = sum(itertools.takewhile(bool, map(str.__eq__, text, expect.text.strip())))
        start = max(0, same - EXCERPT_CHARS // 2)
        return f"expected {excerpt(expect.text.strip(), start)}", start
    if expect.token_ids and tuple(answer.token_ids or ()) != expect.token_ids:
        if answer.token_ids is None:
            return "expected token IDs, but the server gives none; set a tokenizer", None
        return f"expected other token IDs than {list(answer.token_ids[:12])}", None
    if expect.contains and expect.contains not in answer.text:
        return f"expected it to contain {excerpt(expect.contains)}", 0
    if expect.pattern and not re.search(expect.pattern, text):
        return f"expected it to match {excerpt(expect.pattern)}", 0
    if expect.json and not _is_json(text):
        return "expected valid JSON", 0
    if expect.length and answer.tokens != answer.asked_tokens:
        return f"expected {answer.asked_tokens} tokens, but counted {answer.tokens}", None
    if expect.finish_reason and answer.finish_reason != expect.finish_reason:
        return f"expected to finish with {expect.finish_reason}, not {answer.finish_reason}", None
    if expect.no_repetition and _loops(answer.text):
        return "expected no endless repetition", 0
    return None


def excerpt(text: str, start: int = 0) -> str:
    end = start + EXCERPT_CHARS
    return "..." * bool(start) + repr(text[start:end]) + "..." * (len(text) > end)


def _is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True


def _loops(text: str) -> bool:
    for piece in range(1, LONGEST_PIECE + 1):
        span = max(LOOP_CHARS, LOOP_TIMES * piece)
        if span > len(text):
            return False
        if text[-span:-piece] == text[piece - span :]:
            return True
    return False
