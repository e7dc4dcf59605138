"""The size of the processor's caches."""

from pathlib import Path

from steadybench.system import cgroup, cpu

ROOT = Path("/sys/devices/system/cpu")
ASSUMED = 64 * 2**20  # where the system does not say


def reachable_bytes() -> int:
    """The second and later levels of cache that the allowed cores can fill. One that cores share counts once."""
    sizes = {}
    for core in cpu.allowed_cores():
        for folder in (ROOT / f"cpu{core}" / "cache").glob("index*"):
            level, sharers, size = (cgroup.read(folder / name).strip() for name in ("level", "shared_cpu_list", "size"))
            if level != "1" and size.removesuffix("K").isdigit():
                sizes[level, sharers] = int(size.removesuffix("K")) * 1024
    return sum(sizes.values()) or ASSUMED
