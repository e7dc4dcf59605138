"""What a scenario needs of a backend."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from steadybench.hf.models.source import Source
from steadybench.hf.tasks.inputs import Inputs
from steadybench.hf.tasks.registry import Task
from steadybench.measure.memory import MemoryPass
from steadybench.measure.session import Session


@dataclass
class Workload:
    """The call to make, in terms that belong to no backend."""

    method: str
    inputs: Inputs
    kwargs: dict[str, Any]


class Engine(ABC):
    def __init__(self, session: Session, source: Source, task: Task, workload: Workload, device: torch.device):
        self.session = session
        self.source = source
        self.task = task
        self.workload = workload
        self.device = device

    @abstractmethod
    def prepare(self) -> None:
        """Refuse what cannot work, then download and import. None of it counts as load time."""

    @abstractmethod
    def load(self) -> None:
        """Make the model ready to call. This is the load time."""

    @abstractmethod
    def bind(self) -> Callable[..., Any]:
        """The workload's call with its inputs on the device. Keyword arguments replace the workload's."""

    @abstractmethod
    def predict(self, inputs: Inputs) -> dict[str, np.ndarray]:
        """One untimed forward call on other inputs. Its float outputs by name, such as `logits`, in float32."""

    @abstractmethod
    def effective(self) -> dict[str, Any]:
        """What the model really is, read from it after the last call."""

    @abstractmethod
    def weight_bytes(self) -> int: ...

    def devices(self) -> list[torch.device]:
        """Every device that holds a part of the model, the one with the inputs first."""
        return [self.device]

    def calling(self) -> AbstractContextManager[Any]:
        """Held around all calls, outside the timed region."""
        return nullcontext()

    def watching(self) -> AbstractContextManager[Any]:
        """Held around the timed calls alone, to notice what would make their times untrue."""
        return nullcontext()

    def measure_memory(self, probe: MemoryPass, call: Callable[[], Any]) -> None:
        """Run the memory pass. A backend with an allocator of its own has to let the probe see through it."""
        probe.run(call)

    def own_profile(self, trace: Path) -> list[dict[str, Any]] | None:
        """For a backend that PyTorch's profiler cannot see into: profile one call, and leave its trace at `trace`.

        Each operator type gives its `name`, `calls` and `seconds`.
        """
        return None

    def timings(self) -> dict[str, float]:
        """One-off times of the backend's own, in seconds, by metric name."""
        return {}
