"""How reading and writing the history can fail."""

import contextlib
import re
import sqlite3
from collections.abc import Iterator

import msgspec

_DAMAGE = sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CONSTRAINT
_DAMAGE_WITHOUT_A_CODE = re.compile(
    "no such (table|column)|has no column|values were supplied|already exists|does not match any"
    "|unsupported file format|Could not decode"
)


class HistoryError(Exception):
    """The history cannot be read or written. The message says why."""


class DamagedHistory(HistoryError):
    """The file's content is at fault, so trying again will not help."""


@contextlib.contextmanager
def as_history_errors() -> Iterator[None]:
    """Turns the errors of SQLite and of the file system into the two above."""
    try:
        yield
    except OSError as error:
        raise HistoryError(error.strerror or str(error)) from None
    except (UnicodeDecodeError, msgspec.DecodeError) as error:
        raise DamagedHistory(f"it holds a value that benchd did not write: {error}") from None
    except sqlite3.Error as error:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF  # without the extended part
        is_damage = code in _DAMAGE or _DAMAGE_WITHOUT_A_CODE.search(str(error))
        raise (DamagedHistory if is_damage else HistoryError)(str(error)) from None
