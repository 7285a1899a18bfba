"""Targets from the files that Prometheus's `file_sd_configs` reads."""

import fnmatch
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import msgspec

from benchd.config.discovery import DiscoveredTarget, FileSd, Listing
from benchd.config.section import Section
from benchd.config.target import OWN_LABELS
from benchd.config.yaml_reader import load
from benchd.core.errors import UserError
from benchd.core.files import FileStamp, file_stamp, read_file
from benchd.core.json_limits import DECODE_ERRORS
from benchd.core.tasks import read_in_thread


class _Entry(Section, frozen=True, forbid_unknown_fields=True):
    targets: tuple[str, ...] | None = None
    labels: dict[str, str] | None = None


def read_targets(path: Path, match: Mapping[str, str]) -> list[DiscoveredTarget]:
    """Raises UserError. An empty file is an error too, since it may be half written."""
    if path.suffix.lower() != ".json":
        return list(_matching(load(path, tuple[_Entry, ...]), match))
    try:
        text = read_file(path).decode("utf-8-sig")
        return list(_matching(msgspec.json.decode(text, type=list[_Entry]), match))
    except DECODE_ERRORS as error:
        raise UserError(f"{path} is not a list of targets: {error}") from None


def _matching(entries: Iterable[_Entry], match: Mapping[str, str]) -> Iterator[DiscoveredTarget]:
    for entry in entries:
        labels = entry.labels or {}
        if match.items() <= labels.items():
            # Labels such as __scheme__ tell Prometheus how to scrape. They must not decide where
            # benchd sends a secret.
            kept = {k: v for k, v in labels.items() if not (k in OWN_LABELS or k.startswith("__"))}
            yield from (
                DiscoveredTarget(each.strip(), each.strip(), None, kept)
                for each in entry.targets or ()
            )


class Files:
    """Lists the targets in `file_sd` files, and rereads only the files that have changed."""

    def __init__(self, config: FileSd) -> None:
        self.unconfirmed: set[str] = set()  # the names that only a file that has gone bad lists
        self._config = config
        self._known: dict[Path, tuple[FileStamp, list[DiscoveredTarget]]] = {}

    async def list(self) -> Listing:
        """Raises UserError."""
        return await read_in_thread(self._read)

    def _read(self) -> Listing:
        """A file that has gone bad keeps its last targets, and holds up no other."""
        known, problem, bad = {}, None, set()
        for path in (path for pattern in self._config.files for path in _expanded(pattern)):
            stamp = file_stamp(path)
            known[path] = last = self._known.get(path, (None, []))
            if stamp is None or stamp != last[0]:
                try:
                    known[path] = stamp, read_targets(path, self._config.match)
                except UserError as error:
                    problem = problem or str(error)
                    bad.add(path)
        self._known = known
        confirmed = {each.name for path in known.keys() - bad for each in known[path][1]}
        self.unconfirmed = {each.name for path in bad for each in known[path][1]} - confirmed
        return Listing([each for _, found in known.values() for each in found], problem)


def _expanded(pattern: Path) -> list[Path]:
    """As in Prometheus, only the last part may be a pattern."""
    if not set(pattern.name) & set("*?["):
        return [pattern]
    try:
        names = fnmatch.filter(os.listdir(pattern.parent), pattern.name)
    except OSError as error:
        raise UserError(f"cannot read {pattern.parent}: {error.strerror}") from None
    return [pattern.parent / name for name in sorted(names) if not name.startswith(".")]
