"""Decides which of the values that benchd sends are secrets, and how sure it is of each. No I/O."""

import re
from typing import NamedTuple
from urllib.parse import unquote

from benchd.core.secret_names import CREDENTIAL_NAME, SUSPICIOUS_NAME

# A shorter value may be an ordinary word, such as the token `ollama` that many clients send.
MIN_DISTINCT_CHARS = 8

_SCHEME = re.compile(r"(bearer|basic|token|key|api-?key) +", re.I)
_SEPARATOR = re.compile(r"[\s,;\"]+|=(?=[^=\s,;])")  # but not the padding of Base64
_LONG_RUN = re.compile(r"[A-Za-z0-9]{12,}")
_RANDOM_WITHOUT_DIGITS_CHARS = 20
_KEY_PARAMETERS = ("key", "token", "code", "sig", "subscription-key")  # secret, however short


class Secrets(NamedTuple):
    """Values to hide. All are hidden in free text, and the credentials in identifiers too."""

    values: frozenset[str] = frozenset()
    credentials: frozenset[str] = frozenset()

    def __or__(self, other: "Secrets") -> "Secrets":
        if not any(other):  # a union makes new sets, and even an empty one takes 216 bytes
            return self
        return Secrets(self.values | other.values, self.credentials | other.credentials)


def credentials(*values: str) -> Secrets:
    """Tokens and passwords."""
    distinct = (value for value in values if len(value) >= MIN_DISTINCT_CHARS)
    return Secrets(frozenset(values) - {""}, frozenset(distinct))


def secrets_in(name: str, value: str, is_declared: bool = False) -> Secrets:
    """The secrets in a header or a query parameter. A declared one came from a file or variable."""
    bare = value[scheme.end() :] if (scheme := _SCHEME.match(value)) else value
    parts = {part for part in _SEPARATOR.split(bare) if len(part) >= MIN_DISTINCT_CHARS}
    random_parts = set(filter(_looks_random, parts))
    is_suspicious = bool(scheme or SUSPICIOUS_NAME.search(name))
    if CREDENTIAL_NAME.search(name) or (is_declared and (is_suspicious or random_parts)):
        return credentials(bare, *random_parts) | Secrets(frozenset(parts))
    if is_declared:
        return Secrets(frozenset({bare}))
    if is_suspicious and len(bare) >= MIN_DISTINCT_CHARS:
        return Secrets(frozenset({bare, *parts}))
    return Secrets(frozenset(random_parts))


def secrets_in_query(query: str) -> Secrets:
    found = Secrets()
    for name, has_value, value in (pair.partition("=") for pair in query.split("&")):
        if has_value:
            found |= secrets_in(name, unquote(value), is_declared=name.lower() in _KEY_PARAMETERS)
        else:
            found |= secrets_in("", unquote(name))
    return found


def _looks_random(text: str) -> bool:
    """True of keys and UUIDs, and not of words, dates or the names of models."""
    return any(
        not run.isalpha() or len(run) >= _RANDOM_WITHOUT_DIGITS_CHARS
        for run in _LONG_RUN.findall(text)
    )
