"""Counts the arithmetic of the operators that run, and the weights that they read.

A multiplication and its addition are two operations.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from steadybench.hf.models.census import dtype_name

# These read as much of their first argument as they return.
_LOOKUPS = ("aten::embedding", "aten::index", "aten::index_select", "aten::gather")
_PLAIN_NAMESPACES = ("aten", "prim", "prims", "profiler", "c10d", "_c10d_functional", "_dtensor", "deepspeed")
_LOOKS_HEAVY = re.compile(r"mm(_|$)|matmul|gem[mv]|(?<!bi)(?<!tri)(?<!sample_)linear|conv(?!ert)|attention|rnn|lstm")


def _rows_by_weight(output: Any, rows: Any, *others: Any) -> int:
    """Any product whose first argument holds the activations, however the weight is packed."""
    result = output[0] if isinstance(output, tuple) else output
    return int(2 * result.numel() * rows.shape[-1])


def _attention(output: Any, query: Any, key: Any, value: Any, *others: Any) -> int:
    """Every query against every key, masked or not, as is usual for MFU."""
    return int(2 * math.prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1]))


def _fused_encoder_layer(output: Any, rows: Any, width: int, *others: Any) -> int:
    """BetterTransformer's layer. Its rows have lost their padding."""
    lengths = rows._nested_tensor_size()[:, 0].tolist() if rows.is_nested else [rows.shape[1]] * rows.shape[0]
    weights = sum(part.numel() for part in others if getattr(part, "ndim", 0) == 2 and part.is_floating_point())
    return sum(2 * length * weights + 4 * length**2 * width for length in lengths)


_GROUPED = ("aten::_grouped_mm", "transformers::grouped_mm_fallback")
_OWN: dict[str, Callable[..., int]] = {  # each takes the operator's output, and then its arguments
    **dict.fromkeys(_GROUPED, _rows_by_weight),
    **{
        f"aten::{name}": _rows_by_weight
        for name in (
            *("mv", "dot", "_int_mm", "_weight_int8pack_mm", "_weight_int4pack_mm", "_weight_int4pack_mm_for_cpu"),
        )
    },
    **{
        f"bitsandbytes::{name}": _rows_by_weight
        for name in ("gemm_4bit", "gemv_4bit", "int8_linear_matmul", "int8_scaled_mm", "int8_mixed_scaled_mm")
    },
    **{
        f"aten::_scaled_dot_product_{name}": _attention
        for name in (
            *("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention"),
            *("fused_attention_overrideable", "attention_math_for_mps"),
        )
    },
    "aten::_transformer_encoder_layer_fwd": _fused_encoder_layer,
}
# These convert whatever they are given. The first is called only where the processor has AVX-512 BF16.
_ON_A_CPU = {
    "bitsandbytes::gemv_4bit": "bfloat16",
    "aten::_weight_int8pack_mm": "float32",
    "aten::_weight_int4pack_mm_for_cpu": "float32",
}


def _dtype(name: str, args: Any) -> str:
    """What an operator's kernel multiplies in. Most take that of the activations, which follow any bias."""
    activations = args[1] if name in ("aten::addmm", "aten::baddbmm") else args[0]
    on_cpu = activations.device.type == "cpu"
    if name.startswith("bitsandbytes::int8_"):
        has_kernel = activations.is_cuda or (on_cpu and torch.backends.cpu.get_cpu_capability() == "AVX512")
        return "int8" if has_kernel else "float32"
    return (on_cpu and _ON_A_CPU.get(name)) or dtype_name(activations.dtype)


def _hides_work(full_name: str) -> bool:
    """For an operator with no formula: whether leaving it out could make the count wrong."""
    namespace, _, name = full_name.partition("::")
    return bool(_LOOKS_HEAVY.search(name)) or not (namespace in _PLAIN_NAMESPACES or "quant" in name)


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


@dataclass
class Tally:
    flops: Counter[str] = field(default_factory=Counter)  # by the dtype that the kernels multiply in
    read: list[torch.Tensor] = field(default_factory=list)  # parts of the weights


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
            if not func.is_view:  # which neither computes nor reads
                self._count(func, output, args, kwargs)
        except Exception as error:
            self.obstacle = f"the operator {func} could not be counted ({type(error).__name__})"
        return output

    def _count(self, operator: Any, output: Any, args: Any, kwargs: dict[str, Any]) -> None:
        name = operator._schema.name
        if own := _OWN.get(name):
            self.tally.flops[_dtype(name, args)] += own(output, *args)
        elif known := flop_registry.get(operator.overloadpacket):
            self.tally.flops[_dtype(name, args)] += int(known(*args, **kwargs, out_val=output))
        elif _hides_work(name):
            self.obstacle = f"the work in the operator {name} is not known"
        for position, value in enumerate((*args, *kwargs.values())):
            for tensor in value if isinstance(value, list) else (value,):
                if not (isinstance(tensor, torch.Tensor) and not tensor.is_nested and tensor.numel()):
                    continue
                if _storage(tensor) not in self._weights:
                    continue
                if position == 0 and name in _LOOKUPS:
                    self.tally.read.append(tensor.as_strided([min(output.numel(), tensor.numel())], [1]))
                elif position == 1 and name in _GROUPED:  # an expert that got no token is not read
                    ends = [0, *(args[2] if len(args) > 2 else kwargs["offs"]).tolist()]
                    self.tally.read += [part for i, part in enumerate(tensor) if ends[i + 1] > ends[i]]
                else:
                    self.tally.read.append(tensor)
