"""A model from a checkpoint."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import transformers
from safetensors import SafetensorError
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from steadybench.config.model import PretrainedConfig
from steadybench.errors import PointFailure, Unsupported, missing_package
from steadybench.runtime.models.hub import HUB_KEYS, Checkpoint
from steadybench.runtime.models.overrides import override
from steadybench.session import Session

_CODE_KEYS = ("trust_remote_code", "code_revision", "revision")
# Published checkpoints leave these out: one serves training alone, and no decoder reads its encoder's pooler.
_UNREAD = re.compile(r"masked_spec_embed$|^encoder\.pooler\.")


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
        saved = self._json("config.json")
        try:
            with self._naming_missing_packages():
                config, unused = transformers.AutoConfig.from_pretrained(
                    self.name, return_unused_kwargs=True, **self.source_kwargs, **extra
                )
        except ValueError as error:
            if "trust_remote_code" in str(error):
                raise Unsupported(
                    f"The model {self.name} brings code of its own. Read it, and if you trust it, "
                    "add backend.model_kwargs.trust_remote_code=true."
                ) from error
            if saved.get("model_type") in transformers.CONFIG_MAPPING:
                raise
            raise Unsupported(
                f"The config.json of {self.name} has the model_type {saved.get('model_type')}, which transformers "
                f"{transformers.__version__} does not know. Name a transformers checkpoint, or upgrade transformers."
            ) from error
        self._loader_kwargs = {key: value for key, value in extra.items() if key in unused}
        rope = self._loader_kwargs.keys() & (getattr(config, "rope_parameters", None) or {}).keys()
        override(config, {key: self._loader_kwargs.pop(key) for key in rope}, "backend.model_kwargs.")
        override(config, self._overrides, "model.overrides.")
        return config

    @cached_property
    def generation_settings(self) -> dict[str, Any]:
        return self._json("generation_config.json")

    def _json(self, filename: str) -> dict[str, Any]:
        path = self.checkpoint.file(filename)
        try:
            return dict(json.loads(path.read_bytes())) if path else {}
        except (ValueError, TypeError) as error:
            raise PointFailure(f"{path} is not valid JSON ({error}). Mend it, or fetch the model again.") from error

    @contextmanager
    def _naming_missing_packages(self) -> Iterator[None]:
        try:
            yield
        except ImportError as error:
            named = re.search(r"requires the ([\w-]+) library|`pip install ([\w -]+)`", str(error))
            if not named:
                raise
            raise missing_package(f"The model {self.name}", (named[1] or named[2]).lower()) from error

    def remote_class(self, auto_name: str) -> str | None:
        """Where the checkpoint's own code has a class for `auto_name`, if that code is trusted."""
        classes = getattr(self.config, "auto_map", None) or {}
        return classes.get(auto_name) if self._kwargs.get("trust_remote_code") else None

    def model_class(self, auto_name: str) -> Any:
        """The class that transformers' `auto_name` would pick, imported now; None if it has none for this model."""
        with self._naming_missing_packages():
            if remote := self.remote_class(auto_name):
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
            with self._naming_missing_packages():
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
        except SafetensorError as error:
            raise PointFailure(
                f"A weights file in {self.checkpoint.folder} is damaged or incomplete ({error}). Fetch it again."
            ) from error
        except RuntimeError as error:
            if "ignore_mismatched_sizes" not in str(error):
                raise
            raise PointFailure(
                f"The weights of {self.name} do not have the shapes that its config asks for. Check model.overrides, "
                "or add backend.model_kwargs.ignore_mismatched_sizes=true to fill those tensors at random."
            ) from error
        absent = sorted([*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])])
        absent = [name for name in absent if not _UNREAD.search(name)]
        if absent:
            self._session.warn(
                "random_weights",
                f"The checkpoint lacks {len(absent)} tensors of {model_class.__name__}, such as {absent[0]}, so they "
                "are random. The timings hold, but the outputs mean nothing; use a checkpoint trained for the task.",
            )
        return model
