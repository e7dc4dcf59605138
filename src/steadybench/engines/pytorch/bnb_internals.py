"""The private parts of bitsandbytes that we touch. Import this before anything else imports that library.

On a CPU with AVX-512 BF16, importing it fetches a kernel from the hub and runs it, with no time limit. Here it is
imported with the `kernels` package hidden, so it starts with its own kernel, and `use_hub_kernel` is the only way to
the other.
"""

import importlib
import logging
import sys
from types import ModuleType
from typing import Any

from torch import nn

from steadybench.core import swap
from steadybench.hf.models.census import dtype_name

HUB_KERNEL = "kernels-community/quantization-bitsandbytes"
_LOG = logging.getLogger("bitsandbytes.backends.cpu.ops")  # it would advise installing the package

with swap.items(sys.modules, {"kernels": ModuleType("kernels")}), swap.items(vars(_LOG), {"disabled": True}):
    _library = importlib.import_module("bitsandbytes")
_cpu, _layers = _library.backends.cpu.ops, _library.nn


def use_hub_kernel(wanted: bool) -> None:
    """Chooses the kernel of repacked 4-bit weights. Other CPUs have no such choice."""
    if _cpu.has_avx512bf16():
        kernel = importlib.import_module("kernels").get_kernel(HUB_KERNEL, version=1) if wanted else None
        _cpu.gemm_4bit_forward_kernel = kernel and kernel.gemm_4bit_forward


def layers(model: nn.Module) -> list[Any]:
    return [part for part in model.modules() if isinstance(part, _layers.Linear4bit | _layers.Linear8bitLt)]


def spare_odd_sizes(model: nn.Module) -> None:
    """It repacks for such a CPU without looking at the sizes, and then fails."""
    for layer in layers(model):
        if isinstance(layer, _layers.Linear4bit) and (layer.out_features % 32 or layer.in_features % 64):
            layer.support_avx512bf16_for_cpu = False


def account(layer: Any) -> dict[str, Any]:
    """What a layer that has been called holds, and the dtype in which its kernel multiplied."""
    if isinstance(layer, _layers.Linear8bitLt):
        in_floats = layer.weight.device.type == "mps" or (layer.weight.device.type == "cpu" and not _cpu._has_avx512)
        compute = "float32" if in_floats else "int8"
        return {"quantization": "int8", "compute_dtype": compute, "llm_int8_threshold": layer.state.threshold}
    state = layer.weight.quant_state
    # With AVX-512 BF16 the first call rewrites the weight for a kernel that knows only bfloat16.
    compute = "bfloat16" if vars(state).get("packing_format_for_cpu") else dtype_name(layer.compute_dtype)
    return {"quantization": state.quant_type, "compute_dtype": compute, "double_quant": bool(state.nested)}
