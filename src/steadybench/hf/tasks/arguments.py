"""The arguments of a call, other than its inputs."""

import inspect
from collections.abc import Iterable
from typing import Any

from transformers.modeling_flash_attention_utils import FlashAttentionKwargs
from transformers.utils import TransformersKwargs

from steadybench.core.errors import Unsupported, suggest

# Decorators and inner models read these out of **kwargs.
_ALWAYS = ("return_dict", "use_cache", "interpolate_pos_encoding")


def generate_kwargs(new_tokens: int, given: dict[str, Any], model_type: str = "") -> dict[str, Any]:
    """Greedy unless asked otherwise. The minimum keeps an end-of-text token from cutting a call short."""
    kwargs = {"do_sample": False, "num_beams": 1}
    if model_type == "whisper":
        # Left alone, it decodes again from each timestamp that it predicts, and strips tokens from what it returns.
        given = {"force_unique_generate_call": True, **given}
        if given.get("do_sample"):  # it samples by its temperature alone
            given.setdefault("temperature", 1.0)
    return {**kwargs, **given, "max_new_tokens": new_tokens, "min_new_tokens": new_tokens}


def check_forward_kwargs(model_class: Any, names: Iterable[str]) -> None:
    """generate checks its own arguments, but a forward method takes **kwargs and ignores what it does not know."""
    parameters = inspect.signature(model_class.forward).parameters.values()
    named = {parameter.name for parameter in parameters if parameter.kind is not parameter.VAR_KEYWORD} - {"self"}
    known = sorted({*named, *TransformersKwargs.__annotations__, *FlashAttentionKwargs.__annotations__, *_ALWAYS})
    for name in names:
        if name not in known:
            raise Unsupported(
                f"scenario.forward_kwargs.{name} is not an argument of {model_class.__name__}. "
                f"{suggest(name, known, 'arguments')}"
            )
