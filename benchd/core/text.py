"""Text for a terminal or a log."""

import json
import re
from datetime import UTC, datetime

# Also those that break a line or reverse its direction, and surrogates, which UTF-8 lacks.
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """The text as one line without control characters, for text from servers and files."""
    line = " ".join(text.split())
    return line if line.isprintable() else "".join(c if c.isprintable() else "?" for c in line)


def escape_controls(text: str) -> str:
    """The text with each control character written as in JSON, so JSON keeps its meaning."""
    return _CONTROL.sub(lambda found: json.dumps(found[0])[1:-1], text)


def plural(number: float, noun: str) -> str:
    """The number with its noun, such as `1 target` or `1,200 targets`."""
    return f"1 {noun}" if number == 1 else f"{number:,.12g} {noun}s"


def format_time(time: float) -> str:
    """A Unix time as a date and time in UTC."""
    return f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M:%S}Z"


MAX_MESSAGE_CHARS = 4000

_WORD = re.compile(r"\S+")
_LOGIN_START = re.compile(r"""(?<=://)|(?<![^'"(/:])[^'"(/:]++:""")
_QUERY_VALUE = re.compile(r"""[^'")]*""")


def without_credentials(text: str) -> str:
    """For messages that quote what the user typed. A long one is cut."""
    if len(text) > MAX_MESSAGE_CHARS:
        # At a space, since half a URL may be a password with no @ after it.
        text = text[: text.rfind(" ", 0, MAX_MESSAGE_CHARS) + 1] + "..."
    # Word by word, since one pattern for the whole text would take quadratic time.
    return _WORD.sub(lambda word: _without_query(_without_login(word[0])), text)


def _without_login(word: str) -> str:
    before, at, host = word.rpartition("@")
    login = _LOGIN_START.search(before) if at else None
    return f"{before[: login.start()]}<secret>@{host}" if login else word


def _without_query(word: str) -> str:
    url, _, query = word.partition("?")
    names, _, last_value = query.rpartition("=")
    return f"{url}?<secret>{_QUERY_VALUE.sub('', last_value, count=1)}" if names else word
