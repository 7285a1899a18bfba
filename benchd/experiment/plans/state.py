"""What plans keep in the state directory: finished rows, old power limits, and a lock."""

import contextlib
import hashlib
import logging
import socket
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec
from msgspec import Struct

from benchd.config.keys import keys_of
from benchd.config.plan import Plan, RowConfig
from benchd.config.section import Section
from benchd.core.errors import UserError
from benchd.core.files import lock_folder, replace_file
from benchd.experiment.plans.flags import BATCH_LIMIT, flags_of, has_booleans
from benchd.results.schema import Run
from benchd.workload.source import RequestSource

VERSION = 1

# A finished row is saved under a digest of its configuration, in which version 0.1.0 wrote out
# every key. These are the keys that it had. One that was added later enters the digest only where
# it is set, so that an unchanged plan still resumes.
_KEYS_ALWAYS_DIGESTED = frozenset(
    """
    preset image model model_path revision gpus args env mounts cache shm_size host_network
    ready_timeout source target writable file settings concurrency rate power_limit name stages
    speed arrival burstiness max_in_flight interval active_hours api stream input_tokens
    prefix_tokens output_tokens prompt dataset image_folder repeat seed tokenizer images audio
    models batch_size cancel extra headers timeout slo expect ttft tpot duration text token_ids
    contains pattern json length finish_reason no_repetition share after tokens path size count
    requests warmup stable window idle_watts
    """.split()  # noqa: SIM905
)

log = logging.getLogger(__name__)


class _Finished(Struct, kw_only=True):
    v: int = VERSION
    runs: dict[str, Run]


def digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, enc_hook=str, order="sorted")).hexdigest()[:16]


def row_key(plan: Plan, row: RowConfig) -> str:
    """Changes with anything that would change the row's result, including the model's files."""
    path = plan.server.model_path
    files = [file for file in (path, *path.rglob("*")) if file.is_file()] if path else []
    changed = max((file.stat().st_mtime_ns for file in files), default=0)
    parts = [plan.server, changed, row, plan.model, plan.probe, plan.level, plan.energy]
    # Version 0.1.0 gave these settings the wrong flags, so the rows that it saved must not match.
    preset = plan.server.preset
    flags = flags_of(preset, row.settings)
    lost_to_args = _flag_names(flags) & _flag_names(plan.server.args)
    if (
        lost_to_args
        or has_booleans(row.settings)
        or (preset == "tgi" and BATCH_LIMIT in row.settings)
    ):
        parts.append(flags)
    return digest(_digested(parts))


def _flag_names(arguments: Iterable[str]) -> set[str]:
    return {each.partition("=")[0] for each in arguments if each.startswith("--")}


def with_same_files(runs: dict[str, Run], source: RequestSource) -> dict[str, Run]:
    """A row's key only names its dataset and system prompt, which may have been edited since."""
    system = source.probe.system.text if source.probe.system else None
    return {
        key: run
        for key, run in runs.items()
        if run.settings.get("system") == system
        and run.settings.get("dataset_rows") == source.digest
        and run.dataset_digest in (None, source.whole_digest())
    }


def _digested(value: object) -> object:
    if isinstance(value, Section):
        return {
            name: _digested(getattr(value, name))
            for name, declared in keys_of(type(value)).items()
            if name in _KEYS_ALWAYS_DIGESTED or getattr(value, name) != declared.default
        }
    if isinstance(value, dict):
        return {name: _digested(item) for name, item in value.items()}
    return [_digested(item) for item in value] if isinstance(value, list | tuple) else value


class PlanState:
    """The `plans` folder in the state directory."""

    def __init__(self, state_dir: Path) -> None:
        self._folder = state_dir.resolve() / "plans"
        self.saved_power_limits = self._folder / "power-limits.json"
        self.owner = digest([socket.gethostname(), str(self._folder)])

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Locks the folder. Any saved power limit or container is then from a plan that died."""
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(lock_folder(self._folder))
            except BlockingIOError:
                raise UserError(f"another plan is running from {self._folder.parent}") from None
            except OSError as error:
                raise UserError(
                    f"cannot use {self._folder} ({error.strerror}); set --state-dir"
                ) from None
            if self.saved_power_limits.exists():
                from benchd.experiment.plans.power import PowerLimits

                PowerLimits(self.saved_power_limits).restore()
                log.warning("restored the power limits that an earlier plan had left changed")
            yield

    def finished(self, plan: Path) -> dict[str, Run]:
        try:
            saved = msgspec.json.decode(self._progress(plan).read_bytes(), type=_Finished)
        except FileNotFoundError:
            return {}
        except (OSError, msgspec.DecodeError):
            raise UserError(
                f"{self._progress(plan)} is unreadable; start over with --fresh"
            ) from None
        if saved.v > VERSION:
            raise UserError(f"{self._progress(plan)} is from a newer benchd; upgrade this one")
        return saved.runs

    def save_finished(self, plan: Path, runs: dict[str, Run]) -> None:
        try:
            replace_file(self._progress(plan), msgspec.json.encode(_Finished(runs=runs)))
        except OSError as error:
            log.warning(
                "cannot save the finished rows (%s), so this plan could not resume", error.strerror
            )

    def forget(self, plan: Path) -> None:
        self._progress(plan).unlink(missing_ok=True)

    def _progress(self, plan: Path) -> Path:
        return self._folder / f"{digest(str(plan.resolve()))}.json"
