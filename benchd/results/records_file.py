"""Reads a file of records."""

import codecs
import io
import zlib
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec import Struct

from benchd.core.diagnostic import Diagnostic
from benchd.core.errors import UserError
from benchd.core.events import (
    RECORDS_VERSION,
    AnyEvent,
    Entry,
    Event,
    ProbeEvent,
)
from benchd.core.files import decompressed, open_file, unreadable
from benchd.core.json_limits import ALWAYS_SAFE_BYTES, DECODE_ERRORS, OverLimit, check_json
from benchd.core.record import Record
from benchd.core.samples import Sample
from benchd.results.plausibility import check_plausible
from benchd.results.record_decoders import (
    DECODERS,
    PREFIX_BYTES,
    SAMPLE_PREFIX,
    CheckedRecord,
    CheckedSample,
    decode_request,
    skim_sample,
)

MAX_LINE_CHARS = 1 << 20
BLOCK_BYTES = 128 << 10
MAX_USELESS_LINES = 100_000  # in a row, of which a small gzip file can hold billions
MAX_NAMES, MAX_NAME_CHARS = 50_000, 2048  # what reads the entries keeps a state for each name

_DAMAGE = (*DECODE_ERRORS, OverLimit)


class _Kind(Struct):
    v: int = RECORDS_VERSION
    kind: str | None = None


_read_kind = msgspec.json.Decoder(_Kind, strict=False).decode
_READERS = {
    None: msgspec.json.Decoder(Record, strict=False).decode,
    "event": msgspec.json.Decoder(AnyEvent, strict=False).decode,
    "sample": msgspec.json.Decoder(Sample, strict=False).decode,
    "diagnostic": msgspec.json.Decoder(Diagnostic, strict=False).decode,
}


class RecordsReader:
    """Iterates over a records file, which may be gzipped.

    A daemon that was killed leaves a torn line, so unreadable lines are skipped and counted.
    """

    def __init__(self, path: Path, needs_samples: bool = True) -> None:
        """Unless it `needs_samples`, it leaves out those that are quicker to skim than to read."""
        self._path, self._skimmed = path, None if needs_samples else SAMPLE_PREFIX
        self.requests = self.skipped = 0
        self._first_problem = ""
        self._names: set[tuple[str | None, ...]] = set()

    @property
    def warning(self) -> str | None:
        lines = f"{self.skipped:,} unreadable line{'s' if self.skipped > 1 else ''}"
        return f"skipped {lines}, the first at {self._first_problem}" if self.skipped else None

    def __iter__(self) -> Iterator[Entry]:
        number = last_entry = 0
        names, decoder_for, skimmed = self._names, DECODERS.get, self._skimmed
        for lines in self._blocks():
            for number, line in enumerate(lines, number + 1):  # noqa: B020
                entry: Entry | None
                try:
                    if (prefix := line[:PREFIX_BYTES]) == skimmed and len(
                        line
                    ) <= ALWAYS_SAFE_BYTES:
                        skim_sample(line)
                        last_entry = number
                        continue
                    entry = decoder_for(prefix, decode_request)(line)
                    # Nearly every entry has names that were seen before, which is quick to tell.
                    if type(entry) is CheckedRecord:
                        if (entry.target, entry.probe, entry.group, entry.workload) not in names:
                            self._note_names(entry)
                        self.requests += 1
                    elif type(entry) is CheckedSample:
                        if (
                            entry.gpus
                            or len(entry.targets) != 1
                            or (entry.targets[0], None) not in names
                        ):
                            self._note_names(entry)
                    elif (entry.target, entry.probe) not in names:  # type: ignore[union-attr]
                        self._note_names(entry)
                except _DAMAGE:
                    entry = self._unusual_entry(line, number)
                if entry is not None:
                    last_entry = number
                    yield entry
                elif number - last_entry > MAX_USELESS_LINES:
                    raise UserError(
                        f"{self._path}:{last_entry + 1} starts over {MAX_USELESS_LINES:,} lines "
                        "in a row that are not records"
                    )
        if not self.requests and self.skipped:
            raise UserError(
                f"found no records, which are one JSON object per line: {self._first_problem}"
            )

    def _unusual_entry(self, line: bytes, number: int) -> Entry | None:
        """Reads any line, at a tenth of the speed. One that is damaged is counted."""
        text = line.decode(errors="replace")
        try:
            entry = self._entry(text, number) if text.strip() else None
        except _DAMAGE as error:
            self.skipped += 1
            self._first_problem = self._first_problem or f"{self._path}:{number}: {error}"
            return None
        self.requests += isinstance(entry, Record)
        return entry

    def _entry(self, line: str, number: int) -> Entry | None:
        if len(line) > ALWAYS_SAFE_BYTES:
            check_json(line)
        head = _read_kind(line)
        if head.v > RECORDS_VERSION:
            raise UserError(f"{self._path}:{number} is from a newer benchd; upgrade this one")
        if head.kind not in _READERS:
            return None
        entry: Entry = _READERS[head.kind](line)
        check_plausible(entry)
        self._note_names(entry)
        return entry

    def _note_names(self, entry: Entry) -> None:
        for name in _names_in(entry):
            if name not in self._names:
                self._note(name)

    def _note(self, name: tuple[str | None, ...]) -> None:
        if any(len(part or "") > MAX_NAME_CHARS for part in name):
            raise OverLimit(f"a name is over the limit of {MAX_NAME_CHARS:,} characters")
        if len(self._names) == MAX_NAMES:
            raise UserError(
                f"{self._path} is over the limit of {MAX_NAMES:,} different targets and probes; "
                "split it by time or by target"
            )
        self._names.add(name)

    def _blocks(self) -> Iterator[list[bytes]]:
        """The file's lines, many at a time. Each but the last ends in a line feed."""
        try:
            with open_file(self._path) as raw:
                file = decompressed(raw)
                rest = file.read(len(codecs.BOM_UTF8)).removeprefix(codecs.BOM_UTF8)
                while block := file.read(BLOCK_BYTES):
                    if block.endswith(b"\r"):  # it may be the first half of a line's end
                        block += file.read(1) if file.peek(1).startswith(b"\n") else b""
                    lines = self._split(rest + block)
                    rest = b"" if lines[-1].endswith(b"\n") else lines.pop()
                    yield lines
                yield self._split(rest)
        except (OSError, EOFError, zlib.error) as error:
            raise unreadable(self._path, error) from None

    def _split(self, data: bytes) -> list[bytes]:
        if b"\r" in data:
            data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        lines = io.BytesIO(data).readlines()
        # Only the first line can be longer than a block.
        if len(data) >= MAX_LINE_CHARS and len(lines[0].decode(errors="replace")) >= MAX_LINE_CHARS:
            raise UserError(f"{self._path} has a line over the limit of 1 MiB")
        return lines


def _names_in(entry: Entry) -> list[tuple[str | None, ...]]:
    if isinstance(entry, Record):
        return [(entry.target, entry.probe, entry.group, entry.workload)]
    if isinstance(entry, Diagnostic):
        return [(entry.target, entry.probe)]
    if isinstance(entry, Event):
        return [(entry.target, entry.probe if isinstance(entry, ProbeEvent) else None)]
    targets = (*entry.targets, *(target for gpu in entry.gpus for target in gpu.targets))
    return [(target, None) for target in targets]
