"""Which GPUs each target uses, and one energy meter per GPU across all sources. No I/O."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import msgspec

from benchd.core.samples import GpuState
from benchd.scrape.energy_meter import EnergyMeter
from benchd.scrape.gpu_metrics import GpuReading

# A GPU that several sources report is read from only one, so its energy counts once. Another
# source takes over when that one has not reported the GPU for this many seconds.
HAND_OVER_AFTER = 10.0
_SHORT_UUID_CHARS = 12
_MISSING = "the GPU is missing from the exporter's metrics or from NVML; check it with nvidia-smi"


class GpuUse(NamedTuple):
    """The targets that use one GPU, and what they know about it."""

    targets: tuple[str, ...]
    active_at: float  # the monotonic time at which the GPU was last known to have work
    idle_watts: float | None  # as configured
    pods: frozenset[str] = frozenset()  # of those targets


UseOf = Callable[[str], GpuUse | None]  # by UUID; None for a GPU that no target uses


class _Gpu:
    """One GPU's meter, and the source that the GPU is read from."""

    def __init__(self, uuid: str, source: str) -> None:
        self.source = source
        self._meter = EnergyMeter(uuid)
        self._seen_at = 0.0

    def offer_source(self, source: str, at: float) -> None:
        """Switches to `source` if the current one has stopped reporting this GPU."""
        if source != self.source and at - self._seen_at > HAND_OVER_AFTER:
            self.source = source
            self._meter.forget_source()

    def read(self, reading: GpuReading, at: float, active_at: float) -> GpuState:
        self._seen_at = at
        return self._meter.read(reading, at, active_at)


class GpuTracker:
    """Meters every GPU that some target uses."""

    def __init__(self) -> None:
        self._gpus: dict[str, _Gpu] = {}

    def states(
        self, source: str, readings: Sequence[GpuReading], use_of: UseOf, at: float
    ) -> tuple[GpuState, ...]:
        """The states of the GPUs that are read from this source, and of its just released ones."""
        reported = {reading.uuid: reading for reading in readings if use_of(reading.uuid)}
        for uuid in reported:
            if uuid not in self._gpus:
                self._gpus[uuid] = _Gpu(uuid, source)
            self._gpus[uuid].offer_source(source, at)
        own = {uuid: gpu for uuid, gpu in self._gpus.items() if gpu.source == source}
        states = list(self.release(use_of, own))
        for uuid, gpu in own.items():
            if use := use_of(uuid):
                if uuid in reported:
                    state = gpu.read(reported[uuid], at, use.active_at)
                    if use.pods and reported[uuid].pods - use.pods:
                        state = msgspec.structs.replace(state, has_other_pods=True)
                else:
                    state = GpuState(uuid=uuid, problem=_MISSING)
                idle = use.idle_watts if use.idle_watts and not state.problem else state.idle_watts
                states.append(msgspec.structs.replace(state, targets=use.targets, idle_watts=idle))
        return tuple(states)

    def uuids(self) -> list[str]:
        return list(self._gpus)

    def release(self, use_of: UseOf, uuids: Iterable[str]) -> tuple[GpuState, ...]:
        """Forgets those that no target uses, and returns an empty last state for each."""
        unused = [uuid for uuid in uuids if uuid in self._gpus and not use_of(uuid)]
        for uuid in unused:
            del self._gpus[uuid]
        return tuple(GpuState(uuid=uuid) for uuid in unused)


_SEVERAL_GPUS = "the source reports several GPUs; set gpus (--gpus) to all, or to some of"
_NO_PODS = (
    "the source does not say which GPUs are the pod's; turn on the exporter's Kubernetes mapping, "
    "or set gpus to all if the pod has every GPU that the source reports"
)


class GpuSelection:
    """Resolves a target's `gpus` setting (indices, UUID prefixes or `all`) to UUIDs.

    A pod that lists no GPUs gets only its own, from a source that says which pod has which.
    """

    def __init__(self, configured: Sequence[str], pod: str | None = None) -> None:
        self._configured, self.pod = configured, pod
        self._source_names_pods = False  # remembered, since no GPU has a pod on an emptied node
        self.uuids: list[str] = []

    def update(self, readings: Sequence[GpuReading]) -> str | None:
        """Returns a problem, if any. A GPU that vanishes stays selected, so it shows as missing."""
        present = [reading.uuid for reading in readings]
        if not present:
            return "the source reports no GPU; check that energy.source (--energy) is right"
        problem = None
        self._source_names_pods |= any(reading.pods for reading in readings)
        if self.pod and self._source_names_pods and list(self._configured) in ([], ["all"]):
            selected = [reading.uuid for reading in readings if self.pod in reading.pods]
            problem = None if selected else f"the source gives no GPU to the pod {self.pod}"
        elif not self._configured:
            selected = present if len(present) == 1 else [u for u in self.uuids if u in present]
            if not selected:
                problem = _NO_PODS if self.pod else f"{_SEVERAL_GPUS} {_listed(readings)}"
        elif list(self._configured) == ["all"]:
            selected = present
        else:
            selected = []
            for name in self._configured:
                matches = [r.uuid for r in readings if _matches(r, name)]
                if len(matches) == 1:
                    selected += matches
                else:
                    problem = (
                        f"no single GPU {name} was found; set gpus (--gpus) to some of "
                        f"{_listed(readings)}"
                    )
        missing = [uuid for uuid in self.uuids if uuid not in present]
        # With all new GPUs, the server has moved to another host.
        moved = selected and not set(selected) & set(self.uuids) and not problem
        self.uuids = list(dict.fromkeys(selected + ([] if moved else missing)))
        return problem


def _matches(reading: GpuReading, name: str) -> bool:
    if name.isdecimal():
        return name == reading.number
    return reading.uuid.lower().removeprefix("gpu-").startswith(name.lower().removeprefix("gpu-"))


def _listed(readings: Sequence[GpuReading]) -> str:
    return ", ".join(
        f"{r.number} ({r.uuid[:_SHORT_UUID_CHARS]})" if r.number else r.uuid[:_SHORT_UUID_CHARS]
        for r in readings
    )
