"""GPUs as their drivers see them: NVIDIA's through NVML, AMD's through the kernel's files. CUDA is not started."""

import importlib.util
import os
import platform
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from steadybench.system.cgroup import counters, read

AMD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
RENDERERS = Path("/dev/dri")


class Gpu(TypedDict):
    index: int
    name: str
    uuid: str
    driver: str
    memory: int | None  # none where it shares the host's
    part_of: NotRequired[str]  # the card that a MIG instance is cut from


def _ask(question: Callable[..., Any], *arguments: Any) -> Any:
    """Call `question` with the initialised library. None where there is no driver, or it refuses."""
    try:
        import pynvml
    except ImportError:  # launcher.python may lack it
        return None
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            return question(pynvml, *arguments)
        finally:
            pynvml.nvmlShutdown()
    return None


def _card(nvml: Any, index: int) -> list[Gpu]:
    """A whole card, or the MIG instances that it is cut into."""

    def described(handle: Any) -> Gpu:
        name, uuid = nvml.nvmlDeviceGetName(handle), nvml.nvmlDeviceGetUUID(handle)
        gpu = Gpu(index=index, name=name, uuid=uuid, driver=nvml.nvmlSystemGetDriverVersion(), memory=None)
        with suppress(nvml.NVMLError):
            gpu["memory"] = nvml.nvmlDeviceGetMemoryInfo(handle).total
        return gpu

    handle = nvml.nvmlDeviceGetHandleByIndex(index)
    card, parts = described(handle), []
    with suppress(nvml.NVMLError):
        for slot in range(nvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
            with suppress(nvml.NVMLError):  # an empty slot
                parts.append(described(nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, slot)))
                parts[-1]["part_of"] = card["uuid"]
    return parts or [card]


def _nvidia(nvml: Any) -> list[Gpu]:
    """In PCI order."""
    gpus = []
    for index in range(nvml.nvmlDeviceGetCount()):
        with suppress(nvml.NVMLError):  # a scheduler has closed this one to us
            gpus += _card(nvml, index)
    return gpus


def _uses_rocm() -> bool:
    """Many processors hold an AMD GPU that nothing computes on, so the build of torch decides."""
    torch = AMD_NODES.is_dir() and importlib.util.find_spec("torch")
    return bool(torch and torch.origin and Path(torch.origin).with_name("lib").joinpath("libtorch_hip.so").exists())


def _amd() -> list[Gpu]:
    gpus: list[Gpu] = []
    for node in sorted(AMD_NODES.iterdir(), key=lambda node: int(node.name)):
        facts = counters(read(node / "properties"))
        renderer = f"renderD{facts.get('drm_render_minor')}"
        if facts.get("simd_count") and os.access(RENDERERS / renderer, os.R_OK | os.W_OK):
            name = read(f"/sys/class/drm/{renderer}/device/product_name").strip() or f"AMD GPU {facts['device_id']:04x}"
            uuid = f"GPU-{facts.get('unique_id') or int(node.name):016x}"
            driver = read("/sys/module/amdgpu/version").strip() or platform.release()
            memory = counters(read(node / "mem_banks/0/properties")).get("size_in_bytes")
            gpus.append(Gpu(index=len(gpus), name=name, uuid=uuid, driver=driver, memory=memory))
    return gpus


def _chosen(gpus: list[Gpu], choice: str | None) -> list[Gpu]:
    """A choice lists indices or the starts of UUIDs, and ends at the first that names no GPU."""
    if choice is None:
        return gpus
    chosen = []
    for name in map(str.strip, choice.split(",")):
        by_uuid = [gpu for gpu in gpus if gpu["uuid"].startswith(name) or gpu.get("part_of", "").startswith(name)]
        found = by_uuid if name.startswith(("GPU-", "MIG-")) else [gpu for gpu in gpus if name == str(gpu["index"])]
        if not found:
            break
        chosen.append(found[0])
    return chosen


def visible(env: Mapping[str, str]) -> list[Gpu]:
    """The GPUs that a process with this environment can use, in the order that it numbers them."""
    choice = env.get("CUDA_VISIBLE_DEVICES")
    if choice == "":
        return []
    if not _uses_rocm():
        return _chosen(_ask(_nvidia) or [], choice)
    offered = _chosen(_amd(), env.get("ROCR_VISIBLE_DEVICES"))
    for index, gpu in enumerate(offered):
        gpu["index"] = index
    return _chosen(offered, env.get("HIP_VISIBLE_DEVICES", choice))


def processes(uuid: str) -> set[int] | None:
    """The processes that hold a GPU, numbered as the driver sees them. None if it will not say."""
    listed = _ask(lambda nvml: nvml.nvmlDeviceGetComputeRunningProcesses(nvml.nvmlDeviceGetHandleByUUID(uuid)))
    return None if listed is None else {process.pid for process in listed}


def _admits_one(nvml: Any, uuid: str) -> bool:
    mode = nvml.nvmlDeviceGetComputeMode(nvml.nvmlDeviceGetHandleByUUID(uuid))
    return mode in (nvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS, nvml.NVML_COMPUTEMODE_EXCLUSIVE_THREAD)


def is_exclusive(devices: Iterable[str]) -> bool:
    """Whether one of these devices admits one process at a time. They are UUIDs, as `devices_of` gives for a point."""
    return any(_ask(_admits_one, device) for device in devices if device.startswith("GPU-"))


def uuids(env: Mapping[str, str], index: int | None = None) -> list[str]:
    """Of GPUs that are known to be in use. Never none, so one that NVML cannot list is not left out in silence."""
    found = [gpu["uuid"] for gpu in visible(env)]
    return (found if index is None else found[index : index + 1]) or ["in use"]
