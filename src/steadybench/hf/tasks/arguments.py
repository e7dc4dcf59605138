"""Refusing call arguments that a model would drop."""

import inspect
from collections.abc import Iterable
from typing import Any

from transformers.modeling_flash_attention_utils import FlashAttentionKwargs
from transformers.utils import TransformersKwargs

from steadybench.core.errors import Unsupported, suggest

# Decorators and inner models read these out of **kwargs.
_ALWAYS = ("return_dict", "use_cache", "interpolate_pos_encoding")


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
