"""The PyTorch backend's keys."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from steadybench.config.parallel import ParallelOptions
from steadybench.config.quantization import BnbConfig
from steadybench.config.schema import option
from steadybench.config.values import dtype
from steadybench.result import Notice

if TYPE_CHECKING:
    from steadybench.config.experiment import Experiment


@dataclass(kw_only=True)
class PyTorchConfig(ParallelOptions):
    """Runs a transformers model in PyTorch."""

    implementation: ClassVar[str] = "steadybench.runtime.backends.pytorch.backend.PyTorchBackend"
    distribution: ClassVar[str] = "torch"

    _target_: str = "steadybench.config.pytorch.PyTorchConfig"
    name: str = "pytorch"

    torch_dtype: str | None = option(
        None,
        "`float32`, `float16`, `bfloat16` or `auto`. The library's default is `auto`: the checkpoint's dtype.",
        dtype("float32", "float16", "bfloat16", "auto"),
    )

    def resolve_with(self, experiment: "Experiment") -> Iterator[Notice]:
        if isinstance(experiment.quantization, BnbConfig):
            experiment.quantization.adopt_dtype(self.torch_dtype)
        yield from super().resolve_with(experiment)
