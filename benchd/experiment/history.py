"""Reads a file of records."""

import gzip
import zlib
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec import Struct

from benchd.backends.reply import DECODE_ERRORS
from benchd.export.jsonl import VERSION
from benchd.record import Entry, Event, Record, Sample, UserError

MAX_LINE_CHARS = 1 << 20


class _Kind(Struct):
    v: int = VERSION
    kind: str | None = None


_read_kind = msgspec.json.Decoder(_Kind, strict=False).decode
_READERS = {
    None: msgspec.json.Decoder(Record, strict=False).decode,
    "event": msgspec.json.Decoder(Event, strict=False).decode,
    "sample": msgspec.json.Decoder(Sample, strict=False).decode,
}


class History:
    """A daemon that was killed leaves a torn line, so bad lines are skipped, and counted."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.requests = self.skipped = 0
        self._first_problem = ""

    @property
    def warning(self) -> str | None:
        lines = f"{self.skipped:,} unreadable line{'s' if self.skipped > 1 else ''}"
        return f"skipped {lines}, the first at {self._first_problem}" if self.skipped else None

    def __iter__(self) -> Iterator[Entry]:
        for number, line in enumerate(self._lines(), 1):
            if not line.strip():
                continue
            try:
                head = _read_kind(line)
                if head.v > VERSION:
                    raise UserError(
                        f"{self._path}:{number} is from a newer benchd; upgrade this one"
                    )
                if head.kind in _READERS:
                    entry: Entry = _READERS[head.kind](line)  # type: ignore[assignment]
                    self.requests += head.kind is None
                    yield entry
            except DECODE_ERRORS as error:
                self.skipped += 1
                self._first_problem = self._first_problem or f"{self._path}:{number}: {error}"
        if not self.requests and self.skipped:
            raise UserError(f"no records, one JSON object a line, at {self._first_problem}")

    def _lines(self) -> Iterator[str]:
        opener = gzip.open if self._path.suffix == ".gz" else open
        try:
            with opener(self._path, "rt", encoding="utf-8-sig", errors="replace") as file:
                while line := file.readline(MAX_LINE_CHARS):
                    if len(line) == MAX_LINE_CHARS:
                        raise UserError(f"{self._path} has a line over the limit of 1 MiB")
                    yield line
        except (OSError, EOFError, zlib.error) as error:
            raise UserError(
                f"cannot read {self._path}: {getattr(error, 'strerror', None) or error}"
            ) from None
