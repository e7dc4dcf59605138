"""What is costly to make and the same each time: exported models, calibrated ranges and a machine's limits."""

import hashlib
import json
import os
import shutil
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from steadybench.core.errors import PointFailure
from steadybench.core.files import locked

_STARTED_IN = Path.cwd()  # a worker may move into its point's folder


def root() -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "steadybench")
    return _STARTED_IN / Path(os.environ.get("STEADYBENCH_CACHE") or base).expanduser()


def _checksum(path: Path) -> int:
    total = 0
    with path.open("rb") as file:
        while chunk := file.read(2**18):  # small, since this may be the process whose peak memory is measured
            total = zlib.crc32(chunk, total)
    return total


def _is_whole(folder: Path) -> bool:
    """Whether every file is as it was built. The checksums lie beside the folder."""
    try:
        sums = json.loads(folder.with_suffix(".sums").read_bytes())
        return folder.is_dir() and all(_checksum(folder / name) == built for name, built in sums["files"].items())
    except (OSError, ValueError, LookupError, TypeError):
        return False


def _build(folder: Path, build: Callable[[Path], object]) -> None:
    staged = folder.with_suffix(".partial")
    shutil.rmtree(staged, ignore_errors=True)
    staged.mkdir()
    try:
        build(staged)
        files = {str(path.relative_to(staged)): _checksum(path) for path in staged.rglob("*") if path.is_file()}
        shutil.rmtree(folder, ignore_errors=True)
        folder.with_suffix(".sums").write_text(json.dumps({"files": files}))
        staged.rename(folder)
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def entry(kind: str, key: Any, build: Callable[[Path], object]) -> Path:
    """The folder of one entry. If it is absent or damaged, `build` fills an empty folder, which then becomes it.

    `key` is JSON data that holds everything that affects the entry. Of several processes that want it only one
    builds it, and nobody may change its files afterwards.
    """
    folder = root() / kind / hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:24]
    if _is_whole(folder):
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        folder.with_suffix(".lock").touch()
    except OSError as error:
        raise PointFailure(
            f"The cache {root()} cannot be written ({error.strerror}). Set STEADYBENCH_CACHE to a folder that can."
        ) from error
    with locked(folder.with_suffix(".lock")):
        if not _is_whole(folder):
            _build(folder, build)
    return folder
