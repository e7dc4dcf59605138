"""Quantization with bitsandbytes."""

import importlib
import re
from collections import Counter
from typing import Any

import torch
import transformers
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from steadybench.config.pytorch import BNB_INTERNALS
from steadybench.config.quantization import BITSANDBYTES, BnbConfig
from steadybench.core.errors import Unsupported
from steadybench.engines.pytorch.outline import matching, outline
from steadybench.engines.pytorch.step import Step, require
from steadybench.hf.models import internals


def _cast(tree: Any, dtype: torch.dtype) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, tree)


def _run_in_float32(module: nn.Module, outside: torch.dtype) -> None:
    """Its neighbours stay in their own dtype, so tensors are cast on the way in and on the way out."""
    module.register_forward_pre_hook(lambda _, args, kwargs: _cast((args, kwargs), torch.float32), with_kwargs=True)
    module.register_forward_hook(lambda _, args, output: _cast(output, outside) if tree_leaves(output) else output)


class Bnb(Step):
    key = "quantization"
    _library: Any = None  # bnb_internals, if this model is quantized with it
    _in_float32: tuple[str, ...] = ()

    def prepare(self, loader: dict[str, Any]) -> None:
        spec, stored = self.session.experiment.quantization, internals.stored_method(self.engine.source.config)
        if not (isinstance(spec, BnbConfig) or stored == BITSANDBYTES):
            return
        needed_by = "This quantized checkpoint" if stored else f"quantization={spec.name}"
        self._library = require(BNB_INTERNALS, needed_by, "bitsandbytes")
        importlib.import_module("transformers.integrations.bitsandbytes")
        if not isinstance(spec, BnbConfig):
            return
        if stored:
            raise Unsupported(
                f"The checkpoint is quantized already, so quantization={spec.name} would be ignored. "
                "Use quantization=none to measure it as it is, or an unquantized checkpoint."
            )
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
        heads = [path.removesuffix(".bias") for path in internals.never_quantized(model)]
        paths = [*heads, *matching(spec.skip_modules, model, "quantization.skip_modules"), *kept]
        # An entry is tried as a suffix and as a pattern: bare, `classifier` would take in `pre_classifier`.
        return [rf"{re.escape(path)}(\.|$)" for path in paths]

    def apply(self, model: Any) -> Any:
        if not self._library:
            return model
        self._library.spare_odd_sizes(model)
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
        layers = self._library.layers(model) if self._library else []
        if not layers:
            return {}
        # Layers of odd sizes keep the plain kernel. The account is that of most of the weights.
        sizes: Counter[Any] = Counter()
        for layer in layers:
            sizes[tuple(self._library.account(layer).items())] += layer.in_features * layer.out_features
        found = dict(sizes.most_common(1)[0][0])
        spec = self.session.experiment.quantization
        if isinstance(spec, BnbConfig) and spec.load_in_4bit:
            self._compare(spec, found)
        return found

    def _compare(self, spec: BnbConfig, found: dict[str, Any]) -> None:
        compute = found["compute_dtype"]
        if spec.changed("bnb_4bit_compute_dtype") and compute != spec.bnb_4bit_compute_dtype:
            self.session.warn(
                "compute_dtype_differs",
                f"bitsandbytes computed the 4-bit layers in {compute} on this CPU, not in "
                f"{spec.bnb_4bit_compute_dtype}. Set quantization.bnb_4bit_compute_dtype={compute} to say so.",
            )
        if spec.bnb_4bit_use_double_quant and not found["double_quant"]:
            self.session.warn(
                "double_quant_undone",
                "bitsandbytes undid double quantization when it repacked the weights for this CPU, so it saved "
                "nothing. Measure it on a GPU.",
            )
