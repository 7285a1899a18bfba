"""Records as JSON Lines, written by a thread so that a slow disk delays no measurement."""

import collections
import logging
import os
import threading
from pathlib import Path

import msgspec

from benchd.record import Entry, Record, UserError

VERSION = 1
FLUSH_EVERY = 0.2
MAX_WAITING_LINES = 50_000

log = logging.getLogger(__name__)


def encode_line(entry: Entry) -> bytes:
    if isinstance(entry, Record):
        entry = msgspec.structs.replace(entry, detail=None)
    return b'{"v":%d,%s\n' % (VERSION, msgspec.json.encode(entry)[1:])


class RecordFile:
    def __init__(self, path: Path, append: bool) -> None:
        self._path = path
        try:
            self._file = path.open("ab" if append else "wb", buffering=0)
            self._mid_line = append and _ends_mid_line(path)
        except OSError as error:
            raise UserError(f"cannot write {path}: {error.strerror}") from None
        self._waiting: collections.deque[bytes] = collections.deque()
        self._overflowed = self._unwritten = 0  # one for each thread
        self._failing = False
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._keep_writing, daemon=True)
        self._thread.start()

    def add(self, entry: Entry) -> None:
        if len(self._waiting) < MAX_WAITING_LINES:
            self._waiting.append(encode_line(entry))
        else:
            self._overflowed += 1

    def dropped(self) -> int:
        return self._overflowed + self._unwritten

    def close(self) -> None:
        """Blocks until all is written."""
        self._closing.set()
        self._thread.join()

    def _keep_writing(self) -> None:
        with self._file:
            while not self._closing.wait(FLUSH_EVERY):
                self._flush()
            self._flush()

    def _flush(self) -> None:
        data = b"".join(self._waiting.popleft() for _ in range(len(self._waiting)))
        if not data:
            return
        try:
            if self._mid_line:  # a torn line must not spoil the next one
                self._file.write(b"\n")
                self._mid_line = False
            while data:
                written = self._file.write(data)
                self._mid_line, data = not data[:written].endswith(b"\n"), data[written:]
            self._failing = False
        except OSError as error:
            self._unwritten += data.count(b"\n")
            if not self._failing:
                log.warning("cannot write %s: %s; dropping records", self._path, error.strerror)
            self._failing = True


def _ends_mid_line(path: Path) -> bool:
    if not (path.is_file() and path.stat().st_size):
        return False
    with path.open("rb") as file:
        file.seek(-1, os.SEEK_END)
        return file.read() != b"\n"
