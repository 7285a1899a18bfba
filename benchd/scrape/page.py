"""Picks the wanted series out of a Prometheus page as it arrives. No I/O."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from benchd.core.record import Outcome
from benchd.transport.failure import Failure, refusal
from benchd.transport.http import check_not_redirected

MAX_PAGE_BYTES, MAX_LINE_BYTES, MAX_SERIES = 16 << 20, 16 << 10, 5000
MAX_SERIES_BYTES = 4 << 20  # of the wanted series, since parsing them is the slow part
_MAX_VALUE = 2**53  # DCGM marks a missing value with a number above it


class ScrapedValue(NamedTuple):
    """The labels and the value of one series."""

    labels: Mapping[str, str]
    value: float


ScrapedSeries = Mapping[str, list[ScrapedValue]]


def series_pattern(names: Iterable[str]) -> re.Pattern[bytes]:
    """A pattern for the lines of these metrics. Parsing a whole page every second is too slow."""
    return re.compile(rb"\n((?:%s)[{ \t][^\n]*)" % "|".join(map(re.escape, names)).encode())


class PageReader:
    """Receives a metrics page in chunks, and parses only the lines that match a pattern."""

    done = False

    def __init__(self, lines: re.Pattern[bytes]) -> None:
        self.headers: dict[bytes, bytes] = {}
        self._lines = lines
        self._values: dict[str, list[ScrapedValue]] = defaultdict(list)
        self._partial_line = b"\n"
        self._page_bytes = self._series_count = self._series_bytes = 0

    def head(self, status: int, headers: dict[bytes, bytes]) -> None:
        self.headers = headers
        check_not_redirected(status, headers)
        if status != 200:
            raise refusal(status, f"the metrics page answers HTTP {status}; check its URL")

    def feed(self, at: float, data: bytes) -> None:
        self._page_bytes += len(data)
        _require(self._page_bytes <= MAX_PAGE_BYTES, f"is over {MAX_PAGE_BYTES >> 20} MiB")
        text = self._partial_line + data
        cut = text.rfind(b"\n")
        self._partial_line = text[
            cut : cut + MAX_LINE_BYTES + 2
        ]  # enough to see that it is too long
        for line in self._lines.findall(text, 0, cut):
            self._parse_line(line)

    def finish(self) -> ScrapedSeries:
        self.feed(0, b"\n")
        return dict(self._values)

    def _parse_line(self, line: bytes) -> None:
        self._series_count += 1
        _require(
            self._series_count <= MAX_SERIES,
            f"has over {MAX_SERIES:,} of the series that benchd reads",
        )
        _require(len(line) <= MAX_LINE_BYTES, f"has a line over {MAX_LINE_BYTES >> 10} KiB")
        self._series_bytes += len(line)
        _require(
            self._series_bytes <= MAX_SERIES_BYTES,
            f"has over {MAX_SERIES_BYTES >> 20} MiB of the series that benchd reads",
        )
        try:
            [family] = text_string_to_metric_families(line.decode())
            [sample] = family.samples
            value = float(sample.value)
        except (ValueError, LookupError, OverflowError):
            raise Failure(Outcome.BAD_STREAM, "the page is not in Prometheus's format") from None
        if math.isfinite(value) and 0 <= value < _MAX_VALUE:
            self._values[sample.name].append(ScrapedValue(sample.labels, value))


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise Failure(Outcome.BAD_STREAM, f"the page {problem}")
