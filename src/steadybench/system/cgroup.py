"""The limits and counters of this process's control groups, v1 or v2."""

from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")
VMSTAT = Path("/proc/vmstat")
MEMINFO = Path("/proc/meminfo")
_HELD_V1, _HELD_V2 = ("total_rss", "total_shmem"), ("anon", "shmem", "pagetables", "slab_unreclaimable")


def read(path: Path | str) -> str:
    """A kernel file's text, or nothing if this system lacks it."""
    try:
        return Path(path).read_text()
    except OSError:
        return ""


def counters(text: str) -> dict[str, int]:
    """The `name number` lines of a kernel file."""
    rows = (line.split() for line in text.splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}


def _folders(controller: str) -> Iterator[Path]:
    """This process's group and those above it, innermost first. A limit on any of them binds."""
    for line in read(MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (ROOT / (controller if controllers else "") / part for part in (group, *group.parents))


def cpu_quota() -> float | None:
    """The cores' worth of time that the process may use, if that is limited."""
    quotas = []
    for folder in _folders("cpu"):
        words = read(folder / "cpu.max") or f"{read(folder / 'cpu.cfs_quota_us')} {read(folder / 'cpu.cfs_period_us')}"
        match words.split():
            case [quota, period] if quota.isdigit():
                quotas.append(int(quota) / int(period))
    return min(quotas, default=None)


def _memory_limits() -> Iterator[tuple[int, int]]:
    """Each group's limit, and what its members hold that the kernel cannot take back."""
    for folder in _folders("memory"):
        stat = counters(read(folder / "memory.stat"))
        limit = (read(folder / "memory.max") or read(folder / "memory.limit_in_bytes")).strip()
        # v1 knows of limits above a container's own root too, and writes "no limit" as a number near 2**63.
        if limit.isdigit() and (tightest := stat.get("hierarchical_memory_limit", int(limit))) < 2**60:
            yield tightest, sum(stat.get(name, 0) for name in (_HELD_V2 if "anon" in stat else _HELD_V1))


def memory_limit() -> int | None:
    return min((limit for limit, _ in _memory_limits()), default=None)


def free_memory() -> int | None:
    """What could still be allocated, on the machine and within every group's limit."""
    machine = [1024 * kibibytes] if (kibibytes := counters(read(MEMINFO)).get("MemAvailable")) else []
    return min([*machine, *(limit - held for limit, held in _memory_limits())], default=None)


def dies_as_a_group() -> bool:
    """Whether the kernel, when memory runs out, kills every process here and not just one. Kubernetes asks for that."""
    return any(read(folder / "memory.oom.group").strip() == "1" for folder in _folders("memory"))


def throttled_seconds() -> float | None:
    """How long CPU quotas have held this process back so far. Each group counts only for its own quota."""
    stats = [counters(read(folder / "cpu.stat")) for folder in _folders("cpu")]
    ticks = {"throttled_usec": 1e6, "throttled_time": 1e9}  # in a second
    times = [stat[name] / ticks[name] for stat in stats for name in ticks if name in stat]
    return sum(times) if times else None


def oom_kills() -> int:
    """How many processes the kernel has killed for memory: in this group if it counts them, else on the machine."""
    for folder in _folders("memory"):
        for name in ("memory.events", "memory.oom_control"):
            events = counters(read(folder / name))
            if "oom_kill" in events and folder != ROOT / "memory":
                return events["oom_kill"]
    return counters(read(VMSTAT)).get("oom_kill", 0)
