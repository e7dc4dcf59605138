"""Counts the arithmetic of the operators that run, and the weights that they read."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from steadybench.engines.pytorch.efficiency import formulas

# These read as much of their first argument as they return.
_LOOKUPS = ("aten::embedding", "aten::index", "aten::index_select", "aten::gather")


@dataclass
class Tally:
    flops: Counter[str] = field(default_factory=Counter)  # by the dtype that the kernels multiply in
    read: list[torch.Tensor] = field(default_factory=list)  # parts of the weights


class _Kind(NamedTuple):
    name: str
    formula: Any
    hides_work: bool


@cache
def _kind(operator: Any) -> _Kind | None:
    """None for a view, which neither computes nor reads."""
    if operator.is_view:
        return None
    formula = formulas.formula(operator)
    return _Kind(operator._schema.name, formula, not formula and formulas.hides_work(operator))


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class WorkCounter(TorchDispatchMode):
    """Nothing that goes wrong in counting stops the call, since other ranks may be waiting inside it."""

    def __init__(self, weights: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self._weights = {_storage(weight) for weight in weights}
        self.tally = Tally()
        self.obstacle: str | None = None  # why the count is incomplete

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # a sharded or quantized tensor turns it into plain operators, which come here
        kwargs = kwargs or {}
        if torch.is_inference_mode_enabled():  # where linear, matmul and the like arrive whole
            with self:
                if (output := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return output
        output = func(*args, **kwargs)
        try:
            if kind := _kind(func):
                self._count(kind, output, args, kwargs)
        except Exception as error:
            self.obstacle = f"the operator {func} could not be counted ({type(error).__name__})"
        return output

    def _count(self, kind: _Kind, output: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if kind.hides_work:
            self.obstacle = f"the work in the operator {kind.name} is not known"
        if kind.formula:
            self.tally.flops[formulas.dtype(kind.name, args)] += kind.formula(output, args, kwargs)
        for position, value in enumerate((*args, *kwargs.values())):
            for tensor in value if isinstance(value, list) else (value,):
                if not (isinstance(tensor, torch.Tensor) and not tensor.is_nested and tensor.numel()):
                    continue
                if _storage(tensor) not in self._weights:
                    continue
                if position == 0 and kind.name in _LOOKUPS:
                    self.tally.read.append(tensor.as_strided([min(output.numel(), tensor.numel())], [1]))
                elif position == 1 and kind.name in formulas.GROUPED:  # an expert that got no token is not read
                    ends = [0, *(args[2] if len(args) > 2 else kwargs["offs"]).tolist()]
                    self.tally.read += [part for i, part in enumerate(tensor) if ends[i + 1] > ends[i]]
                else:
                    self.tally.read.append(tensor)
