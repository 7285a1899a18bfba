"""Finds secrets in a server's text, however the server has escaped them. No I/O.

The text is unescaped in every order of up to MAX_LAYERS kinds of escape, such as percent-encoding
inside JSON. Each character of such a view remembers where it began in the original text, so a
secret that is found in any view can be cut out of the original. That covers partial and
mixed-case encodings, which no list of encoded forms could.
"""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from urllib.parse import unquote

PLACEHOLDER = "<secret>"
MAX_LAYERS = 3
# A shorter secret is hidden only as a whole word, or the token `a` would garble every message.
MIN_INSIDE_WORD_CHARS = 6
# This much of a secret's start is enough to recognize it, since a server may cut off a long one.
START_CHARS = 24
_MAX_ESCAPED_CHARS = 32  # for one character, through all layers

_ESCAPES = (
    re.compile(r"%(?P<hex>[0-9a-fA-F]{2})"),
    re.compile(r"\\(?:[xuU](?P<hex>(?<=x)[0-9a-fA-F]{2}|(?<=u)[0-9a-fA-F]{4}|000[0-9a-f]{5})|.)"),
    re.compile(r"&(?:#[xX](?P<hex>[0-9a-fA-F]{1,5})|#[0-9]{1,6}|amp|lt|gt|quot|apos);"),
)
_NAMED = {
    "&amp;": "&",
    "&lt;": "<",
    "&gt;": ">",
    "&quot;": '"',
    "&apos;": "'",
    r"\n": "\n",
    r"\r": "\r",
    r"\t": "\t",
}


class _View(NamedTuple):
    """Unescaped text, and the offset in the original of each character and of the end."""

    text: str
    offsets: Sequence[int]


def redact(text: str, secrets: frozenset[str], limit: int) -> str:
    """The first `limit` characters, without the secrets that begin in them."""
    if not secrets:
        return text[:limit]
    text = text[: limit + START_CHARS * _MAX_ESCAPED_CHARS]
    spans = {span for view in _views(text) for span in _spans_in(view, _forms(secrets))}
    parts, position = [], 0
    for start, end in sorted(spans):
        if position <= start < limit:
            parts += [text[position:start], PLACEHOLDER]
        if start < limit:
            position = max(position, end)
    return "".join(parts) + text[position:limit]


@functools.lru_cache(maxsize=256)
def _forms(secrets: frozenset[str]) -> frozenset[str]:
    """What a secret may look like in a view, where each escape has become one character."""
    forms = set()
    # A server that encodes a URL may leave the escapes that are already in it as they are.
    for secret in {*secrets, *map(unquote, secrets)} - {""}:
        forms.add(secret)
        if secret.isascii():
            continue
        utf8 = secret.encode(errors="replace").decode("latin-1")
        units = secret.encode("utf-16-be", errors="replace")
        utf16 = "".join(chr(int.from_bytes(units[i : i + 2])) for i in range(0, len(units), 2))
        forms |= {utf8, utf16}
    return frozenset(map(_with_spaces, forms))


def _with_spaces(text: str) -> str:
    """In a query, a space and a plus sign turn into each other."""
    return text.replace("+", " ")


def _views(text: str) -> list[_View]:
    newest = [_View(text, range(len(text) + 1))]
    views = {text: newest[0]}
    for _ in range(MAX_LAYERS):
        unescaped = [_unescaped(view, escape) for view in newest for escape in _ESCAPES]
        newest = [view for view in unescaped if view and views.setdefault(view.text, view) is view]
    return list(views.values())


def _unescaped(view: _View, escape: re.Pattern[str]) -> _View | None:
    parts, offsets, position = [], list[int](), 0
    for found in escape.finditer(view.text):
        parts += [view.text[position : found.start()], _character(found)]
        offsets += view.offsets[position : found.start() + 1]
        position = found.end()
    if not parts:
        return None
    return _View("".join(parts) + view.text[position:], [*offsets, *view.offsets[position:]])


def _character(escape: re.Match[str]) -> str:
    text = escape[0]
    if escape["hex"]:
        return chr(int(escape["hex"], 16))
    if text.startswith("&#"):
        return chr(int(text[2:-1]))
    return _NAMED.get(text, text[-1])


def _spans_in(view: _View, forms: frozenset[str]) -> Iterator[tuple[int, int]]:
    text = _with_spaces(view.text)
    for form in forms:
        end = 0
        while (start := text.find(form[:START_CHARS], end)) >= 0:
            end = start + sum(itertools.takewhile(bool, map(str.__eq__, form, text[start:])))
            is_inside_word = text[start - 1 : start].isalnum() or text[end : end + 1].isalnum()
            if len(form) >= MIN_INSIDE_WORD_CHARS or not is_inside_word:
                yield view.offsets[start], view.offsets[end]
