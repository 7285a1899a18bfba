"""GPU power limits, which outlive the process that set them and so must always be put back."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import msgspec
import pynvml
from msgspec import Struct

from benchd.core.errors import UserError
from benchd.core.files import replace_file
from benchd.scrape.gpus import GpuSelection
from benchd.scrape.nvml import Nvml, explain
from benchd.transport.failure import Failure


class _SavedLimits(Struct, kw_only=True):
    v: int = 1
    milliwatts: dict[str, int]  # by UUID


@contextlib.contextmanager
def _nvml(doing: str) -> Iterator[None]:
    try:
        pynvml.nvmlInit()
        try:
            yield
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        denied = error.value == pynvml.NVML_ERROR_NO_PERMISSION
        raise UserError(
            f"cannot {doing}: {'that needs root' if denied else explain(error)}"
        ) from None


def gpu_uuids(asked: Sequence[str]) -> list[str]:
    selection = GpuSelection(asked)
    try:
        with contextlib.closing(Nvml()) as nvml:
            problem = selection.update(nvml.read())
    except Failure as failure:
        problem = failure.message
    if problem:
        raise UserError(f"server.gpus: {problem}")
    return selection.uuids


def check_range(uuids: Iterable[str], limits: Iterable[float]) -> None:
    with _nvml("read the allowed power limits"):
        for uuid in uuids:
            gpu = pynvml.nvmlDeviceGetHandleByUUID(uuid)
            least, most = (
                mw / 1000 for mw in pynvml.nvmlDeviceGetPowerManagementLimitConstraints(gpu)
            )
            for watts in limits:
                if not least <= watts <= most:
                    raise UserError(
                        f"power_limit {watts:g} W is outside {least:g} to {most:g} W, "
                        f"which {uuid} allows"
                    )


class PowerLimits:
    """Sets power limits, after saving the old ones in a file that survives a crash."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def set(self, uuids: Sequence[str], watts: float | None) -> None:
        """Without `watts`, it restores the original limits."""
        if watts is None:
            self.restore()
            return
        with _nvml("set the power limit"):
            if not self._path.exists():
                gpus = {uuid: pynvml.nvmlDeviceGetHandleByUUID(uuid) for uuid in uuids}
                old = {
                    uuid: pynvml.nvmlDeviceGetPowerManagementLimit(gpu)
                    for uuid, gpu in gpus.items()
                }
                replace_file(self._path, msgspec.json.encode(_SavedLimits(milliwatts=old)))
            for uuid in uuids:
                _set(uuid, round(watts * 1000))
                enforced = (
                    pynvml.nvmlDeviceGetEnforcedPowerLimit(pynvml.nvmlDeviceGetHandleByUUID(uuid))
                    / 1000
                )
                if enforced < watts - 1:
                    raise UserError(
                        f"{uuid} is held to {enforced:g} W by something else, under {watts:g} W"
                    )

    def restore(self) -> bool:
        """Returns whether there was anything to restore. The file stays until all is restored."""
        try:
            saved = msgspec.json.decode(self._path.read_bytes(), type=_SavedLimits)
        except FileNotFoundError:
            return False
        except (OSError, msgspec.DecodeError):
            raise UserError(
                f"{self._path} is unreadable; check the GPUs' power limits, then delete it"
            ) from None
        problems = []
        for uuid, milliwatts in saved.milliwatts.items():
            try:
                with _nvml(f"restore {uuid} to {milliwatts / 1000:g} W"):
                    _set(uuid, milliwatts)
            except UserError as error:
                problems.append(str(error))
        if problems:
            raise UserError(f"{'; '.join(problems)}; the next sweep tries again, from {self._path}")
        self._path.unlink()
        return True


def _set(uuid: str, milliwatts: int) -> None:
    gpu = pynvml.nvmlDeviceGetHandleByUUID(uuid)
    if pynvml.nvmlDeviceGetPowerManagementLimit(gpu) != milliwatts:
        pynvml.nvmlDeviceSetPowerManagementLimit(gpu, milliwatts)
    if abs((now := pynvml.nvmlDeviceGetPowerManagementLimit(gpu)) - milliwatts) > 1000:
        raise UserError(
            f"{uuid} reads {now / 1000:g} W after it was set to {milliwatts / 1000:g} W"
        )
