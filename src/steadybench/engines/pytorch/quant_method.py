"""Quantization by any method that transformers knows, other than bitsandbytes."""

import importlib
from typing import Any

from steadybench.config.quantization import BITSANDBYTES, BnbConfig
from steadybench.core.errors import Unsupported, suggest
from steadybench.engines.pytorch import torchao
from steadybench.engines.pytorch.outline import outline
from steadybench.engines.pytorch.quantized import reach
from steadybench.engines.pytorch.step import Step, arguments_of, refuse_unknown, require
from steadybench.hf.models import census, internals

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


def _torchao_config(config_class: Any, settings: dict[str, Any]) -> Any:
    """transformers wants an object as `quant_type`. A config names its class, and gives its arguments alongside."""
    own, name = arguments_of(config_class), settings.get("quant_type")
    if isinstance(name, dict):  # as a checkpoint's config.json has it
        refuse_unknown(KEY, settings, own)
        return config_class.from_dict(settings)
    quant_type = torchao.recipe(settings, own)
    return config_class(**{key: value for key, value in settings.items() if key in own} | {"quant_type": quant_type})


class QuantMethod(Step):
    key = KEY

    @property
    def _method(self) -> str | None:
        method = self.config.quantization_config.get("quant_method")
        return None if method == BITSANDBYTES else method

    def prepare(self, loader: dict[str, Any]) -> None:
        method, stored = self._method, internals.stored_method(self.engine.source.config)
        if stored not in (None, BITSANDBYTES):
            internals.rehearse_quantizer(outline(self.engine), loader.get("device_map"))
        if method is None:
            return
        classes = {name: cls for name, cls in internals.quantization_configs().items() if BITSANDBYTES not in name}
        if method not in classes:
            known = suggest(method, [BITSANDBYTES, *sorted(classes)])
            raise Unsupported(f"{KEY}.quant_method={method} is not known to transformers. {known}")
        if method in _PACKAGES:
            require(_PACKAGES[method][0], f"{KEY}.quant_method={method}", _PACKAGES[method][1])
        settings = {key: value for key, value in self.config.quantization_config.items() if key != "quant_method"}
        if method == "torchao":
            config = _torchao_config(classes[method], settings)
            importlib.import_module("transformers.integrations.torchao")
        else:
            refuse_unknown(KEY, settings, arguments_of(classes[method]))  # the class would drop them
            config = classes[method](**settings)
        if stored:
            self._check_stored(method, stored)
        internals.check_quantizer(config, bool(stored), loader.get("device_map"))
        loader["quantization_config"] = config

    def _check_stored(self, method: str, stored: str) -> None:
        if stored != method:
            raise Unsupported(
                f"The checkpoint is quantized already, with {stored}, so {method} cannot be "
                f"applied. Remove {KEY}, or use an unquantized checkpoint."
            )
        self.session.warn(
            "quantized_already",
            f"The checkpoint is quantized already, so its own settings hold, and {KEY} can choose only how it is "
            "loaded, such as its kernel. To quantize it otherwise, use an unquantized checkpoint.",
        )

    def effective(self, model: Any) -> dict[str, Any]:
        """For every method, bitsandbytes too, whose own step names the format."""
        asked = BITSANDBYTES if isinstance(self.session.experiment.quantization, BnbConfig) else self._method
        loaded = internals.loaded_method(self.engine.base) if census.quantized_modules(model) else None
        method = asked or loaded
        found = reach(self.session, model, method) if method else {}
        return found | ({"quantization": method} if found and method != BITSANDBYTES else {})
