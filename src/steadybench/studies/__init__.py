"""The questions that can be asked. Each gets its samples from the bench."""

from pathlib import Path

from steadybench.core import store
from steadybench.core.files import write_atomically


def write(path: Path, data: bytes) -> None:
    """A study's own file, such as a verdict. Raises StoreError."""
    with store.writing(path, rescue=data):
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_symlink() or (path.exists() and not path.is_file()):  # such as /dev/stdout, which must stay
            path.write_bytes(data)
        else:
            write_atomically(path, data)
