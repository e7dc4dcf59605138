"""The kinds of attention that nanotron's Llama and Starcoder2 have, and transformers' do not.

They are written in the model's config under `OWN_ATTENTION`, so a saved model keeps them. The weights are those of
the plain class, and so is every other part. A model that asks for none of them never comes here.
"""

from functools import cache, wraps
from types import MethodType
from typing import Any

import torch
from transformers.masking_utils import create_causal_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama.modeling_llama import eager_attention_forward

from steadybench.config.architecture import OWN_ATTENTION
from steadybench.hf.models import internals

_CACHE_NAMES = ("cache", "past_key_values")  # transformers has renamed the argument


def _cache_in(kwargs: dict[str, Any]) -> Any:
    return kwargs["cache"] if kwargs.get("cache") is not None else kwargs.get("past_key_values")


def _rotated(states: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, rotary: str) -> torch.Tensor:
    """Each pair of a head's numbers, turned by its angle. The tables hold each angle twice."""
    if rotary == "none":
        return states
    half = states.shape[-1] // 2
    cos, sin = cos[:, None, :, :half], sin[:, None, :, :half]
    interleaved = rotary == "interleaved"
    x, y = (states[..., 0::2], states[..., 1::2]) if interleaved else (states[..., :half], states[..., half:])
    turned = (x * cos - y * sin, x * sin + y * cos)
    return torch.stack(turned, -1).flatten(-2) if interleaved else torch.cat(turned, -1)


def _attend(
    self: Any, hidden_states: torch.Tensor, position_embeddings: Any, attention_mask: Any = None, **kwargs: Any
) -> tuple[torch.Tensor, Any]:
    rows, length = hidden_states.shape[:2]
    query, key, value = (
        projection(hidden_states).view(rows, length, -1, self.head_dim).transpose(1, 2)
        for projection in (self.q_proj, self.k_proj, self.v_proj)
    )
    cos, sin = position_embeddings
    query, key = _rotated(query, cos, sin, self.rotary), _rotated(key, cos, sin, self.rotary)
    if (past := _cache_in(kwargs)) is not None:
        key, value = past.update(key, value, self.layer_idx)
    if self.is_global:
        attention_mask = kwargs["global_mask"]
    rest = {name: item for name, item in kwargs.items() if name not in (*_CACHE_NAMES, "global_mask")}
    if self.window:
        rest["sliding_window"] = self.window
    kernel = ALL_ATTENTION_FUNCTIONS.get_interface(internals.attention(self.config), eager_attention_forward)
    dropout = self.attention_dropout if self.training else 0.0
    mixed, weights = kernel(self, query, key, value, attention_mask, dropout=dropout, scaling=self.scaling, **rest)
    output = self.o_proj(mixed.reshape(rows, length, -1))
    return torch.dropout(output, getattr(self, "residual_dropout", 0.0), self.training), weights


def _with_global_mask(plain: Any) -> Any:
    """Starcoder2 makes one mask, the window's. This makes the other too, and hands it down to the layers."""

    @wraps(plain)
    def forward(self: Any, input_ids: Any = None, attention_mask: Any = None, *args: Any, **kwargs: Any) -> Any:
        if isinstance(attention_mask, dict):  # generate has made both, as it does for a static cache
            attention_mask, whole = attention_mask["sliding_attention"], attention_mask["full_attention"]
        else:
            states = kwargs.get("inputs_embeds")
            if states is None:  # only its first two sizes, its dtype and its device are read
                states = input_ids.new_empty((*input_ids.shape, 0), dtype=self.embed_tokens.weight.dtype)
            whole = create_causal_mask(
                self.config, states, attention_mask, _cache_in(kwargs), position_ids=kwargs.get("position_ids")
            )
        return plain(self, input_ids, attention_mask, *args, global_mask=whole, **kwargs)

    return forward


def _adapt(decoder: Any) -> None:
    config = decoder.config
    asked = getattr(config, OWN_ATTENTION)
    for index, layer in enumerate(decoder.layers):
        part = layer.self_attn
        part.scaling = {"mup": 1 / part.head_dim, "none": 1.0, None: part.scaling}[asked.get("scale")]
        if asked.keys() - {"scale"}:
            part.rotary = asked.get("rotary", "halves")
            part.is_global = "global_layers" in asked and config.layer_types[index] == "full_attention"
            part.window = None if part.is_global else getattr(config, "sliding_window", None)
            part.forward = MethodType(_attend, part)
    if "global_layers" in asked:
        decoder.forward = MethodType(_with_global_mask(type(decoder).forward), decoder)


@cache
def class_for(plain: Any) -> Any:
    """A subclass of the same name that builds the attention which its config asks for."""

    @wraps(plain.__init__)
    def build(self: Any, *args: Any, **kwargs: Any) -> None:
        plain.__init__(self, *args, **kwargs)
        _adapt(self.base_model)

    return type(plain.__name__, (plain,), {"__init__": build, "__module__": plain.__module__})
