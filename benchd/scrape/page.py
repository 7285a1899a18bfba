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
MAX_SERIES_BYTES = 4 << 20  # of those that are read, which is the slow part
_LARGEST = 2**53  # DCGM marks a missing value with a number above it


class ScrapedValue(NamedTuple):
    labels: Mapping[str, str]
    value: float


ScrapedSeries = Mapping[str, list[ScrapedValue]]


def wanted(names: Iterable[str]) -> re.Pattern[bytes]:
    """Most of a page is of no use, and far too slow to parse each second."""
    return re.compile(rb"\n((?:%s)[{ \t][^\n]*)" % "|".join(map(re.escape, names)).encode())


class PageReader:
    done = False

    def __init__(self, lines: re.Pattern[bytes]) -> None:
        self.headers: dict[bytes, bytes] = {}
        self._lines = lines
        self._found: dict[str, list[ScrapedValue]] = defaultdict(list)
        self._rest = b"\n"
        self._bytes = self._series = self._series_bytes = 0

    def seconds_left(self) -> None:
        return None

    def head(self, status: int, headers: dict[bytes, bytes]) -> None:
        self.headers = headers
        check_not_redirected(status, headers)
        if status != 200:
            raise refusal(status, f"it answers HTTP {status}")

    def feed(self, at: float, data: bytes) -> None:
        self._bytes += len(data)
        _require(self._bytes <= MAX_PAGE_BYTES, f"is over {MAX_PAGE_BYTES >> 20} MiB")
        text = self._rest + data
        cut = text.rfind(b"\n")
        self._rest = text[cut : cut + MAX_LINE_BYTES + 2]  # enough to see that it is too long
        for line in self._lines.findall(text, 0, cut):
            self._take(line)

    def finish(self) -> ScrapedSeries:
        self.feed(0, b"\n")
        return dict(self._found)

    def _take(self, line: bytes) -> None:
        self._series += 1
        _require(self._series <= MAX_SERIES, f"has over {MAX_SERIES:,} of the series that are read")
        _require(len(line) <= MAX_LINE_BYTES, f"has a line over {MAX_LINE_BYTES >> 10} KiB")
        self._series_bytes += len(line)
        _require(
            self._series_bytes <= MAX_SERIES_BYTES,
            f"has over {MAX_SERIES_BYTES >> 20} MiB of the series that are read",
        )
        try:
            [family] = text_string_to_metric_families(line.decode())
            [sample] = family.samples
            value = float(sample.value)
        except (ValueError, LookupError, OverflowError):
            raise Failure(Outcome.BAD_STREAM, "the page is not in Prometheus's format") from None
        if math.isfinite(value) and 0 <= value < _LARGEST:
            self._found[sample.name].append(ScrapedValue(sample.labels, value))


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise Failure(Outcome.BAD_STREAM, f"the page {problem}")
