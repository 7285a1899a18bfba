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
    try:
        if re.fullmatch(r"[0-9]{9,11}(\.[0-9]{1,9})?", text):
            time = float(text)
        elif re.match(r"[0-9]{4}-", text):
            time = datetime.fromisoformat(text).timestamp()  # local, unless it has an offset
        else:
            time = origin - parse_duration(text)
    except (ValueError, OverflowError, OSError):
        raise UserError(
            f"{name} must be a duration such as 24h, a time such as 2026-03-01T09:00Z, "
            "or a Unix time"
        ) from None
    return min(max(time, 0.0), LATEST_TIME)
