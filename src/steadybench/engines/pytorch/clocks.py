"""Clocks for devices that go on working after a call has returned."""

from collections.abc import Sequence

import torch

from steadybench.measure.clocks import Clock


class CudaClock(Clock):
    """Marks are events on the stream: they record when the GPU got there, and the host does not wait for them."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        super().__init__()
        self._devices = devices
        self._stream = torch.cuda.current_stream(devices[0])
        self._events: list[torch.cuda.Event] = []
        self._used = 0

    def synchronize(self) -> None:
        for device in self._devices:
            torch.cuda.synchronize(device)

    def begin(self) -> None:
        self._used = 0
        self.mark()

    def mark(self) -> None:
        if self._used == len(self._events):  # only in the first call; later ones use the same events again
            self._events.append(torch.cuda.Event(enable_timing=True))
        self._events[self._used].record(self._stream)
        self._used += 1

    def marks(self) -> list[float]:
        return [self._events[0].elapsed_time(event) / 1000 for event in self._events[1 : self._used]]


class MpsClock(Clock):
    CAVEAT = (
        "On MPS the clock waits for the GPU at every token, so the host cannot queue the next step meanwhile. Your own "
        "generate call may be faster. Compare these token times only with others from MPS."
    )

    def synchronize(self) -> None:
        torch.mps.synchronize()

    def mark(self) -> None:
        self.synchronize()
        super().mark()


def clock_for(devices: Sequence[torch.device]) -> Clock:
    """`devices` are all that hold a part of the model, the one with the inputs first."""
    if gpus := [device for device in devices if device.type == "cuda"]:
        return CudaClock(gpus)
    return MpsClock() if devices[0].type == "mps" else Clock()
