"""Memory on CUDA, as PyTorch's allocator counts it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from steadybench.measure.meters import Meter, Unavailable


@dataclass
class GpuPeak(Meter):
    metric: str
    read: Callable[[torch.device], int]
    first: torch.device
    gpus: Callable[[], list[torch.device]]  # a device map decides the others only as the model loads

    def start(self) -> None:
        torch.cuda.reset_peak_memory_stats(self.first)

    def stop(self) -> int:
        return sum(map(self.read, self.gpus()))


@dataclass
class GpuGrowth(Meter):
    gpus: list[torch.device]
    metric = "memory.working"

    def start(self) -> None:
        segments = torch.cuda.memory_snapshot() if torch.cuda.get_allocator_backend() == "native" else ()
        if any(any(segment["segment_pool_id"]) for segment in segments):
            raise Unavailable(
                "CUDA graphs work in pools of their own, where the allocator sees no call; "
                "memory.device_reserved includes those"
            )
        for gpu in self.gpus:
            torch.cuda.reset_peak_memory_stats(gpu)
        self._before = sum(map(torch.cuda.memory_allocated, self.gpus))

    def stop(self) -> int:
        return sum(map(torch.cuda.max_memory_allocated, self.gpus)) - self._before
