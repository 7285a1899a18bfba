"""Reading the files that users name, and writing outputs and state safely."""

import contextlib
import fcntl
import gzip
import os
import stat
import sys
from collections.abc import Iterable
from io import BufferedReader
from pathlib import Path
from typing import TextIO

from benchd.core.errors import UserError

MAX_FILE_BYTES = 4 << 20
STANDARD_OUTPUT = Path("-")


def user_path(name: str | os.PathLike[str]) -> Path:
    """With `~` expanded. Unlike `Path.expanduser`, it leaves an unknown `~name` as it is."""
    return Path(os.path.expanduser(name))


def open_file(path: Path, again: bool = False) -> BufferedReader:
    """Raises OSError. A pipe will do, unless the file is to be read `again`."""
    try:
        # Without O_NONBLOCK, opening a named pipe that has no writer would wait for ever.
        file = open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))  # noqa: SIM115
    except ValueError:
        raise OSError(0, "no file can have that name") from None
    os.set_blocking(file.fileno(), True)
    if again and not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        file.close()
        raise OSError(0, "it is a pipe or a device; save it as a file first")
    return file


def read_file(path: Path, limit: int = MAX_FILE_BYTES, again: bool = False) -> bytes:
    try:
        with open_file(path, again) as file:
            size = os.fstat(file.fileno()).st_size
            # A read sets aside all that it is asked for, and a pipe has no size.
            data = b"" if size > limit else file.read(size + 1)
            while size < len(data) <= limit and (more := file.read(len(data))):
                data += more
    except OSError as error:
        raise unreadable(path, error) from None
    if max(size, len(data)) > limit:
        raise UserError(f"{path} is over the limit of {limit >> 20} MiB")
    return data


def decompressed(file: BufferedReader) -> BufferedReader | gzip.GzipFile:
    """The file's content, whether or not it is gzipped."""
    return gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file


def unreadable(path: Path, error: Exception) -> UserError:
    return UserError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}")


FileStamp = tuple[int, ...] | None


def replace_file(path: Path, data: bytes | Iterable[bytes]) -> None:
    """Writes atomically: a crash or a full disk leaves either the old file or the new one."""
    draft = path.with_name(f"{path.name}.new")
    try:
        with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.writelines([data] if isinstance(data, bytes) else data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except Exception:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise


def lock_folder(folder: Path) -> TextIO:
    """Makes the folder, and holds it until closed. Raises BlockingIOError if another does."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        lock = stack.enter_context((folder / "lock").open("w"))
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        stack.pop_all()
    return lock


def file_stamp(path: Path) -> FileStamp:
    """Changes whenever the file does. It follows links, since Kubernetes swaps files that way."""
    try:
        stat = path.stat()
    except (OSError, ValueError):
        return None
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def check_writable(paths: Iterable[Path | None], read: Iterable[Path | None] = ()) -> None:
    """Before a run, so that its result is not lost to a typo. Old files are left as they are."""
    taken = {path.resolve() for path in read if path}
    outputs = list(filter(None, paths))
    if outputs.count(STANDARD_OUTPUT) > 1:
        raise UserError("only one output can go to standard output (-)")
    for path in (each for each in outputs if each != STANDARD_OUTPUT):
        if path.resolve() in taken and not path.is_char_device():
            raise UserError(f"{path} is named twice, and would be overwritten")
        taken.add(path.resolve())
        place = path if path.exists() else path.parent
        if path.is_dir() or not path.parent.is_dir() or not os.access(place, os.W_OK):
            raise UserError(f"cannot write {path}: check that its folder exists and is writable")


def write_output(path: Path, data: bytes) -> None:
    try:
        if path == STANDARD_OUTPUT:
            if hasattr(sys.stdout, "buffer"):
                sys.stdout.buffer.write(data)
            else:  # a notebook's, or one that a program has redirected
                sys.stdout.write(data.decode())
            sys.stdout.flush()
        else:
            path.write_bytes(data)
    except OSError as error:
        name = "to standard output" if path == STANDARD_OUTPUT else path
        raise UserError(f"cannot write {name}: {error.strerror}") from None


def default_state_dir() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "benchd"
