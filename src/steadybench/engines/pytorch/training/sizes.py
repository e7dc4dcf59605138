"""For `bench plan`: one step of a model that has no weights, on the `meta` device, to see what it would hold."""

import math
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from steadybench.config.training import TrainingConfig
from steadybench.engines.pytorch.activations import Allocations
from steadybench.engines.pytorch.base import because, placed
from steadybench.engines.pytorch.compile import repeated_blocks
from steadybench.engines.pytorch.training import checkpointing, optimizers, zero
from steadybench.engines.pytorch.training.strategies import trainable
from steadybench.engines.pytorch.training.trainer import SavedTensors
from steadybench.hf.models import internals
from steadybench.hf.tasks.inputs import Inputs
from steadybench.measure.meters import Unavailable

_ATTENTION = functional.scaled_dot_product_attention
_PRODUCTS = (functional.linear, functional.conv1d, functional.conv2d, torch.matmul, torch.bmm, torch.addmm, _ATTENTION)
_SMALLEST_IN_8_BITS, _BLOCK = 4096, 256  # bitsandbytes' numbers in a tensor, and for each scale


class Step(NamedTuple):
    """The bytes of one rank."""

    weights: int
    gradients: int
    optimizer: int
    activations: int  # that the forward pass keeps
    working: int  # the most that a step holds beyond the weights and the optimizer's state
    unknown: str = ""  # why the activations are; they are then left out


class _KeepsNoScores(torch.autograd.Function):
    """A fused kernel of attention."""

    @staticmethod
    def forward(ctx: Any, query: Any, key: Any, value: Any, mask: Any) -> Any:
        output = query.new_empty(*query.shape[:-2], query.shape[-2], value.shape[-1])
        ctx.save_for_backward(query, key, value, output, mask)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return *map(torch.empty_like, ctx.saved_tensors[:3]), None


class _Kernels(TorchFunctionMode):
    """`meta` has neither autocast nor fused attention. A CPU has the latter only without dropout."""

    def __init__(self, autocast: torch.dtype | None, device: str) -> None:
        super().__init__()
        self._autocast, self._device = autocast, device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._autocast and func in _PRODUCTS:
            args, kwargs = placed((args, kwargs), None, self._autocast)
        if func is _ATTENTION:
            named = dict(zip(("query", "key", "value", "attn_mask", "dropout_p"), args, strict=False)) | kwargs
            if self._device != "cpu" or not named.get("dropout_p"):
                query, mask = named["query"], named.get("attn_mask")
                return _KeepsNoScores.apply(
                    query, named["key"], named["value"], mask if mask is None else mask.to(query)
                )
        return func(*args, **kwargs)


def _bytes(tensors: Any) -> int:
    return sum(tensor.nbytes for tensor in tensors if isinstance(tensor, torch.Tensor))


def _state_in_8_bits(scenario: TrainingConfig, weights: list[torch.nn.Parameter]) -> int:
    if not scenario.optimizer_class.endswith(("Adam8bit", "AdamW8bit", "Lion8bit")):
        raise Unavailable(f"there is no estimate for scenario.optimizer={scenario.optimizer}")
    sizes, states = (weight.numel() for weight in weights), 1 if "Lion" in scenario.optimizer_class else 2
    return states * sum(n + 4 * math.ceil(n / _BLOCK) if n >= _SMALLEST_IN_8_BITS else 4 * n for n in sizes)


def _optimizer(scenario: TrainingConfig, weights: list[torch.nn.Parameter], device: str) -> tuple[Any, int]:
    """One whose update takes the temporary memory of the real one, if that takes any, and the bytes of its state."""
    kind = optimizers.kind_of(scenario, device)
    if scenario.optimizer_class.startswith("bitsandbytes."):
        return None, _state_in_8_bits(scenario, weights)
    arguments = scenario.optimizer_arguments
    is_fused = arguments.pop("fused", False)
    optimizer = kind(weights, **arguments)
    for group in optimizer.param_groups:
        if group.get("foreach", False) is None and device == "cuda" and scenario.optimizer != "adafactor":
            group["foreach"] = True
    for weight in weights:
        weight.grad = torch.empty_like(weight)
    with Allocations():
        optimizer.step()
    optimizer.zero_grad()
    state = _bytes(value for state in optimizer.state.values() for value in state.values())
    return None if is_fused else optimizer, state


class Rehearsal:
    """Of one process. `model` is an outline with its adapters, and `weights` are the bytes of the real one's."""

    def __init__(self, model: Any, weights: int, scenario: TrainingConfig, autocast: Any, device: str) -> None:
        self._model, self._weights, self._scenario, self._device = model.train(), weights, scenario, device
        self._base = model.get_base_model() if hasattr(model, "peft_config") else model
        self._kernels = partial(_Kernels, autocast, device)
        internals.batch_experts(self._base)
        if scenario.gradient_checkpointing:  # no mode reaches a backward pass by itself
            checkpointing.enable(self._base, context_fn=lambda: (nullcontext(), self._kernels()))
        self._optimizer, self._state = _optimizer(scenario, trainable(model), device)

    def step(self, arrays: Inputs, **kwargs: Any) -> Step:
        """Without labels, the logits stand in for the loss."""
        inputs = placed(tree_map_only(np.ndarray, torch.from_numpy, arrays), "meta", self._base.dtype)
        if "attention_mask" in arrays and arrays["attention_mask"].all():
            del inputs["attention_mask"]  # a real call sees that nothing is padded, and builds no mask
        trained, saved = trainable(self._model), SavedTensors()
        known = Step(self._weights, _bytes(trained), self._state, 0, _bytes(trained))
        try:
            with torch.enable_grad(), Allocations() as seen:
                for weight in trained if self._scenario.gradient_accumulation_steps > 1 else ():
                    weight.grad = torch.empty_like(weight)
                with saved, self._kernels():
                    loss = self._model(**inputs | kwargs)[0].mean()
                activations = saved.held()
                loss.backward()
                if self._optimizer:
                    self._optimizer.step()
        except Exception as error:
            return known._replace(unknown=f"the model cannot be run without its weights ({because(error)})")
        working = seen.resident_peak if self._device == "cpu" else seen.peak
        return known._replace(activations=activations, working=max(working, known.working))


def shared(step: Step, model: Any, scenario: TrainingConfig, ranks: int) -> Step:
    """From one process to one of so many ranks."""
    weights, gradients, state, activations, working, unknown = step
    if not scenario.shards:  # DDP reduces copies of the gradients
        return step._replace(
            working=working + gradients * (not scenario.strategy_kwargs.get("gradient_as_bucket_view"))
        )
    if any(key.startswith("offload") for key in scenario.strategy_kwargs):
        raise Unavailable("DeepSpeed decides what it offloads")
    blocks = [_bytes(block.parameters()) for block in repeated_blocks(model)]
    gathered = weights - sum(blocks) + 2 * max(blocks, default=0)  # what lies outside the blocks, and two of those
    own = gradients if scenario.strategy == "zero1" else gradients // ranks
    working = max(working - gradients, activations) + own
    if scenario.strategy == "fsdp":
        return Step(weights // ranks, own, state // ranks, activations, working + 2 * gathered, unknown)
    count = sum(weight.numel() for weight in trainable(model))
    width, master = gradients // count, 4 * count // ranks
    # Its update works on one flat part in float32, with that part's gradient and two temporary copies.
    working = max(working, 3 * master) + width * min(count, zero.BUCKET)
    state = state * 4 // width // ranks + master
    if scenario.strategy == "zero3":  # which starts from the whole model
        weights, working = weights // ranks, max(working + gathered, weights - state)
    return Step(weights, own, state, activations, working, unknown)
