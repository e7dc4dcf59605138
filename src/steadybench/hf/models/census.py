"""Counting what a loaded model holds."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

_WEIGHT_NAMES = ("qweight", "weight_packed", "weight")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _local(tensor: Any) -> Any:
    """This rank's part of a sharded tensor."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def is_quantized(weight: Any) -> bool:
    """Whether a weight is packed into integers, narrower than 16 bits, or a library's wrapper around such parts."""
    if not isinstance(weight, torch.Tensor) or nn.parameter.is_lazy(weight) or weight.is_complex():
        return False
    weight = _local(weight)
    return hasattr(weight, "__tensor_flatten__") or not weight.is_floating_point() or weight.element_size() < 2


def _own_weight(module: nn.Module) -> Any:
    """Not through `getattr`: an adapter answers with the weight of the layer that it wraps."""
    own = {**module._buffers, **module._parameters}
    return next((own[name] for name in _WEIGHT_NAMES if own.get(name) is not None), None)


def quantized_modules(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if is_quantized(_own_weight(module))]


def adapter_modules(model: nn.Module) -> list[nn.Module]:
    """peft's layers, and its encoders of virtual tokens. They are known by name, so that peft need not be imported."""
    layers = [
        module
        for module in model.modules()
        if any(cls.__name__ in ("BaseTunerLayer", "_BaseAdaptedAttention") for cls in type(module).__mro__)
    ]
    prompts = model._modules.get("prompt_encoder") if hasattr(model, "peft_config") else None
    return layers + list(prompts.children() if prompts else ())


def _sizes(model: nn.Module) -> Counter[str | None]:
    """The numbers in each class of module, with the quantized ones under None.

    Packed weights count as the numbers that they stand for, and tied ones once.
    """
    found: dict[int, tuple[str | None, int]] = {}
    for module in model.modules():
        own = dict(module.named_parameters(recurse=False))
        weight, shape = _own_weight(module), [getattr(module, name, 0) for name in ("in_features", "out_features")]
        if is_quantized(weight) and all(shape):
            found[id(weight)] = None, math.prod(shape)
            own = {name: parameter for name, parameter in own.items() if name == "bias"}  # the rest are scales
        for part in own.values():
            size = math.prod(getattr(part, "ds_shape", part.shape))  # ZeRO leaves an empty tensor in a weight's place
            found.setdefault(id(part), (None if is_quantized(part) else type(module).__name__, size))
    sizes: Counter[str | None] = Counter()
    for kind, size in found.values():
        sizes[kind] += size
    return sizes


def parameter_count(model: nn.Module) -> int:
    return _sizes(model).total()


def quantized_share(model: nn.Module) -> tuple[float, str | None]:
    """The share of the parameters that are quantized, and the class of module that holds most of the others."""
    sizes = _sizes(model)
    return sizes[None] / max(sizes.total(), 1), next((kind for kind, _ in sizes.most_common() if kind), None)


def float_dtypes(model: nn.Module) -> list[str]:
    """The dtypes of the unquantized weights, the one with the most numbers first."""
    counts: Counter[str] = Counter()
    for parameter in model.parameters():
        if parameter.is_floating_point() and not (is_quantized(parameter) or nn.parameter.is_lazy(parameter)):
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


def held_tensors(model: nn.Module) -> Iterator[torch.Tensor]:
    """Parameters, buffers and quantization state, where they hold memory."""
    for module in model.modules():
        for value in (*module.parameters(recurse=False), *module.buffers(recurse=False), *vars(module).values()):
            yield from (tensor for tensor in _tensors(value) if tensor.device.type != "meta" and tensor.numel())


def weight_bytes(model: nn.Module) -> int:
    return distinct_bytes(held_tensors(model))


def bytes_in(values: Iterable[Any]) -> int:
    """What this rank holds of the tensors among them."""
    found = (tensor for value in values for tensor in _tensors(value))
    parts = (tensor._values() if tensor.is_sparse else tensor for tensor in found)
    return distinct_bytes(part for part in parts if part.numel())


def distinct_bytes(tensors: Iterable[torch.Tensor]) -> int:
    """Memory that two tensors share counts once."""
    spans: set[tuple[str, int, int]] = set()
    for tensor in tensors:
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
