"""An adapter that peft saved: where it is, what it says of its model, and putting it on that model."""

import importlib
import os
import posixpath
import re
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open

from steadybench.config.model import ADAPTER_CONFIG
from steadybench.config.pytorch import BNB_INTERNALS
from steadybench.core.errors import PointFailure, Unsupported, missing_package
from steadybench.hf.models import census, internals
from steadybench.hf.models.hub import Repository, read_json
from steadybench.measure.session import Session

# peft's name for the task of each auto class.
TASK_TYPES = {
    "AutoModel": "FEATURE_EXTRACTION",
    "AutoModelForCausalLM": "CAUSAL_LM",
    "AutoModelForQuestionAnswering": "QUESTION_ANS",
    "AutoModelForSeq2SeqLM": "SEQ_2_SEQ_LM",
    "AutoModelForSequenceClassification": "SEQ_CLS",
    "AutoModelForTokenClassification": "TOKEN_CLS",
}
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_WRAPPERS = re.compile(r"^base_model\.model\.|\.(base_layer|token_adapter)(?=\.)")
_COPY = re.compile(r"\.(modules_to_save|original_module)\.")
_HEAD = re.compile(r"(classifier|score)(\.out_proj)?\.weight")
_FOR_ANY_REPOSITORY = ("token", "cache_dir", "local_files_only", "force_download")


def import_peft(needed_by: str, kind: str) -> Any:
    """With what it would import on making its first layer, where that exists."""
    for module in (BNB_INTERNALS, f"peft.tuners.{kind.lower()}.bnb", "peft.utils.transformers_weight_conversion"):
        with suppress(ImportError):
            importlib.import_module(module)
    try:
        return importlib.import_module("peft")
    except ImportError:
        raise missing_package(needed_by, "peft") from None


def split_name(name: str) -> tuple[str, dict[str, str]]:
    """OWNER/REPOSITORY/SUBFOLDER as a hub name and the loader's argument for the rest."""
    parts = name.split("/", 2)
    if len(parts) < 3 or name.startswith((".", "/")) or os.path.exists(parts[0]):
        return name, {}
    return "/".join(parts[:2]), {"subfolder": parts[2]}


def adapters_in(files: Repository) -> list[str]:
    """Each as `backend.adapter` would name it. peft saves all but the default one in subfolders."""
    patterns = [f"{'*/' * depth}{name}" for depth in range(3) for name in (ADAPTER_CONFIG, *_WEIGHTS)]
    folders = {posixpath.dirname(path) for pattern in patterns for path in files.matching(pattern)}
    return [posixpath.join(files.label, folder).rstrip("/") for folder in sorted(folders)]


def _one_line(error: Exception) -> str:
    text = re.sub(r".*?(size mismatch for .*?\))\.( size mismatch.*)?$", r"\1", " ".join(str(error).split()))
    return text[:400].rstrip(".") or type(error).__name__


class SavedAdapter:
    """peft is imported only for `prepare` and `put_on`."""

    def __init__(self, files: Repository, config: Path) -> None:
        self.files, self.name, self._folder = files, files.label, config.parent
        self._settings = read_json(config, "save the adapter again")
        self.kind = str(self._settings.get("peft_type"))
        self.base_name = str(self._settings.get("base_model_name_or_path") or "")
        self.changed_labels = False  # whether its head has another size than the base model's
        self._facts: dict[str, Any] = {}

    @classmethod
    def inside(cls, files: Repository) -> Self | None:
        config = files.first([ADAPTER_CONFIG], essential=False)
        return cls(files, config) if config else None

    @classmethod
    def named(cls, session: Session, name: str, kwargs: dict[str, Any]) -> Self:
        name, where = split_name(name)
        shared = {key: kwargs[key] for key in _FOR_ANY_REPOSITORY if key in kwargs}
        files = Repository(session, name, None, shared | where, "adapter")
        if config := files.file(ADAPTER_CONFIG):
            return cls(files, config)
        inner = [found for found in adapters_in(files) if found != files.label]
        step = f"Use backend.adapter={inner[0]}" if inner else "Name a folder that peft's save_pretrained wrote"
        raise PointFailure(f"The adapter {files.label} has no {ADAPTER_CONFIG}. {step}.")

    def base(self, session: Session, kwargs: dict[str, Any]) -> tuple[Repository, Path]:
        """The model that it was trained on, and that model's config."""
        step = f"Name the base model yourself: backend.model=NAME_OR_FOLDER backend.adapter={self.name}"
        if not self.base_name:
            raise Unsupported(f"The adapter {self.name} does not say which model it was trained on. {step}")
        files = Repository(session, self.base_name, self._settings.get("revision"), kwargs, "base model")
        try:
            if config := files.file("config.json"):
                return files, config
            problem = "That has no config.json."
        except PointFailure as failure:
            problem = str(failure)
        raise PointFailure(f"The adapter {self.name} was trained on {self.base_name}. {problem} {step}")

    @cached_property
    def weights(self) -> Path:
        if found := self.files.first(_WEIGHTS):
            return found
        raise PointFailure(f"The adapter {self.name} has no {_WEIGHTS[0]}. Save or fetch it again.")

    @cached_property
    def shapes(self) -> dict[str, list[int]]:
        """Of its tensors. One that takes the place of a model's own, as a trained head does, has that one's name."""
        try:
            if self.weights.suffix == ".bin":
                tensors = torch.load(self.weights, "meta", weights_only=True)
                saved = {name: list(tensor.shape) for name, tensor in tensors.items()}
            else:
                file: Any = safe_open(self.weights, framework="pt")
                saved = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118  (no dict)
        except (SafetensorError, RuntimeError, EOFError, UnpicklingError) as error:
            raise PointFailure(f"{self.weights} is damaged or incomplete. Save or fetch it again.") from error
        return {_WRAPPERS.sub("", name): shape for name, shape in saved.items()}

    def shape(self, config: Any) -> None:
        """Gives a base model's config the head that the adapter was trained with."""
        task_type = self._settings.get("task_type")
        names: tuple[str, ...] = ()
        if saved := (self._settings.get("auto_mapping") or {}).get("base_model_class"):
            names = (saved,)
        elif not (config.architectures and str(task_type).endswith("_LM")):  # a vision model's is CAUSAL_LM too
            auto = next((name for name, kind in TASK_TYPES.items() if kind == task_type), None)
            names = internals.model_class_names(auto, config)[:1] if auto else ()
        config.architectures = list(names) or config.architectures
        if any(name.endswith("Classification") for name in names):
            for labels in (shape[0] for name, shape in self.shapes.items() if _HEAD.fullmatch(name)):
                if labels != config.num_labels:
                    config.num_labels, self.changed_labels = labels, True

    def prepare(self, merge: bool) -> Any:
        """Imports, downloads and refuses, so that `put_on` need not. Returns peft's config."""
        peft = import_peft(f"The adapter {self.name}", self.kind)
        if self.kind not in {kind.value for kind in peft.PEFT_TYPE_TO_CONFIG_MAPPING}:
            raise Unsupported(
                f"The adapter {self.name} has the peft_type {self.kind}, which peft {peft.__version__} does not know. "
                "Upgrade peft, or name an adapter that it saved."
            )
        try:
            config = peft.PeftConfig.from_pretrained(str(self._folder))
        except (ValueError, TypeError) as error:
            raise PointFailure(
                f"peft cannot read {self._folder / ADAPTER_CONFIG}: {_one_line(error)}. Mend it, or save it again."
            ) from error
        config.inference_mode, config.base_model_name_or_path = True, None
        if unknown := sorted(key for key, value in self._settings.items() if value and key not in vars(config)):
            self.files.session.warn(
                "option_ignored",
                f"peft {peft.__version__} ignores {', '.join(unknown)} in the config of the adapter {self.name}, so "
                "the outputs may not be those that it was trained for. Upgrade peft.",
            )
        if merge and (config.is_prompt_learning or config.is_adaption_prompt):
            raise Unsupported(
                f"The adapter {self.name} is a {self.kind}, which adds tokens and cannot be merged into weights. "
                "Remove backend.merge_adapter."
            )
        _ = self.shapes
        return config

    def put_on(self, model: Any, config: Any, merge: bool) -> Any:
        """Changes the model in place, and returns what is to be called. Every tensor must find its place."""
        if any(weight.is_meta for weight in model.parameters()):
            raise Unsupported(
                f"peft cannot put the adapter {self.name} on offloaded weights without placing them anew. "
                "Remove backend.device_map."
            )
        self._grow_vocabulary(model)
        before = census.parameter_count(model)
        try:
            adapted = self._loaded(model, config)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError, LookupError, TypeError, AttributeError) as error:
            trained = f" It was trained on {self.base_name}." if self.base_name else ""
            raise Unsupported(
                f"The adapter {self.name} does not fit this {type(model).__name__}: {_one_line(error)}.{trained} "
                "Name that model as backend.model, with the backend.task that it was trained for."
            ) from error
        self._facts = {"adapter": self.name, "peft_type": self.kind, "adapter_merged": merge}
        if merge:
            try:
                return adapted.merge_and_unload()
            except (NotImplementedError, ValueError, AttributeError, TypeError) as error:
                raise Unsupported(
                    f"peft cannot merge the adapter {self.name} into these weights: {_one_line(error)}. "
                    "Remove backend.merge_adapter."
                ) from error
        self._facts["adapter_parameters"] = census.parameter_count(adapted) - before
        if config.is_prompt_learning:
            self._facts["virtual_tokens"] = config.num_virtual_tokens
        return adapted

    def _loaded(self, model: Any, config: Any) -> Any:
        """peft's own check refuses the second copy of an embedding that peft saves with added tokens."""
        adapted = importlib.import_module("peft").get_peft_model(model, config)
        options = {"torch_device": "cpu", "strict_adapter_check": "ignore", "is_trainable": not config.inference_mode}
        report = adapted.load_adapter(str(self._folder), "default", **options)
        if spare := [name for name in report.unexpected_keys if not _COPY.search(name)]:
            raise ValueError(
                f"there is no place for {len(spare)} of its tensors, such as {_WRAPPERS.sub('', spare[0])}"
            )
        if absent := report.missing_keys:
            raise ValueError(f"it lacks {len(absent)} tensors, such as {_WRAPPERS.sub('', absent[0])}")
        return adapted

    def _grow_vocabulary(self, model: Any) -> None:
        """An adapter that was trained with added tokens brings the whole embedding."""
        for path, module in model.named_modules():
            rows = self.shapes.get(f"{path}.weight", [0])[0] if isinstance(module, torch.nn.Embedding) else 0
            if rows and rows != module.num_embeddings and module is model.get_input_embeddings():
                model.resize_token_embeddings(rows, mean_resizing=False)
                return

    def effective(self, model: Any) -> dict[str, Any]:
        """Of what `put_on` returned."""
        return self._facts | {"adapter_modules": len(census.adapter_modules(model))}
