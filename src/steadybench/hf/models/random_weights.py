"""A state dict of random weights, which transformers loads as it does a checkpoint's.

It reads one tensor at a time, and quantizes, shards or moves it before the next. So every option of the loader works
as it does with real weights, and a quantized model is never held in full precision.
"""

import copy
import math
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from steadybench.hf.models.noise import Noise, Undrawn
from steadybench.measure.session import Session

# The std of a matrix, from its name, its module and its shape.
Spread = Callable[[str, nn.Module, torch.Size], float]
_NEARLY_ZERO, _SMALL = 1e-3, 0.02


def steady_spread(name: str, module: nn.Module, shape: torch.Size) -> float:
    """1 ÷ √fan_in, with which a layer passes on the size of its input.

    A model's own std is chosen for training, where batch norm makes up for it. At inference it can overflow float16,
    or fade into denormals.
    """
    if isinstance(module, nn.modules.conv._ConvNd):
        return 1 / math.sqrt(shape[1:].numel())
    return 1 / math.sqrt(shape[0] if type(module).__name__ == "Conv1D" else shape[-1])


def _without_matrix(module: nn.Module, name: str, parameter: Any) -> nn.Parameter | None:
    if parameter is None or parameter.is_meta or not parameter.is_floating_point():
        return None
    is_matrix = sum(size > 1 for size in parameter.shape) > 1
    return nn.Parameter(parameter.to("meta"), parameter.requires_grad) if is_matrix else None


def _skeleton(model_class: Any, config: Any, seed: int) -> Any:
    """The model without its matrices. Its norms, biases and buffers are as its own initialisation makes them."""
    hook: Any = _without_matrix  # torch's types leave out that a hook may return a replacement
    with torch.random.fork_rng(devices=[]), register_module_parameter_registration_hook(hook):
        torch.default_generator.manual_seed(seed)
        return model_class(copy.deepcopy(config))


def random_state(
    session: Session, model_class: Any, config: Any, dtype: torch.dtype, spread: Spread | None = None
) -> dict[str, Any]:
    """With no `spread`, the weights are made to look trained: a vector that training starts at 0 is random too."""
    seed = session.experiment.backend.seed
    skeleton, noise = _skeleton(model_class, config, seed), Noise(seed)
    _warn_of_costs(session, skeleton)
    state: dict[str, Any] = {}
    for name, tensor in skeleton.state_dict(keep_vars=True).items():
        if name in skeleton.all_tied_weights_keys or not isinstance(tensor, torch.Tensor):
            continue
        if tensor.is_meta:
            module = skeleton.get_submodule(name.rpartition(".")[0])
            std = (spread or steady_spread)(name, module, tensor.shape)
            state[name] = Undrawn(noise, name, tensor.shape, std, dtype)
        elif spread is None and _is_idle(tensor):
            state[name] = Undrawn(noise, name, tensor.shape, _SMALL, tensor.dtype)
        else:
            state[name] = tensor.detach()
    return state


def _is_idle(tensor: torch.Tensor) -> bool:
    """A bias, gate or layer scale at about 0 would give zeros or denormals to all that follows it."""
    if not (isinstance(tensor, nn.Parameter) and tensor.is_floating_point() and tensor.numel()):
        return False
    return not _NEARLY_ZERO <= tensor.detach().abs().max().item() < math.inf


def _warn_of_costs(session: Session, skeleton: Any) -> None:
    """The work that depends on the weights' values."""
    parts = (f"{path} {type(module).__name__}" for path, module in skeleton.named_modules())
    if any(re.search(r"\bexperts\b|Experts\b|Mo[eE](?![a-z])", part) for part in parts):
        session.warn(
            "random_routing",
            "This model is a mixture of experts, and its weights decide which experts each token goes to. Random "
            "ones route otherwise than trained ones, so its speed may differ. Check it with the real weights.",
        )
    quantization = session.experiment.quantization
    if getattr(quantization, "load_in_8bit", False) and getattr(quantization, "llm_int8_threshold", 0):
        session.warn(
            "random_outliers",
            "LLM.int8 takes a slower path for activations above quantization.llm_int8_threshold. Trained weights give "
            "many and random ones few, so the real model may be slower. A threshold of 0 makes the two alike.",
        )
