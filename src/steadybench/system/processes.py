"""What Linux tells of processes. Elsewhere it tells nothing."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from steadybench.system import cgroup


class Process(NamedTuple):
    pid: int
    parent: int
    ticks: int  # of CPU time, with that of the children which it has waited for


def running() -> Iterator[Process]:
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, IndexError):
            fields = stat.read_bytes().rpartition(b")")[2].split()
            yield Process(int(stat.parent.name), int(fields[1]), sum(map(int, fields[11:15])))


def own_memory(name: str) -> int:
    """One of the kernel's figures for this process, such as `VmHWM`, in bytes. 0 where there is none."""
    return 1024 * cgroup.counters(cgroup.read("/proc/self/status")).get(name, 0)
