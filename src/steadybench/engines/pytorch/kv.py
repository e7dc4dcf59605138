"""What a key-value cache holds, and so what it would hold after any number of tokens."""

from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from steadybench.measure.meters import Unavailable

_OUTPUT_FIELDS = ("cache", "past_key_values", "cache_params", "state", "mems")


class Layer(NamedTuple):
    per_token: int  # bytes of keys and values, over all rows
    tokens: int  # that have passed through it
    window: int | None
    state: int  # bytes that do not grow, as in a recurrent layer
    cross: bool  # it holds an encoder's tokens, so decoding adds none

    def bytes_at(self, tokens: int) -> int:
        return self.state + self.per_token * min(tokens, self.window or tokens)


def cache_in(output: Any) -> Any:
    """The cache among a model's outputs, or None."""
    fields = dict(output.items()) if isinstance(output, dict) else {}  # its own `get` warns of the older names
    own = next((fields[name] for name in _OUTPUT_FIELDS if fields.get(name) is not None), None)
    return cache_in(fields["language_model_outputs"]) if own is None and "language_model_outputs" in fields else own


def layers(cache: Any, cross: bool = False) -> list[Layer]:
    """Raises Unavailable for a cache whose growth cannot be told from its tensors."""
    if cache is None:
        return []
    from transformers import cache_utils  # not at the top: the user's own module is counted without transformers

    if isinstance(cache, cache_utils.EncoderDecoderCache):
        return layers(cache.self_attention_cache) + layers(cache.cross_attention_cache, cross=True)
    if isinstance(cache, cache_utils.QuantizedCache):
        raise Unavailable("the cache is quantized")
    if not getattr(cache, "layers", None):
        if isinstance(cache, cache_utils.DynamicCache):
            return []
        raise Unavailable(f"the model keeps a cache of its own kind ({type(cache).__name__})")
    return [_layer(layer, cross) for layer in cache.layers]


def _layer(layer: Any, cross: bool) -> Layer:
    parts = {
        name: [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor) and leaf.dim() > 1]
        for name, value in vars(layer).items()
    }
    growing = [part for name in ("keys", "values") for part in parts.pop(name, []) if part.numel()]
    state = sum(part.nbytes for others in parts.values() for part in others)
    if state and "LinearAttention" not in type(layer).__name__:
        raise Unavailable(f"the model's cache has layers of a kind of their own ({type(layer).__name__})")
    if not growing:
        return Layer(0, 0, None, state, cross)
    sliding = getattr(layer, "is_sliding", False)
    window = getattr(layer, "sliding_window", growing[0].shape[-2]) if sliding else None
    per_token = sum(part.nbytes // part.shape[-2] for part in growing)
    return Layer(per_token, int(layer.get_seq_length()), window, state, cross)
