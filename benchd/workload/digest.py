"""The digest of a dataset, which is part of a probe's workload fingerprint.

Baselines are stored by fingerprint, so the digest of an unchanged file must never change. It is a
hash of the text form of the file's first rows, up to DIGEST_ROWS rows or DIGEST_CHARS characters.
Hashing parsed rows means that compressing or reformatting the file keeps the digest.

A longer file also has a digest of all its bytes but white space, after any decompression. That one
tells apart two files that begin alike. It is computed while the daemon's probe already runs, and
after a benchmark's run, so that a large file delays neither.

The text form is a stored format. Its labels and its field lists are spelled out in this module and
are frozen, whatever the classes are called. Never add to the lists: a field that is added to a
class is found automatically, and is written only when it differs from its default. From then on,
that field's name and default are part of the format too.
"""

import codecs
import contextlib
import functools
import hashlib
import itertools
import os
import zlib
from collections.abc import Mapping
from enum import Enum
from pathlib import Path

import msgspec
from msgspec import Struct

from benchd.core.errors import UserError
from benchd.core.files import FileStamp, decompressed, file_stamp, open_file
from benchd.core.tasks import Pacer
from benchd.workload.dataset import Dataset
from benchd.workload.rows import DatasetRow

DIGEST_ROWS, DIGEST_CHARS = 1000, 16 << 20
_HEX_DIGITS = 12
_READ_BYTES, _WHITE_SPACE = 256 << 10, b" \t\r\n"

_ROW_FIELDS = (
    *("prompt", "history", "token_ids", "images", "output_tokens", "answer", "force_length"),
    *("extra", "expect", "at", "input_tokens", "blocks"),
)
_MESSAGE_FIELDS = ("role", "content")
_EXPECT_FIELDS = (
    *("text", "token_ids", "contains", "pattern", "json", "length", "finish_reason"),
    "no_repetition",
)


def dataset_digest(dataset: Dataset) -> tuple[str, bool]:
    """Also returns whether the file may have rows that the digest does not cover."""
    digest, chars = hashlib.sha256(), 0
    with contextlib.closing(dataset.rows()) as rows:
        for row, size in itertools.islice(rows, DIGEST_ROWS):
            digest.update(row_text(row).encode(errors="replace"))
            if (chars := chars + size) > DIGEST_CHARS:
                break
        try:
            has_more = next(rows, None) is not None
        except UserError:
            has_more = True
    return digest.hexdigest()[:_HEX_DIGITS], has_more


@functools.lru_cache(maxsize=64)
def file_digest(path: Path, stamp: FileStamp) -> str:
    """A file that no longer has this stamp, or cannot be read, gets a digest that matches none."""
    digest, pacer = hashlib.sha256(), Pacer()
    with contextlib.suppress(UserError, OSError, EOFError, zlib.error):
        with open_file(path, again=True) as raw:
            data = decompressed(raw)
            part = data.read(_READ_BYTES).removeprefix(codecs.BOM_UTF8)
            while part:
                digest.update(part.translate(None, _WHITE_SPACE))
                pacer.pause_if_due()
                part = data.read(_READ_BYTES)
        if file_stamp(path) == stamp:
            return digest.hexdigest()[:_HEX_DIGITS]
    return os.urandom(_HEX_DIGITS // 2).hex()


def row_text(row: DatasetRow) -> str:
    """The frozen text form of a row, such as `Row(prompt='Hi', history=(), ...)`."""
    messages = [_struct_text("Message", message, _MESSAGE_FIELDS) for message in row.history]
    history = f"({messages[0]},)" if len(messages) == 1 else f"({', '.join(messages)})"
    expect = "None" if row.expect is None else _struct_text("Expect", row.expect, _EXPECT_FIELDS)
    return _struct_text("Row", row, _ROW_FIELDS, history=history, expect=expect)


def _struct_text(label: str, struct: Struct, frozen_fields: tuple[str, ...], **nested: str) -> str:
    """`nested` gives the text of the frozen fields that hold structs. The rest hold built-ins."""
    parts = [f"{name}={nested.get(name) or repr(getattr(struct, name))}" for name in frozen_fields]
    for name, default in _defaults(type(struct)):
        if name not in frozen_fields and (value := getattr(struct, name)) != default:
            parts.append(f"{name}={_added_value_text(value)}")
    return f"{label}({', '.join(parts)})"


def _added_value_text(value: object) -> str:
    """Like repr, but without the name of any struct or enum class."""
    if isinstance(value, Struct):
        return _struct_text("", value, ())
    if isinstance(value, Enum):
        return repr(value.value)
    if isinstance(value, Mapping):
        return f"{{{', '.join(map(_added_value_text, value.items()))}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_added_value_text, value))}]"
    return repr(value)


@functools.cache
def _defaults(kind: type[Struct]) -> list[tuple[str, object]]:
    """Each field and its default, sorted by name so that the order of declaration is free."""
    defaults = {}
    for field in msgspec.structs.fields(kind):
        has_factory = field.default_factory is not msgspec.NODEFAULT
        defaults[field.name] = field.default_factory() if has_factory else field.default
    return sorted(defaults.items())
