"""Compiles a pattern in the syntax of Python's `re` for `regex`, whose searches have a time limit.

`regex` reads a few patterns differently, so they are rewritten to mean what they mean in `re`:

- `{e}` and `[[:alpha:]]` are literal text in `re`, but a fuzzy match and a POSIX class in `regex`.
- A word character is a letter, a number or `_` in `re`. `regex` adds combining marks, and leaves
  out numbers such as `²`.

`regex` also writes out each repeat that has a minimum count, so the total of those is limited.
"""

import functools
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import regex

MAX_ITEMS = 200_000

_ESCAPE = r"\\N\{[^}]*\}|\\."
_TOKEN = re.compile(
    rf"{_ESCAPE}|\[\^?\]?(?:\\.|[^\]\\])*\]"  # an escape, or a set
    r"|\(\?\#(?:\\.|[^)\\])*\)"  # a comment
    r"|\(\?(?P<on>[aiLmsux]*)(?:-(?P<off>[imsx]+))?[:)]"  # flags, of a group or of the pattern
    r"|\{(?!\})(?P<least>[0-9]*+),?[0-9]*\}|.",
    re.DOTALL,
)
_IN_SET = re.compile(rf"{_ESCAPE}|\[", re.DOTALL)

_WORD = r"\p{L}\p{N}_"
_CONNECTORS = r"\u203f\u2040\u2054\ufe33\ufe34\ufe4d-\ufe4f\uff3f"  # Unicode's, apart from `_`
_NOT_WORD = r"\p{C}\p{M}\p{S}\p{Z}\p{Pd}\p{Ps}\p{Pe}\p{Pi}\p{Pf}\p{Po}" + _CONNECTORS
_UNICODE_IN_SET = {r"\w": _WORD, r"\W": _NOT_WORD}
_UNICODE = {
    r"\w": f"[{_WORD}]",
    r"\W": f"[^{_WORD}]",
    r"\b": f"(?:(?<=[{_WORD}])(?![{_WORD}])|(?<![{_WORD}])(?=[{_WORD}]))",
    r"\B": f"(?:(?<=[{_WORD}])(?=[{_WORD}])|(?<![{_WORD}])(?![{_WORD}]))",
}


@functools.lru_cache(maxsize=1024)
def compile_pattern(pattern: str) -> "regex.Pattern[str]":
    """Raises ValueError."""
    import regex

    try:
        re.compile(pattern)  # `regex` accepts more, and the rewriting relies on a valid pattern
        tokens = list(_tokens(pattern))
        if _written_out_items([token for token, _ in tokens]) > MAX_ITEMS:
            raise ValueError(f"is over the limit of {MAX_ITEMS:,} items, counting each repeat")
        rewritten = "".join(_rewritten(token, is_ascii) for token, is_ascii in tokens)
        return regex.compile(rewritten, regex.VERSION0)
    except (re.error, regex.error, OverflowError, RecursionError) as error:
        raise ValueError(f"is not a regular expression: {error}") from None


def _tokens(pattern: str) -> Iterator[tuple[re.Match[str], bool]]:
    """Each token that is not a comment, and whether the ASCII flag applies to it."""
    scopes, position = [set[str]()], 0  # the flags of each open group
    while token := _TOKEN.match(pattern, position):
        text, position = token[0], token.end()
        if text == "#" and "x" in scopes[-1]:
            position += len(pattern[position:].partition("\n")[0])
        elif not text.startswith("(?#"):
            on, off = set(token["on"] or ""), set(token["off"] or "")
            flags = (scopes[-1] | on) - off - ({"a"} if "u" in on else set())
            if text == ")":
                scopes.pop()
            elif text.startswith("(") and text.endswith(")"):
                scopes[-1] = flags
            elif text.startswith("("):
                scopes.append(flags)
            yield token, "a" in flags


def _rewritten(token: re.Match[str], is_ascii: bool) -> str:
    text = token[0]
    if text.startswith("["):
        changes = {"[": r"\["} | ({} if is_ascii else _UNICODE_IN_SET)
        return "[" + _IN_SET.sub(lambda item: changes.get(item[0], item[0]), text[1:])
    if text == "{":
        return r"\{"
    return text if is_ascii else _UNICODE.get(text, text)


def _written_out_items(tokens: list[re.Match[str]]) -> int:
    totals, last_item = [0], 0  # a total for each open group
    for token in tokens:
        text = token[0]
        if token["least"]:
            totals[-1] += last_item * max(0, int(token["least"]) - 1)
        elif text.startswith("(") and not text.endswith(")"):
            totals.append(0)
        elif text.isspace():  # a verbose pattern may have it between a group and its count
            last_item = max(last_item, 1)
        else:
            last_item = totals.pop() if text == ")" else 1
            totals[-1] += last_item
    return totals[0]
