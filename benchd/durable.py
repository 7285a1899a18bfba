"""Writes a file so that a crash leaves either the old one or the new."""

import os
from pathlib import Path


def replace_file(path: Path, data: bytes) -> None:
    draft = path.with_name(f"{path.name}.new")
    with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
