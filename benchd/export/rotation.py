"""A file of lines that is rotated, so that it and its older files stay within a total size.

Each of the FILES files gets an equal share of the limit. When the next line would not fit in the
current file's share, the older files are renamed one number up, the oldest is overwritten, and a
new file begins with the header lines. Standard output, pipes and devices are never rotated.
"""

import collections
import os
import select
from collections.abc import Callable
from pathlib import Path

from benchd.core.files import STANDARD_OUTPUT

DEFAULT_LIMIT, LEAST_LIMIT = 1 << 30, 100_000
FILES = 5  # FILE, and FILE.1 to FILE.4 from the newest to the oldest


class LineFile:
    """Appends whole lines to a file. Every call blocks, and may raise OSError."""

    def __init__(
        self, path: Path, append: bool, limit: int | None, header: Callable[[], list[bytes]]
    ) -> None:
        if path == STANDARD_OUTPUT:
            # A duplicate, so that closing this file leaves standard output open.
            self._file = os.fdopen(os.dup(1), "wb", buffering=0)
            self._rotates = self._mid_line = False
        else:
            self._file = path.open("ab" if append else "wb", buffering=0)
            # /dev/stdout is never rotated, even where it leads to a regular file.
            is_device = path.absolute().is_relative_to("/dev")
            self._rotates = bool(limit) and path.is_file() and not is_device
            self._mid_line = append and _ends_mid_line(path)
        self._path = path.resolve() if self._rotates else path
        self._max_size = (limit or 0) // FILES
        self._header = header

    def write(self, lines: collections.deque[bytes]) -> None:
        """Removes each line from `lines` once it is written whole, so an error leaves the rest."""
        while lines:
            room = self._make_room(len(lines[0])) if self._rotates else float("inf")
            if self._mid_line:  # a torn line must not spoil the next one
                self._write_bytes(b"\n", collections.deque())
            batch: list[bytes] = []
            for line in lines:
                room -= len(line)
                if room < 0 and batch:
                    break
                batch.append(line)
            self._write_bytes(b"".join(batch), lines)

    def close(self) -> None:
        self._file.close()

    def _write_bytes(self, data: bytes, pending: collections.deque[bytes]) -> None:
        while data:
            written: int | None = self._file.write(data)
            if written is None:  # an inherited pipe may be non-blocking, and it is full
                poller = select.poll()
                poller.register(self._file, select.POLLOUT)
                poller.poll()
                continue
            for _ in range(min(len(pending), data.count(b"\n", 0, written))):
                pending.popleft()
            self._mid_line = not data[:written].endswith(b"\n")
            data = data[written:]

    def _make_room(self, needed: int) -> int:
        """Rotates unless `needed` bytes fit. Returns how many bytes the file can then take."""
        current = os.fstat(self._file.fileno())
        in_place = self._path.exists() and os.path.samestat(current, self._path.stat())
        if in_place and current.st_size + self._mid_line + needed <= self._max_size:
            return self._max_size - current.st_size - self._mid_line
        if in_place and current.st_size:
            self._rename_older_files()
        # This also replaces a file that someone has moved or deleted to free disk space.
        opened = self._path.open("ab", buffering=0)
        self._file.close()
        self._file, self._mid_line = opened, _ends_mid_line(self._path)
        header = b"".join(self._header())
        if not self._mid_line and len(header) < self._max_size / 2:
            self._write_bytes(header, collections.deque())
        return self._max_size - os.fstat(self._file.fileno()).st_size - self._mid_line

    def _rename_older_files(self) -> None:
        """Stops at the first missing number, so an interrupted rotation loses no further file."""
        names = [self._path, *(Path(f"{self._path}.{number}") for number in range(1, FILES))]
        gap = next((index for index, name in enumerate(names) if not name.exists()), FILES - 1)
        for index in range(gap, 0, -1):
            names[index - 1].replace(names[index])


def _ends_mid_line(path: Path) -> bool:
    if not (path.is_file() and path.stat().st_size):
        return False
    with path.open("rb") as file:
        file.seek(-1, os.SEEK_END)
        return file.read() != b"\n"
