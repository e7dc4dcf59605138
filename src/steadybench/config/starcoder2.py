"""Starcoder2, from its shape."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from steadybench.config.architecture import ArchitectureConfig, flag, token
from steadybench.config.schema import Notices, count, not_applicable, option
from steadybench.config.values import layer_count, positive, share
from steadybench.core.errors import ConfigError, Unsupported

_OTHER_NAMES = {
    "n_embed": "hidden_size",
    "n_head": "num_attention_heads",
    "n_layer": "num_hidden_layers",
    "n_positions": "max_position_embeddings",
    "n_inner": "intermediate_size",
}
_ONLY_THE_DEFAULT = {
    "use_position_embeddings": "Starcoder2 has no table of learned positions. Set it to false",
    "attention_softmax_in_fp32": "every attention implementation takes its softmax in float32. Set it to true",
    "scale_attention_softmax_in_fp32": "no attention implementation offers that choice. Set it to true",
}


def _dropout(where: str) -> Any:
    return option(0.1, f"Dropout {where}. It acts only with `backend.eval_mode=false`.", share)


@dataclass(kw_only=True)
class Starcoder2Config(ArchitectureConfig):
    """A Starcoder2 built from its shape, with nothing to download."""

    implementation = "steadybench.hf.models.architectures.Starcoder2"

    _target_: str = "steadybench.config.starcoder2.Starcoder2Config"
    name: str = "starcoder2"

    hidden_size: int = count(2048, "The width of the model. Also `n_embed`.")
    intermediate_size: int | None = count(None, "The width of each MLP, 4 × `hidden_size` by default. Also `n_inner`.")
    num_hidden_layers: int = option(24, "The number of layers. Also `n_layer`.", layer_count)
    num_attention_heads: int = count(16, "Query heads. They must divide `hidden_size`. Also `n_head`.")
    multi_query: bool = option(False, "One key-value head. It holds too when `grouped_query` is false.")
    grouped_query: bool = option(False, "`num_kv_heads` key-value heads. It excludes `multi_query`.")
    num_kv_heads: int | None = count(None, "With `grouped_query`. They must divide the query heads.")
    vocab_size: int = count(49280, "The number of tokens.")
    max_position_embeddings: int = count(4096, "The longest sequence. Also `n_positions`.")
    activation_function: str = option("gelu_pytorch_tanh", "The MLP's activation, by its name in transformers.")
    layer_norm_epsilon: float = option(1e-5, "Added to the variance in each norm.", positive)
    sliding_window_size: int | None = count(None, "How many tokens each one attends to, itself included.")
    global_attn_layers: list[int] | None = option(
        list, "The layers, counted from 0, that ignore the sliding window.", lambda layers: sorted(set(layers))
    )
    rope_theta: float | None = option(10000.0, "The base of the rotary embeddings.", positive)
    use_rotary_embeddings: bool = option(True, "`false` gives the model no positions but its causal mask.")
    use_position_embeddings: bool = option(False, "Only `false`: Starcoder2 has no table of learned positions.")
    attn_pdrop: float = _dropout("on the attention weights")
    embd_pdrop: float = _dropout("on the embeddings")
    resid_pdrop: float = _dropout("on what attention and the MLP add")
    scale_attn_weights: bool = option(True, "Scale attention by 1 ÷ √(head size). `false` leaves it unscaled.")
    attention_softmax_in_fp32: bool = option(True, "Only `true`: every attention implementation does so.")
    scale_attention_softmax_in_fp32: bool = option(True, "Only `true`: no attention implementation has the choice.")
    tie_word_embeddings: bool = option(True, "The output head shares the embedding's weights.")
    bos_token_id: int | None = option(49152, "Random prompts hold neither of these two tokens.", token)
    eos_token_id: int | list[int] | None = option(
        49152, "One token or a list. It never cuts a generation short.", token
    )
    is_starcoder2_config: bool = flag("starcoder2")

    def __getattr__(self, name: str) -> Any:
        return self.__getattribute__(_OTHER_NAMES.get(name, name))

    @classmethod
    def of_keys(cls, data: Mapping[str, Any]) -> Self:
        keys, defaults = dict(data), cls.defaults()
        for other, key in _OTHER_NAMES.items():
            if other in keys:
                if keys.get(key, defaults[key]) not in (defaults[key], keys[other]):
                    raise ConfigError(
                        f"model.{other}={keys[other]} is another name for model.{key}, which is set to {keys[key]}. "
                        f"Set model.{key} alone."
                    )
                keys[key] = keys.pop(other)
        return super().of_keys(keys)

    @property
    def key_value_heads(self) -> int:
        return self.num_kv_heads if self.grouped_query and self.num_kv_heads else 1

    @property
    def own_attention(self) -> list[str]:
        mixed = ["global_attn_layers"] if self.sliding_window_size and self.global_attn_layers else []
        return super().own_attention + self.changed("use_rotary_embeddings", "scale_attn_weights") + mixed

    def resolve(self) -> Notices:
        yield from super().resolve()
        self.intermediate_size = self.intermediate_size or 4 * self.hidden_size
        self.global_attn_layers = self.global_attn_layers or []
        for key in self.changed(*_ONLY_THE_DEFAULT):
            value = str(getattr(self, key)).lower()
            raise Unsupported(f"model.{key}={value} cannot be honoured: {_ONLY_THE_DEFAULT[key]}.")
        if self.is_using_mup and not self.scale_attn_weights:
            raise Unsupported(
                "model.init_method.use_mup scales attention by 1 ÷ head size, and model.scale_attn_weights=false "
                "leaves it unscaled. Keep one."
            )
        yield from self._resolve_heads()
        yield from self._resolve_positions()

    def _resolve_heads(self) -> Notices:
        if self.grouped_query and self.multi_query:
            raise Unsupported("model.grouped_query and model.multi_query exclude each other. Set one to false.")
        if self.grouped_query and not self.num_kv_heads:
            raise Unsupported("model.grouped_query needs model.num_kv_heads. Set it.")
        self.multi_query = not self.grouped_query
        if self.multi_query and self.num_kv_heads not in (None, 1):
            yield not_applicable("model.num_kv_heads", "model.grouped_query is false, so there is one key-value head")
        self.check_heads("num_kv_heads", self.key_value_heads, self.use_rotary_embeddings)

    def _resolve_positions(self) -> Notices:
        for layer in self.global_attn_layers or ():
            if not 0 <= layer < self.num_hidden_layers:
                raise Unsupported(
                    f"model.global_attn_layers names layer {layer}, and the layers go from 0 to "
                    f"{self.num_hidden_layers - 1}. Correct it."
                )
        if self.global_attn_layers and not self.sliding_window_size:
            yield not_applicable("model.global_attn_layers", "model.sliding_window_size is not set")
        if self.use_rotary_embeddings and not self.rope_theta:
            raise Unsupported("model.use_rotary_embeddings needs model.rope_theta. Set it.")
        if not self.use_rotary_embeddings and self.rope_theta and self.changed("rope_theta"):
            yield not_applicable("model.rope_theta", "model.use_rotary_embeddings is false")
