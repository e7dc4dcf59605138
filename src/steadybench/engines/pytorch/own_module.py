"""Runs the user's own `torch.nn.Module`."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from steadybench.core.errors import Unsupported
from steadybench.engines.pytorch.base import placed
from steadybench.engines.pytorch.compile import Compile
from steadybench.engines.pytorch.module import ModuleEngine, floats_in
from steadybench.engines.pytorch.precision import Autocast, Dtype, EvalMode, Tf32
from steadybench.engines.pytorch.quantized import TorchAo
from steadybench.engines.pytorch.training.trainer import Trainer
from steadybench.hf.data.splits import digest
from steadybench.hf.models import census
from steadybench.hf.scores import record
from steadybench.measure.own_code import OwnCode


def _tensors(inputs: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, torch.Tensor)]


def _tokens(inputs: Any) -> int:
    """A first input that is rows of whole numbers is taken for text."""
    first = next(iter(_tensors(inputs)), None)
    if first is None or first.ndim != 2 or first.dtype not in (torch.int32, torch.int64):
        return 0
    mask = inputs.get("attention_mask") if isinstance(inputs, dict) else None
    return int(mask.count_nonzero()) if mask is not None and mask.shape == first.shape else first.numel()


def _glimpse(module: torch.nn.Module, inputs: Any) -> str:
    """A few numbers of each tensor, which tell whether two builds are the same."""
    tensors = [*module.parameters(), *_tensors(inputs)]
    return repr([tensor.reshape(-1)[-4:].tolist() for tensor in tensors if not torch.nn.parameter.is_lazy(tensor)])


def _moved(module: torch.nn.Module, inputs: Any, device: torch.device, dtype: torch.dtype | None) -> Any:
    """Move the module, and give the inputs as it needs them. With no `dtype`, the module keeps its own."""
    module.to(device)
    if dtype:  # `to(dtype)` would make complex tensors real
        {torch.float32: module.float, torch.float16: module.half, torch.bfloat16: module.bfloat16}[dtype]()
    own = census.float_dtypes(module)
    return placed(inputs, device, dtype or (getattr(torch, own[0]) if own else None))


def _called(module: Any, inputs: Any, kwargs: dict[str, Any]) -> Callable[..., Any]:
    return partial(module, **inputs | kwargs) if isinstance(inputs, dict) else partial(module, *inputs, **kwargs)


class OwnModuleEngine(ModuleEngine):
    subject: OwnCode
    steps = (Dtype, TorchAo, EvalMode, Tf32, Autocast, Compile, Trainer)

    def prepare(self) -> None:
        self._factory = self.subject.find_factory()
        super().prepare()

    def _build(self) -> tuple[torch.nn.Module, Any]:
        match built := self._factory():
            case (torch.nn.Module() as module, torch.Tensor() as tensor):
                return module, (tensor,)
            case (torch.nn.Module() as module, tuple() | list() as inputs):
                return module, tuple(inputs)
            case (torch.nn.Module() as module, {} as inputs):
                return module, dict(inputs)
        parts = ", ".join(type(part).__name__ for part in (built if isinstance(built, tuple) else [built]))
        is_function = callable(built) and not isinstance(built, torch.nn.Module)
        raise Unsupported(
            f"{self.subject.spec.factory} returned ({parts}). It must return (module, inputs), where inputs is a "
            f"tensor, a tuple or a dict.{' To time a function, add backend=python.' * is_function}"
        )

    def _instantiate(self, **loader: Any) -> Any:
        module, inputs = self._build()
        if "drift" in self.session.experiment.scenario.changed():
            self._built = _glimpse(module, inputs)
        self._inputs = _moved(module, inputs, self.device, None if loader["dtype"] == "auto" else loader["dtype"])
        self.workload.shapes["batch_size"] = next((len(it) for it in _tensors(inputs)[:1] if it.ndim > 1), 1)
        self.workload.tokens = _tokens(inputs)
        return module

    def bind(self) -> Callable[..., Any]:
        return self._wrapped(_called(self.model, self._inputs, self.workload.kwargs))

    def _last_call(self) -> Any:
        return self.bind()()

    def drift(self) -> dict[str, Any]:
        """Against a second build from the same seed, in float32 on the CPU. Each row of the batch is an example."""
        self.session.reseed()
        plain, inputs = self._build()
        is_same, names = _glimpse(plain, inputs) == self._built, ["output_error"]
        with suppress(NotImplementedError):  # an exported module has no modes
            plain.eval()
        inputs = _moved(plain, inputs, torch.device("cpu"), torch.float32)
        content = digest(tensor.numpy(force=True).tobytes() for tensor in _tensors(inputs))
        about = {"kind": "drift", "data": "the factory's inputs", "digest": content}
        if not is_same:
            reason = "the factory builds other weights or inputs each time; seed its own random generators"
            return about | record.unavailable(names, 0, reason)
        outputs = (_called(plain, inputs, self.workload.kwargs)(), self._last_call())
        mains = [next((tensor for tensor in floats_in(output) if tensor.ndim), None) for output in outputs]
        if mains[0] is None or mains[1] is None:
            return about | record.unavailable(names, 0, "the module returns no tensor of floats")
        rows = math.gcd(mains[0].numel(), self.workload.shapes["batch_size"])
        theirs, ours = (main.cpu().double().reshape(rows, -1) for main in (mains[0], mains[1]))
        sums = zip((ours - theirs).square().sum(1).tolist(), theirs.square().sum(1).tolist(), strict=True)
        finite = [{"error": error, "size": size} for error, size in sums if math.isfinite(error)]
        return about | record.of(self.session, "drift", names, finite, rows - len(finite))
