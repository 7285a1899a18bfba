"""Every GPU that some target uses, each counted once however many sources show it. Pure."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec

from benchd.core.samples import GpuState
from benchd.scrape.energy_meter import EnergyMeter
from benchd.scrape.gpu_metrics import Reading

HAND_OVER_AFTER = 10.0


class GpuUse(NamedTuple):
    targets: tuple[str, ...]
    active_at: float
    idle_watts: float | None  # as configured


class _Gpu:
    def __init__(self, uuid: str, source: str) -> None:
        self.meter, self.source, self.seen_at = EnergyMeter(uuid), source, 0.0


class GpuTracker:
    def __init__(self) -> None:
        self._gpus: dict[str, _Gpu] = {}

    def states(
        self, source: str, readings: Sequence[Reading], uses: Mapping[str, GpuUse], at: float
    ) -> tuple[GpuState, ...]:
        """Those of the GPUs that this source speaks for, and those that nobody uses any more."""
        shown = {reading.uuid: reading for reading in readings if reading.uuid in uses}
        for uuid in shown:
            if uuid not in self._gpus:
                self._gpus[uuid] = _Gpu(uuid, source)
            gpu = self._gpus[uuid]
            if gpu.source != source and at - gpu.seen_at > HAND_OVER_AFTER:
                gpu.source = source
                gpu.meter.forget_source()
        states = list(self.release(uses))
        for uuid, gpu in self._gpus.items():
            if gpu.source == source:
                state, use = GpuState(uuid=uuid, problem="it is not to be seen"), uses[uuid]
                if uuid in shown:
                    state, gpu.seen_at = gpu.meter.read(shown[uuid], at, use.active_at), at
                idle = use.idle_watts if use.idle_watts and not state.problem else state.idle_watts
                states.append(msgspec.structs.replace(state, targets=use.targets, idle_watts=idle))
        return tuple(states)

    def release(self, uses: Mapping[str, GpuUse]) -> tuple[GpuState, ...]:
        unused = [uuid for uuid in self._gpus if uuid not in uses]
        for uuid in unused:
            del self._gpus[uuid]
        return tuple(GpuState(uuid=uuid) for uuid in unused)


_SEVERAL = "it shows several GPUs; set gpus (--gpus) to all, or to some of"


class GpuSelection:
    def __init__(self, asked: Sequence[str]) -> None:
        self._asked = asked
        self.uuids: list[str] = []

    def update(self, readings: Sequence[Reading]) -> str | None:
        """Returns what is wrong, if anything. A GPU that vanishes stays chosen, as missing."""
        present = [reading.uuid for reading in readings]
        if not present:
            return "it shows no GPU"
        problem = None
        if not self._asked:
            found = present if len(present) == 1 else [u for u in self.uuids if u in present]
            problem = None if found else f"{_SEVERAL} {_listed(readings)}"
        elif list(self._asked) == ["all"]:
            found = present
        else:
            found = []
            for name in self._asked:
                matches = [r.uuid for r in readings if _is_called(r, name)]
                if len(matches) == 1:
                    found += matches
                else:
                    problem = f"it has no single GPU {name}; it shows {_listed(readings)}"
        missing = [uuid for uuid in self.uuids if uuid not in present]
        # With all new GPUs, the server has moved to another host.
        moved = found and not set(found) & set(self.uuids) and not problem
        self.uuids = list(dict.fromkeys(found + ([] if moved else missing)))
        return problem


def _is_called(reading: Reading, name: str) -> bool:
    if name.isdecimal():
        return name == reading.number
    return reading.uuid.lower().removeprefix("gpu-").startswith(name.lower().removeprefix("gpu-"))


def _listed(readings: Sequence[Reading]) -> str:
    return ", ".join(f"{r.number} ({r.uuid[:12]})" if r.number else r.uuid[:12] for r in readings)
