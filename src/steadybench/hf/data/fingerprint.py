"""Telling whether data has changed."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from steadybench.config.dataset import DatasetConfig
from steadybench.core.errors import Unsupported
from steadybench.hf.data import splits
from steadybench.measure.session import Session

_HASHED_WHOLE = 2**28  # bytes; beyond them, sizes and times stand for the content


def digest(pieces: Iterable[object]) -> str:
    total = hashlib.sha256()
    for piece in pieces:
        total.update(hashlib.sha256(piece if isinstance(piece, bytes) else ascii(piece).encode()).digest())
    return total.hexdigest()[:32]


def fingerprint(dataset: DatasetConfig) -> str:
    """Changes when the data does. Only a hub name needs the `datasets` library."""
    dataset.require_present()
    root = Path(dataset.path or "")
    if not root.exists():
        return digest((name, split._fingerprint) for name, split in sorted(splits.from_library(dataset).items()))
    try:
        paths = {path: path.stat() for path in (splits.contents(root) if root.is_dir() else [root])}
        is_small = sum(stat.st_size for stat in paths.values()) <= _HASHED_WHOLE
        return digest(
            piece
            for path, stat in paths.items()
            for piece in (
                os.path.relpath(path, root),
                path.read_bytes() if is_small else (stat.st_size, stat.st_mtime_ns),
            )
        )
    except OSError as error:
        raise Unsupported(f"{error.filename} cannot be read: {error.strerror}. Check the file.") from None


def of_experiment(session: Session) -> str | None:
    """Of all the data that a point reads; None if it reads none."""
    found = [fingerprint(dataset) for dataset in session.experiment.datasets]
    return digest(found) if found else None
