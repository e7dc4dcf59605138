"""The tensors in a folder of safetensors files. Only their headers are read until a tensor is asked for."""

import copy
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from steadybench.core.errors import PointFailure, Unsupported
from steadybench.hf.models.hub import read_json

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_KEY = "model.init_method.path"


class SavedTensors:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @cached_property
    def files(self) -> list[Path]:
        """As save_pretrained names them, if they are so named: the folder may hold other variants beside them."""
        if (whole := self.folder / "model.safetensors").is_file():
            return [whole]
        shards = read_json(self.folder / "model.safetensors.index.json").get("weight_map", {}).values()
        return sorted({self.folder / name for name in shards} or self.folder.glob("*.safetensors"))

    @cached_property
    def slices(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for path in self.files:
            try:
                file: Any = safe_open(path, framework="pt")
            except (SafetensorError, OSError) as error:
                raise PointFailure(f"{path} is missing or damaged ({error}). Fetch or save it again.") from error
            found |= {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118  (it is not a dict)
        return found

    @property
    def dtype(self) -> torch.dtype | None:
        """That of the first float tensor, as transformers takes it."""
        return next(filter(None, (_FLOATS.get(part.get_dtype()) for part in self.slices.values())), None)

    def unused_by(self, model_class: Any, config: Any) -> list[str]:
        """The tensors that the model has no place for. Refuses the folder if it cannot fill the model."""
        with torch.device("meta"):
            model = model_class(copy.deepcopy(config))
        prefix = f"{model_class.base_model_prefix}."
        held = {name.removeprefix(prefix): name for name in self.slices}
        wanted = model.state_dict()
        for name, tensor in wanted.items():
            own = held.pop(name.removeprefix(prefix), None)
            if own is None and name not in model.all_tied_weights_keys:
                raise Unsupported(
                    f"{_KEY}: {self.folder} has no tensor {name}. Give the model the shape that it was saved with, "
                    "and use a folder whose tensors have transformers' names."
                )
            if own and (shape := self.slices[own].get_shape()) != list(tensor.shape):
                raise Unsupported(
                    f"{_KEY}: the tensor {own} in {self.folder} has the shape {shape}, and this model needs "
                    f"{list(tensor.shape)}. Give the model the shape that it was saved with."
                )
            if own and self.slices[own].get_dtype() not in (*_FLOATS, "F64"):
                raise Unsupported(
                    f"{_KEY}: the tensor {own} in {self.folder} is quantized. Measure that folder with backend.model."
                )
        return sorted(held.values())
