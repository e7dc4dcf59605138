"""How a batch's padding is spread over its rows."""

from typing import Any

import numpy as np


def row_lengths(rows: int, length: int, share: float, shortest: int = 1) -> np.ndarray[Any, Any]:
    """The unpadded length of each row, the longest first. No seed changes them.

    As in a batch padded to its longest row, one row is full and the others differ. Where the share leaves too
    little for a full row, the share wins.
    """
    total = max(round((1 - share) * rows * length), rows * shortest)
    full = [length] if rows > 1 and total - length >= (rows - 1) * shortest else []
    rows, total = rows - len(full), total - sum(full)
    mean = total / rows
    spread = min(mean - shortest, length - mean)
    ramp = mean + spread * (1 - (2 * np.arange(rows) + 1) / rows)
    # Rounding the running sum keeps the total exact.
    others = np.diff(np.floor(np.cumsum(ramp) + 0.5), prepend=0)
    return np.array([*full, *sorted(others, reverse=True)], dtype=np.int64)
