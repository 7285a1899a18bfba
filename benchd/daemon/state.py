"""The folder that a daemon keeps to itself: its baselines, its token and its address."""

import contextlib
import fcntl
import logging
import os
import secrets
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec import Struct

from benchd.analysis.alarm.watch import Watch
from benchd.backends.reply import DECODE_ERRORS
from benchd.durable import replace_file
from benchd.record import UserError

VERSION = 1
DEFAULT_ADDRESS = "127.0.0.1", 9788

log = logging.getLogger(__name__)


class _Stored(Struct):
    v: int
    watch: msgspec.Raw = msgspec.Raw(b"{}")


def default_state_dir() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "benchd"


class StateFolder:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._baselines = path / "baselines.json"

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Two daemons would overwrite each other's baselines."""
        with contextlib.ExitStack() as stack:
            hint = "choose another with --state-dir"
            try:
                self._path.mkdir(mode=0o700, parents=True, exist_ok=True)
                lock = stack.enter_context((self._path / "lock").open("w"))
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if not (self._path / "token").exists():
                    replace_file(self._path / "token", secrets.token_urlsafe().encode())
            except BlockingIOError:
                raise UserError(
                    f"another benchd is using the state folder {self._path}; {hint}"
                ) from None
            except OSError as error:
                raise UserError(
                    f"cannot use the state folder {self._path} ({error.strerror}); {hint}"
                ) from None
            yield

    def read_token(self) -> str:
        try:
            return (self._path / "token").read_text(errors="replace").strip()
        except OSError as error:
            raise UserError(
                f"cannot read the daemon's token in {self._path} ({error.strerror}); "
                "run this as the daemon's user, with its --state-dir"
            ) from None

    def note_address(self, host: str, port: int) -> None:
        local = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        with contextlib.suppress(OSError):  # it only saves the commands a flag
            replace_file(self._path / "address", msgspec.json.encode([local, port]))

    def address(self) -> tuple[str, int]:
        try:
            return msgspec.json.decode((self._path / "address").read_bytes(), type=tuple[str, int])
        except (OSError, msgspec.DecodeError):
            return DEFAULT_ADDRESS

    def load(self) -> Watch:
        try:
            stored = msgspec.json.decode(self._baselines.read_bytes(), type=_Stored)
            if stored.v > VERSION:
                raise UserError(f"{self._baselines} is from a newer benchd; upgrade this one")
            return msgspec.json.decode(stored.watch, type=Watch)
        except FileNotFoundError:
            return Watch()
        except OSError as error:
            raise UserError(f"cannot read {self._baselines}: {error.strerror}") from None
        except DECODE_ERRORS as error:
            aside = self._baselines.rename(f"{self._baselines}.damaged-{time.time_ns()}")
            log.warning("the baselines were damaged (%s) and are set aside as %s", error, aside)
            return Watch()

    def save(self, encoded_watch: bytes) -> None:
        """Blocks, and raises OSError. The old file stays whole until the new one is."""
        replace_file(self._baselines, b'{"v":%d,"watch":%s}' % (VERSION, encoded_watch))
