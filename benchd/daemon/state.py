"""The folder that a daemon keeps to itself."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from benchd.record import UserError


def default_state_dir() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "benchd"


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """A second copy of a daemon would double the load, so it must ask for a folder of its own."""
    hint = "choose another with --state-dir"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = (folder / "lock").open("w")
    except OSError as error:
        raise UserError(
            f"cannot use the state folder {folder} ({error.strerror}); {hint}"
        ) from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"another benchd is using the state folder {folder}; {hint}") from None
        yield
