"""Writes the files that a run leaves behind."""

import os
from collections.abc import Iterable
from pathlib import Path

from benchd.record import UserError


def check_writable(path: Path, apart_from: Iterable[Path | None] = ()) -> None:
    """Before a run, so that its result is not lost to a typo. An old file is left as it is."""
    if any(other and other.resolve() == path.resolve() for other in apart_from):
        raise UserError(f"{path} is named twice, and would be overwritten")
    place = path if path.exists() else path.parent
    if path.is_dir() or not path.parent.is_dir() or not os.access(place, os.W_OK):
        raise UserError(f"cannot write {path}: check that its folder exists and is writable")


def write(path: Path, data: bytes) -> None:
    try:
        path.write_bytes(data)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None
