"""Runs a model that has no weights, on the `meta` device, to see what a call would cache and how much it would hold."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from steadybench.engines.pytorch import kv
from steadybench.engines.pytorch.base import because, placed
from steadybench.hf.models import internals
from steadybench.hf.tasks.inputs import Inputs
from steadybench.measure.meters import Unavailable

# glibc maps a larger block by itself, and gives it back when it is freed. The others share a heap that seldom shrinks,
# and whose holes make it 1.4 to 2.3 times the most that it holds at once.
_LARGEST_IN_HEAP, _HEAP_SLACK = 2**25, 1.8


def is_in_heap(size: int) -> bool:
    return size <= _LARGEST_IN_HEAP


class Trace(NamedTuple):
    """The peaks count the inputs and the cache too."""

    peak: int  # the most bytes of tensors that are alive at once
    resident_peak: int  # what they take of a host's memory, once a few calls have run
    cache: Any


class Allocations(TorchDispatchMode):
    """Code may ask for a value, to choose a mask or a rotary table. On `meta` it gets zero, and true from `all()`."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = self.heap_peak = self.mapped_peak = self._heap = self._mapped = 0

    @property
    def resident_peak(self) -> int:
        return self.mapped_peak + round(_HEAP_SLACK * self.heap_peak)

    def _change(self, size: int) -> None:
        if is_in_heap(abs(size)):
            self._heap += size
        else:
            self._mapped += size
        self.peak = max(self.peak, self._heap + self._mapped)
        self.heap_peak, self.mapped_peak = max(self.heap_peak, self._heap), max(self.mapped_peak, self._mapped)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return torch.zeros((), dtype=args[0].dtype, device="cpu").item()
        if func is torch.ops.aten.all.default and args[0].is_meta:
            return torch.ones((), dtype=torch.bool, device="cpu")
        output = func(*args, **kwargs or {})
        if func is torch.ops.aten.index.Tensor and isinstance(args[0], nn.Parameter) and args[0].ndim == 3:
            return output  # each token's copy of its experts, which only this way of running them makes
        given = _storages((args, kwargs))
        for key, storage in _storages(output).items():
            if key not in given:  # as it is for a view, and for work in place
                self._change(storage.nbytes())
                weakref.finalize(storage, self._change, -storage.nbytes())
        return output


def _storages(values: Any) -> dict[int, torch.UntypedStorage]:
    found = (leaf.untyped_storage() for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor))
    return {id(storage): storage for storage in found}


class _FusedAttention(TorchFunctionMode):
    """On `meta` it would be the plain formula, which holds every score. Real kernels hold the mask and the output."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.nn.functional.scaled_dot_product_attention:
            return func(*args, **kwargs or {})
        named = dict(zip(("query", "key", "value", "attn_mask"), args, strict=False)) | (kwargs or {})
        query, mask = named["query"], named.get("attn_mask")
        mask = mask if mask is None else mask.to(query.dtype)
        return query.new_empty(*query.shape[:-1], named["value"].shape[-1])


def trace(model: Any, dtype: torch.dtype, arrays: Inputs, copies: int = 1, **kwargs: Any) -> Trace:
    """One forward call of an outline, whose dtype it changes, on so many `copies` of a batch. Raises Unavailable."""
    given = placed({name: torch.from_numpy(array) for name, array in arrays.items()}, "meta", dtype)
    if model.config.is_encoder_decoder and "decoder_input_ids" not in given:
        given["decoder_input_ids"] = torch.zeros(len(next(iter(given.values()))), 1, dtype=torch.long, device="meta")
    if "attention_mask" in arrays and arrays["attention_mask"].all():
        del given["attention_mask"]  # a real call sees that nothing is padded, and builds no mask
    internals.batch_experts(model)
    model.to(dtype).eval()
    try:
        with torch.no_grad(), _FusedAttention(), Allocations() as seen:
            inputs = {name: tensor.new_empty(copies * len(tensor), *tensor.shape[1:]) for name, tensor in given.items()}
            output = model(**inputs | kwargs)
    except Exception as error:
        raise Unavailable(f"the model cannot be run without its weights ({because(error)})") from error
    return Trace(seen.peak, seen.resident_peak, kv.cache_in(output))
