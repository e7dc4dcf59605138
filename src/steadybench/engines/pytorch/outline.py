"""The model's modules without their weights, for checking options before anything is loaded."""

import copy
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch

from steadybench.core.errors import Unsupported, suggest
from steadybench.hf.models import internals

if TYPE_CHECKING:
    from steadybench.engines.pytorch.engine import PyTorchEngine


def outline(engine: "PyTorchEngine", attention: str | None = None) -> Any:
    config = copy.deepcopy(engine.source.config_for(engine.model_class))
    if attention:
        internals.choose_attention(config, attention)
    with torch.device("meta"):
        return engine.model_class(config)


def matching(names: Iterable[str] | None, model: Any, key: str) -> list[str]:
    """The paths of the modules that the names stand for, each by its full path or its last parts."""
    paths = [path for path, _ in model.named_modules() if path]
    found = []
    for name in names or ():
        matches = [path for path in paths if path == name or path.endswith(f".{name}")]
        if not matches:
            known = sorted({part for path in paths if not (part := path.rpartition(".")[2]).isdigit()})
            raise Unsupported(f"{key}: no module is named {name}. {suggest(name, known, 'names')}")
        found += matches
    return found
