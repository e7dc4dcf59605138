"""The std of each matrix of a Llama or Starcoder2, under nanotron's two random initialisations."""

import math
from typing import Any

import torch
from torch import nn

from steadybench.hf.models.random_weights import Spread

_INTO_THE_RESIDUAL = ("o_proj.weight", "down_proj.weight", "c_proj.weight")


def normal(config: Any, std: float) -> Spread:
    def spread(name: str, module: nn.Module, shape: torch.Size) -> float:
        return std / math.sqrt(2 * config.num_hidden_layers) if name.endswith(_INTO_THE_RESIDUAL) else std

    return spread


def spectral_mup(config: Any) -> Spread:
    """nanotron keeps q, k and v in one matrix, and gate and up in another, so each has the fan-out of the whole."""
    head_size = config.hidden_size // config.num_attention_heads
    joined = {
        **dict.fromkeys(
            ("q_proj", "k_proj", "v_proj"), config.hidden_size + 2 * config.num_key_value_heads * head_size
        ),
        **dict.fromkeys(("gate_proj", "up_proj"), 2 * config.intermediate_size),
    }

    def spread(name: str, module: nn.Module, shape: torch.Size) -> float:
        if isinstance(module, nn.Embedding):
            return 1.0
        fan_out, fan_in = joined.get(name.split(".")[-2], shape[0]), shape[1]
        return min(1, math.sqrt(fan_out / fan_in)) / math.sqrt(fan_in)

    return spread
