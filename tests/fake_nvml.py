"""Builds the fake NVML library and puts it under the real pynvml."""

import ctypes
import subprocess
from pathlib import Path

import pynvml
import pytest


class Gpu(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_ulonglong)
        for name in ("energy_mj", "throttle", "power_mw", "limit_mw", "error", "has_counter")
    ]


class FakeNvml:
    def __init__(self, folder, monkeypatch):
        self.folder, path = folder, folder / "libnvidia-ml.so.1"
        folder.mkdir()
        source = Path(__file__).with_suffix(".c")
        subprocess.run(["cc", "-shared", "-fPIC", "-o", path, source], check=True)
        gpus = Gpu(5_000_000, 0, 70_000, 400_000, 0, 1), Gpu(9_000_000, 0, 80_000, 400_000, 0, 1)
        (folder / "state").write_bytes(b"".join(map(bytes, gpus)))
        monkeypatch.setenv("FAKE_NVML_STATE", str(folder / "state"))
        self.library = ctypes.CDLL(str(path))
        self.gpus = ctypes.POINTER(Gpu * 2).in_dll(self.library, "gpus").contents

    @property
    def limits(self):
        return [gpu.limit_mw / 1000 for gpu in self.gpus]

    def set(self, name, value):
        ctypes.c_uint.in_dll(self.library, name).value = value


@pytest.fixture
def nvml(tmp_path, monkeypatch):
    fake = FakeNvml(tmp_path / "nvml", monkeypatch)
    monkeypatch.setattr(pynvml, "nvmlLib", fake.library)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    monkeypatch.setenv("LD_LIBRARY_PATH", str(fake.folder))  # for commands
    return fake
