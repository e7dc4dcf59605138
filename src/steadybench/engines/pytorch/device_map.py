"""Placing the weights on several devices, through accelerate."""

import importlib
import tempfile
from typing import Any

import torch

from steadybench.config.placement import STRATEGIES
from steadybench.core.errors import Unsupported, suggest
from steadybench.engines.pytorch.outline import outline
from steadybench.engines.pytorch.step import Step


def _name(place: Any) -> str:
    return f"cuda:{place}" if isinstance(place, int) else str(place)


class DeviceMap(Step):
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
