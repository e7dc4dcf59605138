"""The hardware's own counters of energy: RAPL's for processors and their memory, and NVML's for GPUs."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from steadybench.system import gpus
from steadybench.system.cgroup import read

POWERCAP = "/sys/class/powercap"


class NoCounter(Exception):
    """The message completes "because …"."""


class Counter(NamedTuple):
    id: str  # the same for every process of a host
    name: str
    read: Callable[[], float]  # joules since some moment. Raises NoCounter
    span: float | None = None  # the joules after which it starts again from 0


def _joules(file: Path) -> float:
    try:
        return int(file.read_text()) / 1e6
    except PermissionError:
        raise NoCounter(f"only root may read {file}, the processor's counter; an administrator can allow it") from None
    except (OSError, ValueError) as error:
        raise NoCounter(f"{file} cannot be read ({error})") from None


def of_processors() -> list[Counter]:
    """Each package and its memory. The other zones lie inside a package, or count it a second time."""
    root, found = Path(os.environ.get("STEADYBENCH_POWERCAP") or POWERCAP), []
    for zone in sorted(root.glob("intel-rapl:*")):  # AMD's have that name too
        kind = read(zone / "name").strip()
        if re.fullmatch(r"package-.*|dram", kind):
            name = f"the memory of CPU package {zone.name.split(':')[1]}" if kind == "dram" else f"CPU {kind}"
            span = _joules(zone / "max_energy_range_uj")
            found.append(Counter(zone.name, name.replace("-", " "), partial(_joules, zone / "energy_uj"), span))
            found[-1].read()
    if not found:
        raise NoCounter(
            f"the processor shows no RAPL counter under {root}, as is usual in virtual machines and outside Linux"
        )
    return found


def _card_joules(nvml: Any, gpu: gpus.Gpu, handle: Any) -> float:
    try:
        return float(nvml.nvmlDeviceGetTotalEnergyConsumption(handle)) / 1000
    except nvml.NVMLError as error:
        raise NoCounter(
            f"NVML gives no energy for the {gpu['name']} ({error}); it does on most GPUs since Volta"
        ) from None


def of_gpus(uuids: Iterable[str], cleanup: ExitStack) -> Iterator[Counter]:
    """A MIG instance has no counter of its own, so it gets its whole card's. They work until `cleanup` unwinds."""
    try:
        import pynvml
    except ImportError:
        raise NoCounter("a GPU's counter is read through nvidia-ml-py, which is not installed") from None
    known = gpus.visible({})
    try:
        pynvml.nvmlInit()
        cleanup.callback(pynvml.nvmlShutdown)
        for uuid in uuids:
            gpu = next((gpu for gpu in known if uuid[4:] in (gpu["uuid"][4:], gpu.get("part_of", "")[4:])), None)
            if not gpu:
                raise NoCounter(f"NVML does not list the GPU {uuid}")
            card = gpu.get("part_of", gpu["uuid"])
            name = f"GPU {gpu['index']} ({'all its MIG instances' if 'part_of' in gpu else gpu['name']})"
            yield Counter(card, name, partial(_card_joules, pynvml, gpu, pynvml.nvmlDeviceGetHandleByUUID(card)))
    except pynvml.NVMLError as error:
        raise NoCounter(f"only NVIDIA's GPUs have a counter that is read, and NVML failed ({error})") from None
