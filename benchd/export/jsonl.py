"""Records as JSON Lines, written by a thread so that a slow disk delays no measurement."""

import collections
import contextlib
import logging
import threading
from pathlib import Path

import msgspec

from benchd.core.errors import UserError
from benchd.core.events import (
    RECORDS_VERSION,
    Entry,
    Event,
    Removed,
    ServerEvent,
    Started,
)
from benchd.core.files import STANDARD_OUTPUT
from benchd.core.record import Record
from benchd.export.rotation import LineFile

FLUSH_EVERY = 0.2  # seconds
MAX_WAITING_LINES = 50_000

log = logging.getLogger(__name__)


def encode_line(entry: Entry) -> bytes:
    if isinstance(entry, Record):
        entry = msgspec.structs.replace(entry, detail=None)
    kind = b'"kind":"event",' if isinstance(entry, Event) else b""
    return b'{"v":%d,%s%s\n' % (RECORDS_VERSION, kind, msgspec.json.encode(entry)[1:])


class RecordFile:
    """The records file. Lines that cannot be written are dropped and counted."""

    def __init__(
        self, path: Path, append: bool, limit: int | None = None, flush_every: float = FLUSH_EVERY
    ) -> None:
        self.problem: str | None = None
        self._name = "standard output" if path == STANDARD_OUTPUT else str(path)
        self._flush_every = flush_every
        # After a rotation, the new file begins with each target's last Started and ServerEvent,
        # so that it can be read without the older files.
        self._header: dict[tuple[str, type[Event]], bytes] = {}
        try:
            self._file = LineFile(path, append, limit, lambda: list(self._header.values()))
        except OSError as error:
            raise UserError(f"cannot write {self._name}: {error.strerror}") from None
        self._waiting: collections.deque[bytes] = collections.deque()
        self._overflowed = self._unwritten = 0  # each is written by one thread only
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._keep_writing, daemon=True)
        self._thread.start()

    def add(self, entry: Entry) -> None:
        line = encode_line(entry)
        if isinstance(entry, Started):
            self._header[entry.target, Started] = line
        elif isinstance(entry, ServerEvent):
            self._header[entry.target, ServerEvent] = line
        elif isinstance(entry, Removed) and not entry.probe:
            self._header.pop((entry.target, Started), None)
            self._header.pop((entry.target, ServerEvent), None)
        if len(self._waiting) < MAX_WAITING_LINES:
            self._waiting.append(line)
        else:
            self._overflowed += 1

    def dropped(self) -> int:
        return self._overflowed + self._unwritten

    def close(self) -> None:
        """Blocks until every waiting line is written."""
        self._closing.set()
        self._thread.join()

    def _keep_writing(self) -> None:
        with contextlib.closing(self._file):
            while not self._closing.wait(self._flush_every):
                self._flush()
            self._flush()

    def _flush(self) -> None:
        lines = collections.deque(self._waiting.popleft() for _ in range(len(self._waiting)))
        if not lines:
            return
        try:
            self._file.write(lines)
            if self.problem:
                log.info("writing request records to %s works again", self._name)
            self.problem = None
        except OSError as error:
            self._unwritten += len(lines)
            if not self.problem:
                log.warning(
                    "cannot write request records to %s: %s; they are dropped until writing works",
                    self._name,
                    error.strerror,
                )
            self.problem = f"cannot write the request records: {error.strerror}"
