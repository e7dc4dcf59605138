"""What the models that are built from their shape share."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self, cast

from steadybench.config.model import ModelConfig
from steadybench.config.pytorch import PyTorchConfig
from steadybench.config.schema import Notices, Section, not_applicable, option
from steadybench.config.values import fraction, positive, rule
from steadybench.core.errors import Unsupported

if TYPE_CHECKING:
    from steadybench.config.experiment import Experiment

# The key of a transformers config that holds what transformers has no key for. Its entries are `scale` (`mup` or
# `none`), `rotary` (`interleaved` or `none`) and `global_layers` (true).
OWN_ATTENTION = "steadybench_attention"
# Later versions of nanotron write these into a `model_config` block, and none of them describes the model.
_NOT_THE_MODEL = {
    "z_loss_enabled": "it is a part of training",
    "z_loss_coefficient": "it is a part of training",
    "_attn_implementation": "backend.attn_implementation chooses the attention",
}
token = rule(
    lambda value: min(value if isinstance(value, list) else [value], default=-1) >= 0,
    "A token's number is 0 or more. Use null for none.",
)
_chosen = rule(bool, "It can only be true. For random weights, remove it or set it to null.")


def flag(name: str) -> Any:
    only = rule(bool, f"It can only be true. To measure another model, choose another than model={name}.")
    return option(True, "Marks a nanotron block as this architecture's, so that pasting the block chooses it.", only)


@dataclass(kw_only=True)
class InitMethod(Section):
    """Where the weights come from. Set one key; with none, they are random with `initializer_range` as their std."""

    std: float | None = option(
        None, "Normal with this std. The attention output and MLP down projections use std ÷ √(2 × layers).", positive
    )
    use_mup: bool | None = option(None, "Spectral muP, with attention scaled by 1 ÷ head size. Only `true`.", _chosen)
    path: str | None = option(
        None, "A folder of safetensors files. A missing or misshapen tensor is refused.", os.path.expanduser
    )

    def resolve(self) -> Notices:
        if len(given := self.changed()) > 1:
            raise Unsupported(
                f"model.init_method takes one key, and has {' and '.join(given)}. "
                f"Set the other to null, as in {self.prefix}{given[0]}=null."
            )
        yield from ()


@dataclass(kw_only=True)
class ArchitectureConfig(ModelConfig):
    """The keys have nanotron's names."""

    left_out = cast(tuple[str, ...], ())  # the keys that were given, and do not describe the model

    hidden_size: int
    intermediate_size: int | None
    num_hidden_layers: int
    num_attention_heads: int
    vocab_size: int
    max_position_embeddings: int
    initializer_range: float = option(0.02, "The std of the random weights, when `init_method` is not set.", fraction)
    init_method: InitMethod = option(InitMethod, "Random, spectral muP or a checkpoint; see below.")
    is_using_mup: bool | None = option(None, "Derived: whether `init_method` is spectral muP.", implied=False)

    @classmethod
    def of_keys(cls, data: Mapping[str, Any]) -> Self:
        built = super().of_keys({key: value for key, value in data.items() if key not in _NOT_THE_MODEL})
        built.left_out = tuple(filter(data.get, _NOT_THE_MODEL))
        return built

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads

    @property
    def own_attention(self) -> list[str]:
        """The keys in force that ask for attention other than transformers' own for this architecture."""
        return ["init_method.use_mup"] if self.init_method.use_mup else []

    def random_because(self, experiment: "Experiment") -> str | None:
        return super().random_because(experiment) if self.init_method.path else f"model={self.name}"

    def resolve(self) -> Notices:
        yield from self.init_method.resolve()
        mup = bool(self.init_method.use_mup)
        if self.is_using_mup and not mup:
            raise Unsupported("model.is_using_mup is derived. Remove it, and set model.init_method.use_mup=true.")
        self.is_using_mup = mup
        if self.changed("initializer_range") and (given := self.init_method.changed()):
            yield not_applicable("model.initializer_range", f"model.init_method.{given[0]} decides the weights")
        for key in self.left_out:
            yield not_applicable(f"model.{key}", _NOT_THE_MODEL[key])

    def check_heads(self, key: str, key_value_heads: int, rotary: bool = True) -> None:
        heads = f"model.num_attention_heads={self.num_attention_heads}"
        if self.hidden_size % self.num_attention_heads:
            raise Unsupported(f"{heads} does not divide model.hidden_size={self.hidden_size}. Change one of them.")
        if self.num_attention_heads % key_value_heads:
            raise Unsupported(f"model.{key}={key_value_heads} does not divide {heads}. Change one of them.")
        if rotary and self.head_size % 2:
            raise Unsupported(
                f"model.hidden_size={self.hidden_size} and {heads} give heads of size {self.head_size}, and rotary "
                "embeddings need an even size. Change one of them."
            )

    def resolve_with(self, experiment: "Experiment") -> Notices:
        backend = experiment.backend
        if backend.model:
            raise Unsupported(
                f"backend.model={backend.model} names a checkpoint, and model={self.name} builds a model from its "
                "shape. Keep one; model.init_method.path gives this shape the weights in a folder."
            )
        if backend.random_weights:
            if self.init_method.path:
                yield not_applicable("model.init_method.path", "backend.no_weights makes the weights random")
            else:
                yield not_applicable("backend.no_weights", f"the weights of model={self.name} are random already")
        engine = backend.deepspeed_inference_config if isinstance(backend, PyTorchConfig) else {}
        if self.own_attention and any(engine.get(key) for key in ("replace_with_kernel_inject", "kernel_inject")):
            raise Unsupported(
                f"DeepSpeed's injected kernels would leave out model.{self.own_attention[0]}. Remove that key, or "
                "backend.deepspeed_inference_config.replace_with_kernel_inject."
            )
