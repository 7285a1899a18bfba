"""GPU readings, and how to get them from the metrics of dcgm-exporter or Triton. No I/O."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from benchd.core.samples import Throttle
from benchd.scrape.page import ScrapedSeries

_UUID = re.compile(r"[\w./:-]{1,96}")
MIB, MHZ = 1 << 20, 1e6
_THROTTLE_BITS = {
    Throttle.POWER_CAP: 0x4,
    Throttle.HARDWARE: 0x8,
    Throttle.THERMAL: 0x20 | 0x40,
    Throttle.POWER_BRAKE: 0x80,
    Throttle.CLOCK_SETTING: 0x2,
}


class GpuReading(NamedTuple):
    """One GPU's raw figures at one moment. `number` is its index on its host, if known."""

    uuid: str
    number: str | None
    # `counter_joules`, `throttle_bits`, and the gauges of GpuState by their names there.
    figures: Mapping[str, float]
    pods: frozenset[str] = frozenset()  # that Kubernetes gave the GPU to, each as NAMESPACE/NAME


# A series, the figure that it holds, and the factor to that figure's unit. A later row wins.
_SERIES = {
    # The names since dcgm-exporter 4.9. They come first because they round energy to whole joules.
    "DCGM_FI_DEV_GPU_ENERGY_JOULES_TOTAL": ("counter_joules", 1),
    "DCGM_FI_DEV_BOARD_POWER_WATTS": ("power_watts", 1),
    "DCGM_FI_DEV_GPU_UTIL_RATIO": ("utilization_ratio", 1),
    "DCGM_FI_DEV_FB_USED_BYTES": ("memory_used_bytes", 1),
    "DCGM_FI_DEV_FB_FREE_BYTES": ("memory_free_bytes", 1),
    "DCGM_FI_DEV_FB_CAPACITY_BYTES": ("memory_total_bytes", 1),
    "DCGM_FI_DEV_GPU_TEMP_CELSIUS": ("temperature_celsius", 1),
    "DCGM_FI_DEV_SM_CLOCK_HERTZ": ("sm_clock_hertz", 1),
    "DCGM_FI_DEV_MEMORY_CLOCK_HERTZ": ("memory_clock_hertz", 1),
    "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION": ("counter_joules", 1e-3),
    "DCGM_FI_DEV_POWER_USAGE": ("power_watts", 1),
    "DCGM_FI_DEV_POWER_MGMT_LIMIT": ("power_limit_watts", 1),
    "DCGM_FI_DEV_BOARD_POWER_LIMIT_REQUESTED_WATTS": ("power_limit_watts", 1),
    "DCGM_FI_DEV_ENFORCED_POWER_LIMIT": ("power_limit_watts", 1),
    "DCGM_FI_DEV_BOARD_POWER_LIMIT_ENFORCED_WATTS": ("power_limit_watts", 1),
    "DCGM_FI_DEV_GPU_UTIL": ("utilization_ratio", 0.01),
    "DCGM_FI_DEV_FB_USED": ("memory_used_bytes", MIB),
    "DCGM_FI_DEV_FB_FREE": ("memory_free_bytes", MIB),
    "DCGM_FI_DEV_FB_TOTAL": ("memory_total_bytes", MIB),
    "DCGM_FI_DEV_GPU_TEMP": ("temperature_celsius", 1),
    "DCGM_FI_DEV_SM_CLOCK": ("sm_clock_hertz", MHZ),
    "DCGM_FI_DEV_MEM_CLOCK": ("memory_clock_hertz", MHZ),
    "DCGM_FI_DEV_CLOCK_THROTTLE_REASONS": ("throttle_bits", 1),
    "DCGM_FI_DEV_CLOCKS_EVENT_REASONS": ("throttle_bits", 1),
    "nv_energy_consumption": ("counter_joules", 1),
    "nv_gpu_power_usage": ("power_watts", 1),
    "nv_gpu_power_limit": ("power_limit_watts", 1),
    "nv_gpu_utilization": ("utilization_ratio", 1),
    "nv_gpu_memory_used_bytes": ("memory_used_bytes", 1),
    "nv_gpu_memory_total_bytes": ("memory_total_bytes", 1),
}
NAMES = list(_SERIES)


def readings_of(series: ScrapedSeries) -> list[GpuReading]:
    figures: dict[str, dict[str, float]] = defaultdict(dict)
    indices = {}
    pods: dict[str, set[str]] = defaultdict(set)
    for name, (figure, factor) in _SERIES.items():
        # A GPU's figures are repeated for each MIG slice and each pod. Only memory is per slice.
        slices: dict[str, dict[str | None, float]] = defaultdict(dict)
        for labels, value in series.get(name, ()):
            uuid = labels.get("UUID") or labels.get("gpu_uuid") or ""
            if _UUID.fullmatch(uuid):
                indices[uuid], slice_id = labels.get("gpu"), labels.get("GPU_I_ID")
                slices[uuid][slice_id] = max(value * factor, slices[uuid].get(slice_id, 0))
                if pod := _pod_of(labels):
                    pods[uuid].add(pod)
        for uuid, values in slices.items():
            is_split = figure.endswith("_bytes") and None not in values
            figures[uuid][figure] = sum(values.values()) if is_split else max(values.values())
    for gpu_figures in figures.values():
        free, used = (
            gpu_figures.pop("memory_free_bytes", None),
            gpu_figures.get("memory_used_bytes"),
        )
        if free is not None and used is not None:
            gpu_figures.setdefault("memory_total_bytes", used + free)
        if gpu_figures.get("utilization_ratio", 0) > 1:  # a pod's is the sum over its processes
            gpu_figures["utilization_ratio"] = 1.0
    return [
        GpuReading(uuid, indices[uuid], gpu_figures, frozenset(pods[uuid]))
        for uuid, gpu_figures in figures.items()
    ]


def _pod_of(labels: Mapping[str, str]) -> str | None:
    """The second of each pair of names is from the exporter's --use-old-namespace."""
    name = labels.get("pod") or labels.get("pod_name")
    return f"{labels.get('namespace') or labels.get('pod_namespace')}/{name}" if name else None


def throttles(bits: float) -> tuple[Throttle, ...]:
    return tuple(reason for reason, mask in _THROTTLE_BITS.items() if int(bits) & mask)
