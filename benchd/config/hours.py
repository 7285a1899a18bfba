"""Hours of the week as they are written: `Mon-Fri 08:00-18:00 Europe/Berlin`."""

import functools
import re
from datetime import UTC, datetime, tzinfo
from typing import NamedTuple
from zoneinfo import ZoneInfo

_DAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_DAY_MINUTES = 24 * 60
_FORM = re.compile(
    r"(?P<days>[A-Za-z,\- ]*?) ?(?:(?P<start>\d\d?(?::\d\d)?)-(?P<end>\d\d?(?::\d\d)?)"
    r"(?: (?P<zone>[A-Za-z][\w+/-]*))?)?"
)
_EXAMPLE = "must be such as Mon-Fri 08:00-18:00 Europe/Berlin"


class Hours(NamedTuple):
    """The same span of time on some days of the week, in one time zone."""

    days: frozenset[int]
    start: int  # in minutes since midnight
    length: int  # in minutes; it may run on into the next day
    zone: tzinfo

    def include(self, at: float) -> bool:
        local = datetime.fromtimestamp(at, self.zone)
        days_back, minutes_in = divmod(local.hour * 60 + local.minute - self.start, _DAY_MINUTES)
        return minutes_in < self.length and (local.weekday() + days_back) % 7 in self.days


@functools.lru_cache(maxsize=1024)
def parse_hours(text: str) -> Hours:
    tidy = re.sub(r" ?[-\N{EN DASH}] ?", "-", " ".join(text.split()))
    found = _FORM.fullmatch(tidy) if 0 < len(tidy) < 200 else None
    if not found:
        raise ValueError(_EXAMPLE)
    start, end = _minutes(found["start"] or "0"), _minutes(found["end"] or "24")
    if start in (end, _DAY_MINUTES):
        raise ValueError("must end at another time than it starts; a whole day is 00:00-24:00")
    length = (end - start) % _DAY_MINUTES or _DAY_MINUTES
    return Hours(_days(found["days"]), start, length, _zone(found["zone"]))


def _minutes(text: str) -> int:
    hours, _, minutes = text.partition(":")
    if int(minutes or 0) >= 60 or (total := int(hours) * 60 + int(minutes or 0)) > _DAY_MINUTES:
        raise ValueError("must have times from 00:00 to 24:00")
    return total


def _days(text: str) -> frozenset[int]:
    days: set[int] = set()
    for span in text.lower().replace(",", " ").split() or ["mon-sun"]:
        first, dash, last = span.partition("-")
        start, end = _day(first), _day(last if dash else first)
        days |= {(start + step) % 7 for step in range((end - start) % 7 + 1)}
    return frozenset(days)


def _day(word: str) -> int:
    for number, name in enumerate(_DAYS):
        if len(word) >= 3 and name.startswith(word):
            return number
    raise ValueError(_EXAMPLE)


def _zone(name: str | None) -> tzinfo:
    try:
        return UTC if name is None or name.upper() == "UTC" else ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ValueError("must end in a time zone that this host has, as in Asia/Tokyo") from None
