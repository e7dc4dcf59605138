"""The arithmetic in one operator. A multiplication and its addition are two operations."""

import math
import re
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

Formula = Callable[..., int]  # takes the operator's output, and then its arguments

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


GROUPED = ("aten::_grouped_mm", "transformers::grouped_mm_fallback")
_OWN: dict[str, Formula] = {
    **dict.fromkeys(GROUPED, _rows_by_weight),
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


def formula(operator: Any) -> Callable[[Any, Any, Any], int] | None:
    """It takes the output, the arguments and the keyword arguments."""
    if own := _OWN.get(operator._schema.name):
        return lambda output, args, kwargs: own(output, *args)
    if known := flop_registry.get(operator.overloadpacket):
        return lambda output, args, kwargs: int(known(*args, **kwargs, out_val=output))
    return None


def dtype(name: str, args: Any) -> str:
    """What an operator's kernel multiplies in. Most take that of the activations, which follow any bias."""
    activations = args[1] if name in ("aten::addmm", "aten::baddbmm") else args[0]
    on_cpu = activations.device.type == "cpu"
    if name.startswith("bitsandbytes::int8_"):
        has_kernel = activations.is_cuda or (on_cpu and torch.backends.cpu.get_cpu_capability() == "AVX512")
        return "int8" if has_kernel else "float32"
    return (on_cpu and _ON_A_CPU.get(name)) or str(activations.dtype).removeprefix("torch.")


def hides_work(operator: Any) -> bool:
    """For an operator with no formula: whether leaving it out could make the count wrong."""
    namespace, _, name = operator._schema.name.partition("::")
    return bool(_LOOKS_HEAVY.search(name)) or not (namespace in _PLAIN_NAMESPACES or "quant" in name)
