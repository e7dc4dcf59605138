"""Changing a checkpoint's config before its model is built."""

from typing import Any

import transformers

from steadybench.core.errors import Unsupported, suggest


def override(config: Any, overrides: dict[str, Any], prefix: str) -> None:
    for key, value in overrides.items():
        current = getattr(config, key, None)
        rope = getattr(config, "rope_parameters", None) or {}
        if key in ("dtype", "torch_dtype"):
            raise Unsupported(f"{prefix}{key} is refused. Use backend.torch_dtype instead.")
        if isinstance(current, transformers.PreTrainedConfig) and isinstance(value, dict):
            override(current, value, f"{prefix}{key}.")
        elif key in rope:  # transformers reads rope_theta and its kin from this map only
            rope[key] = value
        elif hasattr(config, key) and not callable(current):
            merged = current | value if isinstance(current, dict) and isinstance(value, dict) else value
            try:
                setattr(config, key, merged)
            except Exception as error:
                raise Unsupported(f"{prefix}{key}={value} is not valid: {' '.join(str(error).split())}") from error
        else:
            known = sorted(name for name in (*vars(config), *config.attribute_map, *rope) if name[0] != "_")
            raise Unsupported(f"{prefix}{key} is not in this model's config. {suggest(key, known, 'keys')}")
    kinds = vars(config).get("layer_types")
    if kinds and "layer_types" not in overrides and "num_hidden_layers" in overrides:
        config.layer_types = [kinds[index % len(kinds)] for index in range(config.num_hidden_layers)]
    if overrides:
        try:
            getattr(config, "validate", lambda: None)()
        except Exception as error:
            cause = " ".join(str(error.__cause__ or error).split()).rstrip(".")
            raise Unsupported(f"{prefix.rstrip('.')} gives a config that is not valid: {cause}. Correct it.") from error
