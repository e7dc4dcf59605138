"""`backend.quantization_config`, the quantization group written as a map, and the deprecated key that feeds it."""

from typing import TYPE_CHECKING, Any

from steadybench.config.quantization import BnbConfig, NoQuantization
from steadybench.config.schema import Notices
from steadybench.core.errors import ConfigError, Unsupported

if TYPE_CHECKING:
    from steadybench.config.experiment import Experiment

BITSANDBYTES = "bitsandbytes"
_RENAMED = {"llm_int8_skip_modules": "skip_modules"}  # transformers' name for it


def _method(name: Any) -> str:
    return BITSANDBYTES if str(name).lower() == "bnb" else str(name).lower()


def resolve_map(experiment: "Experiment", settings: dict[str, Any], scheme: str | None) -> Notices:
    """Settles `quant_method` in `settings`. A bitsandbytes map becomes the experiment's quantization group."""
    if not (settings or scheme):
        return
    if not isinstance(experiment.quantization, NoQuantization):
        raise Unsupported(
            f"backend.quantization_{'config' if settings else 'scheme'} and "
            f"quantization={experiment.quantization.name} both choose the quantization. Keep one: remove the key, or "
            "use quantization=none."
        )
    named = settings.get("quant_method")
    if scheme:
        if named and _method(named) != _method(scheme):
            raise Unsupported(
                f"backend.quantization_scheme={scheme} and backend.quantization_config.quant_method={named} differ. "
                "Remove backend.quantization_scheme."
            )
        yield {
            "code": "deprecated",
            "message": "backend.quantization_scheme is deprecated. "
            f"Use backend.quantization_config.quant_method={_method(scheme)}.",
        }
    elif not named and not settings.keys() & {"load_in_4bit", "load_in_8bit"}:
        raise Unsupported("backend.quantization_config names no method. Add quant_method: bitsandbytes, torchao, …")
    settings["quant_method"] = _method(named or scheme or BITSANDBYTES)
    if settings["quant_method"] != BITSANDBYTES:
        return
    values = {_RENAMED.get(key, key): value for key, value in settings.items() if key != "quant_method"}
    try:
        for key in values:
            BnbConfig.require_key(key)
        group = experiment.quantization = BnbConfig(**values)
        yield from group.resolve()
    except ConfigError as error:
        raise type(error)(f"backend.quantization_config is read as the quantization group. {error}") from None
    if scheme and "llm_int8_threshold" not in values:
        group.llm_int8_threshold = 0.0
