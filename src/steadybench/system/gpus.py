"""NVIDIA GPUs as the driver's management library sees them. It does not start CUDA."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any


@contextmanager
def nvml() -> Iterator[Any]:
    """The initialised library, or None where there is no driver."""
    try:
        import pynvml
    except ImportError:
        yield None
        return
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        yield None
        return
    try:
        yield pynvml
    finally:
        pynvml.nvmlShutdown()


def describe() -> list[dict[str, Any]]:
    """Every GPU of the machine, in PCI order."""
    with nvml() as library:
        if library is None:
            return []
        gpus = []
        for index in range(library.nvmlDeviceGetCount()):
            try:
                handle = library.nvmlDeviceGetHandleByIndex(index)
                gpu = {"index": index, "name": library.nvmlDeviceGetName(handle)}
                gpu |= {"uuid": library.nvmlDeviceGetUUID(handle), "driver": library.nvmlSystemGetDriverVersion()}
            except library.NVMLError:
                continue  # a scheduler has closed this one to us
            try:
                gpu["memory"] = library.nvmlDeviceGetMemoryInfo(handle).total
            except library.NVMLError:
                gpu["memory"] = None  # partitioned, or sharing the host's memory
            gpus.append(gpu)
        return gpus


def visible(env: Mapping[str, str]) -> list[dict[str, Any]]:
    """The GPUs that a process with this environment can use, in the order that CUDA numbers them."""
    gpus = describe()
    if "CUDA_VISIBLE_DEVICES" not in env:
        return gpus
    names = [name.strip() for name in env["CUDA_VISIBLE_DEVICES"].split(",") if name.strip()]
    return [gpu for name in names for gpu in gpus if name == str(gpu["index"]) or gpu["uuid"].startswith(name)]


def processes(uuid: str) -> set[int] | None:
    """The processes that hold a GPU, numbered as the driver sees them. None if it will not say."""
    with nvml() as library:
        if library is None:
            return None
        try:
            handle = library.nvmlDeviceGetHandleByUUID(uuid)
            return {process.pid for process in library.nvmlDeviceGetComputeRunningProcesses(handle)}
        except library.NVMLError:
            return None


def is_exclusive(devices: Iterable[str]) -> bool:
    """Whether one of these devices admits one process at a time. They are UUIDs, as `devices_of` gives for a point."""
    uuids = [device for device in devices if device.startswith("GPU-")]
    if not uuids:
        return False
    with nvml() as library:
        for uuid in uuids if library else ():
            with suppress(library.NVMLError):
                mode = library.nvmlDeviceGetComputeMode(library.nvmlDeviceGetHandleByUUID(uuid))
                if mode in (library.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS, library.NVML_COMPUTEMODE_EXCLUSIVE_THREAD):
                    return True
    return False
