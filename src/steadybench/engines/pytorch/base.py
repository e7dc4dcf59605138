"""What engines share whose device, threads and ranks are PyTorch's."""

import torch

from steadybench.engines.pytorch.clocks import clock_for
from steadybench.engines.pytorch.devices import choose_device, set_threads
from steadybench.engines.pytorch.meters import GpuGrowth, GpuPeak
from steadybench.engines.pytorch.ranks import ProcessGroup
from steadybench.measure.clocks import Clock
from steadybench.measure.engine import Engine
from steadybench.measure.meters import Absent, Meter
from steadybench.measure.session import Session

_NO_PEAK = {"cpu": "the device is a CPU", "mps": "MPS keeps no record of its peak"}


class TorchEngine(Engine):
    @classmethod
    def claim(cls, session: Session) -> None:
        session.device = str(choose_device(session))
        clock_for([torch.device(session.device)]).synchronize()  # starting CUDA is no part of the load
        set_threads(session)
        if session.distributed:
            session.ranks = ProcessGroup(session)

    @property
    def device(self) -> torch.device:
        return torch.device(self.session.device)

    def devices(self) -> list[torch.device]:
        """Every device that holds a part of the model, the one with the inputs first."""
        return [self.device]

    def gpus(self) -> list[torch.device]:
        return [device for device in self.devices() if device.type == "cuda"]

    def clock(self) -> Clock:
        return clock_for(self.devices())

    def trial_meters(self) -> list[Meter]:
        if reason := _NO_PEAK.get(self.device.type):
            return [Absent("memory.device_peak", reason)]
        return [
            GpuPeak("memory.device_peak", torch.cuda.max_memory_allocated, self.device, self.gpus),
            GpuPeak("memory.device_reserved", torch.cuda.max_memory_reserved, self.device, self.gpus),
        ]

    def call_meters(self) -> list[Meter]:
        if self.device.type == "mps":
            return [Absent("memory.working", _NO_PEAK["mps"])]
        return [GpuGrowth(self.gpus())] if self.gpus() else super().call_meters()

    def about_gpu(self) -> dict[str, str | None]:
        if self.device.type != "cuda":
            return {}
        return {"device_name": torch.cuda.get_device_name(self.device), "cuda": torch.version.cuda}
