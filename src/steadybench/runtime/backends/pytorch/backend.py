"""Runs a transformers model in PyTorch."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from steadybench.config.pytorch import PyTorchConfig
from steadybench.runtime.backends.base import Backend
from steadybench.runtime.backends.pytorch.bnb import Bnb
from steadybench.runtime.backends.pytorch.deepspeed import DeepSpeed
from steadybench.runtime.backends.pytorch.dtype import Dtype
from steadybench.runtime.backends.pytorch.parallel import TensorParallel
from steadybench.runtime.backends.pytorch.step import Step
from steadybench.runtime.models import census

# The order in which options are applied.
STEPS: tuple[type[Step], ...] = (Dtype, Bnb, TensorParallel, DeepSpeed)


class PyTorchBackend(Backend):
    base: Any  # the transformers model itself
    model: Any  # what is called: `base`, or a step's wrapper around it

    @property
    def config(self) -> PyTorchConfig:
        config = self.session.experiment.backend
        assert isinstance(config, PyTorchConfig)
        return config

    def prepare(self) -> None:
        self.model_class = self.source.model_class(self.task.auto_class)
        self._steps = [step(self) for step in STEPS]
        self._loader: dict[str, Any] = {"device_map": {"": self.device}}
        for step in self._steps:
            step.prepare(self._loader)
        self.source.fetch()

    def load(self) -> None:
        self.model = self.base = self.source.instantiate(self.model_class, **self._loader)
        for step in self._steps:
            self.model = step.apply(self.model)

    def devices(self) -> list[torch.device]:
        return census.devices(self.base) or [self.device]

    def bind(self) -> Callable[..., Any]:
        device = self.devices()[0]
        inputs = {}
        for name, array in self.workload.inputs.items():
            tensor = torch.from_numpy(array)
            inputs[name] = tensor.to(device, self.base.dtype if tensor.is_floating_point() else None)
        function = self.model.generate if self.workload.method == "generate" else self.model
        return partial(function, **inputs | self.workload.kwargs)

    @contextmanager
    def calling(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            for step in self._steps:
                stack.enter_context(step.calling())
            yield

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            for step in self._steps:
                stack.enter_context(step.watching())
            yield

    def weight_bytes(self) -> int:
        return census.weight_bytes(self.model)

    def timings(self) -> dict[str, float]:
        return {name: seconds for step in self._steps for name, seconds in step.timings().items()}

    def effective(self) -> dict[str, Any]:
        effective = {
            "device": str(self.devices()[0]),
            "model_class": type(self.base).__name__,
            "attention": self.base.config._attn_implementation,
            "threads": torch.get_num_threads(),
            "inter_op_threads": torch.get_num_interop_threads(),
            "parameters": census.parameter_count(self.model),
            "quantized_modules": len(census.quantized_modules(self.model)),
            "adapter_modules": 0,
            "compiled_graphs": 0,
            "bettertransformer": False,
            "tf32": False,
        }
        if self.device.type == "cuda":
            effective |= {"device_name": torch.cuda.get_device_name(self.device), "cuda": torch.version.cuda}
        for step in self._steps:
            effective |= step.effective(self.model)
        return effective | {"output_dtype": self._output_dtype()}

    def _output_dtype(self) -> str | None:
        """From one more call, since generate returns only token numbers. It is neither timed nor compiled."""
        outputs: list[Any] = []
        one_token = {"max_new_tokens": 1, "min_new_tokens": 1} if self.workload.method == "generate" else {}
        with (
            self.base.register_forward_hook(lambda _, args, output: outputs.append(output)),
            torch.compiler.set_stance("force_eager"),
        ):
            outputs.append(self.bind()(**one_token))
        floats = [leaf for leaf in tree_leaves(outputs) if isinstance(leaf, torch.Tensor) and leaf.is_floating_point()]
        if floats and not floats[0].isfinite().all():
            self.session.warn(
                "not_finite",
                "The model's output holds NaN or infinity, so it is not usable as it ran, and its speed may not be "
                "typical. Try bfloat16 or float32.",
            )
        return census.dtype_name(floats[0].dtype) if floats else None
