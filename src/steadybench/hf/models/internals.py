"""The private parts of transformers that we touch. `tests/models/test_internals.py` fails when one moves."""

from typing import Any

from transformers import GenerationConfig
from transformers.quantizers import auto
from transformers.quantizers.base import HfQuantizer


def attention(config: Any) -> str:
    return str(config._attn_implementation)


def choose_attention(config: Any, name: str) -> None:
    config._attn_implementation = name


def extra_files(config: Any) -> tuple[str, ...]:
    """Weights that a few model types keep beside the main ones. Older releases have none."""
    return tuple(getattr(type(config), "extra_files", ()))


def generation_settings(model: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """What `generate(**kwargs)` goes by, where that is not the library's default."""
    merged, _ = model._prepare_generation_config(None, **kwargs)
    defaults = vars(GenerationConfig()) | merged._get_default_generation_params()
    found = {key: value for key in defaults if (value := getattr(merged, key)) not in (None, defaults[key])}
    return {key: value for key, value in found.items() if not key.startswith("_") and key != "transformers_version"}


def quantization_configs() -> dict[str, Any]:
    """The config class of each method."""
    return dict(auto.AUTO_QUANTIZATION_CONFIG_MAPPING)


def stored_method(config: Any) -> str | None:
    """The quantization that a checkpoint was saved in."""
    for part in (config, config.get_text_config(decoder=True)):
        if stored := vars(part).get("quantization_config"):
            return str(stored.get("quant_method", "bitsandbytes"))
    return None


def loaded_method(model: Any) -> str | None:
    method = vars(model).get("quantization_method")
    return getattr(method, "value", method)  # most are members of an enum


def check_quantizer(config: Any, stored: bool, device_map: Any) -> None:
    """Raises what loading would, if the method cannot run here."""
    quantizer = auto.AutoHfQuantizer.from_config(config, pre_quantized=stored)
    quantizer.validate_environment(device_map=device_map, weights_only=True)


def never_quantized(model: Any) -> list[str]:
    """The output head, and what is tied to it."""
    return list(HfQuantizer.get_modules_to_not_convert(model))
