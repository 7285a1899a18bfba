"""The GPUs of this host, through NVML. The calls block, so they are made from a thread."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import pynvml

from benchd.core.record import Outcome
from benchd.scrape.gpu_metrics import MHZ, GpuReading
from benchd.transport.failure import Failure

# pynvml deprecates some of these calls, but they are the ones that old drivers have too.
warnings.filterwarnings("ignore", module="pynvml|benchd.scrape.nvml")

_CALLS: dict[str, Callable[[Any], float]] = {
    "counter_joules": lambda gpu: pynvml.nvmlDeviceGetTotalEnergyConsumption(gpu) / 1000,
    "power_watts": lambda gpu: pynvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
    "power_limit_watts": lambda gpu: pynvml.nvmlDeviceGetEnforcedPowerLimit(gpu) / 1000,
    "utilization_ratio": lambda gpu: pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu / 100,
    "memory_used_bytes": lambda gpu: pynvml.nvmlDeviceGetMemoryInfo(gpu).used,
    "memory_total_bytes": lambda gpu: pynvml.nvmlDeviceGetMemoryInfo(gpu).total,
    "temperature_celsius": lambda gpu: pynvml.nvmlDeviceGetTemperature(
        gpu, pynvml.NVML_TEMPERATURE_GPU
    ),
    "sm_clock_hertz": lambda gpu: pynvml.nvmlDeviceGetClockInfo(gpu, pynvml.NVML_CLOCK_SM) * MHZ,
    "memory_clock_hertz": lambda gpu: (
        pynvml.nvmlDeviceGetClockInfo(gpu, pynvml.NVML_CLOCK_MEM) * MHZ
    ),
    "throttle_bits": lambda gpu: pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(gpu),
}


class Nvml:
    """A session with NVML, which is started by the first read and again after a failure."""

    def __init__(self) -> None:
        self._started = False

    def read(self) -> list[GpuReading]:
        """A GPU that is lost, or closed to this process, is left out."""
        try:
            if not self._started:
                pynvml.nvmlInit()
                self._started = True
            readings, last_error = [], None
            for index in range(pynvml.nvmlDeviceGetCount()):
                try:
                    readings.append(_read(index))
                except pynvml.NVMLError as error:
                    last_error = error
            if last_error and not readings:
                raise last_error
        except pynvml.NVMLError as error:
            self.close()  # to start afresh once a driver is back
            raise Failure(Outcome.UNREACHABLE, explain(error)) from None
        return readings

    def close(self) -> None:
        if self._started:
            self._started = False
            with contextlib.suppress(pynvml.NVMLError):
                pynvml.nvmlShutdown()


def explain(error: pynvml.NVMLError) -> str:
    if error.value in (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED):
        return (
            "this machine has no NVIDIA driver; run benchd beside the GPU (in a container, with "
            "--gpus), or give the URL of a dcgm-exporter"
        )
    return f"NVML reports an error: {error}"


def _read(index: int) -> GpuReading:
    gpu = pynvml.nvmlDeviceGetHandleByIndex(index)
    uuid, figures = pynvml.nvmlDeviceGetUUID(gpu), {}
    for figure, call in _CALLS.items():
        try:
            figures[figure] = float(call(gpu))
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_GPU_IS_LOST:
                raise
    return GpuReading(uuid, str(index), figures)
