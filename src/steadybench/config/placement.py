"""Reading `backend.device_map`."""

import re
from collections.abc import Mapping
from typing import Any

from steadybench.core.errors import Unsupported

STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")


def _place(value: Any, also: tuple[str, ...]) -> str:
    text = str(value).lower()
    if re.fullmatch(r"\d+", text):
        return f"cuda:{text}"
    if text not in also and not re.fullmatch(r"cpu|mps|cuda(:\d+)?", text):
        raise ValueError(f"{value} is no place for weights. Valid choices: {', '.join(also)}, cpu, cuda, cuda:N, mps.")
    return text


def device_map(value: Any) -> str | dict[str, str]:
    """A strategy, one device, or a map from module paths to devices. A bare number is a GPU."""
    if not isinstance(value, Mapping):
        return _place(value, STRATEGIES)
    if not value:
        raise ValueError("Name at least one module, or remove the key.")
    return {str(path): _place(place, ("disk",)) for path, place in value.items()}


def device_for(placement: str | dict[str, str], device: str | None) -> str | None:
    """The `backend.device` that goes with a device map: the one that was given, if the map agrees with it."""
    if placement in STRATEGIES:
        if device and device.startswith("cuda:"):
            raise Unsupported(
                f"backend.device_map={placement} spreads the model over every visible GPU, so backend.device={device} "
                "would not hold. Use backend.device=cuda, and choose the GPUs with backend.device_ids."
            )
        return device
    places = [placement] if isinstance(placement, str) else list(placement.values())
    computing = [place for place in places if place not in ("cpu", "disk")] or ["cpu"]
    agreeing = {*computing, *(place.partition(":")[0] for place in computing)}
    if device and device not in agreeing and not (device.startswith("cuda") and "cuda" in computing):
        raise Unsupported(
            f"backend.device_map computes on {computing[0]}, but backend.device is {device}. Remove one of them."
        )
    return device or computing[0]
