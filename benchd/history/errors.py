"""How reading and writing the history can fail."""

import contextlib
import re
import sqlite3
from collections.abc import Iterator

import msgspec

_DAMAGE = sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CONSTRAINT
_NO_ACCESS = sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_PERM, sqlite3.SQLITE_READONLY
_DAMAGE_WITHOUT_A_CODE = re.compile(
    "no such (table|column)|has no column|values were supplied|already exists|does not match any"
    "|unsupported file format|Could not decode"
)


class HistoryError(Exception):
    """The history cannot be read or written. The message says why."""


class DamagedHistory(HistoryError):
    """The file's content is at fault, so trying again will not help."""


class InaccessibleHistory(HistoryError):
    """The file is missing, or the system does not let benchd use it."""


@contextlib.contextmanager
def as_history_errors() -> Iterator[None]:
    """Turns the errors of SQLite and of the file system into the ones above."""
    try:
        yield
    except OSError as error:
        raise InaccessibleHistory(error.strerror or str(error)) from None
    except (UnicodeDecodeError, msgspec.DecodeError) as error:
        raise DamagedHistory(f"it holds a value that benchd did not write: {error}") from None
    except sqlite3.Error as error:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF  # without the extended part
        if code in _NO_ACCESS:
            raise InaccessibleHistory(str(error)) from None
        is_damage = code in _DAMAGE or _DAMAGE_WITHOUT_A_CODE.search(str(error))
        raise (DamagedHistory if is_damage else HistoryError)(str(error)) from None
