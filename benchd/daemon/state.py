"""The state directory: the daemon's baselines, pauses and incidents, its token and its address."""

import codecs
import contextlib
import logging
import secrets
import time
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec
from msgspec import Struct, field

from benchd.alarm.detector import RegressionDetector
from benchd.core.errors import UserError
from benchd.core.files import lock_folder, replace_file
from benchd.core.json_limits import DECODE_ERRORS
from benchd.daemon.pauses import Pause
from benchd.daemon.probe_memory import ProbeMemories
from benchd.daemon.state_format import FORMAT_VERSION
from benchd.daemon.state_json import from_json, to_json
from benchd.daemon.state_migration import from_format_1
from benchd.notify.incidents import IncidentsByReceiver, TimersByReceiver

log = logging.getLogger(__name__)


class State(Struct):
    """What the daemon keeps across restarts. `state_format` declares its stored form."""

    detector: RegressionDetector = field(default_factory=RegressionDetector)
    pauses: list[Pause] = []
    probes: ProbeMemories = {}
    incidents: IncidentsByReceiver = {}
    timers: TimersByReceiver = {}


class ListenAddress(Struct, frozen=True):
    """How the commands reach the daemon."""

    host: str
    port: int
    certificate: str | None = None


class _Envelope(Struct):
    """The outer object of `state.json`, which is the same in every format."""

    v: int
    crc32: int | None = None  # damage that leaves valid JSON would be a wrong baseline
    state: msgspec.Raw = msgspec.Raw(b"null")


def encode_state(state: State) -> Iterator[bytes]:
    """The state as pieces of JSON, for `StateDirectory.save`. See `to_json` for what may change."""
    return to_json(state.detector, state.pauses, state.probes, state.incidents, state.timers)


def decode_state(encoded: bytes | msgspec.Raw, version: int = FORMAT_VERSION) -> State:
    """Of `encode_state`'s pieces, joined. Raises one of `DECODE_ERRORS` if they do not fit."""
    return State(*from_format_1(encoded)) if version == 1 else State(*from_json(encoded))


def _enveloped(pieces: Iterable[bytes]) -> Iterator[bytes]:
    yield b'{"v":%d,"state":' % FORMAT_VERSION
    checksum = 0
    for piece in pieces:
        checksum = zlib.crc32(piece, checksum)
        yield piece
    yield b',"crc32":%d}' % checksum


def _is_intact(stored: _Envelope) -> bool:
    """The checksum is of compact JSON, so that a file which someone has indented still opens."""
    if stored.crc32 == zlib.crc32(stored.state):
        return True
    return stored.crc32 == zlib.crc32(msgspec.json.format(stored.state, indent=-1))


class StateDirectory:
    """Reads and writes the files of a state directory. A damaged file is renamed and kept."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._state, self._token = path / "state.json", path / "token"

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Locks the folder, because two daemons would overwrite each other's baselines."""
        with contextlib.ExitStack() as stack:
            hint = "choose another with --state-dir"
            try:
                stack.enter_context(lock_folder(self._path))
                self._make_token()
            except BlockingIOError:
                raise UserError(
                    f"another benchd is using the state directory {self._path}; {hint}"
                ) from None
            except OSError as error:
                raise UserError(
                    f"cannot use the state directory {self._path} ({error.strerror}); {hint}"
                ) from None
            yield

    def _make_token(self) -> None:
        if self._token.exists():
            if (token := self.read_token()) and token.isascii() and token.isprintable():
                return
            self._set_aside(self._token, "it holds no token")
        replace_file(self._token, secrets.token_urlsafe().encode())

    def read_token(self) -> str:
        try:
            return self._token.read_text(encoding="utf-8-sig", errors="replace").strip()
        except OSError as error:
            raise UserError(
                f"cannot read the daemon's token in {self._path} ({error.strerror}); "
                "run this as the daemon's user, with its --state-dir"
            ) from None

    def write_address(self, address: ListenAddress) -> None:
        with contextlib.suppress(OSError):  # a full disk must not stop the load
            replace_file(self._path / "address", msgspec.json.encode(address))

    def read_address(self) -> ListenAddress | None:
        try:
            return msgspec.json.decode((self._path / "address").read_bytes(), type=ListenAddress)
        except (OSError, *DECODE_ERRORS):
            return None

    def load(self) -> State:
        try:
            text = self._state.read_bytes().removeprefix(codecs.BOM_UTF8)
            stored = msgspec.json.decode(text, type=_Envelope)
            if stored.v > FORMAT_VERSION:
                raise UserError(f"{self._state} is from a newer benchd; upgrade this one")
            if not _is_intact(stored):
                raise msgspec.DecodeError("its checksum does not match")
            return decode_state(stored.state, stored.v)
        except FileNotFoundError:
            return State()
        except OSError as error:
            raise UserError(f"cannot read {self._state}: {error.strerror}") from None
        except DECODE_ERRORS as error:
            self._set_aside(self._state, str(error))
            return State()

    def save(self, pieces: Iterable[bytes]) -> None:
        """Replaces the file atomically with `encode_state`'s output. Blocks; raises OSError."""
        replace_file(self._state, _enveloped(pieces))

    def damaged(self) -> list[Path]:
        """The damaged files that were set aside. They are reported until someone deletes them."""
        return sorted(self._path.glob("*.damaged-*"))

    def _set_aside(self, path: Path, reason: str) -> None:
        try:
            aside = path.rename(f"{path}.damaged-{time.time_ns()}")
        except OSError as error:
            raise UserError(f"{path} is damaged, and cannot be moved: {error.strerror}") from None
        log.warning("%s was damaged (%s) and is set aside as %s", path.name, reason, aside)
