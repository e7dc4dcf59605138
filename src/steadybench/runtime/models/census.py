"""Counting what a loaded model holds."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _local(tensor: Any) -> Any:
    """This rank's part of a sharded tensor."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def is_quantized(weight: Any) -> bool:
    """Whether a weight is packed into integers, narrower than 16 bits, or a library's wrapper around such parts."""
    if not isinstance(weight, torch.Tensor):
        return False
    weight = _local(weight)
    return hasattr(weight, "__tensor_flatten__") or not weight.is_floating_point() or weight.element_size() < 2


def quantized_modules(model: nn.Module) -> list[nn.Module]:
    names = ("weight", "qweight", "weight_packed")
    return [module for module in model.modules() if any(is_quantized(getattr(module, name, None)) for name in names)]


def parameter_count(model: nn.Module) -> int:
    """Packed weights count as the numbers that they stand for, and tied ones once."""
    total = 0
    for parameter in model.parameters():
        owner = getattr(parameter, "module", None)
        if hasattr(parameter, "quant_state") and owner is not None:
            total += owner.in_features * owner.out_features
        else:
            total += math.prod(parameter.shape)
    return total


def float_dtypes(model: nn.Module) -> list[str]:
    """The dtypes of the unquantized weights, the one with the most numbers first."""
    counts: Counter[str] = Counter()
    for parameter in model.parameters():
        if not is_quantized(parameter):
            counts[dtype_name(parameter.dtype)] += parameter.numel()
    return [name for name, _ in counts.most_common()]


def _tensors(value: Any, depth: int = 0) -> Iterator[torch.Tensor]:
    """The plain tensors behind a value, through wrapper tensors and bitsandbytes' state objects."""
    if isinstance(value, torch.Tensor):
        value = _local(value)
        if hasattr(value, "__tensor_flatten__"):
            for name in value.__tensor_flatten__()[0]:
                yield from _tensors(getattr(value, name), depth)
            return
        yield value
    elif not type(value).__module__.startswith("bitsandbytes") or isinstance(value, nn.Module):
        return
    if depth < 3:
        for part in getattr(value, "__dict__", {}).values():
            yield from _tensors(part, depth + 1)


def weight_bytes(model: nn.Module) -> int:
    """Parameters, buffers and quantization state. Memory that two tensors share counts once."""
    spans: set[tuple[str, int, int]] = set()
    for module in model.modules():
        for value in (*module.parameters(recurse=False), *module.buffers(recurse=False), *vars(module).values()):
            for tensor in _tensors(value):
                if tensor.device.type != "meta" and tensor.numel():
                    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
                    start = tensor.data_ptr()
                    spans.add((str(tensor.device), start, start + (last + 1) * tensor.element_size()))
    total, device, reached = 0, "", 0
    for where, start, end in sorted(spans):
        if where != device:
            device, reached = where, 0
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total


def devices(model: nn.Module) -> list[torch.device]:
    return list(dict.fromkeys(tensor.device for tensor in model.parameters() if tensor.device.type != "meta"))
