"""Quantization with bitsandbytes."""

import importlib
import re
from typing import Any

import torch
import transformers
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers.quantizers.base import HfQuantizer

from steadybench.config.quantization import BnbConfig
from steadybench.core.errors import Unsupported, missing_package
from steadybench.engines.pytorch.outline import matching, outline
from steadybench.engines.pytorch.step import Step
from steadybench.hf.models.census import dtype_name


def _cast(tree: Any, dtype: torch.dtype) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, tree)


def _run_in_float32(module: nn.Module, outside: torch.dtype) -> None:
    """Its neighbours stay in their own dtype, so tensors are cast on the way in and on the way out."""
    module.register_forward_pre_hook(lambda _, args, kwargs: _cast((args, kwargs), torch.float32), with_kwargs=True)
    module.register_forward_hook(lambda _, args, output: _cast(output, outside) if tree_leaves(output) else output)


def _is_repacked(layer: Any) -> bool:
    """On a CPU with AVX-512 BF16 the first call rewrites a 4-bit weight for a kernel that computes in bfloat16."""
    return bool(getattr(layer.weight.quant_state, "packing_format_for_cpu", False))


class Bnb(Step):
    key = "quantization"
    _in_float32: tuple[str, ...] = ()

    def prepare(self, loader: dict[str, Any]) -> None:
        spec = self.session.experiment.quantization
        if not isinstance(spec, BnbConfig):
            return
        if getattr(self.engine.source.config, "quantization_config", None):
            raise Unsupported(
                f"The checkpoint is quantized already, so quantization={spec.name} would be ignored. "
                "Use quantization=none to measure it as it is, or an unquantized checkpoint."
            )
        try:
            importlib.import_module("bitsandbytes")
        except ImportError:
            raise missing_package(f"quantization={spec.name}", "bitsandbytes") from None
        importlib.import_module("transformers.integrations.bitsandbytes")
        loader["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_8bit=spec.load_in_8bit,
            load_in_4bit=spec.load_in_4bit,
            llm_int8_threshold=spec.llm_int8_threshold,
            llm_int8_skip_modules=self._unquantized(spec),
            bnb_4bit_quant_type=spec.bnb_4bit_quant_type,
            bnb_4bit_use_double_quant=spec.bnb_4bit_use_double_quant,
            bnb_4bit_compute_dtype=getattr(torch, spec.bnb_4bit_compute_dtype),
        )

    def _unquantized(self, spec: BnbConfig) -> list[str]:
        model = outline(self.engine)
        kept = matching(spec.keep_in_fp32_modules, model, "quantization.keep_in_fp32_modules")
        self._in_float32 = tuple(
            path for path in dict.fromkeys(kept) if not path.startswith(tuple(f"{k}." for k in kept))
        )
        # A list of our own replaces the library's. That names a head with a bias by the bias, and so misses it.
        heads = [path.removesuffix(".bias") for path in HfQuantizer.get_modules_to_not_convert(model)]
        paths = [*heads, *matching(spec.skip_modules, model, "quantization.skip_modules"), *kept]
        # An entry is tried as a suffix and as a pattern: bare, `classifier` would take in `pre_classifier`.
        return [rf"{re.escape(path)}(\.|$)" for path in paths]

    def apply(self, model: Any) -> Any:
        for layer in model.modules():
            # bitsandbytes repacks for such a CPU without looking at the sizes, and then fails.
            if vars(layer).get("support_avx512bf16_for_cpu") and (layer.out_features % 32 or layer.in_features % 64):
                layer.support_avx512bf16_for_cpu = False
        outside = model.config.dtype
        for path in self._in_float32:
            module = model.get_submodule(path)
            # New parameters, so that a weight tied to one outside the module leaves that one as it is.
            for part in module.modules():
                for name, parameter in list(part.named_parameters(recurse=False)):
                    setattr(part, name, nn.Parameter(parameter.detach().float(), requires_grad=False))
            _run_in_float32(module.float(), outside)
        return model

    def effective(self, model: Any) -> dict[str, Any]:
        layers = [module for module in model.modules() if type(module).__module__.startswith("bitsandbytes")]
        spec = self.session.experiment.quantization
        if not layers:
            if isinstance(spec, BnbConfig):
                self.session.warn(
                    "nothing_quantized",
                    "No layer was quantized: bitsandbytes converts only linear layers other than the output head. "
                    "These are the figures of an unquantized model; check quantization.skip_modules.",
                )
            return {}
        if not hasattr(layers[0].weight, "quant_state"):
            return {"quantization": "int8", "llm_int8_threshold": layers[0].state.threshold}
        layer = max(layers, key=_is_repacked)
        state = layer.weight.quant_state
        compute = "bfloat16" if _is_repacked(layer) else dtype_name(layer.compute_dtype)
        if isinstance(spec, BnbConfig) and compute != spec.bnb_4bit_compute_dtype:
            self.session.warn(
                "compute_dtype_differs",
                f"bitsandbytes computed the 4-bit layers in {compute} on this CPU, not in "
                f"{spec.bnb_4bit_compute_dtype}. Set quantization.bnb_4bit_compute_dtype={compute} to say so.",
            )
        if isinstance(spec, BnbConfig) and spec.bnb_4bit_use_double_quant and not state.nested:
            self.session.warn(
                "double_quant_undone",
                "bitsandbytes undid double quantization when it repacked the weights for this CPU, so it saved "
                "nothing. Measure it on a GPU.",
            )
        return {"quantization": state.quant_type, "compute_dtype": compute, "double_quant": bool(state.nested)}
