"""Looking into what a call returns, whichever library made its arrays."""

import hashlib
import math
import random
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from steadybench.measure.scenario import TimedScenario

_SAMPLE_VALUES = 256


def arrays_in(output: Any) -> Iterator[Any]:
    """NumPy's arrays and PyTorch's tensors, and any that act like them."""
    if hasattr(output, "reshape") and hasattr(output, "tolist"):
        yield output
    elif isinstance(output, list | tuple):
        for part in output:
            yield from arrays_in(part)
    elif isinstance(output, Mapping):
        yield from arrays_in(list(output.values()))
    elif is_dataclass(output):
        yield from arrays_in([getattr(output, item.name) for item in fields(output)])


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def sample(scenario: TimedScenario) -> dict[str, Any] | None:
    """Enough of one call's main output to tell whether another process computes the same."""
    engine = scenario.engine
    arrays = list(arrays_in(scenario.output()))
    if not arrays:
        return None
    output = next((array for array in arrays if array.ndim), arrays[0])  # a loss may come first
    flat, is_float = output.reshape(-1), "float" in str(output.dtype)
    if is_float and len(flat) > _SAMPLE_VALUES:
        flat = flat[random.Random(0).sample(range(len(flat)), _SAMPLE_VALUES)]
    values = flat.tolist()
    return {
        "inputs": _digest(b"".join(array.tobytes() for array in arrays_in(sorted(engine.workload.inputs.items())))),
        "shape": list(output.shape),
        "digest": _digest(repr(values).encode()),
        "values": [value if math.isfinite(value) else None for value in values] if is_float else [],
    }
