"""Gradient checkpointing: by a transformers model's own switch, or around each repeated block of any other module."""

from functools import partial
from typing import Any

from torch.utils.checkpoint import checkpoint

from steadybench.core.errors import Unsupported
from steadybench.engines.pytorch.compile import repeated_blocks

_KEY = "scenario.gradient_checkpointing"
_SWITCHES = ("activation_checkpointing_enable", "gradient_checkpointing_enable")  # since transformers 5.23, and before


def require_support(model: Any) -> None:
    """Of a transformers model or its class."""
    if not model.supports_gradient_checkpointing:
        name = (model if isinstance(model, type) else type(model)).__name__
        raise Unsupported(f"{_KEY} cannot be applied, since transformers has none for {name}. Remove it.")


def enable(model: Any, **arguments: Any) -> int:
    """Gives the number of modules that now compute their activations again. `arguments` are `checkpoint`'s."""
    arguments["use_reentrant"] = False
    if hasattr(model, "supports_gradient_checkpointing"):
        require_support(model)
        getattr(model, next(name for name in _SWITCHES if hasattr(model, name)))(arguments)
        on = [part for part in model.modules() if getattr(part, "gradient_checkpointing", False)]
        return sum(not any(inner in on for inner in list(part.modules())[1:]) for part in on)
    if not (blocks := repeated_blocks(model)):
        raise Unsupported(
            f"{_KEY} finds no repeated block in {type(model).__name__}. Remove it, or put like blocks of layers in a "
            "ModuleList or a Sequential."
        )
    for block in blocks:
        block.forward = partial(checkpoint, block.forward, **arguments)
    return len(blocks)
