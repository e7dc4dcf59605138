"""The work in a scenario's call, from one more call that is neither timed nor compiled."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from statistics import mean
from typing import Any

import torch

from steadybench.engines.pytorch.efficiency.counter import Tally, WorkCounter
from steadybench.engines.pytorch.sizes import kv
from steadybench.engines.pytorch.sizes.unknown import Unknown
from steadybench.hf.models import census

_WORTH_A_PROBE = 0.01  # of the operations; the rotary table alone puts a few into float32


class _SeenEnough(Exception):
    pass


class _TwoTokens:
    """A stopping rule that parts prefill from decoding as the clock does. Fewer tokens would change a static cache."""

    def __init__(self, counter: WorkCounter) -> None:
        self._counter = counter
        self.tallies: list[Tally] = []

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> bool:
        self.tallies.append(self._counter.tally)
        self._counter.tally = Tally()
        if len(self.tallies) == 2:
            raise _SeenEnough
        return False


def _require_products(layer: torch.nn.Module, counter: WorkCounter, hooks: ExitStack) -> None:
    """A quantized layer may call a kernel that PyTorch's dispatcher never sees."""
    before = [0]

    def enter(*_: Any) -> None:
        before[0] = counter.tally.flops.total()

    def leave(_: Any, args: Any, output: Any) -> None:
        if counter.tally.flops.total() == before[0] and getattr(output, "numel", lambda: 1)():
            counter.obstacle = f"{type(layer).__name__} computes in a kernel of its own, which cannot be looked into"

    hooks.enter_context(layer.register_forward_pre_hook(enter))
    hooks.enter_context(layer.register_forward_hook(leave))


def _mean_cache_bytes(cache: Any, steps: int) -> int:
    """What the mean decoding step reads, from the cache as the first one left it."""
    if not (layers := kv.layers(cache)):
        raise Unknown("generate ran without a cache, so each step computes the whole sequence again")
    return sum(
        round(mean(layer.bytes_at(layer.tokens + (0 if layer.cross else step)) for step in range(steps)))
        for layer in layers
    )


def count(model: Any, call: Callable[..., Any], new_tokens: int | None) -> tuple[Any, str | None]:
    """The record of the work, and why decoding is missing from it, if it is. `new_tokens` is None for forward."""
    counter = WorkCounter(census.held_tensors(model))
    marks, caches = _TwoTokens(counter), [None]

    def keep_cache(_: Any, args: Any, output: Any) -> None:
        if (cache := kv.cache_in(output)) is not None:
            caches[0] = cache

    with ExitStack() as hooks:
        for layer in census.quantized_modules(model):
            if not isinstance(layer, torch.nn.Embedding):
                _require_products(layer, counter, hooks)
        for module in model.modules() if new_tokens else ():
            if hasattr(module, "can_generate"):  # a transformers model, which the user's module need not import
                hooks.enter_context(module.register_forward_hook(keep_cache))
        with torch.compiler.set_stance("force_eager"), suppress(_SeenEnough), counter:
            call(**{"stopping_criteria": [marks]} if new_tokens else {})
    tallies = (
        dict(zip(("prefill", "decode"), marks.tallies, strict=False)) if new_tokens else {"forward": counter.tally}
    )
    if counter.obstacle or not tallies or not all(tally.flops for tally in tallies.values()):
        raise Unknown(counter.obstacle or "the call runs no matrix product that PyTorch can see")
    phases = {
        name: {"flops": tally.flops.total(), "weight_bytes": census.distinct_bytes(tally.read), "cache_bytes": 0}
        for name, tally in tallies.items()
    }
    first = next(iter(tallies.values())).flops
    parts = {dtype: flops / first.total() for dtype, flops in first.most_common()}
    work = {"phases": phases, "dtypes": {dtype: part for dtype, part in parts.items() if part >= _WORTH_A_PROBE}}
    if not new_tokens or "decode" not in phases:
        return work, "one new token takes no decoding step" if new_tokens else None
    try:
        phases["decode"]["cache_bytes"] = _mean_cache_bytes(caches[0], new_tokens - 1)
    except Unknown as reason:
        del phases["decode"]
        return work, str(reason)
    return work, None
