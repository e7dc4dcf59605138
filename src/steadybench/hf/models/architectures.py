"""Models that are built from their shape. nanotron's names are translated, since transformers would drop them."""

import copy
import math
from abc import abstractmethod
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch
import transformers
from torch import nn
from transformers.activations import ACT2FN

from steadybench.config.architecture import OWN_ATTENTION, ArchitectureConfig
from steadybench.config.llama import LlamaConfig
from steadybench.config.model import ADAPTER_CONFIG
from steadybench.config.starcoder2 import Starcoder2Config
from steadybench.core.errors import Unsupported, suggest
from steadybench.hf.models.hub import HUB_KEYS, folder_digest, read_json
from steadybench.hf.models.source import CODE_KEYS, Source, override
from steadybench.hf.models.weights import SavedTensors, random_state
from steadybench.measure.session import Session

_SAME_NAMES = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size"),
    *("max_position_embeddings", "initializer_range", "tie_word_embeddings", "bos_token_id", "eos_token_id"),
)
# They change the logits, and no tensor's shape tells of them.
_UNSEEN = (
    *("num_attention_heads", "hidden_act", "rms_norm_eps", "norm_epsilon", "rope_parameters", "sliding_window"),
    *("layer_types", OWN_ATTENTION),
)
_INTO_THE_RESIDUAL = ("o_proj.weight", "down_proj.weight", "c_proj.weight")


class Architecture(Source):
    model_type: ClassVar[str]
    activation_key: ClassVar[str]

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        spec = session.experiment.model
        assert isinstance(spec, ArchitectureConfig)
        self._spec = spec
        self.name = spec.name
        self._saved = None if self.random_weights else SavedTensors(Path(spec.init_method.path or ""))
        if self._saved and (self._saved.folder / ADAPTER_CONFIG).is_file():
            session.warn(
                "adapter_skipped",
                f"model.init_method.path reads no adapter, and {self._saved.folder} holds one. To run it, give "
                f"backend.model={self._saved.folder} in place of model={self.name}.",
            )
        if self._saved and not self._saved.files:
            raise Unsupported(
                f"model.init_method.path={spec.init_method.path} is not a folder with safetensors files. Check the "
                "path; save_pretrained writes such a folder."
            )

    @abstractmethod
    def _translated(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The arguments of transformers' config, and the entries of OWN_ATTENTION."""

    def fingerprint(self) -> str:
        return folder_digest(self._saved.folder) if self._saved else "none"

    @cached_property
    def _saved_settings(self) -> dict[str, Any]:
        return read_json(self._saved.folder / "config.json") if self._saved else {}

    @cached_property
    def config(self) -> Any:
        settings, attention = self._translated()
        settings |= {key: getattr(self._spec, key) for key in _SAME_NAMES}
        if (name := settings["hidden_act"]) not in ACT2FN:
            raise Unsupported(f"model.{self.activation_key}={name} is not known. {suggest(name, sorted(ACT2FN))}")
        # `init_method` cannot say both muP and a path, so a saved model has to say that it is one.
        if self._spec.is_using_mup or self._saved_settings.get(OWN_ATTENTION, {}).get("scale") == "mup":
            attention.setdefault("scale", "mup")
        if attention:
            settings[OWN_ATTENTION] = attention
        config = transformers.CONFIG_MAPPING[self.model_type](**copy.deepcopy(settings))
        config.dtype = (self._saved and self._saved.dtype) or torch.float32
        self._apply_model_kwargs(config, {*settings, *self._spec.key_names(), "head_dim"})
        return config

    def _apply_model_kwargs(self, config: Any, own_keys: set[str]) -> None:
        for key, value in self._kwargs.items():
            if key in own_keys:
                raise Unsupported(f"backend.model_kwargs.{key} is refused with model={self.name}. Set a key of model.")
            if key in ("token", "cache_dir", "local_files_only") and self.session.experiment.backend.processor:
                continue
            if key in (*HUB_KEYS, *CODE_KEYS, "variant", "use_safetensors", "ignore_mismatched_sizes"):
                self.session.note(f"backend.model_kwargs.{key}", f"model={self.name} is built from its shape")
            elif hasattr(config, key):
                override(config, {key: value}, "backend.model_kwargs.")
            else:
                self._loader_kwargs[key] = value

    def instantiate(self, model_class: Any, **kwargs: Any) -> Any:
        config = self.config
        if self._saved:
            self._check_saved(self._saved, model_class)
            state = dict(self._saved.slices)
        else:
            state = random_state(self.session, model_class, config, self._dtype(kwargs), self._spread)
        model, _ = self._load(model_class, state_dict=state, **kwargs)
        if self._saved and config.tie_word_embeddings and model.can_generate() and not model.all_tied_weights_keys:
            raise Unsupported(
                f"The tensor lm_head.weight in {self._saved.folder} differs from the embedding, so the two cannot be "
                "tied. Set model.tie_word_embeddings=false."
            )
        return model

    def _spread(self, name: str, module: nn.Module, shape: torch.Size) -> float:
        """The std of a matrix under nanotron's two random initialisations: the normal one, and spectral muP."""
        config, init = self.config, self._spec.init_method
        if not init.use_mup:
            std = init.std or self._spec.initializer_range
            return std / math.sqrt(2 * config.num_hidden_layers) if name.endswith(_INTO_THE_RESIDUAL) else std
        if isinstance(module, nn.Embedding):
            return 1.0
        # nanotron keeps q, k and v in one matrix, and gate and up in another, so each has the fan-out of the whole.
        fan_out, fan_in, kind = shape[0], shape[1], name.split(".")[-2]
        if kind in ("q_proj", "k_proj", "v_proj"):
            head_size = config.hidden_size // config.num_attention_heads
            fan_out = config.hidden_size + 2 * config.num_key_value_heads * head_size
        elif kind in ("gate_proj", "up_proj"):
            fan_out = 2 * config.intermediate_size
        return min(1, math.sqrt(fan_out / fan_in)) / math.sqrt(fan_in)

    def _check_saved(self, saved: SavedTensors, model_class: Any) -> None:
        if unused := saved.unused_by(model_class, self.config):
            self.session.warn(
                "unused_weights",
                f"This model has no place for {len(unused)} tensors in {saved.folder}, such as {unused[0]}. "
                "To measure all of that checkpoint, give the model its shape, or use backend.model.",
            )
        if self._saved_settings.get("model_type") != self.model_type:
            return
        theirs = type(self.config)(**copy.deepcopy(self._saved_settings))
        for key in _UNSEEN:
            then, now = getattr(theirs, key, None), getattr(self.config, key, None)
            if then != now:
                self.session.warn(
                    "checkpoint_differs",
                    f"The config.json in {saved.folder} has {key}={then}, and the model's keys give {now}. The keys "
                    "hold, so the outputs are not those of the saved model. Change them, or use backend.model.",
                )


class Llama(Architecture):
    model_type = "llama"
    activation_key = "hidden_act"

    def _translated(self) -> tuple[dict[str, Any], dict[str, Any]]:
        spec = self._spec
        assert isinstance(spec, LlamaConfig)
        same = ("num_key_value_heads", "hidden_act", "rms_norm_eps", "attention_bias", "use_cache", "pad_token_id")
        rope = {"rope_type": "default", "rope_theta": spec.rope_theta} | (spec.rope_scaling or {})
        settings = {key: getattr(spec, key) for key in same} | {"rope_parameters": rope}
        return settings, {"rotary": "interleaved"} if spec.rope_interleaved else {}


class Starcoder2(Architecture):
    model_type = "starcoder2"
    activation_key = "activation_function"

    def _translated(self) -> tuple[dict[str, Any], dict[str, Any]]:
        spec = self._spec
        assert isinstance(spec, Starcoder2Config)
        settings = {
            "num_key_value_heads": spec.key_value_heads,
            "hidden_act": spec.activation_function,
            "norm_epsilon": spec.layer_norm_epsilon,
            "sliding_window": spec.sliding_window_size,
            "rope_parameters": {"rope_type": "default", **({"rope_theta": spec.rope_theta} if spec.rope_theta else {})},
            "attention_dropout": spec.attn_pdrop,
            "embedding_dropout": spec.embd_pdrop,
            "residual_dropout": spec.resid_pdrop,
        }
        attention: dict[str, Any] = {}
        if not spec.use_rotary_embeddings:
            attention["rotary"] = "none"
        if not spec.scale_attn_weights:
            attention["scale"] = "none"
        layers, whole = range(spec.num_hidden_layers), spec.global_attn_layers or ()
        if len(whole) == len(layers):
            settings["sliding_window"] = None
        elif whole and spec.sliding_window_size:
            settings["layer_types"] = ["full_attention" if index in whole else "sliding_attention" for index in layers]
            attention["global_layers"] = True
        return settings, attention
