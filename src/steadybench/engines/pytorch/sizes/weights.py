"""The bytes that a model's tensors will hold, from its outline."""

import importlib
import math
import re
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.quantizers_utils import should_convert_module

from steadybench.config.quantization import BnbConfig
from steadybench.engines.pytorch.bnb import Bnb
from steadybench.engines.pytorch.engine import PyTorchEngine
from steadybench.engines.pytorch.outline import matching
from steadybench.hf.models import internals

_BLOCK, _BLOCK_OF_SCALES = 64, 256  # bitsandbytes' numbers for each scale
_SPLIT = re.compile("colwise|rowwise")


def _packed_bytes(layer: Any, spec: BnbConfig, repacks: bool) -> int:
    """A layer's weight with its quantization state, as bitsandbytes holds them after the first call."""
    outputs, inputs = layer.weight.shape[:: -1 if isinstance(layer, Conv1D) else 1]
    numbers: int = outputs * inputs
    if spec.load_in_8bit:
        return numbers + 4 * int(outputs)
    scales = math.ceil(numbers / _BLOCK)
    packed = math.ceil(numbers / 2) + 4 * 16  # with the table of its 16 values
    if repacks and not (outputs % 32 or inputs % 64):
        return packed + 2 * scales  # in bfloat16, with any double quantization undone
    if spec.bnb_4bit_use_double_quant:
        return packed + scales + 4 * math.ceil(scales / _BLOCK_OF_SCALES) + 4 * 256
    return packed + 4 * scales


def _quantized(model: Any, engine: PyTorchEngine, spec: BnbConfig) -> dict[str, int]:
    """The bytes of the parameters that quantizing replaces, by name."""
    loader: dict[str, Any] = {}
    Bnb(engine).prepare(loader)
    skipped = loader["quantization_config"].llm_int8_skip_modules
    can_repack = importlib.import_module("bitsandbytes.functional").has_avx512bf16()
    repacks = engine.device.type == "cpu" and engine.config.eval_mode and can_repack
    sizes = {
        f"{path}.weight": _packed_bytes(layer, spec, repacks)
        for path, layer in model.named_modules()
        if (type(layer) is nn.Linear or isinstance(layer, Conv1D)) and should_convert_module(path, skipped)
    }
    for path in matching(spec.keep_in_fp32_modules, model, "quantization.keep_in_fp32_modules"):
        sizes |= {name: 4 * weight.numel() for name, weight in model.get_submodule(path).named_parameters(path)}
    return sizes


def _is_split(name: str, plan: dict[str, Any]) -> bool:
    general = re.sub(r"\.\d+\.", ".*.", name)
    return any(_SPLIT.search(str(plan.get(key))) for key in (general, general.rpartition(".")[0]))


def weight_bytes(model: Any, engine: PyTorchEngine, dtype: torch.dtype, shards: int) -> int:
    """Of one rank, when tensor parallelism splits the model into `shards`. Tied weights count once."""
    spec = engine.session.experiment.quantization
    replaced = _quantized(model, engine, spec) if isinstance(spec, BnbConfig) else {}
    wide = internals.kept_in_float32(model, dtype)
    plan = model.tp_plan if shards > 1 else {}
    shared: dict[int, int] = {}
    for name, weight in model.named_parameters(remove_duplicate=False):
        if name not in replaced:
            width = 4 if any(re.search(pattern.replace("*", ".*"), name) for pattern in wide) else dtype.itemsize
            size = weight.numel() * (width if weight.is_floating_point() else weight.element_size())
            shared[id(weight)] = size // (shards if plan and _is_split(name, plan) else 1)
    return sum(replaced.values()) + sum(shared.values()) + sum(int(buffer.nbytes) for buffer in model.buffers())
