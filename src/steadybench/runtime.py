"""`steadybench.runtime.backends.base`, the path from which plug-in backends of the first release import.

New ones subclass `steadybench.Engine`.
"""

import sys
from abc import ABCMeta, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from steadybench.engines.pytorch.base import TorchEngine
from steadybench.engines.pytorch.generation import Generation
from steadybench.measure.engine import Operator, Tokens, Workload
from steadybench.measure.meters import Absent, Meter
from steadybench.measure.session import Session

__all__ = ["Backend", "Workload"]
__path__: list[str] = []
backends = base = sys.modules[f"{__name__}.backends"] = sys.modules[f"{__name__}.backends.base"] = sys.modules[__name__]


class _FiveArguments(ABCMeta):
    def __call__(cls, session: Session, subject: Any, workload: Workload) -> Any:
        engine = super().__call__(session, subject.source, subject.task, workload, torch.device(session.device))
        engine.subject = subject
        return engine


class Backend(TorchEngine, metaclass=_FiveArguments):
    # Plain attributes, which a plug-in may replace.
    device: Any = None

    def __init__(self, session: Session, source: Any, task: Any, workload: Workload, device: torch.device) -> None:
        self.session, self.source, self.task, self.workload, self.device = session, source, task, workload, device

    @abstractmethod
    def bind(self) -> Callable[..., Any]: ...

    def forward(self) -> Callable[[], Any]:
        return self.bind()

    def generate(self, mark: Callable[[], None]) -> Callable[[], Any]:
        self._generation = Generation(self.bind(), mark, self.workload, self.source.config)
        return self._generation

    def count(self, output: Any) -> Tokens:
        return self._generation.count(output)

    def call_meters(self) -> list[Meter]:
        if hasattr(self, "measure_memory"):
            return [Absent("memory.working", "the backend's `measure_memory` is not called; it needs `call_meters`")]
        return super().call_meters()

    def own_profile(self, trace: Path) -> list[Operator] | None:
        return None

    def profile(self, call: Callable[[], Any], trace: Path) -> list[Operator]:
        return self.own_profile(trace) or super().profile(call, trace)
