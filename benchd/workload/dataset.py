"""Reads a dataset or trace row by row, whatever its size, and tells its format by its content."""

import contextlib
import csv
import gzip
import io
import itertools
import json
import re
import zlib
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from benchd.core import json_limits
from benchd.core.errors import UserError
from benchd.core.files import open_file, unreadable
from benchd.workload import rows, traces
from benchd.workload.rows import DatasetRow, Unusable

MAX_ROW_CHARS, MAX_WHOLE_CHARS = 32 << 20, 256 << 20
MAX_USELESS = 100_000  # lines or rows in a row, of which a small gzip file can hold billions
READ_CHARS, TITLE_LINES = 256 << 10, 20
_BETWEEN_ITEMS = re.compile(r"[\s,]*")
_LONG_NUMBER = "has a number of thousands of digits"
_BLANK = re.compile(r"[\s,;|]*+")
_OBJECT = re.compile(r"""\s*\{\s*(["'}]|\w+\s*:|$)""")  # broken JSON too, but not `{name} is`
_ARRAY = re.compile(r'\s*\[\s*([{"\]]|$)')

# Where it is in the file, its size, and what makes it a Row or says why it is none.
_Item = tuple[str, int, Callable[[], DatasetRow]]


class Dataset:
    def __init__(self, path: Path, check: Callable[[DatasetRow], None] = lambda row: None) -> None:
        self.path = path
        self.skipped: Counter[str] = Counter()  # by reason, in one pass
        self._first_places: dict[str, str] = {}
        self._check = check
        self._passes = 0

    @property
    def skips(self) -> list[str]:
        return [
            f"{count:,} of the rows read from {self.path.name} skipped, "
            f"first at {self._first_places[reason]}: {reason}"
            for reason, count in self.skipped.most_common()
        ]

    def rows(self) -> Generator[tuple[DatasetRow, int], None, None]:
        """One pass, each row with its size."""
        self._passes += 1
        counting, usable, useless = self._passes == 1, False, 0
        with self._opened() as file:
            for place, size, read in self._items(file):
                try:
                    self._check(row := read())
                except Unusable as reason:
                    self.skipped[str(reason)] += counting
                    self._first_places.setdefault(str(reason), place)
                    if (useless := useless + 1) > MAX_USELESS:
                        raise UserError(
                            f"is over the limit of {MAX_USELESS:,} unusable rows in a row: "
                            f"at {place}, {reason}"
                        ) from None
                else:
                    usable, useless = True, 0
                    yield row, size
            if not usable:
                why = [f"at {place}, {reason}" for reason, place in self._first_places.items()]
                raise UserError(f"has no usable row{': ' + why[0] if why else ''}")

    @contextlib.contextmanager
    def _opened(self) -> Iterator[TextIO]:
        try:
            with open_file(self.path, again=True) as raw:
                data = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
                yield io.TextIOWrapper(data, encoding="utf-8-sig")
        except UserError as error:
            raise UserError(f"{self.path} {error}") from None
        except json_limits.OverLimit as error:
            raise UserError(f"{self.path} has JSON that {error}") from None
        except RecursionError:
            raise UserError(f"{self.path} has JSON that {json_limits.TOO_DEEP}") from None
        except UnicodeDecodeError:
            raise UserError(f"{self.path} is not UTF-8 text; save it as UTF-8") from None
        except (OSError, EOFError, zlib.error, csv.Error) as error:
            raise unreadable(self.path, error) from None

    def _items(self, file: TextIO) -> Iterator[_Item]:
        start = file.read(READ_CHARS)
        file.seek(0)
        lines = start.lstrip().splitlines()[:TITLE_LINES]
        if "\0" in start:
            raise UserError("is not UTF-8 text; save it as UTF-8")
        if _ARRAY.match(start):
            return _array_items(file)
        if _OBJECT.match(start):
            whole = re.match(r'\s*\{\s*(\n|"(validation_)?data"\s*:\s*\[)', start)
            return _perf_analyzer_items(file) if whole else _line_items(file, _json_row)
        if header := next(filter(None, map(traces.header_of, lines)), None):
            return _trace_items(file, header)
        # Taking a table or broken JSON for prompts would give figures that look right.
        if {".csv", ".tsv"} & {suffix.lower() for suffix in self.path.suffixes}:
            raise UserError("has no header with a timestamp and token counts, as a trace needs")
        if {".json", ".jsonl"} & {suffix.lower() for suffix in self.path.suffixes}:
            return _line_items(file, _json_row)
        return _line_items(file, rows.row_of)


def _lines(file: TextIO) -> Iterator[str]:
    blank = 0
    while line := file.readline(MAX_ROW_CHARS):
        if len(line) == MAX_ROW_CHARS:
            raise UserError(f"has a line over the limit of {MAX_ROW_CHARS >> 20} MiB")
        blank = blank + 1 if _BLANK.fullmatch(line) else 0
        if blank > MAX_USELESS:
            raise UserError(f"is over the limit of {MAX_USELESS:,} blank lines in a row")
        yield line


def _line_items(file: TextIO, read: Callable[[str], DatasetRow]) -> Iterator[_Item]:
    for number, line in enumerate(_lines(file), 1):
        if line.strip():
            yield f"line {number}", len(line), partial(read, line.strip())


def _json_row(line: str) -> DatasetRow:
    json_limits.check_json(line)
    try:
        return rows.row_of(json.loads(line.rstrip(",")))
    except ValueError:
        raise Unusable("it is not valid JSON") from None


def _trace_items(file: TextIO, header: traces.Header) -> Iterator[_Item]:
    lines = _lines(file)
    above = sum(1 for _ in itertools.takewhile(lambda line: not traces.header_of(line), lines)) + 1
    reader = csv.reader(lines, delimiter=header.separator, skipinitialspace=True)
    for cells in reader:
        if any(cell.strip() for cell in cells):
            yield f"line {above + reader.line_num}", 64, partial(traces.row_of, cells, header)


def _array_items(file: TextIO) -> Iterator[_Item]:
    decode, text, lines_before = json.JSONDecoder().raw_decode, file.read(READ_CHARS), 0
    at = text.index("[") + 1
    for number in itertools.count(1):
        while True:
            start = _BETWEEN_ITEMS.match(text, at).end()  # type: ignore[union-attr]
            if text[start : start + 1] == "]":
                return
            try:
                item, end = decode(text, start)
                break
            except json.JSONDecodeError as error:
                # What is before a row counts as a part of it, so endless spaces end too.
                if (so_far := len(text) - at) >= MAX_ROW_CHARS:
                    raise UserError(
                        f"has a row over the limit of {MAX_ROW_CHARS >> 20} MiB"
                    ) from None
                more = file.read(min(max(READ_CHARS, so_far), MAX_ROW_CHARS - so_far))
                cut_short = error.pos > len(text) - 16 or error.msg.startswith("Unterminated")
                if not (more and cut_short):
                    raise UserError(
                        f"is not valid JSON at line {lines_before + error.lineno} "
                        f"(row {number}): {error.msg}"
                    ) from None
                lines_before, text, at = lines_before + text.count("\n", 0, at), text[at:], 0
            except ValueError:
                raise UserError(f"{_LONG_NUMBER} in row {number}") from None
            json_limits.check_json(text)
            text += more
        json_limits.check_json(text[start:end])
        yield f"row {number}", end - start, partial(rows.row_of, item)
        at = end


def _perf_analyzer_items(file: TextIO) -> Iterator[_Item]:
    parts: list[str] = []
    while part := file.read(1 << 20):  # one read would set aside room for all of the limit
        parts.append(part)
        if len(parts) > MAX_WHOLE_CHARS >> 20:
            raise UserError(
                f"is over the limit of {MAX_WHOLE_CHARS >> 20} MiB for perf_analyzer's format"
            )
    text = "".join(parts)
    del parts
    json_limits.check_json(text, json_limits.MAX_FILE_VALUES)
    try:
        content = json.loads(text)
    except json.JSONDecodeError as error:
        raise UserError(f"is not valid JSON at line {error.lineno}: {error.msg}") from None
    except ValueError:
        raise UserError(_LONG_NUMBER) from None
    entries, wanted = (_flat(content.get(key)) for key in ("data", "validation_data"))
    if not entries:
        raise UserError("has no `data` list, as perf_analyzer's files do")
    if wanted and len(wanted) != len(entries):
        raise UserError(f"has {len(entries)} entries in data but {len(wanted)} in validation_data")
    if any(isinstance(entry, dict) and "message_generator" in entry for entry in entries):
        raise UserError("has a message_generator, which is a command; benchd never runs one")
    for number, (entry, validation) in enumerate(itertools.zip_longest(entries, wanted), 1):
        yield (
            f"row {number}",
            len(text) // len(entries),
            partial(rows.perf_analyzer_row, entry, validation),
        )


def _flat(entries: Any) -> list[Any]:
    """The steps of sequences are sent as requests of their own."""
    nested = entries if isinstance(entries, list) else []
    return [step for entry in nested for step in (entry if isinstance(entry, list) else [entry])]
