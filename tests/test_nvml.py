import ctypes.util
import time

import pynvml
import pytest

from benchd.scrape.energy_meter import EnergyMeter
from benchd.scrape.nvml import Nvml
from benchd.transport.failure import Failure
from tests.helpers import cli

HAS_DRIVER = ctypes.util.find_library("nvidia-ml") is not None


def test_units(nvml):
    nvml.gpus[1].throttle = 0x4 | 0x40 | 0x1
    reading = Nvml().read()[1]
    assert (reading.uuid, reading.number, reading.figures["counter_joules"]) == (
        "GPU-fake-1",
        "1",
        9000,
    )
    state = EnergyMeter(reading.uuid).read(reading, 100, 0)
    assert (state.power_watts, state.power_limit_watts, state.utilization_ratio) == (80, 400, 0.35)
    assert (state.memory_used_bytes, state.memory_total_bytes) == (30 << 30, 80 << 30)
    assert (state.sm_clock_hertz, state.memory_clock_hertz) == (1.98e9, 2.619e9)
    assert (state.temperature_celsius, state.throttled) == (61, ("power_cap", "thermal"))


def test_what_a_gpu_does_not_support_is_absent(nvml):
    nvml.gpus[0].has_counter = 0
    assert ["counter_joules" in reading.figures for reading in Nvml().read()] == [False, True]


def test_a_lost_gpu_is_left_out_and_a_driver_that_returns_is_found(nvml):
    source = Nvml()
    nvml.set("init_error", pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
    with pytest.raises(Failure, match="no NVIDIA driver"):
        source.read()
    nvml.set("init_error", 0)
    nvml.gpus[0].error = pynvml.NVML_ERROR_GPU_IS_LOST
    assert [reading.uuid for reading in source.read()] == ["GPU-fake-1"]
    nvml.gpus[1].error = pynvml.NVML_ERROR_NO_PERMISSION
    with pytest.raises(Failure, match="Insufficient Permissions"):
        source.read()


async def test_check_names_the_gpus_to_choose_from(nvml, server):
    status, output = await cli("check", "--target", server.url, "--energy=nvml")
    assert status == 1 and "set gpus (--gpus) to all, or to some of 0 (GPU-fake-0), 1" in output
    status, output = await cli("check", "--target", server.url, "--energy=nvml", "--gpus=1")
    assert status == 0 and "energy: GPU-fake-1 at 80 W" in output


@pytest.mark.skipif(HAS_DRIVER, reason="this machine has a driver")
async def test_without_a_gpu_there_is_no_complaint_unless_energy_was_asked_for(server):
    status, output = await cli("check", "--target", server.url)
    assert status == 0 and "energy" not in output
    status, output = await cli("check", "--target", server.url, "--energy=nvml")
    assert status == 1 and "this machine has no NVIDIA driver" in output


@pytest.mark.skipif(not HAS_DRIVER, reason="needs an NVIDIA GPU")
def test_on_a_real_gpu_the_counter_agrees_with_integrated_power():
    """It only reads. Run it while the GPU's load is steady."""
    source = Nvml()
    uuid = source.read()[0].uuid
    counted, integrated = EnergyMeter(uuid), EnergyMeter(uuid)
    for _ in range(100):
        reading, now = source.read()[0], time.monotonic()
        by_counter = counted.read(reading, now, now).energy_joules
        power_only = reading._replace(figures={"power_watts": reading.figures["power_watts"]})
        by_power = integrated.read(power_only, now, now).energy_joules
        time.sleep(0.1)
    source.close()
    assert "counter_joules" in reading.figures
    assert by_counter == pytest.approx(by_power, rel=0.1) and by_counter > 0
