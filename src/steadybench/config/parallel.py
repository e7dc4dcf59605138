"""The PyTorch backend's keys for a model that is split over several processes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from steadybench.config.backend import BackendConfig
from steadybench.result import Notice

if TYPE_CHECKING:
    from steadybench.config.experiment import Experiment


@dataclass(kw_only=True)
class ParallelOptions(BackendConfig):
    def resolve_with(self, experiment: "Experiment") -> Iterator[Notice]:
        yield from ()
