"""State dicts of random or saved weights, which transformers loads as it does a checkpoint's.

It reads one tensor at a time, and quantizes, shards or moves it before the next. So every option of the loader works
as it does with real weights, and a quantized model is never held in full precision.
"""

import copy
import math
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from steadybench.config.model import WEIGHTS_KEY
from steadybench.config.quantization import BnbConfig
from steadybench.core.errors import PointFailure, Unsupported
from steadybench.hf.models.hub import read_json
from steadybench.measure.session import Session

# The std of a matrix, from its name, its module and its shape.
Spread = Callable[[str, nn.Module, torch.Size], float]
_NEARLY_ZERO, _SMALL = 1e-3, 0.02
_POOL = 1_048_573
_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_KEY = "model.init_method.path"


class Noise:
    """Random tensors at the speed of a copy.

    Drawing a billion normal numbers takes many seconds. A million are drawn instead, and each tensor is filled with
    that pool again and again, from a start of its own. Its length is prime, so no two rows of a matrix are the same.
    """

    def __init__(self, seed: int) -> None:
        self._pool = torch.randn(_POOL, generator=torch.Generator().manual_seed(seed), dtype=torch.float32)

    def tensor(self, name: str, shape: torch.Size, std: float, dtype: torch.dtype) -> torch.Tensor:
        """Memory of its own, every byte written. The same name gives the same numbers, whatever the dtype."""
        flat = torch.empty(shape.numel(), dtype=dtype)
        start = zlib.crc32(name.encode()) % _POOL
        length = min(len(flat), _POOL)
        first = self._pool[start : start + length]
        flat[:length] = torch.cat((first, self._pool[: length - len(first)])).mul_(std)
        rounds = len(flat) // _POOL
        if rounds:
            flat[_POOL : rounds * _POOL].view(-1, _POOL).copy_(flat[:_POOL])
            flat[rounds * _POOL :] = flat[: len(flat) - rounds * _POOL]
        return flat.view(shape)


@dataclass
class Undrawn:
    """A tensor that is made only when it is read. It answers transformers' loader as a slice of a safetensors file."""

    noise: Noise
    name: str
    shape: torch.Size
    std: float
    dtype: torch.dtype

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def __getitem__(self, index: Any) -> torch.Tensor:
        whole = self.noise.tensor(self.name, self.shape, self.std, self.dtype)
        part = whole[index]
        return whole if part.shape == whole.shape else part.clone()  # a rank's shard must not keep the rest alive


def steady_spread(name: str, module: nn.Module, shape: torch.Size) -> float:
    """1 ÷ √fan_in, with which a layer passes on the size of its input.

    A model's own std is chosen for training, where batch norm makes up for it. At inference it can overflow float16,
    or fade into denormals.
    """
    if isinstance(module, nn.modules.conv._ConvNd):
        return 1 / math.sqrt(shape[1:].numel())
    return 1 / math.sqrt(shape[0] if type(module).__name__ == "Conv1D" else shape[-1])


def _without_matrix(module: nn.Module, name: str, parameter: Any) -> nn.Parameter | None:
    if parameter is None or parameter.is_meta or not parameter.is_floating_point():
        return None
    is_matrix = sum(size > 1 for size in parameter.shape) > 1
    return nn.Parameter(parameter.to("meta"), parameter.requires_grad) if is_matrix else None


def _skeleton(model_class: Any, config: Any, seed: int) -> Any:
    """The model without its matrices. Its norms, biases and buffers are as its own initialisation makes them."""
    hook: Any = _without_matrix  # torch's types leave out that a hook may return a replacement
    with torch.random.fork_rng(devices=[]), register_module_parameter_registration_hook(hook):
        torch.default_generator.manual_seed(seed)
        return model_class(copy.deepcopy(config))


def random_state(
    session: Session, model_class: Any, config: Any, dtype: torch.dtype, spread: Spread | None = None
) -> dict[str, Any]:
    """With no `spread`, the weights are made to look trained: a vector that training starts at 0 is random too."""
    seed = session.experiment.backend.seed
    skeleton, noise = _skeleton(model_class, config, seed), Noise(seed)
    _warn_of_costs(session, skeleton)
    state: dict[str, Any] = {}
    for name, tensor in skeleton.state_dict(keep_vars=True).items():
        if name in skeleton.all_tied_weights_keys or not isinstance(tensor, torch.Tensor):
            continue
        if tensor.is_meta:
            module = skeleton.get_submodule(name.rpartition(".")[0])
            std = (spread or steady_spread)(name, module, tensor.shape)
            state[name] = Undrawn(noise, name, tensor.shape, std, dtype)
        elif spread is None and _is_idle(tensor):
            state[name] = Undrawn(noise, name, tensor.shape, _SMALL, tensor.dtype)
        else:
            state[name] = tensor.detach()
    return state


def _is_idle(tensor: torch.Tensor) -> bool:
    """A bias, gate or layer scale at about 0 would give zeros or denormals to all that follows it."""
    if not (isinstance(tensor, nn.Parameter) and tensor.is_floating_point() and tensor.numel()):
        return False
    return not _NEARLY_ZERO <= tensor.detach().abs().max().item() < math.inf


def _warn_of_costs(session: Session, skeleton: Any) -> None:
    """The work that depends on the weights' values."""
    parts = (f"{path} {type(module).__name__}" for path, module in skeleton.named_modules())
    if any(re.search(r"\bexperts\b|Experts\b|Mo[eE](?![a-z])", part) for part in parts):
        session.warn(
            "random_routing",
            "This model is a mixture of experts, and its weights decide which experts each token goes to. Random "
            "ones route otherwise than trained ones, so its speed may differ. Check it with the real weights.",
        )
    quantization = session.experiment.quantization
    if isinstance(quantization, BnbConfig) and quantization.load_in_8bit and quantization.llm_int8_threshold:
        session.warn(
            "random_outliers",
            "LLM.int8 takes a slower path for activations above quantization.llm_int8_threshold. Trained weights give "
            "many and random ones few, so the real model may be slower. A threshold of 0 makes the two alike.",
        )


class SavedTensors:
    """The tensors in a folder of safetensors files. Only their headers are read until a tensor is asked for."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @cached_property
    def files(self) -> list[Path]:
        """As save_pretrained names them, if they are so named: the folder may hold other variants beside them."""
        own = str(read_json(self.folder / "config.json").get(WEIGHTS_KEY) or "model.safetensors")
        if own.endswith(".safetensors") and (self.folder / own).is_file():
            return [self.folder / own]
        shards = read_json(self.folder / f"{own.removesuffix('.index.json')}.index.json").get("weight_map", {}).values()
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
