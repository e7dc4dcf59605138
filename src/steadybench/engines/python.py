"""Times any callable. It imports no ML library."""

import os
from collections.abc import Callable
from typing import Any

from steadybench.core.errors import Unsupported
from steadybench.core.result import Rank
from steadybench.measure.engine import Engine
from steadybench.measure.own_code import OwnCode
from steadybench.system import gpus


class PythonEngine(Engine):
    subject: OwnCode
    shortest_call = 2e-4  # or millions of samples of a trivial function would fill the memory being measured

    def prepare(self) -> None:
        self._factory = self.subject.find_factory()

    def load(self) -> None:
        self._call: Callable[[], Any] = self._factory()
        if not callable(self._call):
            raise Unsupported(
                f"{self.subject.spec.factory} returned a {type(self._call).__name__}. Under backend=python it must "
                "return the function to time, which takes no arguments. For (module, inputs), use backend=pytorch."
            )

    def forward(self) -> Callable[[], Any]:
        return self._call

    def gpu_ids(self) -> list[str]:
        """Only `backend.device_ids` can tell that the function uses any."""
        return gpus.uuids(os.environ) if self.config.device_ids else []

    def add_work(self, record: Rank) -> None:
        """Nobody expects the FLOPs of a function, so their absence takes no note."""

    def effective(self) -> dict[str, Any]:
        """Its device, dtype and threads are its own affair, and cannot be seen from here."""
        return {"backend": "python"}
