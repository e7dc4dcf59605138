"""A stand-in for NVIDIA's driver, behind the real names and constants of `pynvml`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace

import pynvml


@dataclass
class Gpu:
    uuid: str
    mode: int = pynvml.NVML_COMPUTEMODE_DEFAULT
    pids: Callable[[], list[int]] = list
    name: str = "Stand-in"
    memory: int = 2**34
    partitions: list["Gpu"] = field(default_factory=list)  # MIG


def install(monkeypatch, *gpus):
    """Makes this process see these GPUs. Workers still see the machine's own."""

    def find(candidates):
        for candidate in candidates:
            return candidate
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)

    every = [*gpus, *(part for gpu in gpus for part in gpu.partitions)]
    functions = {
        "Init": lambda: None,
        "Shutdown": lambda: None,
        "SystemGetDriverVersion": lambda: "580.0",
        "DeviceGetCount": lambda: len(gpus),
        "DeviceGetHandleByIndex": gpus.__getitem__,
        "DeviceGetHandleByUUID": lambda uuid: find(gpu for gpu in every if gpu.uuid == uuid),
        "DeviceGetName": lambda gpu: gpu.name,
        "DeviceGetUUID": lambda gpu: gpu.uuid,
        "DeviceGetMemoryInfo": lambda gpu: SimpleNamespace(total=gpu.memory),
        "DeviceGetComputeMode": lambda gpu: gpu.mode,
        "DeviceGetComputeRunningProcesses": lambda gpu: [SimpleNamespace(pid=pid) for pid in gpu.pids()],
        "DeviceGetMaxMigDeviceCount": lambda gpu: 7 if gpu.partitions else 0,
        "DeviceGetMigDeviceHandleByIndex": lambda gpu, index: find(gpu.partitions[index : index + 1]),
    }
    for name, function in functions.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", function)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
