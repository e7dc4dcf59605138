"""Quantization by any method that transformers knows, other than bitsandbytes."""

import importlib
import inspect
from typing import Any

import torch
from transformers.quantizers import auto

from steadybench.config.quantization_map import BITSANDBYTES
from steadybench.core.errors import Unsupported, missing_package, suggest
from steadybench.engines.pytorch.step import Step
from steadybench.hf.models import census

KEY = "backend.quantization_config"
# The module that a method imports, and its package. For any other method transformers' own message is passed on.
_PACKAGES = {
    "aqlm": ("aqlm", "aqlm"),
    "auto-round": ("auto_round", "auto-round"),
    "awq": ("gptqmodel", "gptqmodel"),
    "compressed-tensors": ("compressed_tensors", "compressed-tensors"),
    "gptq": ("gptqmodel", "gptqmodel"),
    "hqq": ("hqq", "hqq"),
    "quanto": ("optimum.quanto", "optimum-quanto"),
    "torchao": ("torchao", "torchao"),
}


def _arguments_of(cls: Any) -> list[str]:
    parameters = inspect.signature(cls).parameters.values()
    return [item.name for item in parameters if item.kind not in (item.VAR_KEYWORD, item.VAR_POSITIONAL)]


def _refuse_unknown(settings: dict[str, Any], known: list[str]) -> None:
    """transformers' config classes take any argument and drop those that they do not know."""
    for key in settings:
        if key not in known:
            raise Unsupported(f"Unknown key {KEY}.{key}. {suggest(key, known, 'keys')}")


def _plain(name: str) -> str:
    return name.replace("_", "").lower().removesuffix("config")


def _torchao_config(config_class: Any, settings: dict[str, Any]) -> Any:
    """transformers wants an object as `quant_type`. A config names its class, and gives its arguments alongside."""
    own, name = _arguments_of(config_class), settings.get("quant_type")
    if isinstance(name, dict):  # as a checkpoint's config.json has it
        _refuse_unknown(settings, own)
        return config_class.from_dict(settings)
    base = importlib.import_module("torchao.core.config").AOBaseConfig
    library = importlib.import_module("torchao.quantization")
    members = vars(library).items()
    kinds = {key: cls for key, cls in members if isinstance(cls, type) and issubclass(cls, base) and cls is not base}
    kind = next((cls for key, cls in kinds.items() if _plain(key) == _plain(str(name))), None)
    if kind is None:
        raise Unsupported(f"{KEY}.quant_type must name a config class of torchao. {suggest(name, sorted(kinds))}")
    settings.update(settings.pop("quant_type_kwargs", None) or {})
    if "group_size" in settings and "granularity" in _arguments_of(kind):
        settings["granularity"] = library.PerGroup(settings.pop("group_size"))
    _refuse_unknown(settings, own + _arguments_of(kind))
    arguments = {key: value for key, value in settings.items() if key not in own}
    dtypes = {key: getattr(torch, str(value)) for key, value in arguments.items() if key.endswith("_dtype") and value}
    quant_type = kind(**arguments | dtypes)
    return config_class(**{key: value for key, value in settings.items() if key in own} | {"quant_type": quant_type})


class QuantMethod(Step):
    key = KEY

    @property
    def _method(self) -> str | None:
        method = self.config.quantization_config.get("quant_method")
        return None if method == BITSANDBYTES else method

    def prepare(self, loader: dict[str, Any]) -> None:
        method = self._method
        if method is None:
            return
        classes = {name: cls for name, cls in auto.AUTO_QUANTIZATION_CONFIG_MAPPING.items() if BITSANDBYTES not in name}
        if method not in classes:
            known = suggest(method, [BITSANDBYTES, *sorted(classes)])
            raise Unsupported(f"{KEY}.quant_method={method} is not known to transformers. {known}")
        if method in _PACKAGES:
            try:
                importlib.import_module(_PACKAGES[method][0])
            except ImportError:
                raise missing_package(f"{KEY}.quant_method={method}", _PACKAGES[method][1]) from None
        settings = {key: value for key, value in self.config.quantization_config.items() if key != "quant_method"}
        if method == "torchao":
            config = _torchao_config(classes[method], settings)
            importlib.import_module("transformers.integrations.torchao")
        else:
            _refuse_unknown(settings, _arguments_of(classes[method]))
            config = classes[method](**settings)
        stored = getattr(self.engine.source.config, "quantization_config", None)
        if stored:
            self._check_stored(method, stored)
        quantizer = auto.AutoHfQuantizer.from_config(config, pre_quantized=bool(stored))
        quantizer.validate_environment(device_map=loader.get("device_map"), weights_only=True)
        loader["quantization_config"] = config

    def _check_stored(self, method: str, stored: dict[str, Any]) -> None:
        if stored.get("quant_method") != method:
            raise Unsupported(
                f"The checkpoint is quantized already, with {stored.get('quant_method')}, so {method} cannot be "
                f"applied. Remove {KEY}, or use an unquantized checkpoint."
            )
        self.session.warn(
            "quantized_already",
            f"The checkpoint is quantized already, so its own settings hold, and {KEY} can choose only how it is "
            "loaded, such as its kernel. To quantize it otherwise, use an unquantized checkpoint.",
        )

    def effective(self, model: Any) -> dict[str, Any]:
        method = getattr(self.engine.base, "quantization_method", None)
        layers = census.quantized_modules(model)
        if self._method and not layers:
            self.session.warn(
                "nothing_quantized",
                f"{self._method} quantized no layer of this model on this device, so these are the figures of an "
                "unquantized model. The worker's log may say why; try another method or other settings.",
            )
        if not (method and layers):
            return {}
        name = getattr(method, "value", method)
        return {"quant_method": name} | ({} if name == BITSANDBYTES else {"quantization": name})
