"""Reads the times that say which part of the history is wanted."""

import re
from datetime import datetime
from typing import NamedTuple

from benchd.core.errors import UserError
from benchd.core.units import parse_duration

LATEST_TIME = 1e11


class Period(NamedTuple):
    """Unix times: of the start and the end, and of the moment at which it was asked for."""

    since: float
    until: float
    now: float


def parse_period(since: str, until: str | None, now: float, prefix: str = "") -> Period:
    """A duration in `until` counts back from now, and one in `since` counts back from `until`.

    Raises UserError, which names the two with `prefix` in front.
    """
    end = _parse_time(f"{prefix}until", until, now) if until else now
    start = _parse_time(f"{prefix}since", since, end)
    if start >= min(end, now):
        raise UserError(f"{prefix}since must be in the past, and before {prefix}until")
    return Period(start, min(end, now), now)


def _parse_time(name: str, text: str, origin: float) -> float:
    text = text.strip()
    try:
        if text.lower() == "now":
            time = origin
        elif re.fullmatch(r"[0-9]{9,11}(\.[0-9]{1,9})?", text):
            time = float(text)
        elif re.match(r"[0-9]{4}-", text):
            time = datetime.fromisoformat(_with_offset(text)).timestamp()  # or else it is local
        elif weeks := re.fullmatch(r"([0-9]{1,4})w", text):
            time = origin - parse_duration(f"{7 * int(weeks[1])}d")
        elif re.fullmatch(r"[0-9.]*|.*M", text):  # hours, a date or months may have been meant
            raise ValueError
        else:
            time = origin - parse_duration(text)
    except (ValueError, OverflowError, OSError):
        raise UserError(
            f"{name} must be a duration such as 90m, 24h or 30d, a time such as "
            "2026-03-01T09:00Z, or a Unix time"
        ) from None
    return min(max(time, 0.0), LATEST_TIME)


def _with_offset(time: str) -> str:
    """Reports write `UTC`, and the + of an offset arrives as a space from a link."""
    time = re.sub(r" ?(UTC|GMT|z)$", "Z", time, flags=re.IGNORECASE)
    return re.sub(r"(:[0-9]{2}) ([0-9]{2}:?[0-9]{2})$", r"\1+\2", time)
