"""Runs a transformers model in PyTorch."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from steadybench.config.pytorch import PyTorchConfig
from steadybench.core.errors import SteadybenchError, Unsupported
from steadybench.engines.pytorch.adapters import Adapters
from steadybench.engines.pytorch.attention import Attention
from steadybench.engines.pytorch.autocast import Autocast
from steadybench.engines.pytorch.bettertransformer import BetterTransformer
from steadybench.engines.pytorch.bnb import Bnb
from steadybench.engines.pytorch.cache import Cache
from steadybench.engines.pytorch.compile import Compile
from steadybench.engines.pytorch.deepspeed import DeepSpeed
from steadybench.engines.pytorch.device_map import DeviceMap
from steadybench.engines.pytorch.dtype import Dtype
from steadybench.engines.pytorch.eval_mode import EvalMode
from steadybench.engines.pytorch.low_memory import LowMemory
from steadybench.engines.pytorch.parallel import TensorParallel
from steadybench.engines.pytorch.parts import stepping
from steadybench.engines.pytorch.quant_method import QuantMethod
from steadybench.engines.pytorch.step import Step
from steadybench.engines.pytorch.tf32 import Tf32
from steadybench.hf.models import census
from steadybench.hf.tasks.inputs import Inputs
from steadybench.measure.engine import Engine

# The order in which options are applied.
STEPS: tuple[type[Step], ...] = (
    # How the model is loaded.
    Dtype,
    DeviceMap,
    LowMemory,
    Attention,
    Bnb,
    QuantMethod,
    TensorParallel,
    # What is done to the loaded model. Adapters wrap quantized layers, and the mode must reach theirs too.
    Cache,
    Adapters,
    EvalMode,
    BetterTransformer,
    DeepSpeed,
    # How it is called. Compilation is last, so that it sees the final layers.
    Tf32,
    Autocast,
    Compile,
)


@contextmanager
def _held(contexts: Iterable[AbstractContextManager[Any]]) -> Iterator[None]:
    with ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context)
        yield


class PyTorchEngine(Engine):
    base: Any  # the transformers model itself
    model: Any  # what is called: `base`, or a step's wrapper around it

    @property
    def config(self) -> PyTorchConfig:
        config = self.session.experiment.backend
        assert isinstance(config, PyTorchConfig)
        return config

    @property
    def stepping(self) -> Any:
        return stepping(self.base, self.workload)

    def prepare(self) -> None:
        self.model_class = self.source.model_class(self.task.auto_class)
        self._steps = [step(self) for step in STEPS]
        self._loader: dict[str, Any] = {"device_map": {"": self.device}}
        for step in self._steps:
            try:
                step.prepare(self._loader)
            except (SteadybenchError, MemoryError, OSError):
                raise
            except Exception as error:
                cause = " ".join(str(error).split())[:600].rstrip(".") or type(error).__name__
                name = step.key or type(step).__name__
                raise Unsupported(f"{name} cannot be applied: {cause}. Correct it or remove it.") from error
        self.source.fetch()

    def load(self) -> None:
        with _held(step.loading() for step in self._steps):
            self.model = self.base = self.source.instantiate(self.model_class, **self._loader)
        for step in self._steps:
            self.model = step.apply(self.model)

    def devices(self) -> list[torch.device]:
        return census.devices(self.base) or [self.device]

    def bind(self) -> Callable[..., Any]:
        function = self.model.generate if self.workload.method == "generate" else self.model
        return self._bound(function, self.workload.inputs, self.workload.kwargs)

    def predict(self, inputs: Inputs) -> dict[str, np.ndarray]:
        outputs = self._bound(self.model, inputs, {})()
        return {
            name: value.float().cpu().numpy()
            for name, value in outputs.items()
            if isinstance(value, torch.Tensor) and value.is_floating_point()
        }

    def _bound(self, function: Callable[..., Any], arrays: Inputs, kwargs: dict[str, Any]) -> Callable[..., Any]:
        device = self.devices()[0]
        inputs = {}
        for name, array in arrays.items():
            tensor = torch.from_numpy(array)
            inputs[name] = tensor.to(device, self.base.dtype if tensor.is_floating_point() else None)
        call: Callable[..., Any] = partial(function, **inputs | kwargs)
        for step in self._steps:
            call = step.wrap(call)
        return call

    def calling(self) -> AbstractContextManager[Any]:
        return _held([torch.no_grad(), *(step.calling() for step in self._steps)])

    def watching(self) -> AbstractContextManager[Any]:
        return _held(step.watching() for step in self._steps)

    def weight_bytes(self) -> int:
        return census.weight_bytes(self.model)

    def timings(self) -> dict[str, float]:
        return {name: seconds for step in self._steps for name, seconds in step.timings().items()}

    def effective(self) -> dict[str, Any]:
        with _held(step.probing() for step in self._steps):
            output_dtype = self._output_dtype()
        effective: dict[str, Any] = {
            "device": str(self.devices()[0]),
            "model_class": type(self.base).__name__,
            "threads": torch.get_num_threads(),
            "inter_op_threads": torch.get_num_interop_threads(),
            "parameters": census.parameter_count(self.model),
            "random_weights": self.source.random_weights,
            "quantized_modules": len(census.quantized_modules(self.model)),
        }
        if self.device.type == "cuda":
            effective |= {"device_name": torch.cuda.get_device_name(self.device), "cuda": torch.version.cuda}
        for step in self._steps:
            effective |= step.effective(self.model)
        return effective | {"output_dtype": output_dtype}

    def _output_dtype(self) -> str | None:
        """From one more call, since generate returns only token numbers. It is neither timed nor compiled."""
        outputs: list[Any] = []
        one_token = {"max_new_tokens": 1, "min_new_tokens": 1} if self.workload.method == "generate" else {}

        def keep(_: Any, args: Any, output: Any) -> None:  # a copy, since Whisper then masks its logits in place
            outputs.extend(leaf.clone() for leaf in tree_leaves(output)[:1] if isinstance(leaf, torch.Tensor))

        with (
            self.stepping.register_forward_hook(keep),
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
