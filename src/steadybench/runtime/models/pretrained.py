"""A model from a checkpoint."""

import re
from functools import cached_property
from typing import Any

import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from steadybench.config.model import PretrainedConfig
from steadybench.errors import PointFailure, Unsupported, suggest
from steadybench.runtime.models.hub import HUB_KEYS, Checkpoint
from steadybench.session import Session

_CODE_KEYS = ("trust_remote_code", "code_revision", "revision")


class Pretrained:
    """Reads the config at once, and the weights only in `instantiate`."""

    def __init__(self, session: Session) -> None:
        self._session = session
        spec = session.experiment.model
        assert isinstance(spec, PretrainedConfig) and spec.name_or_path
        self._overrides = spec.overrides
        self._kwargs = session.experiment.backend.model_kwargs
        self.name = spec.name_or_path
        self.checkpoint = Checkpoint(session, self.name, spec.revision, self._kwargs)
        self._loader_kwargs: dict[str, Any] = {}

    def fingerprint(self) -> str:
        return self.checkpoint.fingerprint()

    @property
    def source_kwargs(self) -> dict[str, Any]:
        """What a transformers loader needs to reach the same files. Remote code runs only when asked for."""
        code = {key: self._kwargs[key] for key in _CODE_KEYS if key in self._kwargs}
        pinned = {} if self.checkpoint.is_local else {"revision": self.checkpoint.revision}
        return {"trust_remote_code": False, **self.checkpoint.hub_kwargs, **code, **pinned}

    @cached_property
    def config(self) -> Any:
        extra = {key: value for key, value in self._kwargs.items() if key not in (*HUB_KEYS, *_CODE_KEYS)}
        try:
            config, unused = transformers.AutoConfig.from_pretrained(
                self.name, return_unused_kwargs=True, **self.source_kwargs, **extra
            )
        except ValueError as error:
            if "trust_remote_code" not in str(error):
                raise
            raise Unsupported(
                f"The model {self.name} brings code of its own. Read it, and if you trust it, "
                "add backend.model_kwargs.trust_remote_code=true."
            ) from error
        self._loader_kwargs = {key: value for key, value in extra.items() if key in unused}
        _override(config, self._overrides, "model.overrides.")
        return config

    def model_class(self, auto_name: str) -> Any:
        """The class that transformers' `auto_name` would pick, imported now; None if it has none for this model."""
        remote = getattr(self.config, "auto_map", {}).get(auto_name)
        if remote and self._kwargs.get("trust_remote_code"):
            return get_class_from_dynamic_module(remote, self.name, **self.source_kwargs)
        found = getattr(transformers, auto_name)._model_mapping.get(type(self.config), None)
        if isinstance(found, tuple):
            return next((cls for cls in found if cls.__name__ in (self.config.architectures or ())), found[0])
        return found

    def fetch(self) -> None:
        self.checkpoint.fetch_weights(self._kwargs.get("variant"), self._kwargs.get("use_safetensors"))

    def config_for(self, model_class: Any) -> Any:
        """A text-only head on a multimodal checkpoint takes the text part of its config."""
        text = getattr(self.config, "text_config", None)
        return text if text is not None and model_class.config_class is type(text) else self.config

    def instantiate(self, model_class: Any, **kwargs: Any) -> Any:
        try:
            model, report = model_class.from_pretrained(
                self.checkpoint.folder,
                config=self.config_for(model_class),
                output_loading_info=True,
                **{**self._loader_kwargs, **kwargs},
            )
        except TypeError as error:
            unknown = re.search(r"unexpected keyword argument '(\w+)'", str(error))
            if unknown and unknown[1] in self._loader_kwargs:
                raise Unsupported(
                    f"backend.model_kwargs.{unknown[1]} is known neither to the loader nor to this model's config. "
                    "Correct it or remove it."
                ) from error
            raise
        except RuntimeError as error:
            if "ignore_mismatched_sizes" not in str(error):
                raise
            raise PointFailure(
                f"The weights of {self.name} do not have the shapes that its config asks for. Check model.overrides, "
                "or add backend.model_kwargs.ignore_mismatched_sizes=true to fill those tensors at random."
            ) from error
        absent = sorted([*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])])
        if absent:
            self._session.warn(
                "random_weights",
                f"The checkpoint lacks {len(absent)} tensors of {model_class.__name__}, such as {absent[0]}, so they "
                "are random. The timings hold, but the outputs mean nothing; use a checkpoint trained for the task.",
            )
        return model


def _override(config: Any, overrides: dict[str, Any], prefix: str) -> None:
    for key, value in overrides.items():
        current = getattr(config, key, None)
        rope = getattr(config, "rope_parameters", None) or {}
        if key in ("dtype", "torch_dtype"):
            raise Unsupported(f"{prefix}{key} is refused. Use backend.torch_dtype instead.")
        if isinstance(current, transformers.PreTrainedConfig) and isinstance(value, dict):
            _override(current, value, f"{prefix}{key}.")
        elif key in rope:  # transformers reads rope_theta and its kin from this map only
            rope[key] = value
        elif hasattr(config, key):
            merged = current | value if isinstance(current, dict) and isinstance(value, dict) else value
            try:
                setattr(config, key, merged)
            except Exception as error:
                raise Unsupported(f"{prefix}{key}={value} is not valid: {' '.join(str(error).split())}") from error
        else:
            known = sorted(name for name in (*vars(config), *config.attribute_map, *rope) if name[0] != "_")
            raise Unsupported(f"{prefix}{key} is not in this model's config. {suggest(key, known, 'keys')}")
    kinds = vars(config).get("layer_types")
    if kinds and "layer_types" not in overrides and "num_hidden_layers" in overrides:
        config.layer_types = [kinds[index % len(kinds)] for index in range(config.num_hidden_layers)]
