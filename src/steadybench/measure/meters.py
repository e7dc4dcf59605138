"""Meters: what is read around a stretch of work, other than its time."""

import resource
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from steadybench.system import memory

CLEAR_REFS = Path("/proc/self/clear_refs")
_PROBE_BYTES = 8 * 2**20


class Unavailable(Exception):
    """A meter cannot work here; the message says why."""


class Meter(ABC):
    """Gives one sample of `metric` for the work between `start` and `stop`. Either may raise Unavailable."""

    metric: str

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def stop(self) -> float: ...


@dataclass
class Absent(Meter):
    """Stands for a meter that there is not, so that the result says why."""

    metric: str
    reason: str

    def start(self) -> None:
        raise Unavailable(self.reason)

    def stop(self) -> int:
        raise Unavailable(self.reason)


@dataclass
class Readings:
    """Both maps are by metric name."""

    samples: dict[str, list[float]] = field(default_factory=dict)
    unavailable: dict[str, str] = field(default_factory=dict)

    def start(self, meters: Iterable[Meter]) -> list[Meter]:
        """Those that work."""
        started = []
        for meter in meters:
            try:
                meter.start()
                started.append(meter)
            except Unavailable as reason:
                self.unavailable[meter.metric] = str(reason)
        return started

    def stop(self, meters: Iterable[Meter]) -> None:
        for meter in meters:
            try:
                sample = meter.stop()
                self.samples.setdefault(meter.metric, []).append(sample)
            except Unavailable as reason:
                self.unavailable[meter.metric] = str(reason)


def _status(name: str) -> int:
    if size := memory.own_memory(name):
        return size
    raise Unavailable("this system does not report a process's resident memory as Linux does")


def _reset_resident_peak() -> None:
    try:
        CLEAR_REFS.write_text("5")
    except OSError:
        raise Unavailable("this kernel does not let a process reset its peak resident memory") from None


@dataclass
class ResidentPeak(Meter):
    """In a process of its own, the peak covers the imports too."""

    owns_process: bool
    metric = "memory.peak"

    def start(self) -> None:
        if not self.owns_process:
            with suppress(Unavailable):
                _reset_resident_peak()

    def stop(self) -> int:
        rough = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return memory.own_memory("VmHWM") or rough


class ResidentGrowth(Meter):
    """Its first start makes the allocator give back what is freed, which slows all later calls."""

    metric = "memory.working"

    def __init__(self, owns_process: bool) -> None:
        self._owns_process = owns_process
        self._is_checked = False

    def start(self) -> None:
        if not self._is_checked:
            self._is_checked = True
            self._check_allocator()
        memory.trim()
        _reset_resident_peak()
        self._before = _status("VmRSS")

    def stop(self) -> int:
        return max(0, _status("VmHWM") - self._before)

    def _check_allocator(self) -> None:
        if self._owns_process:
            memory.give_back_at_once()
        for _ in range(2):  # the second goes unseen under an allocator that never gives memory back
            self.start()
            bytearray(b"x") * _PROBE_BYTES
        if self.stop() < _PROBE_BYTES / 2:
            raise Unavailable("the memory allocator keeps freed memory (as jemalloc and tcmalloc do), hiding the peak")
