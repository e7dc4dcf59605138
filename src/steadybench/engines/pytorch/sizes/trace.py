"""Runs a model's outline once, to see what it puts into its cache. No number is computed, only shapes."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from steadybench.engines.pytorch.sizes import kv
from steadybench.engines.pytorch.sizes.unknown import Unknown, because
from steadybench.hf.tasks.inputs import Inputs


class _NoValues(TorchDispatchMode):
    """A tensor on `meta` has no values. Code that asks for one, to choose a mask or a rotary table, gets zero."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return torch.zeros((), dtype=args[0].dtype, device="cpu").item()
        return func(*args, **kwargs or {})


def cache_layers(model: Any, dtype: torch.dtype, arrays: Inputs) -> list[kv.Layer]:
    """It changes the outline's dtype. Raises Unknown."""
    inputs = {
        name: torch.from_numpy(array).to("meta", dtype if array.dtype.kind == "f" else None)
        for name, array in arrays.items()
    }
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = torch.zeros(1, 1, dtype=torch.long, device="meta")
    for module in model.modules():
        if hasattr(getattr(module, "config", None), "_experts_implementation"):
            module.config._experts_implementation_internal = "batched_mm"  # the others' shapes follow the routing
    try:
        with torch.no_grad(), _NoValues():
            output = model.to(dtype).eval()(**inputs, use_cache=True)
    except Exception as error:
        raise Unknown(f"the model cannot be run without its weights ({because(error)})") from error
    return kv.layers(kv.cache_in(output))
