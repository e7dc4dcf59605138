"""Llama, from its shape."""

from dataclasses import dataclass
from typing import Any

from steadybench.config.architecture import ArchitectureConfig, flag, token
from steadybench.config.schema import Notices, count, option
from steadybench.config.values import at_least, coerce, layer_count, one_of, positive
from steadybench.core.errors import Unsupported, suggest

_ORIGINAL = "original_max_position_embeddings"
# For each type of `rope_scaling`, the keys that it needs and those that it may have.
_ROPE_TYPES = {
    "default": ((), ()),
    "linear": (("factor",), ()),
    "dynamic": (("factor",), ()),
    "yarn": (
        ("factor",),
        (_ORIGINAL, "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    ),
    "longrope": (("short_factor", "long_factor"), (_ORIGINAL, "factor", "attention_factor")),
    "llama3": (("factor", "low_freq_factor", "high_freq_factor", _ORIGINAL), ()),
}
_KINDS: dict[str, Any] = {_ORIGINAL: int, "truncate": bool, "short_factor": list[float], "long_factor": list[float]}


def _rope_value(key: str, given: Any) -> Any:
    try:
        value = coerce(given, _KINDS.get(key, float))
        for number in () if isinstance(value, bool) else value if isinstance(value, list) else [value]:
            (at_least(1) if key == "factor" else positive)(number)
    except ValueError as error:
        raise ValueError(f"Its {key} is wrong. {error}") from None
    return value


def _rope_scaling(given: dict[str, Any]) -> dict[str, Any] | None:
    """transformers only logs a wrong key or value here, and goes on. Older files say `type` for `rope_type`."""
    settings = {key: value for key, value in given.items() if value is not None}
    if not settings:
        return None
    names = {str(settings.pop(key)) for key in ("rope_type", "type") if key in settings}
    if len(names) != 1:
        raise ValueError(f"It needs one rope_type: {', '.join(_ROPE_TYPES)}.")
    name = one_of(*_ROPE_TYPES)(names.pop())
    needed, optional = _ROPE_TYPES[name]
    for key in settings:
        if key not in (*needed, *optional):
            raise ValueError(
                f"The type {name} has no key {key}. {suggest(key, ['rope_type', *needed, *optional], 'keys')}"
            )
    if missing := [key for key in needed if key not in settings]:
        raise ValueError(f"The type {name} needs {' and '.join(missing)} too.")
    checked = {key: _rope_value(key, value) for key, value in settings.items()}
    if name == "llama3" and checked["high_freq_factor"] <= checked["low_freq_factor"]:
        raise ValueError("Its high_freq_factor must be above its low_freq_factor.")
    return {"rope_type": name, **checked}


@dataclass(kw_only=True)
class LlamaConfig(ArchitectureConfig):
    """A Llama built from its shape, with nothing to download. The defaults are the 7B model's."""

    implementation = "steadybench.hf.models.architectures.Llama"

    _target_: str = "steadybench.config.llama.LlamaConfig"
    name: str = "llama"

    hidden_size: int = count(4096, "The width of the model.")
    intermediate_size: int = count(11008, "The width of each MLP.")
    num_hidden_layers: int = option(32, "The number of layers.", layer_count)
    num_attention_heads: int = count(32, "Query heads. They must divide `hidden_size` into heads of an even size.")
    num_key_value_heads: int | None = count(None, "They must divide the query heads. As many as those by default.")
    vocab_size: int = count(32000, "The number of tokens.")
    max_position_embeddings: int = count(2048, "The longest sequence.")
    hidden_act: str = option("silu", "The MLP's activation, by its name in transformers.")
    rms_norm_eps: float = option(1e-6, "Added to the variance in each norm.", positive)
    rope_theta: float = option(10000.0, "The base of the rotary embeddings.", positive)
    rope_scaling: dict[str, Any] | None = option(
        None, "A `rope_type` (`linear`, `dynamic`, `yarn`, `longrope` or `llama3`) and its keys.", _rope_scaling
    )
    rope_interleaved: bool = option(False, "Rotate each head's neighbouring numbers, and not its two halves.")
    attention_bias: bool = option(False, "Give the four attention projections a bias.")
    tie_word_embeddings: bool = option(False, "The output head shares the embedding's weights.")
    use_cache: bool = option(True, "`false` makes generate read the whole sequence again for each token.")
    pretraining_tp: int = count(1, "Only 1: transformers no longer slices its layers as they were in training.")
    bos_token_id: int | None = option(1, "Random prompts hold none of these three tokens.", token)
    eos_token_id: int | list[int] | None = option(2, "One token or a list. It never cuts a generation short.", token)
    pad_token_id: int | None = option(None, "What padded rows are filled with.", token)
    is_llama_config: bool = flag("llama")

    @property
    def own_attention(self) -> list[str]:
        return super().own_attention + self.changed("rope_interleaved")

    def resolve(self) -> Notices:
        yield from super().resolve()
        self.num_key_value_heads = self.num_key_value_heads or self.num_attention_heads
        self.check_heads("num_key_value_heads", self.num_key_value_heads)
        if self.changed("pretraining_tp"):
            raise Unsupported(
                f"model.pretraining_tp={self.pretraining_tp} cannot be honoured: transformers no longer slices its "
                "layers as they were in training. Set it to 1; backend.tp_plan splits a model over ranks."
            )
        if (self.pad_token_id or 0) >= self.vocab_size:
            raise Unsupported(
                f"model.pad_token_id={self.pad_token_id} is outside model.vocab_size={self.vocab_size}. "
                "Lower it, or set it to null."
            )
        for key, factors in (self.rope_scaling or {}).items():
            if isinstance(factors, list) and len(factors) != self.head_size // 2:
                raise Unsupported(
                    f"model.rope_scaling.{key} has {len(factors)} numbers. Give {self.head_size // 2}, "
                    "one for each pair in a head."
                )
