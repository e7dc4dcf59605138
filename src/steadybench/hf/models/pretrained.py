"""A model from a checkpoint."""

import copy
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import transformers
from safetensors import SafetensorError
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from steadybench.config.model import PretrainedConfig
from steadybench.core.errors import PointFailure, Unsupported, missing_package
from steadybench.hf.models import internals
from steadybench.hf.models.hub import HUB_KEYS, Repository, folder_digest, offline_if, read_json
from steadybench.hf.models.source import CODE_KEYS, Source, override
from steadybench.hf.models.weights import SavedTensors, random_state
from steadybench.measure.session import Session

# Published checkpoints leave these out: one serves training alone, and no decoder reads its encoder's pooler.
_UNREAD = re.compile(r"masked_spec_embed$|^encoder\.pooler\.")


class Pretrained(Source):
    checkpoint: Repository

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        spec = session.experiment.model
        assert isinstance(spec, PretrainedConfig) and spec.name_or_path
        self._overrides = spec.overrides
        self.name = spec.name_or_path
        self.checkpoint = Repository(session, self.name, spec.revision, self._kwargs)
        if self.checkpoint.is_local and spec.revision:
            session.note("model.revision", "the model is a local folder")
        config = self.checkpoint.file("config.json")
        if config is None:
            where = f" in the subfolder {self._kwargs['subfolder']}" if self._kwargs.get("subfolder") else ""
            raise PointFailure(
                f"The model {self.name} has no config.json{where}, so it is not a transformers checkpoint. "
                "Name a model saved with save_pretrained."
            )
        self._folder, self._settings = config.parent, read_json(config)  # the weights are there after `fetch`

    def fingerprint(self) -> str:
        return folder_digest(self._folder) if self.checkpoint.is_local else str(self.checkpoint.revision)

    @property
    def source_kwargs(self) -> dict[str, Any]:
        return super().source_kwargs | ({} if self.checkpoint.is_local else {"revision": self.checkpoint.revision})

    @cached_property
    def config(self) -> Any:
        extra = {key: value for key, value in self._kwargs.items() if key not in (*HUB_KEYS, *CODE_KEYS)}
        model_type = self._settings.get("model_type")
        try:
            with self._in_transformers():
                config, unused = transformers.AutoConfig.from_pretrained(
                    self.name, return_unused_kwargs=True, **self.source_kwargs, **extra
                )
        except ValueError as error:
            if "trust_remote_code" in str(error):
                raise Unsupported(
                    f"The model {self.name} brings code of its own. Read it, and if you trust it, "
                    "add backend.model_kwargs.trust_remote_code=true."
                ) from error
            if model_type in transformers.CONFIG_MAPPING:
                raise
            raise Unsupported(
                f"The config.json of {self.name} has the model_type {model_type}, which transformers "
                f"{transformers.__version__} does not know. Name a transformers checkpoint, or upgrade transformers."
            ) from error
        self._loader_kwargs = {key: value for key, value in extra.items() if key in unused}
        rope = self._loader_kwargs.keys() & (getattr(config, "rope_parameters", None) or {}).keys()
        override(config, {key: self._loader_kwargs.pop(key) for key in rope}, "backend.model_kwargs.")
        override(config, self._overrides, "model.overrides.")
        if self.random_weights and config.dtype is None and self.checkpoint.is_local:
            with suppress(PointFailure):  # the weights need not be there, or whole
                config.dtype = SavedTensors(self._folder).dtype
        return config

    @cached_property
    def generation_settings(self) -> dict[str, Any]:
        files, name = self.checkpoint, "generation_config.json"
        return read_json(files.at_hand(name) if files.trouble and not self._may_generate() else files.first([name]))

    def _may_generate(self) -> bool:
        classes = [getattr(transformers, name, None) for name in self.config.architectures or ("",)]
        return any(cls is None or cls.can_generate() for cls in classes)

    @contextmanager
    def _in_transformers(self) -> Iterator[None]:
        """Keeps it from a hub that is in trouble, and names the packages that it misses."""
        try:
            with offline_if(self.checkpoint.trouble):
                yield
        except ImportError as error:
            named = re.search(r"requires the ([\w-]+) library|`pip install ([\w -]+)`", str(error))
            if not named:
                raise
            raise missing_package(f"The model {self.name}", (named[1] or named[2]).lower()) from error

    def remote_class(self, auto_name: str) -> str | None:
        classes = getattr(self.config, "auto_map", None) or {}
        return classes.get(auto_name) if self._kwargs.get("trust_remote_code") else None

    def model_class(self, auto_name: str) -> Any:
        with self._in_transformers():
            if remote := self.remote_class(auto_name):
                return get_class_from_dynamic_module(remote, self.name, **self.source_kwargs)
            return super().model_class(auto_name)

    def fetch(self) -> None:
        _ = self.generation_settings
        if self.random_weights:
            for key in sorted(self._kwargs.keys() & {"variant", "use_safetensors", "ignore_mismatched_sizes"}):
                self.session.note(f"backend.model_kwargs.{key}", "backend.no_weights reads no weights")
            return
        tag = f".{self._kwargs['variant']}" if self._kwargs.get("variant") else ""
        safe = [f"model{tag}.safetensors", f"model.safetensors.index{tag}.json"]
        pickled = [f"pytorch_model{tag}.bin", f"pytorch_model.bin.index{tag}.json"]
        names = {None: safe + pickled, True: safe, False: pickled}[self._kwargs.get("use_safetensors")]
        found = self.checkpoint.first(names)
        shards = read_json(found).get("weight_map", {}).values() if found and found.suffix == ".json" else ()
        if not (found and all(map(self.checkpoint.file, sorted(set(shards))))):
            raise PointFailure(
                f"The weights of {self.name} were not found: {safe[0]}, {pickled[0]} or a shard is missing. "
                "Check the checkpoint, and the connection if it is not downloaded yet."
            )
        for filename in internals.extra_files(self.config):
            self.checkpoint.file(filename)

    def instantiate(self, model_class: Any, **kwargs: Any) -> Any:
        with self._in_transformers():
            return (self._with_random_weights if self.random_weights else self._with_own_weights)(model_class, kwargs)

    def _with_random_weights(self, model_class: Any, loader: dict[str, Any]) -> Any:
        config, dtype = copy.deepcopy(self.config_for(model_class)), self._dtype(loader)
        if stored := vars(config).pop("quantization_config", None):
            if (method := stored.get("quant_method", "bitsandbytes")) != "bitsandbytes":
                raise Unsupported(
                    f"The model {self.name} is stored quantized with {method}, and backend.no_weights cannot make such "
                    "weights. Remove that key, or name the unquantized model and choose a quantization for it."
                )
            loader["quantization_config"] = transformers.BitsAndBytesConfig.from_dict(stored)
        if saved := self.generation_settings:
            generation = transformers.GenerationConfig.from_dict(dict(saved))
        else:  # an older checkpoint has these settings in its config.json
            generation = transformers.GenerationConfig.from_model_config(self._settings)
        state = random_state(self.session, model_class, config, dtype)
        arguments = loader | {"config": config, "dtype": dtype, "generation_config": generation}
        return self._load(model_class, state_dict=state, **arguments)[0]

    def _with_own_weights(self, model_class: Any, loader: dict[str, Any]) -> Any:
        try:
            model, report = self._load(model_class, self._folder, **loader)
        except SafetensorError as error:
            raise PointFailure(
                f"A weights file in {self._folder} is damaged or incomplete ({error}). Fetch it again."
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
            self.session.warn(
                "random_weights",
                f"The checkpoint lacks {len(absent)} tensors of {model_class.__name__}, such as {absent[0]}, so they "
                "are random. The timings hold, but the outputs mean nothing; use a checkpoint trained for the task.",
            )
        return model
