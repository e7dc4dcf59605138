"""The limits and counters of this process's control groups, v1 or v2."""

from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")
VMSTAT = Path("/proc/vmstat")
MEMINFO = Path("/proc/meminfo")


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


def memory_limit() -> int | None:
    names = ("memory.max", "memory.limit_in_bytes")
    texts = (read(folder / name).strip() for folder in _folders("memory") for name in names)
    # v1 writes "no limit" as a number near 2**63.
    return min((int(text) for text in texts if text.isdigit() and int(text) < 2**60), default=None)


def free_memory() -> int | None:
    """What could still be allocated, on the machine and within every group's limit."""
    room = [1024 * kibibytes] if (kibibytes := counters(read(MEMINFO)).get("MemAvailable")) else []
    if limit := memory_limit():
        stats = (counters(read(folder / "memory.stat")) for folder in _folders("memory"))
        room.append(limit - next((stat.get("anon", stat.get("total_rss", 0)) for stat in stats if stat), 0))
    return min(room, default=None)


def throttled_seconds() -> float | None:
    """How long a CPU quota has held this group back so far."""
    for folder in _folders("cpu"):
        stat = counters(read(folder / "cpu.stat"))
        if "throttled_usec" in stat:
            return stat["throttled_usec"] / 1e6
        if "throttled_time" in stat:
            return stat["throttled_time"] / 1e9
    return None


def oom_kills() -> int:
    """How many processes the kernel has killed for memory: in this group if it counts them, else on the machine."""
    for folder in _folders("memory"):
        for name in ("memory.events", "memory.oom_control"):
            events = counters(read(folder / name))
            if "oom_kill" in events and folder != ROOT / "memory":
                return events["oom_kill"]
    return counters(read(VMSTAT)).get("oom_kill", 0)
