"""A file's blocks as Hydra needs them. What it would fail on without naming the line is refused here."""

import json
from pathlib import Path
from typing import Any

from steadybench.compose.yaml_file import place_of
from steadybench.config.experiment import GROUPS, flatten
from steadybench.core.errors import ConfigError

_HYDRA_HEADINGS = ("run", "sweep", "sweeper", "params", "launcher", "job", "env_set", "env_copy", "config", "callbacks")


def _lift_model_config(data: dict[str, Any], in_model_group: bool) -> None:
    """A nanotron block may be pasted with its heading. Its keys move up here, so that an override still wins."""
    if isinstance(data.get("model_config"), dict) and not in_model_group and isinstance(data.get("model", {}), dict):
        data.setdefault("model", {})["model_config"] = data.pop("model_config")
    for holder in (data, data.get("model")):
        if isinstance(holder, dict) and isinstance(holder.get("model_config"), dict):
            holder |= holder.pop("model_config")


def _drop_empty_headings(section: dict[str, Any], headings: tuple[str, ...]) -> None:
    """A heading with nothing under it must not wipe out what other files have put there."""
    for key in section.keys() & headings:
        if section[key] is None:
            del section[key]
        elif isinstance(section[key], dict) and key not in GROUPS:
            _drop_empty_headings(section[key], _HYDRA_HEADINGS)


def _tidy_hydra(hydra: dict[str, Any]) -> None:
    if str(hydra.get("mode")).upper() in ("RUN", "MULTIRUN"):
        hydra["mode"] = hydra["mode"].upper()
    sweeper = hydra.get("sweeper")
    if isinstance(sweeper, dict) and isinstance(sweeper.get("params"), dict):  # each is the text of an override
        flat = flatten(sweeper["params"]).items()
        sweeper["params"] = {key: value if isinstance(value, str) else json.dumps(value) for key, value in flat}


def _is_default(entry: Any) -> bool:
    if not isinstance(entry, dict) or len(entry) != 1:
        return isinstance(entry, str)
    ((group, choice),) = entry.items()
    return isinstance(group, str) and isinstance(choice, str | list | None)


def for_hydra(path: Path, data: dict[str, Any], in_model_group: bool) -> dict[str, Any]:
    _drop_empty_headings(data, (*GROUPS, "defaults", "hydra"))
    defaults = data.get("defaults", [])
    if not isinstance(defaults, list) or not all(map(_is_default, defaults)):
        raise ConfigError(
            f"{place_of(path, 'defaults')}: 'defaults' must be a list, with '- NAME' or '- GROUP: CHOICE' on each line."
        )
    for key in (*GROUPS, "hydra"):
        if isinstance(data.get(key), list) or (key == "hydra" and not isinstance(data.get(key, {}), dict)):
            raise ConfigError(f"{place_of(path, key)}: {key} must hold 'key: value' lines, with no dash before them.")
    _lift_model_config(data, in_model_group)
    _tidy_hydra(data.get("hydra", {}))
    return data
