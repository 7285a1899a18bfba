"""Images and sound to attach: from files, or made anew each time so that no cache has them."""

import functools
import io
import mimetypes
import os
import random
import wave
from pathlib import Path

from benchd.config.probe import Media
from benchd.core.errors import UserError
from benchd.core.files import read_file
from benchd.core.request import Attachment
from benchd.workload.rows import Unusable

MAX_FILE_BYTES = 64 << 20
SAMPLE_RATE = 16_000
_TYPES = {".webp": "image/webp", ".wav": "audio/wav", ".flac": "audio/flac"}


def _type_of(path: Path) -> str:
    return _TYPES.get(path.suffix.lower()) or mimetypes.guess_type(path.name)[0] or ""


def image_in(folder: Path, name: str) -> Path:
    """A dataset's own name for an image. It cannot lead out of the folder, not by a link either."""
    try:
        path = (folder / name.replace("\\", "/")).resolve()
        if not path.is_relative_to(folder.resolve()):
            raise Unusable("its image is outside the image folder")
        if not (path.is_file() and _type_of(path).startswith("image/")):
            raise Unusable("its image is not in the image folder (--image-folder)")
        if path.stat().st_size > MAX_FILE_BYTES:
            raise Unusable(f"its image is over the limit of {MAX_FILE_BYTES >> 20} MiB")
    except (OSError, ValueError, RuntimeError):
        raise Unusable("its image's name is not a file's") from None
    return path


def read(path: Path) -> Attachment:
    return Attachment(_type_of(path), read_file(path, MAX_FILE_BYTES, again=True))


class Attachments:
    def __init__(self, media: Media, kind: str, rng: random.Random) -> None:
        self._media, self._kind, self._rng = media, kind, rng
        self._files = _files(media.path, kind) if media.path else []
        self.next()  # so that no library is loaded in the middle of a run

    def next(self) -> tuple[Attachment, ...]:
        return tuple(self._one() for _ in range(self._media.count))

    def _one(self) -> Attachment:
        if self._files:
            return read(self._rng.choice(self._files))
        return (
            _picture(*self._media.pixels) if self._kind == "image" else _noise(self._media.seconds)
        )


def _files(path: Path, kind: str) -> list[Path]:
    found = sorted(path.iterdir()) if path.is_dir() else [path]
    if not (found := [f for f in found if f.is_file() and _type_of(f).startswith(kind)]):
        raise UserError(f"{path} is no {kind} file, nor a folder with any")
    if large := next((file for file in found if file.stat().st_size > MAX_FILE_BYTES), None):
        raise UserError(f"{large} is over the limit of {MAX_FILE_BYTES >> 20} MiB")
    return found


def _picture(width: int, height: int) -> Attachment:
    """Patches of colour, as JPEG: TensorRT-LLM takes no other kind inline."""
    from PIL import Image

    patches = Image.frombytes("RGB", (16, 16), os.urandom(16 * 16 * 3))
    patches.resize((width, height), Image.Resampling.NEAREST).save(out := io.BytesIO(), "JPEG")
    return Attachment("image/jpeg", out.getvalue())


def _noise(seconds: float) -> Attachment:
    with wave.open(out := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        frames = 2 * max(1, round(seconds * SAMPLE_RATE))
        sound.writeframes(os.urandom(min(frames, 64)) + _hiss(frames)[64:])
    return Attachment("audio/wav", out.getvalue())


@functools.lru_cache(maxsize=4)
def _hiss(size: int) -> bytes:
    return os.urandom(size)
