"""torchao: its recipes by name, and the quantization of the user's own module."""

from typing import Any

import torch

from steadybench.core.errors import Unsupported, suggest
from steadybench.engines.pytorch.quantized import reach
from steadybench.engines.pytorch.step import Step, arguments_of, refuse_unknown, require

KEY = "backend.quantization_config"


def _plain(name: str) -> str:
    return name.replace("_", "").lower().removesuffix("config")


def _import(module: str) -> Any:
    return require(f"torchao.{module}", f"{KEY}.quant_method=torchao", "torchao")


def recipe(settings: dict[str, Any], others: list[str]) -> Any:
    """`quant_type` names a config class. Its arguments stand alongside, among the `others`, which are not its own."""
    base, library, name = _import("core.config").AOBaseConfig, _import("quantization"), settings.get("quant_type")
    members = vars(library).items()
    kinds = {key: cls for key, cls in members if isinstance(cls, type) and issubclass(cls, base) and cls is not base}
    kind = next((cls for key, cls in kinds.items() if _plain(key) == _plain(str(name))), None)
    if kind is None:
        raise Unsupported(f"{KEY}.quant_type must name a config class of torchao. {suggest(name, sorted(kinds))}")
    settings.update(settings.pop("quant_type_kwargs", None) or {})
    if "group_size" in settings and "granularity" in arguments_of(kind):
        settings["granularity"] = library.PerGroup(settings.pop("group_size"))
    refuse_unknown(KEY, settings, others + arguments_of(kind))
    arguments = {key: value for key, value in settings.items() if key not in others}
    dtypes = {key: getattr(torch, str(value)) for key, value in arguments.items() if key.endswith("_dtype") and value}
    return kind(**arguments | dtypes)


class TorchAo(Step):
    """Every linear layer. A transformers model is quantized by its own loader instead."""

    key = KEY
    _recipe: Any = None

    def prepare(self, loader: dict[str, Any]) -> None:
        if settings := dict(self.config.quantization_config):
            if (method := settings.pop("quant_method")) != "torchao":
                raise Unsupported(f"{KEY}.quant_method={method} does not apply to model=custom. Use torchao.")
            self._recipe = recipe(settings, ["quant_type"])

    def apply(self, model: Any) -> Any:
        if self._recipe:
            _import("quantization").quantize_(model, self._recipe)
        return model

    def effective(self, model: Any) -> dict[str, Any]:
        found = reach(self.session, model, "torchao") if self._recipe else {}
        return found and found | {"quantization": "torchao"}
