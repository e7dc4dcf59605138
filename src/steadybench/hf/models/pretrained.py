"""A model from a checkpoint."""

import copy
import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import transformers
from safetensors import SafetensorError
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from steadybench.config.model import ADAPTER_CONFIG, WEIGHTS_KEY, PretrainedConfig, about_file
from steadybench.core.errors import PointFailure, Unsupported, missing_package
from steadybench.hf.models import internals
from steadybench.hf.models.adapter import SavedAdapter, adapters_in, split_name
from steadybench.hf.models.hub import HUB_KEYS, Repository, folder_digest, offline_if, read_json
from steadybench.hf.models.source import CODE_KEYS, Source, override
from steadybench.hf.models.weights import SavedTensors, random_state
from steadybench.measure.session import Session

# Published checkpoints leave these out: one serves training alone, and no decoder reads its encoder's pooler.
_UNREAD = re.compile(r"masked_spec_embed$|^encoder\.pooler\.")
_PROCESSOR_FILES = (["tokenizer_config.json"], ["preprocessor_config.json", "processor_config.json"])


def _shards(file: Path | None) -> list[str]:
    """Those that it lists, if it is an index."""
    return sorted(set(read_json(file).get("weight_map", {}).values())) if file and file.suffix == ".json" else []


def _about_first(files: Repository, *patterns: str) -> str | None:
    """What it holds in place of a checkpoint, and which keys run that."""
    paths = (posixpath.join(files.label, name) for pattern in patterns for name in files.matching(pattern))
    return next(filter(None, map(about_file, paths)), None)


class Pretrained(Source):
    checkpoint: Repository

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        spec = session.experiment.model
        assert isinstance(spec, PretrainedConfig) and spec.name_or_path
        self._overrides = spec.overrides
        backend, name = session.experiment.backend, spec.name_or_path
        if name == backend.adapter:
            name, where = split_name(name)
            self._kwargs = self._kwargs | where
        files = self.checkpoint = Repository(session, name, spec.revision, self._kwargs)
        if files.is_local and spec.revision:
            session.note("model.revision", "the model is a local folder")
        # peft never asks for a config.json, so a cache that it filled does not say that there is none.
        is_alone = files.trouble and files.at_hand(ADAPTER_CONFIG) and not files.at_hand("config.json")
        config = None if is_alone else files.file("config.json")
        self.adapter = SavedAdapter.inside(files)
        if config is None:
            if not self.adapter:
                raise PointFailure(self._not_a_checkpoint(files))
            self._kwargs = {key: value for key, value in self._kwargs.items() if key not in ("revision", "subfolder")}
            self.checkpoint, config = self.adapter.base(session, self._kwargs)
        self.name = self.checkpoint.name
        self._folder, self._settings = config.parent, read_json(config)  # the weights are there after `fetch`
        if backend.adapter and not (self.adapter and backend.adapter == spec.name_or_path):
            self.adapter = SavedAdapter.named(session, backend.adapter, self._kwargs)
        self._tell_of_adapters(files)

    def _not_a_checkpoint(self, files: Repository) -> str:
        where = f" in the subfolder {self._kwargs['subfolder']}" if self._kwargs.get("subfolder") else ""
        start = f"The model {files.name} has no config.json{where}, so it is not a transformers checkpoint."
        if inner := [name for name in adapters_in(files) if name != files.label]:
            return f"{start} It holds adapters: in its place give backend.adapter={' or '.join(inner[:3])}."
        known = _about_first(
            files, "*.onnx", "onnx/*.onnx", "*.gguf", "*.pt2", "*.safetensors", "*.pt", "*.pth", "*.ckpt"
        )
        return f"{start} {known or 'Name a model saved with save_pretrained.'}"

    def _tell_of_adapters(self, named: Repository) -> None:
        adapter, session = self.adapter, self.session
        places = {files.label: files for files in (named, self.checkpoint, *([adapter.files] if adapter else ()))}
        found = [name for files in places.values() for name in adapters_in(files)]
        running = adapter and os.path.realpath(adapter.name)
        if others := [name for name in dict.fromkeys(found) if os.path.realpath(name) != running]:
            more = f" and {len(others) - 3} more" if others[3:] else ""
            session.warn(
                "adapter_skipped",
                f"These adapters lie with the model and did not run: {', '.join(others[:3])}{more}. "
                f"To measure one, set backend.adapter={others[0]}.",
            )
        if not adapter:
            if session.experiment.backend.merge_adapter:
                session.note("backend.merge_adapter", "the model has no saved adapter")
            return
        theirs, ours = (os.path.basename(os.path.abspath(name)) for name in (adapter.base_name, self.name))
        if adapter.base_name and adapter.files is not self.checkpoint and theirs != ours:
            session.warn(
                "other_base",
                f"The adapter {adapter.name} was trained on {adapter.base_name}, and runs on {self.name}. The timings "
                "hold; the outputs do only if those are the same model.",
            )

    def fingerprint(self) -> str:
        parts = [self.checkpoint.fingerprint()]
        if self.adapter:
            parts += [self.adapter.files.fingerprint(), self.adapter.files.subfolder]
        if self.checkpoint.is_local and "/" in (own := self._own_weights or ""):
            parts.append(folder_digest((self._folder / own).parent))
        return " ".join(filter(None, parts))

    def processor_files(self) -> tuple[Repository | None, dict[str, Any]]:
        """An adapter's own come first, since training may have added tokens or a chat template."""
        if self.adapter and (own := self.adapter.files) is not self.checkpoint:
            has = [[files.first(kind, False) for kind in _PROCESSOR_FILES] for files in (own, self.checkpoint)]
            if any(has[0]) and all(ours or not theirs for ours, theirs in zip(*has, strict=True)):
                revision = None if own.is_local else own.revision
                return own, self.source_kwargs | {"revision": revision, "subfolder": own.subfolder}
        return super().processor_files()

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
        if self.adapter:
            self.adapter.shape(config)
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
        names = self._weight_names()
        found = self.checkpoint.first(names)
        if not (found and all(map(self.checkpoint.file, _shards(found)))):
            whole = ", ".join(name for name in names if not name.endswith(".json")) or names[0]
            step = (
                None if found else _about_first(self.checkpoint, "*.onnx", "onnx/model.onnx", "onnx/*.onnx", "*.gguf")
            )
            raise PointFailure(
                f"The weights of {self.name} were not found: {whole} or a shard is missing. "
                + (step or "Check the checkpoint, and the connection if it is not downloaded yet.")
            )
        for filename in internals.extra_files(self.config):
            self.checkpoint.file(filename)

    @property
    def _own_weights(self) -> str | None:
        """The file that the config names in place of the usual ones."""
        return cast("str | None", (self._settings | self._overrides).get(WEIGHTS_KEY))

    def _weight_names(self) -> list[str]:
        if own := self._own_weights:
            if not own.endswith((".safetensors", ".safetensors.index.json")) or ".." in own or own[0] == "/":
                raise Unsupported(f"{WEIGHTS_KEY}={own} must name a safetensors file inside {self.name}. Correct it.")
            return [own]
        tag = f".{self._kwargs['variant']}" if self._kwargs.get("variant") else ""
        safe = [f"model{tag}.safetensors", f"model.safetensors.index{tag}.json"]
        pickled = [f"pytorch_model{tag}.bin", f"pytorch_model.bin.index{tag}.json"]
        return {None: safe + pickled, True: safe, False: pickled}[self._kwargs.get("use_safetensors")]

    def stored_bytes(self) -> int:
        for name in self._weight_names():
            with suppress(PointFailure):
                names = _shards(self.checkpoint.file(name)) if name.endswith(".json") else [name]
                if size := sum(map(self.checkpoint.size, names)):
                    return size
        return 0

    def instantiate(self, model_class: Any, **kwargs: Any) -> Any:
        with self._in_transformers():
            return (self._with_random_weights if self.random_weights else self._with_own_weights)(model_class, kwargs)

    def _with_random_weights(self, model_class: Any, loader: dict[str, Any]) -> Any:
        config, dtype = copy.deepcopy(self.config_for(model_class)), self._dtype(loader)
        method = internals.stored_method(config)
        if stored := vars(config).pop("quantization_config", None):
            if method != "bitsandbytes":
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
        replaced = self.adapter.shapes if self.adapter else {}
        if self.checkpoint.at_hand(ADAPTER_CONFIG):
            loader = loader | internals.without_adapter()
        if self.adapter and self.adapter.changed_labels:
            loader = loader | {"ignore_mismatched_sizes": True}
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
        absent = [name for name in absent if not (_UNREAD.search(name) or name in replaced)]
        if absent:
            self.session.warn(
                "random_weights",
                f"The checkpoint lacks {len(absent)} tensors of {model_class.__name__}, such as {absent[0]}, so they "
                "are random. The timings hold, but the outputs mean nothing; use a checkpoint trained for the task.",
            )
        return model
