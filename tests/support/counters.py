"""Stand-ins for counters of energy, on a device whose power is known."""

import math
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass, field

import pynvml

from support import driver

CALLS = []  # when each call of `work` started and ended


def work(ms=10.0):
    """A factory for backend=python."""

    def call():
        CALLS.append([time.perf_counter(), math.inf])
        time.sleep(ms / 1000)
        CALLS[-1][1] = time.perf_counter()

    CALLS.clear()
    return call


@dataclass
class Device:
    """It draws `busy` watts during a call of `work`, and else `idle`. Its counter moves once in each `period`."""

    busy: float
    idle: float
    period: float
    born: float = field(default_factory=time.perf_counter)

    def joules_between(self, start, end):
        working = sum(max(0, min(last, end) - max(first, start)) for first, last in list(CALLS))
        return self.idle * (end - start) + (self.busy - self.idle) * working

    def counter(self):
        return self.joules_between(self.born, time.perf_counter() // self.period * self.period) + 1000

    def truth(self, calls):
        """The joules of the last so many calls, with the gaps between them."""
        return self.joules_between(CALLS[-calls][0], CALLS[-1][1])


@contextmanager
def powercap(folder, zones, span=262143.0):
    """Linux's files for RAPL, kept up to date by a thread. `zones` maps a folder to its kind and its device."""
    done = threading.Event()

    def write():
        for zone, (_, device) in zones.items():
            (folder / zone / "new").write_text(f"{round(device.counter() % span * 1e6)}\n")
            (folder / zone / "new").replace(folder / zone / "energy_uj")

    def keep_writing():
        while not done.wait(0.002):
            write()

    for zone, (kind, _) in zones.items():
        (folder / zone).mkdir(parents=True)
        (folder / zone / "name").write_text(f"{kind}\n")
        (folder / zone / "max_energy_range_uj").write_text(f"{round(span * 1e6)}\n")
    write()
    (writer := threading.Thread(target=keep_writing)).start()
    try:
        yield
    finally:
        done.set()
        writer.join()


def nvml(monkeypatch, devices, partitions=()):
    """GPUs by their UUIDs. One whose device is None is too old to have a counter."""

    def millijoules(gpu):
        if not devices.get(gpu.uuid):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return round(1000 * devices[gpu.uuid].counter())

    driver.install(monkeypatch, *(driver.Gpu(uuid, partitions=list(map(driver.Gpu, partitions))) for uuid in devices))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetTotalEnergyConsumption", millijoules)
