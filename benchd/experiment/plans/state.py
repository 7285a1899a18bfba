"""What plans keep in the state folder: finished rows, old power limits, and a lock."""

import contextlib
import hashlib
import logging
import socket
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec import Struct

from benchd.core.errors import UserError
from benchd.core.files import lock_folder, replace_file
from benchd.results.schema import Run

log = logging.getLogger(__name__)


class _Finished(Struct, kw_only=True):
    v: int = 1
    runs: dict[str, Run]


def digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, enc_hook=str, order="sorted")).hexdigest()[:16]


class PlanState:
    def __init__(self, state_dir: Path) -> None:
        self._folder = state_dir.resolve() / "plans"
        self.power_note = self._folder / "power-limits.json"
        self.owner = digest([socket.gethostname(), str(self._folder)])

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """While it is held, any note or container that is found is a dead plan's."""
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(lock_folder(self._folder))
            except BlockingIOError:
                raise UserError(f"another plan is running from {self._folder.parent}") from None
            except OSError as error:
                raise UserError(
                    f"cannot use {self._folder} ({error.strerror}); set --state-dir"
                ) from None
            if self.power_note.exists():
                from benchd.experiment.plans.power import PowerLimits

                PowerLimits(self.power_note).restore()
                log.warning("restored the power limits that an earlier plan had left changed")
            yield

    def finished(self, plan: Path) -> dict[str, Run]:
        try:
            return msgspec.json.decode(self._progress(plan).read_bytes(), type=_Finished).runs
        except FileNotFoundError:
            return {}
        except (OSError, msgspec.DecodeError):
            raise UserError(
                f"{self._progress(plan)} is unreadable; start over with --fresh"
            ) from None

    def keep(self, plan: Path, runs: dict[str, Run]) -> None:
        try:
            replace_file(self._progress(plan), msgspec.json.encode(_Finished(runs=runs)))
        except OSError as error:
            log.warning(
                "cannot note the finished rows (%s), so this plan could not resume", error.strerror
            )

    def forget(self, plan: Path) -> None:
        self._progress(plan).unlink(missing_ok=True)

    def _progress(self, plan: Path) -> Path:
        return self._folder / f"{digest(str(plan.resolve()))}.json"
