"""Files in /dev/shm outlive their process. One whose name holds a worker's mark is removed when that worker ends."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

FOLDER = Path("/dev/shm")
_MOST_PIDS = 16  # a file's name has 255 bytes


def mark(pids: Sequence[int]) -> str:
    """Text to put in the name of a file that these workers share."""
    return f"steadybench-{'-'.join(map(str, pids[:_MOST_PIDS]))}-"


def sweep(pid: int) -> None:
    for path in FOLDER.glob(f"*steadybench*-{pid}-*"):
        with suppress(OSError):
            path.unlink()
