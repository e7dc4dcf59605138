"""The memory pass. It comes after the timed calls, because it changes how the allocator behaves."""

import gc
import resource
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from steadybench.measure.ranks import Ranks
from steadybench.system import glibc
from steadybench.system.processes import own_memory

CLEAR_REFS = Path("/proc/self/clear_refs")
_PROBE_BYTES = 8 * 2**20
_MOST_CALLS, _ENOUGH_SECONDS = 3, 0.05


class Unavailable(Exception):
    """A probe cannot work here; the message says why."""


def _status(name: str) -> int:
    if size := own_memory(name):
        return size
    raise Unavailable("this system does not report a process's resident memory as Linux does")


def resident_peak() -> int:
    try:
        return _status("VmHWM")
    except Unavailable:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def reset_resident_peak() -> None:
    try:
        CLEAR_REFS.write_text("5")
    except OSError:
        raise Unavailable("this kernel does not let a process reset its peak resident memory") from None


def _resident_growth(call: Callable[[], Any]) -> int:
    glibc.trim()
    reset_resident_peak()
    before = _status("VmRSS")
    call()
    return max(0, _status("VmHWM") - before)


class MemoryPass:
    """Fills `samples` and `unavailable`, both by metric name."""

    def __init__(self, devices: Sequence[torch.device], ranks: Ranks, owns_process: bool) -> None:
        self._device = devices[0]
        self._gpus = [device for device in devices if device.type == "cuda"]
        self._ranks = ranks
        self._owns_process = owns_process
        self.samples: dict[str, list[int]] = {}
        self.unavailable: dict[str, str] = {}

    def run(self, call: Callable[[], Any]) -> None:
        # The peaks come first: they cover loading and the timed calls, and measuring a call resets them.
        self.samples["memory.peak"] = [resident_peak()]
        if self._gpus:
            for metric, read in (
                ("memory.device_peak", torch.cuda.max_memory_allocated),
                ("memory.device_reserved", torch.cuda.max_memory_reserved),
            ):
                self.samples[metric] = [sum(read(gpu) for gpu in self._gpus)]
        else:
            cpu = self._device.type == "cpu"
            self.unavailable["memory.device_peak"] = "the device is a CPU" if cpu else "MPS keeps no record of its peak"
        gc.collect()
        try:
            growth = self._gpu_growth if self._gpus else self._host_probe()
        except Unavailable as reason:
            self.unavailable["memory.working"] = str(reason)
            growth = None
        # Every rank must make the same calls, so one that cannot measure stops them all.
        if not self._ranks.all_agree(growth is not None) or growth is None:
            self.unavailable.setdefault("memory.working", "another rank cannot measure it")
            return
        working = self.samples["memory.working"] = []
        started = time.monotonic()
        for _ in range(_MOST_CALLS):
            working.append(growth(call))
            if self._ranks.all_agree(time.monotonic() - started > _ENOUGH_SECONDS):
                break

    def _gpu_growth(self, call: Callable[[], Any]) -> int:
        for gpu in self._gpus:
            torch.cuda.reset_peak_memory_stats(gpu)
        before = sum(torch.cuda.memory_allocated(gpu) for gpu in self._gpus)
        call()
        return sum(torch.cuda.max_memory_allocated(gpu) for gpu in self._gpus) - before

    def _host_probe(self) -> Callable[[Callable[[], Any]], int]:
        if self._device.type != "cpu":
            raise Unavailable("MPS keeps no record of its peak")
        if self._owns_process:
            glibc.give_back_at_once()
        # The second of two equal allocations goes unseen under an allocator that never gives memory back.
        seen = [_resident_growth(lambda: torch.ones(_PROBE_BYTES, dtype=torch.uint8)) for _ in range(2)]
        if seen[-1] < _PROBE_BYTES / 2:
            raise Unavailable("the memory allocator keeps freed memory (as jemalloc and tcmalloc do), hiding the peak")
        return _resident_growth
