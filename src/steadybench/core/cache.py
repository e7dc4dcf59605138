"""What is costly to make and the same each time: exported models, calibrated ranges and a machine's limits."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from steadybench.core.errors import PointFailure
from steadybench.core.files import locked

_STARTED_IN = Path.cwd()  # a worker may move into its point's folder


def root() -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "steadybench")
    return _STARTED_IN / Path(os.environ.get("STEADYBENCH_CACHE") or base).expanduser()


def entry(kind: str, key: Any, build: Callable[[Path], object]) -> Path:
    """The folder of one entry. If it is absent, `build` fills an empty folder, which then becomes it.

    `key` is JSON data that holds everything that affects the entry. An entry is whole or absent, and of several
    processes that want it only one builds it.
    """
    folder = root() / kind / hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:24]
    if folder.is_dir():
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        folder.with_suffix(".lock").touch()
    except OSError as error:
        raise PointFailure(
            f"The cache {root()} cannot be written ({error.strerror}). Set STEADYBENCH_CACHE to a folder that can."
        ) from error
    with locked(folder.with_suffix(".lock")):
        if not folder.is_dir():
            staged = folder.with_suffix(".partial")
            shutil.rmtree(staged, ignore_errors=True)
            staged.mkdir()
            try:
                build(staged)
                staged.rename(folder)
            finally:
                shutil.rmtree(staged, ignore_errors=True)
    return folder
