"""Writes the files that a run leaves behind."""

import os
from collections.abc import Iterable
from pathlib import Path

from benchd.record import UserError


def check_writable(paths: Iterable[Path | None], read: Iterable[Path | None] = ()) -> None:
    """Before a run, so that its result is not lost to a typo. Old files are left as they are."""
    taken = {path.resolve() for path in read if path}
    for path in filter(None, paths):
        if path.resolve() in taken and not path.is_char_device():
            raise UserError(f"{path} is named twice, and would be overwritten")
        taken.add(path.resolve())
        place = path if path.exists() else path.parent
        if path.is_dir() or not path.parent.is_dir() or not os.access(place, os.W_OK):
            raise UserError(f"cannot write {path}: check that its folder exists and is writable")


def write(path: Path, data: bytes) -> None:
    try:
        path.write_bytes(data)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None
