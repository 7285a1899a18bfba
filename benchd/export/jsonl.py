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
from benchd.core.record import Record
from benchd.export.rotation import LineFile

FLUSH_EVERY = 0.2
MAX_WAITING_LINES = 50_000

log = logging.getLogger(__name__)


def encode_line(entry: Entry) -> bytes:
    if isinstance(entry, Record):
        entry = msgspec.structs.replace(entry, detail=None)
    kind = b'"kind":"event",' if isinstance(entry, Event) else b""
    return b'{"v":%d,%s%s\n' % (RECORDS_VERSION, kind, msgspec.json.encode(entry)[1:])


class RecordFile:
    def __init__(self, path: Path, append: bool, limit: int | None = None) -> None:
        self.problem: str | None = None
        self._path = path
        # Each new file opens with what a reader must know of each target, so it stands alone.
        self._context: dict[tuple[str, bool], bytes] = {}
        try:
            self._file = LineFile(path, append, limit, lambda: list(self._context.values()))
        except OSError as error:
            raise UserError(f"cannot write {path}: {error.strerror}") from None
        self._waiting: collections.deque[bytes] = collections.deque()
        self._overflowed = self._unwritten = 0  # one for each thread
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._keep_writing, daemon=True)
        self._thread.start()

    def add(self, entry: Entry) -> None:
        line = encode_line(entry)
        if isinstance(entry, Started | ServerEvent):
            self._context[entry.target, isinstance(entry, ServerEvent)] = line
        elif isinstance(entry, Removed) and not entry.probe:
            for of_server in (False, True):
                self._context.pop((entry.target, of_server), None)
        if len(self._waiting) < MAX_WAITING_LINES:
            self._waiting.append(line)
        else:
            self._overflowed += 1

    def dropped(self) -> int:
        return self._overflowed + self._unwritten

    def close(self) -> None:
        """Blocks until all is written."""
        self._closing.set()
        self._thread.join()

    def _keep_writing(self) -> None:
        with contextlib.closing(self._file):
            while not self._closing.wait(FLUSH_EVERY):
                self._flush()
            self._flush()

    def _flush(self) -> None:
        lines = collections.deque(self._waiting.popleft() for _ in range(len(self._waiting)))
        if not lines:
            return
        try:
            self._file.write(lines)
            if self.problem:
                log.info("can write %s again", self._path)
            self.problem = None
        except OSError as error:
            self._unwritten += len(lines)
            if not self.problem:
                log.warning("cannot write %s: %s; dropping records", self._path, error.strerror)
            self.problem = f"cannot write the records: {error.strerror}"
