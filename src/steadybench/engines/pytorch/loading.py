"""The options that go straight to transformers' loader."""

import importlib
import re
import tempfile
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook

from steadybench.config.backend import STRATEGIES
from steadybench.core.errors import Unsupported, suggest
from steadybench.engines.pytorch.outline import outline
from steadybench.engines.pytorch.step import Step
from steadybench.hf.models import internals


def _name(place: Any) -> str:
    return f"cuda:{place}" if isinstance(place, int) else str(place)


class DeviceMap(Step):
    """Places the weights on several devices, through accelerate."""

    key = "backend.device_map"

    def prepare(self, loader: dict[str, Any]) -> None:
        asked, given = self.config.device_map, self.config.model_kwargs
        if asked is None:
            return
        accelerate = importlib.import_module("accelerate.utils")
        if asked in STRATEGIES:
            loader["device_map"] = asked
            if limits := given.get("max_memory"):  # a config's keys are text, and accelerate numbers its GPUs
                loader["max_memory"] = {int(key) if str(key).isdigit() else key: size for key, size in limits.items()}
            if self.engine.device.type == "cpu":  # or accelerate would take any GPU that it finds
                limits = limits or accelerate.get_max_memory()
                loader["max_memory"] = {place: size for place, size in limits.items() if place in ("cpu", "disk")}
        elif isinstance(asked, str):
            loader["device_map"] = {"": self._place(asked)}
        else:
            self._check_paths(list(asked))
            loader["device_map"] = {path: self._place(place) for path, place in asked.items()}
        if "offload_folder" not in given:
            loader["offload_folder"] = self.session.cleanup.enter_context(tempfile.TemporaryDirectory())

    def _place(self, name: str) -> int | str:
        if not name.startswith("cuda"):
            return name
        index = int(name.partition(":")[2] or self.engine.device.index)
        if index >= torch.cuda.device_count():
            raise Unsupported(
                f"backend.device_map names {name}, which is absent: {torch.cuda.device_count()} GPUs are visible, "
                "numbered from cuda:0. Correct the map."
            )
        return index

    def _check_paths(self, paths: list[str]) -> None:
        model = outline(self.engine)
        modules = [path for path, _ in model.named_modules()]
        weights = [path for path, _ in model.named_parameters()]
        for path in paths:
            if path not in (*modules, *weights):
                near = [name for name in modules if name and name.count(".") <= max(1, path.count("."))]
                raise Unsupported(f"backend.device_map: no module is at {path}. {suggest(path, near, 'paths')}")
        for weight in () if "" in paths else weights:
            if not f"{weight}.".startswith(tuple(f"{path}." for path in paths)):
                raise Unsupported(f"backend.device_map gives {weight} no place. Add it, or a module that holds it.")

    def effective(self, model: Any) -> dict[str, Any]:
        if self.config.device_map is None:
            return {}
        base = self.engine.base
        away = sum(weight.numel() for weight in base.parameters() if weight.is_meta)
        if away:
            self.session.warn(
                "offloaded",
                f"{away:,} parameters are offloaded and are fetched again in every call. The timings include that, "
                "and the memory of the weights leaves them out. To avoid it, quantize or give the model more memory.",
            )
        places = getattr(base, "hf_device_map", None) or {"": self.engine.devices()[0]}
        return {"device_map": {path: _name(place) for path, place in places.items()}, "offloaded_parameters": away}


class LowMemory(Step):
    """transformers 5 takes this option and drops it."""

    key = "backend.low_cpu_mem_usage"
    _built_empty: bool | None = None

    def prepare(self, loader: dict[str, Any]) -> None:
        if self.config.low_cpu_mem_usage is not None:
            loader["low_cpu_mem_usage"] = self.config.low_cpu_mem_usage

    def loading(self) -> AbstractContextManager[Any]:
        if self.config.low_cpu_mem_usage is None:
            return nullcontext()
        return register_module_parameter_registration_hook(self._see)

    def _see(self, module: Any, name: str, parameter: Any) -> None:
        if not self._built_empty and parameter is not None:
            self._built_empty = parameter.is_meta

    def effective(self, model: Any) -> dict[str, Any]:
        if self.config.low_cpu_mem_usage is None:
            return {}
        how = "built empty and filled tensor by tensor" if self._built_empty else "built in full and then filled"
        self.session.warn(
            "option_ignored",
            f"transformers ignores backend.low_cpu_mem_usage: the model was {how}, as it is with either value. "
            "Remove the key.",
        )
        return {"low_cpu_mem_usage": self._built_empty}


class Attention(Step):
    key = "backend.attn_implementation"

    def prepare(self, loader: dict[str, Any]) -> None:
        asked = self.config.attn_implementation
        if asked is None:
            return
        if re.fullmatch(r"flash_attention_\d", asked) and self.engine.device.type != "cuda":
            raise Unsupported(
                f"backend.attn_implementation={asked} needs a CUDA GPU and the flash-attn package, and the device is "
                f"{self.engine.device}. Use sdpa or eager."
            )
        outline(self.engine, asked)  # a model refuses what it cannot run as it is built
        loader["attn_implementation"] = asked

    def effective(self, model: Any) -> dict[str, Any]:
        asked, used = self.config.attn_implementation, internals.attention(self.engine.base.config)
        if not any(re.search("att(n|ention)", f"{path} {type(part)}", re.I) for path, part in model.named_modules()):
            used = None
            if asked:
                self.session.note(self.key, "this model has no attention layer")
        elif asked not in (None, used):
            self.session.warn(
                "attention_differs",
                f"{asked} attention was asked for, but transformers used {used}. Read these as the figures of {used}.",
            )
        return {"attention": used}
