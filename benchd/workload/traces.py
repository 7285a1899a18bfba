"""Azure's and BurstGPT's CSV traces. Pure."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from benchd.workload.rows import DatasetRow, Unusable, trace_row

SEPARATORS = ",;\t|"
_COLUMNS = (
    ("timestamp",),
    ("contexttokens", "requesttokens"),
    ("generatedtokens", "responsetokens"),
)


class Header(NamedTuple):
    separator: str
    columns: tuple[int, ...]  # of the time, the input and the output


def header_of(line: str) -> Header | None:
    for separator in SEPARATORS:
        names = [re.sub(r"[^a-z]", "", cell.lower()) for cell in line.split(separator)]
        places = [
            next((names.index(name) for name in known if name in names), None) for known in _COLUMNS
        ]
        if None not in places:
            return Header(separator, tuple(place or 0 for place in places))
    return None


def row_of(cells: Sequence[str], header: Header) -> DatasetRow:
    if len(cells) <= max(header.columns):
        raise Unusable("it has too few columns")
    time, tokens_in, tokens_out = (cells[place].strip() for place in header.columns)
    if not (tokens_in.isdecimal() and tokens_out.isdecimal()):
        tokens_in, tokens_out = _whole(tokens_in), _whole(tokens_out)
    return trace_row(
        _seconds(time if header.separator == "," else time.replace(",", ".")), tokens_in, tokens_out
    )


def _whole(text: str) -> str:
    """A count has no fraction, so `1,234`, `1.234` and `1234.0` can each mean only one thing."""
    if re.fullmatch(r"\d{1,3}([,.'\s]\d{3})+", text):
        return re.sub(r"\D", "", text)
    return re.sub(r"[.,]0{1,2}$", "", text)


def _seconds(text: str) -> float:
    try:
        if ":" not in text:
            return float(text)
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise Unusable("its time is neither seconds nor like 2024-01-31 09:00:00") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
